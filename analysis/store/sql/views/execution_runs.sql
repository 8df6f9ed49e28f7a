-- A row is a run behind its execution's figures, even if that was superseded: its position finished, and it is not just a probe of a search.
WITH latest AS (
    -- A resume tries a failed start again, and only the last try counts.
    FROM parts.positions
    QUALIFY row_number() OVER (PARTITION BY experiment, execution, position ORDER BY started DESC, run_ids DESC) = 1
), done AS (
    SELECT unnest(run_ids) AS run_id FROM latest
)
SELECT
    run_id,
    experiment,
    execution,
    config,
    position
FROM parts.run_starts
WHERE run_id IN (SELECT run_id FROM done) AND (role = 'measure' OR run_id IN (SELECT run_id FROM parts.capacities))
