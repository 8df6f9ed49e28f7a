-- A row is a sample of the server. A column is null where the server does not report it.
SELECT
    run_id,
    t_us / 1000 AS t_ms,  -- When it was taken, ms from the run's first arrival.
    * EXCLUDE (run_id, t_us)
FROM parts.server_metrics
