-- A row is one config under one workload and load in an experiment, over all of its positions. Workloads are never pooled.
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
    sum(s.failed)::BIGINT AS failed,  -- Those that failed.
    bool_or(s.overloaded) AS overloaded,  -- Whether any of its runs was overloaded.
    sum(s.output_tokens) / sum(s.duration_s) AS output_tok_s,  -- Output tokens over the runs' summed duration.
    sum(s.prompt_tokens) / sum(s.duration_s) AS input_tok_s,  -- Prompt tokens over the runs' summed duration.
    avg(s.ttft_p50_ms) AS ttft_p50_ms,  -- The mean of its runs' median TTFT, ms.
    avg(s.ttft_p95_ms) AS ttft_p95_ms,  -- The mean of its runs' p95 TTFT, ms.
    avg(s.ttft_p99_ms) AS ttft_p99_ms,  -- The mean of its runs' p99 TTFT, ms.
    avg(s.tpot_p50_ms) AS tpot_p50_ms,  -- The mean of its runs' median TPOT, ms.
    avg(s.tpot_p99_ms) AS tpot_p99_ms,  -- The mean of its runs' p99 TPOT, ms.
    avg(s.worst_gap_p50_ms) AS worst_gap_p50_ms,  -- The mean of its runs' median worst gap, ms.
    avg(s.worst_gap_p99_ms) AS worst_gap_p99_ms,  -- The mean of its runs' p99 worst gap, ms.
    avg(s.wait_p50_ms) AS wait_p50_ms,  -- The mean of its runs' median wait in the client, which TTFT includes, ms.
    max(s.peak_kv_usage) AS peak_kv_usage,  -- The highest use of the KV cache in any run, 0 to 1.
    sum(s.preemptions) / count(DISTINCT s.position) AS preemptions,  -- Preemptions a position.
    sum(s.price_per_hour / 3600 * s.duration_s) / nullif(sum(s.output_tokens), 0) * 1e6
        AS usd_per_m_output,  -- $ per million output tokens over the runs' windows.
    sum(s.slo_attainment * s.requests) / sum(s.requests) AS slo_attainment,  -- The share of all requests that met the SLO.
    CASE WHEN any_value(r.slo_target) IS NOT NULL THEN
        sum(s.slo_attainment * s.requests) / sum(s.requests) >= any_value(r.slo_target) - 1e-9 AND NOT bool_or(s.overloaded)
    END AS meets_slo  -- Whether attainment reaches the target with no run overloaded; null with no SLO.
FROM run_summary AS s
JOIN runs AS r USING (run_id)
WHERE s.run_id IN (SELECT run_id FROM counted_runs) AND s.role = 'measure' AND s.requests > 0
GROUP BY s.experiment, s.execution, s.config, s.workload, s.load, s.source, r.concurrency, r.speed, r.gate
