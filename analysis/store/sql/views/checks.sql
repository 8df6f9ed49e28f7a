-- A row is one metric of one `tracefit check`, against the history of the same endpoint, requests and load.
SELECT
    r.run_id,
    r.started_at,
    r.endpoint,
    r.model,
    r.trace,
    r.workload,
    r.load,
    r.source,
    c.* EXCLUDE (run_id)
FROM parts.checks AS c
JOIN runs AS r USING (run_id)
