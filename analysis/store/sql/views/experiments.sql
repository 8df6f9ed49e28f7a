-- A row is one execution of an experiment.
WITH done AS (
    SELECT experiment, execution, count(DISTINCT position) AS positions_done FROM parts.positions GROUP BY ALL
), broken AS (
    SELECT experiment, execution, true AS is_broken
    FROM execution_runs JOIN parts.run_ends USING (run_id) WHERE status <> 'complete' GROUP BY ALL
), executions AS (
    SELECT
        experiment, execution, min(started_at) AS first_started_at, arg_max(configs, started_at) AS configs,
        arg_max(varied, started_at) AS varied, arg_max(positions, started_at) AS positions,
        arg_max(flow_run_id, started_at) AS flow_run_id, max(trace_source) AS trace_source,
        max(period_since) AS period_since, max(period_until) AS period_until
    FROM parts.experiments GROUP BY experiment, execution
)
SELECT
    experiment,  -- The experiment's name.
    execution,  -- 1 the first time that this name ran, 2 the next; a resume keeps it.
    first_started_at AS started_at,  -- When it first began.
    configs,  -- Its configs; the first is the baseline.
    varied,  -- What they differ in, such as max_num_seqs or gpu.
    positions,  -- The positions that it has in all.
    coalesce(d.positions_done, 0) AS positions_done,  -- The positions that finished.
    flow_run_id,  -- The Prefect flow run that last worked on it.
    period_since,  -- The time that its `since` stood for; null without one.
    period_until,  -- The time at which its period ends; null if it is open.
    CASE WHEN period_since IS NOT NULL THEN nullif(first_value(execution) OVER (
        PARTITION BY experiment, trace_source, period_since, period_until
        ORDER BY coalesce(d.positions_done >= positions, false) DESC, is_broken IS NULL DESC, first_started_at DESC
    ), execution) END
        AS superseded_by  -- The execution of the same period that counts in its place: the latest that ran to its end, by preference with no broken run. Null if this one counts.
FROM executions
LEFT JOIN done AS d USING (experiment, execution)
LEFT JOIN broken USING (experiment, execution)
