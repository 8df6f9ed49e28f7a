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
    growth DOUBLE,  -- The plan is for this many times the logged users.
    simulated INTEGER,  -- Candidates that were searched for it. Each is a setup behind one router.
    reused INTEGER,  -- Candidates whose result an earlier plan had stored.
    safe_max_num_seqs_low INTEGER,  -- The lowest max_num_seqs at which the best fleet meets the SLO at the slow end.
    safe_max_num_seqs_high INTEGER,  -- The highest, of values up to 1,024.
    current_fleet VARCHAR,  -- Today's fleet, as --current takes it.
    current_usd_per_month DOUBLE,  -- What it costs, at 730 hours a month.
    current_slo_attainment DOUBLE,  -- Its simulated attainment on the peak, with growth.
    current_meets_slo BOOLEAN,  -- Whether it meets the SLO there, with no growing backlog, and in every hour.
    current_errors VARCHAR,  -- JSON: its logged and predicted latencies, and the error in percent.
    saving_usd_per_month DOUBLE,  -- Today's cost less that of the best candidate, whose replicas hold at the slow end.
    saving_usd_per_month_expected DOUBLE,  -- The same with its replicas_expected.
    saving_usd_per_month_fast DOUBLE,  -- The same with its replicas_fast.
    verdict VARCHAR,  -- cheaper than today by over 5%, or dearer over the whole range, else tie.
    break_even_gpu_price DOUBLE,  -- $ an hour for one GPU at which the best candidate costs as much as today.
    resized_replicas INTEGER,  -- Replicas that today's config needs at the slow end, with spares.
    resized_replicas_fast INTEGER,  -- The same at the fast end.
    resized_usd_per_month DOUBLE,  -- What resized_replicas cost.
    resized_usd_per_month_fast DOUBLE,  -- What resized_replicas_fast cost.
    resized_verdict VARCHAR,  -- The best candidate against today's config resized, at the same ends of their ranges: cheaper, dearer or tie.
    resized_break_even_gpu_price DOUBLE,  -- $ an hour for one GPU at which it costs as much as resized_replicas.
    hourly_replicas INTEGER[],  -- Replicas of the best candidate for each hour from the first request, with spares.
    hourly_usd_per_month DOUBLE,  -- What a fleet that follows them costs, with cold starts and draining.
    api_usd_per_month DOUBLE,  -- What the same tokens cost at the API's prices.
    api_break_even DOUBLE,  -- The multiple of the planned traffic from which self-hosting stays cheaper than the API; null if there is none.
    speed DOUBLE,  -- The log's time was compressed by this factor.
    slo_e2e_ms DOUBLE,  -- The SLO's limit on end-to-end time, ms.
    slo_worst_gap_ms DOUBLE,  -- The SLO's limit on the worst gap, ms.
    slo_classes STRUCT("name" VARCHAR, tenant VARCHAR[], min_prompt_tokens INTEGER, max_prompt_tokens INTEGER, ttft_ms DOUBLE, tpot_ms DOUBLE, e2e_ms DOUBLE, worst_gap_ms DOUBLE, attainment DOUBLE, priority INTEGER)[],  -- The SLO's classes in order, each with all of its limits; null if it has none.
    hours INTEGER,  -- Hours of the log, counted from its first request; the last may be a part of one.
    longest_request INTEGER,  -- The log's longest prompt plus output, in tokens.
    whole_slo_attainment DOUBLE,  -- The best fleet's attainment over the whole log, at the expected step time.
    class_attainments STRUCT("name" VARCHAR, attainment DOUBLE)[],  -- The same for each class of the SLO; null if it has none.
    worst_hour INTEGER,  -- The hour in which its attainment is lowest, from 0.
    worst_hour_requests BIGINT,  -- Requests that arrive in that hour.
    worst_hour_attainment DOUBLE,  -- The share of them that meet the SLO.
    current_worst_hour_attainment DOUBLE,  -- The same for the worst hour of today's fleet.
    saving_by_resizing DOUBLE,  -- The part of saving_usd_per_month that comes from giving today's config only the replicas that it needs.
    saving_by_retuning DOUBLE,  -- The part that then comes from the best layout, flags and router on today's GPU.
    saving_by_moving DOUBLE,  -- The part that then comes from another GPU. The three sum to saving_usd_per_month.
    resized_reason VARCHAR,  -- Why the resized columns are null: today's config is not sure to meet the SLO at any size.
    hourly_slo_attainment DOUBLE,  -- The attainment over the whole log of a fleet that follows hourly_replicas.
    hourly_worst_hour_attainment DOUBLE,  -- The same in its worst hour.
    autoscaled_usd_per_month DOUBLE,  -- What a fleet costs that follows its requests in flight, with no foresight.
    autoscaled_slo_attainment DOUBLE,  -- Its attainment over the whole log.
    autoscaled_worst_hour_attainment DOUBLE,  -- The same in its worst hour.
    autoscaled_meets_slo BOOLEAN,  -- Whether it meets the SLO in every hour.
    autoscaled_target_requests DOUBLE,  -- Requests in flight that it aims at for each replica: those of the fixed fleet on the peak.
    autoscaled_cold_starts INTEGER,  -- Replicas that it ordered over the log.
    cold_start_s DOUBLE,  -- Billed seconds before a new replica serves.
    scale_lag_s DOUBLE,  -- Seconds over which the autoscaler averages the load.
    reserved_discount DOUBLE,  -- The share of a GPU's price that reserving it is taken to save.
    reserved_replicas INTEGER,  -- How many of hourly_replicas are needed often enough to be worth reserving.
    reserved_usd_per_month DOUBLE,  -- What they cost, with the rest of hourly_replicas on demand.
    long_prompt_tokens INTEGER,  -- Prompts from this length on force the fleet's size; null if none do.
    long_prompt_share DOUBLE,  -- Their share of the requests.
    long_prompt_ttft_ms DOUBLE,  -- The limit on their TTFT that the alternatives assume, ms.
    long_prompt_alternatives STRUCT("name" VARCHAR, flags VARCHAR[], replicas INTEGER, gpu_count INTEGER, usd_per_month DOUBLE)[],  -- What the best GPU needs with that limit: alone, with priority, and with a pool.
    api_cached_share DOUBLE,  -- The share of prompt tokens billed at the API's cached price; null if none was given.
    repeated_prefix_share DOUBLE,  -- With an API's price: the share of prompt tokens that an endless cache would serve.
    measured_runs VARCHAR[],  -- The runs that the loop measured and calibrated this plan on.
    answers VARCHAR[],  -- The answer, in sentences.
    warnings VARCHAR[],  -- Each warning about the plan, with its remedy.
    period_since TIMESTAMPTZ,  -- The time that `since` stood for; null without one.
    period_until TIMESTAMPTZ,  -- The time at which the chosen period ends; null if it is open.
    diagnostics STRUCT(code VARCHAR, severity VARCHAR, message VARCHAR, remedy VARCHAR, "values" VARCHAR)[],
    slo_itl_ms DOUBLE,  -- The SLO's limit on inter-token latency, ms.
    kept_headroom DOUBLE,  -- At the expected step time, every fleet also meets the SLO when the traffic comes this share faster.
    tokens_per_month DOUBLE,  -- Prompt and output tokens of the planned traffic, at its mean rate.
    peak_itl_p50_ms DOUBLE,  -- The best fleet's median inter-token latency on the peak, ms.
    peak_itl_p99_ms DOUBLE,  -- Its 99th percentile, ms.
    cost_curve STRUCT(volume DOUBLE, setup VARCHAR, gpu VARCHAR, replicas INTEGER, gpu_count INTEGER, rented_gpus INTEGER, usd_per_month DOUBLE)[],  -- What each leading setup needs at multiples of the planned traffic; at each, the cheapest first.
    advice VARCHAR,  -- The least change that the best candidate does not beat: stay, resize, retune (on today's GPU) or move.
    current_gpu VARCHAR,  -- Today's kind of GPU.
    current_replicas INTEGER,  -- Today's replicas.
    current_gpu_count INTEGER,  -- Today's GPUs.
    current_rented_gpus INTEGER,  -- Those of them that are not owned, rounded up to whole nodes.
    current_gpu_price DOUBLE,  -- $ an hour for one of those.
    current_serve_command VARCHAR,  -- The command that starts one of today's replicas.
    current_runs_out_at DOUBLE,  -- The highest multiple of the planned traffic at which today's fleet meets the SLO, within 5%; null if none was found.
    resized_gpu_count INTEGER,  -- The GPUs of resized_replicas.
    autoscaled_min_replicas INTEGER,  -- The autoscaler's lower bound, with spares: the fleet for the volume of the quietest hour.
    autoscaled_max_replicas INTEGER,  -- Its upper bound: the fixed fleet.
    spot_usd_per_month DOUBLE,  -- reserved_usd_per_month with spot GPUs in place of those on demand; null with no spot price.
    api_break_even_tokens_per_month DOUBLE,  -- api_break_even as prompt and output tokens a month.
    api_compared_up_to DOUBLE,  -- The highest multiple of the traffic at which a fleet was sized to compare it with the API.
    cluster_id VARCHAR,  -- The plan of several models that this one is part of; null for a plan of one model.
    cluster_models INTEGER,  -- The models of that cluster, each of which has a plan.
    cluster_stock STRUCT(gpu VARCHAR, used INTEGER, "owned" INTEGER, rented INTEGER, available INTEGER, short INTEGER, usd_per_month DOUBLE)[],  -- The whole cluster's GPUs of each kind. Rented ones are in whole nodes, and short ones are beyond what is available.
    cluster_left_out BIGINT,  -- Requests for logged models that the cluster has no table for.
    cluster_sharing_saves DOUBLE,  -- $ a month that the whole cluster would save if GPUs moved between its models by the hour.
    cluster_model VARCHAR,  -- The name of this model's table.
    cluster_log_names VARCHAR[],  -- The logged names that it serves.
    cluster_hosted BOOLEAN,  -- Whether the cluster runs its first candidate. If not, it stays on its API or has no fleet.
    cluster_usd_per_month DOUBLE,  -- Its share of the cluster's bill, or its API's price; null if it has neither. The other costs are as if it rented alone.
    cluster_api_usd_per_month DOUBLE  -- What its tokens cost at its API's prices.
)
