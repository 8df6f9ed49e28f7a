-- A row is one answer of `tracefit plan`. All of its figures are simulated.
SELECT
    -- A plan of format 1 has no speed: its growth compressed time.
    * EXCLUDE (diagnostics)
    REPLACE (CASE WHEN speed IS NULL THEN 1 ELSE growth END AS growth, coalesce(speed, growth) AS speed),
    'simulated' AS source  -- Always simulated.
FROM parts.plans
