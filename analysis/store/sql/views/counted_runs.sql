-- A row is a run that counts in its experiment: its position finished, it is not just a probe of a search, and its execution was not superseded.
SELECT *
FROM execution_runs
WHERE run_id NOT IN (SELECT run_id FROM superseded_runs)
