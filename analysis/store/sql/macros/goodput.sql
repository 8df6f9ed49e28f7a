-- goodput(ttft_ms, tpot_ms): a row is a run, judged by your own limits. NULL leaves a limit out; a failed request never meets them.
CREATE MACRO goodput(ttft_ms, tpot_ms) AS TABLE
SELECT
    s.run_id, s.experiment, s.execution, s.config, s.workload, s.load, s.source, s.status, s.overloaded, s.requests,
    c.good_requests,  -- Requests that were ok and within both limits.
    c.attainment AS slo_attainment,  -- good_requests / requests; null if the run broke off, as are the rates.
    CASE WHEN c.attainment IS NOT NULL THEN c.good_requests / s.duration_s END AS good_request_s,  -- Good requests a second.
    CASE WHEN c.attainment IS NOT NULL THEN c.good_tokens / s.duration_s END AS good_output_tok_s  -- Their output tokens a second.
FROM run_summary AS s
JOIN (
    SELECT
        run_id,
        CASE WHEN count(*) >= any_value(planned_requests) THEN avg(good::INTEGER) END AS attainment,
        count(*) FILTER (good) AS good_requests,
        coalesce(sum(output_tokens) FILTER (good), 0) AS good_tokens
    FROM (
        SELECT
            run_id,
            q.output_tokens,
            r.planned_requests,
            within_limits(q.status, q.ttft_ms, q.tpot_ms, ttft_ms, tpot_ms) AS good
        FROM requests AS q JOIN runs AS r USING (run_id)
    )
    GROUP BY run_id
) AS c USING (run_id)
