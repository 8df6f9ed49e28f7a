-- goodput(ttft_ms, tpot_ms): a row is a run, judged by your own limits. NULL leaves a limit out; failed requests are misses.
CREATE MACRO goodput(ttft_ms, tpot_ms) AS TABLE
SELECT
    s.run_id, s.experiment, s.execution, s.config, s.workload, s.load, s.source, s.status, s.overloaded, s.requests,
    c.good_requests,  -- Requests that were ok and within both limits.
    c.attainment AS slo_attainment,  -- good_requests / requests.
    c.good_requests / s.duration_s AS good_request_s,  -- Good requests a second.
    c.good_tokens / s.duration_s AS good_output_tok_s  -- Their output tokens a second.
FROM run_summary AS s
JOIN (
    SELECT
        run_id,
        avg(good::INTEGER) AS attainment,
        count(*) FILTER (good) AS good_requests,
        coalesce(sum(output_tokens) FILTER (good), 0) AS good_tokens
    FROM (
        SELECT
            run_id,
            output_tokens,
            status = 'ok' AND coalesce(q.ttft_ms <= ttft_ms, true) AND coalesce(q.tpot_ms <= tpot_ms, true) AS good
        FROM requests AS q
    )
    GROUP BY run_id
) AS c USING (run_id)
