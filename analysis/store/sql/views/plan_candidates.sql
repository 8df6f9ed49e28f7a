-- A row is one deployment that a plan considered. All of its figures are simulated.
SELECT
    p.plan_id,
    p.trace,
    p.model,
    p.growth,
    p.source,
    c.* EXCLUDE (plan_id, sizing, reuse_key)
FROM parts.plan_candidates AS c
JOIN plans AS p USING (plan_id)
ORDER BY p.plan_id, c.position
