-- A row is a run's KV cache against its traffic.
WITH sizes AS (
    SELECT run_id, avg(prompt_tokens + output_tokens) AS mean_tokens, max(prompt_tokens + output_tokens) AS longest
    FROM parts.requests
    WHERE status = 'ok'
    GROUP BY ALL
)
SELECT
    s.run_id,
    s.experiment,
    s.execution,
    s.config,
    s.workload,
    s.load,
    s.source,
    s.status,
    r.kv_tokens,
    s.peak_kv_usage,
    round(s.peak_kv_usage * r.kv_tokens)::BIGINT AS peak_kv_tokens,  -- peak_kv_usage * kv_tokens.
    z.mean_tokens AS mean_request_tokens,  -- Mean prompt plus output of ok requests.
    z.longest AS longest_request_tokens,  -- The largest prompt plus output of an ok request.
    floor(r.kv_tokens / z.mean_tokens)::BIGINT AS mean_requests_that_fit,  -- kv_tokens / mean_request_tokens.
    s.peak_in_flight,
    s.peak_waiting,
    s.preemptions,
    s.skipped + s.clipped AS over_max_model_len,  -- Requests that were skipped or clipped to fit.
    s.preemptions = 0 AND s.peak_kv_usage < 0.95 AND s.skipped + s.clipped = 0
        AS fits  -- No preemption, peak use under 95% and no request over max_model_len; null if not known.
FROM run_summary AS s
JOIN runs AS r USING (run_id)
LEFT JOIN sizes AS z USING (run_id)
