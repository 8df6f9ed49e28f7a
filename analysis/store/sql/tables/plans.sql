-- One answer of `tracefit plan`.
CREATE TABLE plans (
    plan_id VARCHAR,  -- The plan; ids sort by time.
    made_at TIMESTAMPTZ,  -- When it was made.
    trace VARCHAR,  -- The trace's name.
    trace_version INTEGER,  -- The version of the trace that it used.
    workload VARCHAR,  -- Which requests were taken as the peak.
    requests BIGINT,  -- Requests in the peak.
    model VARCHAR,  -- The model.
    slo_ttft_ms DOUBLE,  -- The SLO's limit on TTFT, ms.
    slo_tpot_ms DOUBLE,  -- The SLO's limit on TPOT, ms.
    slo_target DOUBLE,  -- The attainment that the SLO asks for, 0 to 1.
    growth DOUBLE,  -- The plan is for this many times the logged traffic.
    simulated INTEGER,  -- Candidates that were simulated for it.
    reused INTEGER,  -- Candidates whose result an earlier plan had stored.
    safe_max_num_seqs_low INTEGER,  -- The lowest max_num_seqs at which the best fleet meets the SLO at the slow end.
    safe_max_num_seqs_high INTEGER,  -- The highest, of values up to 1,024.
    current_fleet VARCHAR,  -- Today's fleet, as --current takes it.
    current_usd_per_month DOUBLE,  -- What it costs, at 730 hours a month.
    current_slo_attainment DOUBLE,  -- Its simulated attainment on the peak, with growth.
    current_meets_slo BOOLEAN,  -- Whether that meets the SLO with no growing backlog.
    current_errors VARCHAR,  -- JSON: its logged and predicted latencies, and the error in percent.
    saving_usd_per_month DOUBLE,  -- Today's cost less that of the best candidate, whose replicas hold at the slow end.
    saving_usd_per_month_expected DOUBLE,  -- The same with its replicas_expected.
    saving_usd_per_month_fast DOUBLE,  -- The same with its replicas_fast.
    verdict VARCHAR,  -- cheaper or dearer than today over the whole range, else tie.
    break_even_gpu_price DOUBLE,  -- $ an hour for one GPU at which the best candidate costs as much as today.
    resized_replicas INTEGER,  -- Replicas that today's config needs at the slow end, with spares.
    resized_replicas_fast INTEGER,  -- The same at the fast end.
    resized_usd_per_month DOUBLE,  -- What resized_replicas cost.
    resized_usd_per_month_fast DOUBLE,  -- What resized_replicas_fast cost.
    resized_verdict VARCHAR,  -- The best candidate against today's config resized: cheaper or dearer over both ranges, else tie.
    resized_break_even_gpu_price DOUBLE,  -- $ an hour for one GPU at which it costs as much as resized_replicas.
    hourly_replicas INTEGER[],  -- Replicas of the best candidate for each hour from the first request, with spares.
    hourly_usd_per_month DOUBLE,  -- What a fleet that follows them costs.
    api_usd_per_month DOUBLE,  -- What the same tokens cost at the API's prices.
    api_break_even DOUBLE,  -- The multiple of the traffic at which the API costs as much as the best candidate.
    measured_runs VARCHAR[],  -- The runs that the loop measured and calibrated this plan on.
    answers VARCHAR[],  -- The answer, in sentences.
    warnings VARCHAR[]  -- Each warning about the plan, with its remedy.
)
