-- A row is a sample of the server. A column is null where the server does not report it.
SELECT
    run_id,  -- The run.
    t_us / 1000 AS t_ms,  -- When it was taken, ms from the run's first arrival.
    replica,  -- The replica, from 0.
    running,  -- Requests in the batch.
    waiting,  -- Requests in the server's queue.
    kv_usage,  -- The share of the KV cache that requests hold, 0 to 1.
    preemptions_total,  -- Preemptions since the run's first arrival.
    prefix_queries_total,  -- Prompt tokens looked up in the prefix cache since then.
    prefix_hits_total,  -- Those that were found.
    gpu_utilization,  -- Mean utilization of the GPUs, 0 to 1.
    gpu_memory_mib,  -- Memory in use on all GPUs, MiB.
    gpu_temperature_c,  -- The hottest GPU, degrees Celsius.
    gpu_clock_mhz,  -- The slowest GPU's SM clock, MHz.
    gpu_power_w  -- Power drawn by all GPUs, W.
FROM parts.server_metrics
