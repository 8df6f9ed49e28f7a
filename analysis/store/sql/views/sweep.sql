-- A row is a point on a curve of throughput against latency. A curve is one config over its loads or, with one load, all configs.
WITH curves AS (
    SELECT *, CASE WHEN count(*) OVER (PARTITION BY experiment, execution, workload, config) > 1 THEN config ELSE 'all configs' END AS curve
    FROM cells
), scaled AS (
    SELECT
        *,
        (output_tok_s - min(output_tok_s) OVER along) / nullif(max(output_tok_s) OVER along - min(output_tok_s) OVER along, 0)
        - (tpot_p50_ms - min(tpot_p50_ms) OVER along) / nullif(max(tpot_p50_ms) OVER along - min(tpot_p50_ms) OVER along, 0) AS gain,
        count(*) OVER along AS points
    FROM curves
    WINDOW along AS (PARTITION BY experiment, execution, workload, curve, broken_runs > 0)
)
SELECT
    * EXCLUDE (curve, gain, points),
    curve,  -- The curve that the point lies on.
    points >= 3 AND broken_runs = 0 AND coalesce(gain > 0, false)
        AND row_number() OVER (PARTITION BY experiment, execution, workload, curve ORDER BY broken_runs, gain DESC NULLS LAST, first_position) = 1
        AS is_knee,  -- The point that leads most in throughput over median TPOT, both scaled 0 to 1 along the curve. Points with broken runs are left out.
    coalesce(meets_slo, false) AND row_number() OVER (
        PARTITION BY experiment, execution, workload
        ORDER BY meets_slo DESC, usd_per_m_output NULLS LAST, output_tok_s DESC, first_position
    ) = 1 AS is_best  -- The cheapest point of its workload that meets the SLO; with no price, the fastest.
FROM scaled
ORDER BY experiment, execution, workload, first_position, concurrency, speed, gate
