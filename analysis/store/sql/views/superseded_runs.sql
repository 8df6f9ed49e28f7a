-- A row is a run that no longer counts, because its experiment was run again on the same period.
SELECT r.run_id, experiment, execution, e.superseded_by
FROM parts.run_starts AS r
JOIN experiments AS e USING (experiment, execution)
WHERE e.superseded_by IS NOT NULL
