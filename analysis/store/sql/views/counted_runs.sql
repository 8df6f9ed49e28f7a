-- A row is a run that counts in its experiment: its position was seen through, and it is no mere probe of a search.
WITH done AS (
    SELECT unnest(run_ids) AS run_id FROM parts.positions
)
SELECT
    run_id,
    experiment,
    execution,
    config,
    position
FROM parts.run_starts
WHERE run_id IN (SELECT run_id FROM done) AND (role = 'measure' OR run_id IN (SELECT run_id FROM parts.capacities))
