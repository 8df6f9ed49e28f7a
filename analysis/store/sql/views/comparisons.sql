-- A row is a config against the baseline on one metric, by one method, in the latest execution of an experiment.
SELECT *
FROM comparison_history
WHERE (experiment, execution) IN (SELECT (experiment, max(execution)) FROM parts.experiments GROUP BY experiment)
