-- A row is one class of a run's SLO that has requests. The run keeps its SLO only if every class does.
WITH counted AS (
    SELECT run_id, slo_class, slo_target, count(*) AS requests, avg(within_slo::INTEGER) AS share
    FROM request_slo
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
    c.slo_class,
    c.requests,  -- Its requests, failed ones included.
    CASE WHEN s.slo_attainment IS NOT NULL THEN c.share END
        AS slo_attainment,  -- The share of them that were ok and met its limits; null if the run broke off.
    c.slo_target,
    CASE WHEN s.slo_attainment IS NOT NULL THEN reaches_target(c.share, c.slo_target) END
        AS keeps_target  -- Whether slo_attainment reaches slo_target.
FROM counted AS c
JOIN run_summary AS s USING (run_id)
