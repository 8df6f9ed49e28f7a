-- A row is a tenant's part of a run's cost on one basis: its tokens at the split prices, a cached one counting a tenth. The parts sum to the bill, unless a tenant was erased. Superseded runs have no rows.
WITH used AS (
    SELECT
        run_id,
        tenant,
        count(*) AS requests,
        sum(prompt_tokens)::BIGINT AS prompt_tokens,
        sum(output_tokens)::BIGINT AS output_tokens,
        sum(cached_tokens)::BIGINT AS cached_tokens,
        sum(prompt_tokens - 0.9::DOUBLE * least(coalesce(cached_tokens, 0), prompt_tokens)) AS weight
    FROM parts.requests
    WHERE status = 'ok'
    GROUP BY ALL
), shared AS (
    SELECT used.*, weight / nullif(coalesce(prompt_weight, sum(weight) OVER (PARTITION BY run_id)), 0) AS prompt_share
    FROM used LEFT JOIN parts.run_ends USING (run_id)
)
SELECT
    c.run_id,
    c.experiment,
    c.execution,
    c.config,
    c.source,
    c.cost_basis,
    u.tenant,  -- The tenant; null for requests that have none.
    u.requests,  -- Its ok requests.
    u.prompt_tokens,  -- Their prompt tokens.
    u.output_tokens,  -- Their output tokens.
    (coalesce(u.prompt_share, 0) * c.prompt_tokens * c.split_usd_per_m_input + u.output_tokens * c.split_usd_per_m_output) / 1e6
        AS usd,  -- Its output at split_usd_per_m_output, plus its share of the prompts' cost, in which a cached token counts a tenth, $; null unless the run is complete.
    c.status,
    u.cached_tokens  -- Its prompt tokens that hit the prefix cache; null where the server does not say.
FROM cost_history AS c
JOIN shared AS u USING (run_id)
WHERE c.run_id NOT IN (SELECT run_id FROM superseded_runs)
