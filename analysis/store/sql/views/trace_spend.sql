-- A row is one tenant's logged traffic and spend on one model and day, in the latest version of a trace. Cancelled requests count too.
SELECT
    trace,
    (arrived_at AT TIME ZONE 'UTC')::DATE AS day,  -- The day of arrival, UTC; null if the log has no dates.
    tenant,
    model,
    count(*) AS requests,  -- Its requests of any outcome.
    sum(prompt_tokens)::BIGINT AS prompt_tokens,  -- Their prompt tokens.
    sum(output_tokens)::BIGINT AS output_tokens,  -- Their output tokens.
    sum(logged_usd) AS logged_usd,  -- What the log says that they cost, $; null if it does not say.
    count(logged_usd) AS priced_requests  -- The requests for which it says so.
FROM trace_demand
GROUP BY ALL
