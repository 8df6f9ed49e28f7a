-- One deployment that a plan considered.
CREATE TABLE plan_candidates (
    plan_id VARCHAR,
    position INTEGER,  -- Its place in the plan, from 1. After those that meet the SLO come those that miss it, closest first, and those dropped.
    rank INTEGER,  -- 1 for the lowest cost, 2 for the next; equal costs share one. Null if it misses the SLO, or was dropped.
    could_be_cheapest BOOLEAN,  -- Whether it has rank 1, or at the fast end of its range would undercut it.
    gpu VARCHAR,  -- The kind of GPU.
    tensor_parallel_size INTEGER,  -- GPUs that share each layer.
    max_num_seqs INTEGER,  -- The most requests that a replica runs at once.
    max_num_batched_tokens INTEGER,  -- The token budget of a step.
    quantization VARCHAR,  -- The weights' format; null for 16 bits.
    kv_cache_dtype VARCHAR,  -- The KV cache's format.
    quality_untested BOOLEAN,  -- Whether it lowers the precision, whose effect on answers was not tested.
    replicas INTEGER,  -- The fewest that meet the SLO at the slow end of the range and keep the plan's headroom, plus spares.
    replicas_expected INTEGER,  -- The same at the expected step time.
    replicas_fast INTEGER,  -- The same at the fast end.
    spares INTEGER,  -- Replicas that are paid for and left out of the simulation.
    gpu_count INTEGER,  -- The GPUs of the replicas and of any prefill servers.
    gpu_price_per_hour DOUBLE,  -- $ an hour for one rented GPU: the lower of its on-demand and reserved prices.
    price_source VARCHAR,  -- Where that price is from.
    usd_per_hour DOUBLE,  -- What the fleet costs an hour: rented and owned GPUs, and host memory for offload.
    usd_per_month DOUBLE,  -- usd_per_hour * 730.
    usd_per_month_expected DOUBLE,  -- The same for replicas_expected.
    usd_per_month_fast DOUBLE,  -- The same for replicas_fast.
    usd_per_m_output DOUBLE,  -- $ per million output tokens at the trace's mean rate, idle time included.
    slo_attainment DOUBLE,  -- The share of the peak's requests that meet the SLO at the expected step time.
    slo_attainment_slow DOUBLE,  -- The same at the slow end.
    headroom DOUBLE,  -- The highest speed-up of the traffic that meets the SLO at the expected step time, within 5%.
    ttft_p95_ms DOUBLE,  -- 95th percentile of TTFT on the peak at the expected step time, ms.
    tpot_p95_ms DOUBLE,  -- 95th percentile of TPOT, ms.
    peak_kv_usage DOUBLE,  -- The highest use of any replica's KV cache, 0 to 1.
    preemptions BIGINT,  -- Preemptions on the peak, over all replicas.
    limited_by VARCHAR,  -- What gives way first: decode speed, prefill speed, KV cache, max_num_seqs, start-up, supply, or nothing in this window.
    reason VARCHAR,  -- Why it was dropped, or misses the SLO; its figures are then the best that it reached.
    calibrated BOOLEAN,  -- Whether the user's calibration applied.
    slow_factor DOUBLE,  -- How many times as long a step takes at the slow end.
    outside_tested VARCHAR[],  -- How it goes beyond the measurements behind the step-time model.
    flags VARCHAR[],  -- Its ENGINE words, for `tracefit simulate`.
    serve_command VARCHAR,  -- The command that starts one replica.
    sizing VARCHAR,  -- JSON: on one of the candidates that were searched together, the results of all, for later plans.
    changed_flags VARCHAR[],  -- How serve_command differs from the flags that were given.
    pipeline_parallel_size INTEGER DEFAULT 1,  -- Pipeline stages.
    data_parallel_size INTEGER DEFAULT 1,  -- Data-parallel ranks in one replica.
    expert_parallel BOOLEAN DEFAULT false,  -- Whether each GPU has whole experts.
    gpus_per_replica INTEGER,  -- The product of the three parallel sizes.
    prefill_replicas INTEGER DEFAULT 0,  -- Further servers that only prefill; the replicas then only decode.
    speculative_tokens INTEGER DEFAULT 0,  -- Tokens drafted in each step.
    evidence VARCHAR,  -- What the width of its range rests on.
    held_back BOOLEAN DEFAULT false,  -- Whether it ranks after all others, because it shortens the context and they do not.
    routing VARCHAR,  -- Its router: least-loaded, sticky, prefix-aware, round-robin or random.
    prefix_hit_rate DOUBLE,  -- The share of the peak's prompt tokens that hit the prefix cache.
    worst_hour_attainment DOUBLE,  -- The lowest attainment of any hour, at the expected step time.
    max_model_len INTEGER,  -- The longest prompt plus output that it takes, in tokens.
    dropped BOOLEAN DEFAULT false,  -- Whether its search ended once it could not win, so that it has no figures.
    reuse_key VARCHAR,  -- Equal for candidates that were searched together, for the same work.
    prefill_pool VARCHAR,  -- The prefill servers' GPU and the flags in which they differ, as --prefill-pool takes them; null if they do not.
    prefill_gpu_count INTEGER,  -- The GPUs of all prefill servers.
    prefill_serve_command VARCHAR,  -- The command that starts one prefill server.
    shortens_context BOOLEAN DEFAULT false,  -- Whether its max_model_len is below the user's, for which it has no room.
    beside_a_cliff BOOLEAN DEFAULT false,  -- Whether a quarter more or less of max_num_seqs or of the token budget breaks the SLO by far.
    itl_attainment DOUBLE,  -- The share of the peak's gaps between tokens that are within the SLO's itl_ms; null with no such limit.
    rented_gpus INTEGER,  -- The GPUs that are paid for at gpu_price_per_hour: those that are not owned, rounded up to whole nodes.
    usd_per_month_spot DOUBLE  -- usd_per_month with those at the spot price; null with none.
)
