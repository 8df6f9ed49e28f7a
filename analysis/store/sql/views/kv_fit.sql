-- A row is a run's KV cache against its traffic. Each column says whether it is for one replica or for the fleet.
WITH sizes AS (
    SELECT
        run_id,
        avg(prompt_tokens + output_tokens) FILTER (status = 'ok') AS mean_tokens,
        max(prompt_tokens + output_tokens) FILTER (status = 'ok') AS longest,
        count(*) FILTER (status = 'never_fits') AS never_fit
    FROM parts.requests
    GROUP BY ALL
), changes AS (
    -- Replicas are sampled at different times, so each queue holds until its next sample.
    SELECT run_id, t_us, waiting - lag(waiting, 1, 0) OVER (PARTITION BY run_id, replica ORDER BY t_us) AS change
    FROM parts.server_metrics
    WHERE waiting IS NOT NULL
), queues AS (
    SELECT run_id, max(waiting)::INTEGER AS peak_waiting
    FROM (SELECT run_id, sum(change) OVER (PARTITION BY run_id ORDER BY t_us) AS waiting FROM changes)
    GROUP BY run_id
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
    round(s.peak_kv_usage * r.kv_tokens)::BIGINT AS peak_kv_tokens,  -- The most tokens in one replica's KV cache: peak_kv_usage * kv_tokens.
    z.mean_tokens AS mean_request_tokens,  -- Mean prompt plus output of ok requests.
    z.longest AS longest_request_tokens,  -- The largest prompt plus output of an ok request.
    floor(r.kv_tokens / z.mean_tokens)::BIGINT AS mean_requests_that_fit,  -- Requests that fit in one replica: kv_tokens / mean_request_tokens, rounded down.
    s.peak_in_flight,
    s.peak_waiting,
    s.preemptions,
    s.skipped + s.clipped AS over_max_model_len,  -- Requests that were skipped or clipped to fit.
    CASE
        WHEN z.never_fit > 0 OR s.skipped + s.clipped > 0 THEN false
        WHEN s.status <> 'complete' THEN NULL
        WHEN cache_full(s.peak_kv_usage, s.preemptions) THEN false
        WHEN s.failed = 0 THEN NOT cache_full(s.peak_kv_usage, s.preemptions)
    END AS fits,  -- Every request ran, with no preemption and peak use under 95%. False if one is too long for the cache or for max_model_len; null if the run broke or requests failed.
    s.fleet_replicas,
    r.kv_tokens * r.replicas AS fleet_kv_tokens,  -- kv_tokens * fleet_replicas. A pool that only prefills is not counted.
    floor(r.kv_tokens / z.mean_tokens)::BIGINT * r.replicas AS fleet_mean_requests_that_fit,  -- mean_requests_that_fit * fleet_replicas; compare it with peak_in_flight.
    q.peak_waiting AS fleet_peak_waiting  -- The most requests in all replicas' queues at once, by each one's latest sample.
FROM run_summary AS s
JOIN runs AS r USING (run_id)
LEFT JOIN sizes AS z USING (run_id)
LEFT JOIN queues AS q USING (run_id)
