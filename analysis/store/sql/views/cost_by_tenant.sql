-- A row is a tenant's part of a run's cost on one basis: its tokens at the split prices. The parts sum to the bill.
WITH used AS (
    SELECT
        run_id,
        tenant,
        count(*) AS requests,
        sum(prompt_tokens)::BIGINT AS prompt_tokens,
        sum(output_tokens)::BIGINT AS output_tokens
    FROM parts.requests
    WHERE status = 'ok'
    GROUP BY ALL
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
    (u.prompt_tokens * c.split_usd_per_m_input + u.output_tokens * c.split_usd_per_m_output) / 1e6
        AS usd,  -- Its tokens at split_usd_per_m_input and split_usd_per_m_output, $; null unless the run is complete.
    c.status
FROM cost AS c
JOIN used AS u USING (run_id)
