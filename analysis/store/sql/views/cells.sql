-- A row is one config under one workload and load in an experiment, over all of its positions. Workloads are never pooled. A position's percentiles are of all its blocks' requests.
WITH counted AS (
    SELECT *, count(*) OVER (PARTITION BY experiment, execution, position, workload, load) AS blocks,
        min(run_id) OVER (PARTITION BY experiment, execution, position, workload, load) AS first_block
    FROM run_summary
    WHERE run_id IN (SELECT run_id FROM execution_runs) AND role = 'measure' AND requests > 0
), by_position AS (
    SELECT run_id, ttft_p50_ms, ttft_p95_ms, ttft_p99_ms, tpot_p50_ms, tpot_p99_ms, worst_gap_p50_ms, worst_gap_p99_ms, wait_p50_ms
    FROM counted WHERE blocks = 1
    UNION ALL BY NAME
    SELECT
        first_block AS run_id,
        quantile_cont(ttft_ms, 0.50) AS ttft_p50_ms,
        quantile_cont(ttft_ms, 0.95) AS ttft_p95_ms,
        quantile_cont(ttft_ms, 0.99) AS ttft_p99_ms,
        quantile_cont(tpot_ms, 0.50) AS tpot_p50_ms,
        quantile_cont(tpot_ms, 0.99) AS tpot_p99_ms,
        quantile_cont(worst_gap_ms, 0.50) AS worst_gap_p50_ms,
        quantile_cont(worst_gap_ms, 0.99) AS worst_gap_p99_ms,
        quantile_cont(wait_ms, 0.50) AS wait_p50_ms
    FROM requests AS q JOIN (SELECT run_id, first_block FROM counted WHERE blocks > 1) USING (run_id)
    WHERE q.status = 'ok'
    GROUP BY first_block
)
SELECT
    s.experiment,
    s.execution,
    s.config,
    s.workload,
    s.load,
    s.source,
    r.concurrency,
    r.speed,
    r.gate,
    min(s.position) AS first_position,  -- The config's first position, by which configs sort in the file's order.
    count(DISTINCT s.position) AS positions,  -- Positions behind the row.
    try_cast(any_value(r.effective_config) ->> 'max_num_seqs' AS INTEGER) AS max_num_seqs,  -- The most requests in a batch, as the server reported it.
    try_cast(any_value(r.effective_config) ->> 'max_num_batched_tokens' AS INTEGER) AS max_num_batched_tokens,  -- The most tokens in a step, as the server reported it.
    try_cast(any_value(r.effective_config) ->> 'gpu_memory_utilization' AS DOUBLE) AS gpu_memory_utilization,  -- The share of GPU memory that the server says it may use, 0 to 1.
    try_cast(any_value(r.effective_config) ->> 'enable_chunked_prefill' AS BOOLEAN) AS chunked_prefill,  -- Whether the server says that it splits prompts over steps.
    sum(s.requests)::BIGINT AS requests,  -- Requests over all of its runs.
    sum(s.failed)::BIGINT AS failed,  -- The requests that failed.
    bool_or(s.overloaded) AS overloaded,  -- Whether any of its runs was overloaded.
    sum(s.output_tokens) / sum(s.duration_s) AS output_tok_s,  -- Output tokens over the runs' summed duration.
    sum(s.prompt_tokens) / sum(s.duration_s) AS input_tok_s,  -- Prompt tokens over the runs' summed duration.
    avg(p.ttft_p50_ms) AS ttft_p50_ms,  -- The mean of its positions' median TTFT, ms.
    avg(p.ttft_p95_ms) AS ttft_p95_ms,  -- The mean of its positions' p95 TTFT, ms.
    avg(p.ttft_p99_ms) AS ttft_p99_ms,  -- The mean of its positions' p99 TTFT, ms.
    avg(p.tpot_p50_ms) AS tpot_p50_ms,  -- The mean of its positions' median TPOT, ms.
    avg(p.tpot_p99_ms) AS tpot_p99_ms,  -- The mean of its positions' p99 TPOT, ms.
    avg(s.itl_p50_ms) AS itl_p50_ms,  -- The mean of its runs' median inter-token latency, ms.
    avg(s.itl_p99_ms) AS itl_p99_ms,  -- The mean of its runs' p99 inter-token latency, ms.
    avg(p.worst_gap_p50_ms) AS worst_gap_p50_ms,  -- The mean of its positions' median worst gap, ms.
    avg(p.worst_gap_p99_ms) AS worst_gap_p99_ms,  -- The mean of its positions' p99 worst gap, ms.
    avg(p.wait_p50_ms) AS wait_p50_ms,  -- The mean of its positions' median wait in the client, which TTFT includes, ms.
    max(s.peak_kv_usage) AS peak_kv_usage,  -- The highest use of the KV cache in any run, 0 to 1.
    sum(s.preemptions) / count(DISTINCT s.position) AS preemptions,  -- Preemptions a position.
    CASE WHEN bool_and(s.status = 'complete') THEN per_million(sum(usd_for(s.price_per_hour, s.duration_s)), sum(s.output_tokens)) END
        AS usd_per_m_output,  -- $ per million output tokens over the runs' windows; null if any is broken.
    sum(s.slo_attainment * s.requests) / sum(s.requests) AS slo_attainment,  -- The share of all requests that met the SLO.
    CASE WHEN any_value(r.slo_target) IS NOT NULL THEN
        coalesce(sum(s.slo_classes_short) = 0, reaches_target(sum(s.slo_attainment * s.requests) / sum(s.requests), any_value(r.slo_target)))
        AND coalesce(bool_and(reaches_target(s.itl_attainment, r.slo_target)), true)
        AND NOT bool_or(s.overloaded) AND bool_and(s.status = 'complete')
    END AS meets_slo,  -- Whether attainment reaches the target (with classes or an ITL limit: in each run) with no run overloaded or broken; null with no SLO.
    count(*) FILTER (s.status <> 'complete') AS broken_runs  -- Its runs that are not complete, whose figures describe only the requests that survived.
FROM counted AS s
JOIN runs AS r USING (run_id)
LEFT JOIN by_position AS p USING (run_id)
GROUP BY s.experiment, s.execution, s.config, s.workload, s.load, s.source, r.concurrency, r.speed, r.gate
