-- A row is a run's KV cache against its traffic.
WITH sizes AS (
    SELECT
        run_id,
        avg(prompt_tokens + output_tokens) FILTER (status = 'ok') AS mean_tokens,
        max(prompt_tokens + output_tokens) FILTER (status = 'ok') AS longest,
        count(*) FILTER (status = 'never_fits') AS never_fit
    FROM parts.requests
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
    CASE
        WHEN z.never_fit > 0 OR s.skipped + s.clipped > 0 THEN false
        WHEN s.status <> 'complete' THEN NULL
        WHEN cache_full(s.peak_kv_usage, s.preemptions) THEN false
        WHEN s.failed = 0 THEN NOT cache_full(s.peak_kv_usage, s.preemptions)
    END AS fits  -- Every request ran, with no preemption and peak use under 95%. False if one is too long for the cache or for max_model_len; null if the run broke or requests failed.
FROM run_summary AS s
JOIN runs AS r USING (run_id)
LEFT JOIN sizes AS z USING (run_id)
