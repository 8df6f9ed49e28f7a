-- A row is a request in a run that has an SLO, judged by the limits of its class.
WITH classes AS (
    SELECT run_id, unnest(listed) AS c, generate_subscripts(listed, 1) AS number
    FROM (
        SELECT run_id, coalesce(slo_classes, [{
            name: 'default', tenant: NULL, min_prompt_tokens: NULL, max_prompt_tokens: NULL, ttft_ms: slo_ttft_ms,
            tpot_ms: slo_tpot_ms, e2e_ms: slo_e2e_ms, worst_gap_ms: slo_worst_gap_ms, attainment: slo_target, priority: NULL
        }]) AS listed
        FROM parts.run_starts
        WHERE slo_target IS NOT NULL
    )
)
SELECT
    q.run_id,
    q.request_id,
    q.tenant,
    c.name AS slo_class,  -- The first class that takes the request; default for the rest, and in an SLO without classes.
    c.attainment AS slo_target,  -- The attainment that its class must keep, 0 to 1.
    within_limits(q.status, q.ttft_ms, q.tpot_ms, c.ttft_ms, c.tpot_ms)
        AND within_limits(q.status, q.e2e_ms, q.worst_gap_ms, c.e2e_ms, c.worst_gap_ms)
        AS within_slo  -- Whether it was ok and within every limit of its class.
FROM requests AS q
JOIN classes USING (run_id)
WHERE (c.tenant IS NULL OR list_contains(c.tenant, q.tenant))
    AND coalesce(q.prompt_tokens, 0) BETWEEN coalesce(c.min_prompt_tokens, 0) AND coalesce(c.max_prompt_tokens, 2147483647)
QUALIFY number = min(number) OVER (PARTITION BY q.run_id, q.request_id)
