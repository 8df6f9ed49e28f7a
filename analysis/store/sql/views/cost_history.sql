-- A row is a run's cost on one basis, even if its execution was superseded. Never add or average rows of different bases.
WITH seconds AS (
    SELECT run_id, 'window' AS cost_basis, duration_s AS seconds FROM parts.run_ends
    UNION ALL
    SELECT run_id, 'billed', setup_s + greatest(duration_s, epoch(ended_at) - epoch(started_at))
    FROM runs JOIN (SELECT run_id, duration_s FROM parts.run_ends) USING (run_id)
    WHERE source <> 'simulated' AND status <> 'interrupted'
    UNION ALL
    SELECT run_id, 'capacity', offered_s FROM parts.capacities
), priced AS (
    SELECT s.* EXCLUDE (cost_basis), seconds.cost_basis, seconds, usd_for(s.price_per_hour, seconds) AS usd,
        CASE WHEN s.status = 'complete' THEN usd_for(s.price_per_hour, seconds) END AS for_tokens
    FROM run_summary AS s JOIN seconds USING (run_id)
    WHERE seconds IS NOT NULL
)
SELECT
    run_id,
    experiment,
    execution,
    config,
    workload,
    load,
    source,
    status,
    cost_basis,  -- window: first arrival to last token. billed: start-up and warm-up too. capacity: the highest speed-up that meets the SLO.
    price_per_hour,
    seconds,  -- The time that is paid for on this basis.
    usd,  -- price_per_hour * seconds / 3600; null with no price.
    prompt_tokens,
    output_tokens,
    per_million(for_tokens, output_tokens) AS usd_per_m_output,  -- The whole of usd per million output tokens; null unless the run is complete.
    input_share,
    per_million(for_tokens * input_share, prompt_tokens)
        AS split_usd_per_m_input,  -- The input_share of usd, per million prompt tokens.
    per_million(for_tokens * (1 - input_share), output_tokens)
        AS split_usd_per_m_output  -- The rest of usd, per million output tokens. The two parts sum to usd.
FROM priced
