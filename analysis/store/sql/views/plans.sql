-- A row is one answer of `tracefit plan`. All of its figures are simulated.
SELECT
    *,
    'simulated' AS source  -- Always simulated.
FROM parts.plans
