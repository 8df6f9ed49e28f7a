-- A row is one execution of an experiment.
WITH done AS (
    SELECT experiment, execution, count(DISTINCT position) AS positions_done FROM parts.positions GROUP BY ALL
)
SELECT
    e.experiment,  -- The experiment's name.
    e.execution,  -- 1 the first time that this name ran, 2 the next; a resume keeps it.
    min(e.started_at) AS started_at,  -- When it first began.
    arg_max(e.configs, e.started_at) AS configs,  -- Its configs; the first is the baseline.
    arg_max(e.varied, e.started_at) AS varied,  -- What they differ in, such as max_num_seqs or gpu.
    arg_max(e.positions, e.started_at) AS positions,  -- The positions that it has in all.
    coalesce(max(d.positions_done), 0) AS positions_done,  -- Those that were seen through.
    arg_max(e.flow_run_id, e.started_at) AS flow_run_id  -- The Prefect flow run that last worked on it.
FROM parts.experiments AS e
LEFT JOIN done AS d USING (experiment, execution)
GROUP BY e.experiment, e.execution
