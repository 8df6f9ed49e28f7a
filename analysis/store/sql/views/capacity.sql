-- A row is one config's capacity at its SLO on one workload, over all of its positions. Low and high span every position's search bracket.
WITH searches AS (
    SELECT c.*, r.source, r.gpu, r.gpu_count, r.price_per_hour, e.requests, e.output_tokens,
        k.usd_per_m_output, k.split_usd_per_m_input, k.split_usd_per_m_output
    FROM parts.capacities AS c
    JOIN runs AS r ON r.run_id = c.failed_run_id
    LEFT JOIN parts.run_ends AS e ON e.run_id = c.run_id
    LEFT JOIN cost_history AS k ON k.run_id = c.run_id AND k.cost_basis = 'capacity'
    WHERE c.failed_run_id IN (SELECT unnest(run_ids) FROM parts.positions)
)
SELECT
    experiment,
    execution,
    config,
    workload,
    source,
    gpu,
    gpu_count,
    count(*) AS positions,  -- Searches behind the row.
    geomean(speed) AS speed,  -- The highest speed-up that met the SLO; null if none did.
    min(coalesce(speed, 0)) AS speed_low,  -- The lowest such speed-up of any position.
    max(failed_speed) AS speed_high,  -- The highest of the positions' first speed-ups that missed.
    geomean(requests / offered_s) AS request_s,  -- Requests a second at capacity.
    geomean(output_tokens / offered_s) AS output_tok_s,  -- Output tokens a second at capacity.
    avg(price_per_hour) AS price_per_hour,
    geomean(usd_per_m_output) AS usd_per_m_output,  -- The cost at capacity: all of the price per million output tokens.
    min(usd_per_m_output * speed / failed_speed) AS usd_per_m_output_low,  -- The same at speed_high.
    max(usd_per_m_output) AS usd_per_m_output_high,  -- The same at speed_low.
    avg(split_usd_per_m_input) AS split_usd_per_m_input,
    avg(split_usd_per_m_output) AS split_usd_per_m_output,
    max(note) AS note  -- Why a search ended without finding the SLO's edge.
FROM searches
GROUP BY experiment, execution, config, workload, source, gpu, gpu_count
ORDER BY experiment, execution, workload, min(position)
