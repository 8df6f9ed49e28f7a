-- A sample of the server or of its GPUs.
CREATE TABLE server_metrics (
    run_id VARCHAR,
    t_us BIGINT,
    replica INTEGER,
    running INTEGER,
    waiting INTEGER,
    kv_usage DOUBLE,
    preemptions_total BIGINT,
    prefix_queries_total BIGINT,
    prefix_hits_total BIGINT,
    gpu_utilization DOUBLE,
    gpu_memory_mib DOUBLE,
    gpu_temperature_c DOUBLE,
    gpu_clock_mhz DOUBLE,
    gpu_power_w DOUBLE
)
