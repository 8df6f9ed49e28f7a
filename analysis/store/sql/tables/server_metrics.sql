-- A sample of the server or of its GPUs.
CREATE TABLE server_metrics (
    run_id VARCHAR,  -- The run.
    t_us BIGINT,
    replica INTEGER,  -- The replica, from 0.
    running INTEGER,  -- Requests in the batch.
    waiting INTEGER,  -- Requests in the server's queue.
    kv_usage DOUBLE,  -- The share of the KV cache that requests hold, 0 to 1.
    preemptions_total BIGINT,  -- Preemptions since the run's first arrival.
    prefix_queries_total BIGINT,  -- Prompt tokens looked up in the prefix cache since then.
    prefix_hits_total BIGINT,  -- The queried prefix tokens that were found in the cache.
    gpu_utilization DOUBLE,  -- Mean utilization of the GPUs, 0 to 1.
    gpu_memory_mib DOUBLE,  -- Memory in use on all GPUs, MiB.
    gpu_temperature_c DOUBLE,  -- The hottest GPU, degrees Celsius.
    gpu_clock_mhz DOUBLE,  -- The slowest GPU's SM clock, MHz.
    gpu_power_w DOUBLE,  -- Power drawn by all GPUs, W.
    draft_tokens_total BIGINT,  -- Tokens that speculative decoding has drafted since the run's first arrival.
    accepted_tokens_total BIGINT  -- The drafted tokens that were accepted.
)
