-- A row is a run's cost on one basis. Never add or average rows of different bases. Of a superseded execution, only what was billed is left.
SELECT *
FROM cost_history
WHERE cost_basis = 'billed' OR run_id NOT IN (SELECT run_id FROM superseded_runs)
