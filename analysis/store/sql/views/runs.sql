-- A row is one config under one load, once.
WITH beating AS (
    SELECT regexp_extract(file, '([^/]+)\.\d+\.beat$', 1) AS run_id
    FROM parts.heartbeats
    WHERE try_cast(regexp_extract(file, '(\d+)\.beat$', 1) AS BIGINT) > epoch_ms(now()) / 1000 - 60
)
SELECT
    s.* EXCLUDE (clock, warnings, diagnostics),
    e.ended_at,
    coalesce(
        e.status, CASE WHEN s.run_id IN (SELECT run_id FROM beating) THEN 'running' ELSE 'interrupted' END
    ) AS status,  -- running, complete, invalid (over a tenth of requests failed, or the server had other traffic), failed or interrupted.
    coalesce(e.clock, s.clock) AS clock,
    coalesce(e.warnings, s.warnings) AS warnings
FROM parts.run_starts AS s
LEFT JOIN parts.run_ends AS e USING (run_id)
