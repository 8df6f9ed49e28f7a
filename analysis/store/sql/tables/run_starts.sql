-- What is known of a run before its first request.
CREATE TABLE run_starts (
    run_id VARCHAR,  -- The run; ids sort by start time.
    experiment VARCHAR,  -- The experiment's name; null for a single replay or simulation.
    execution INTEGER,  -- 1 the first time that an experiment of this name ran, 2 the next; a resume keeps it.
    config VARCHAR,  -- The config's name.
    position INTEGER,  -- Which start of a server this was, from 1, in time order.
    block INTEGER,  -- Which measured block of its position this is, from 1.
    role VARCHAR,  -- measure; search for a probe of a capacity search; prediction for the simulated twin of a run.
    started_at TIMESTAMPTZ,  -- When the run began.
    trace VARCHAR,  -- The trace's name.
    trace_version INTEGER,  -- The version of the trace that the run used.
    workload VARCHAR,  -- Which requests were chosen, such as window=busiest:10m, or a shape.
    workload_digest VARCHAR,  -- Equal for runs that asked for the same work.
    planned_requests BIGINT,  -- Requests that the run set out to measure.
    lead_in_requests BIGINT,  -- Unmeasured requests sent before them.
    skipped BIGINT,  -- Requests left out for exceeding max_model_len.
    clipped BIGINT,  -- Requests shortened to fit max_model_len.
    load VARCHAR,  -- How the requests were offered, such as speed=2 or concurrency=8.
    speed DOUBLE,  -- Recorded timing was compressed by this factor; null in a closed loop.
    concurrency INTEGER,  -- Requests in flight in a closed loop; null with recorded timing.
    gate INTEGER,  -- The size of static batches; null for continuous batching.
    cache VARCHAR,  -- The prefix cache at the start: cold, warm or disabled.
    source VARCHAR,  -- measured, emulated or simulated.
    model VARCHAR,  -- The model.
    model_revision VARCHAR,  -- The model's revision, as the server reports it.
    gpu VARCHAR,  -- The kind of GPU.
    gpu_count INTEGER,  -- GPUs over all replicas.
    gpu_uuid VARCHAR,  -- The UUIDs of the GPUs.
    machine VARCHAR,  -- Tells apart the machines that served one experiment.
    replicas INTEGER,  -- Servers behind the router.
    endpoint VARCHAR,  -- The server's URL, without credentials, or the kind of server that tracefit started.
    engine VARCHAR,  -- The serving engine, such as vllm.
    engine_version VARCHAR,  -- Its version.
    tracefit_version VARCHAR,  -- The version of tracefit.
    requested_config VARCHAR,  -- JSON: the flags that were asked for.
    effective_config VARCHAR,  -- JSON: the settings read back from the server.
    unverified VARCHAR[],  -- Requested flags that could not be read back.
    kv_tokens BIGINT,  -- Tokens that one replica's KV cache holds.
    max_model_len INTEGER,  -- The longest prompt plus output that the server takes, in tokens.
    price_per_hour DOUBLE,  -- $ an hour for the whole deployment.
    setup_s DOUBLE,  -- Billed seconds that led up to the run: starting the server and warming it up.
    slo_ttft_ms DOUBLE,  -- The SLO's limit on TTFT, ms.
    slo_tpot_ms DOUBLE,  -- The SLO's limit on TPOT, ms.
    slo_target DOUBLE,  -- The attainment that the SLO asks for, 0 to 1.
    slo_e2e_ms DOUBLE,  -- The SLO's limit on end-to-end time, ms.
    slo_worst_gap_ms DOUBLE,  -- The SLO's limit on the worst gap, ms.
    slo_classes STRUCT("name" VARCHAR, tenant VARCHAR[], min_prompt_tokens INTEGER, max_prompt_tokens INTEGER, ttft_ms DOUBLE, tpot_ms DOUBLE, e2e_ms DOUBLE, worst_gap_ms DOUBLE, attainment DOUBLE, priority INTEGER)[],  -- The SLO's classes in order, each with all of its limits; null if it has none.
    prediction VARCHAR,  -- JSON: a simulated run's range, and what it rests on.
    clock VARCHAR,  -- What stamped the tokens: kernel, monotonic or simulated.
    warnings VARCHAR[],  -- The message of each of the run's diagnostics.
    diagnostics STRUCT(code VARCHAR, severity VARCHAR, message VARCHAR, remedy VARCHAR, "values" VARCHAR)[],
    prompts VARCHAR,  -- random for random tokens, or corpus for the user's own text; null if not known.
    period_start TIMESTAMPTZ,  -- When the log has the first request that the run measured; null if it has no dates.
    period_end TIMESTAMPTZ,  -- When it has the last.
    slo_itl_ms DOUBLE  -- The SLO's limit on inter-token latency, ms.
)
