-- A row is a config against the baseline on one metric, by one method, in any execution of an experiment.
SELECT
    experiment,  -- The experiment's name.
    execution,  -- Which execution of it, from 1.
    config,  -- The config that is compared.
    baseline,  -- The config that it is compared with.
    workload,  -- Which requests both ran.
    load,  -- How they were offered, or capacity for each config's own highest speed-up.
    source,  -- measured, emulated or simulated.
    metric,  -- A column of run_summary.
    deciding,  -- Whether this metric and method give the experiment's verdict.
    method,  -- drift_regression or phase_contrast.
    baseline_value,  -- The geometric mean of the baseline's positions as they were measured, drift included, in the metric's unit.
    value,  -- The same for the config.
    change_pct,  -- The config against the baseline once drift is removed, percent. So it differs from value / baseline_value, which is raw_change_pct.
    low_pct,  -- The low end of the 95% interval, corrected for the number of comparisons; null with no interval.
    high_pct,  -- Its high end.
    verdict,  -- better, worse or inconclusive.
    more_rounds,  -- After an inconclusive verdict, the further rounds that would settle it; null if 100 would not.
    decision_eligible,  -- Whether there is no reason not to act on the row.
    reasons,  -- Each such reason, with its remedy.
    reason_codes,  -- The code of each; null in rows from before there were codes.
    100 * (value / baseline_value - 1) AS raw_change_pct,  -- value against baseline_value, with nothing removed, percent.
    baseline_value * (1 + change_pct / 100) AS adjusted_value  -- The config's value had it run when and where the baseline did: baseline_value changed by change_pct.
FROM parts.comparisons
QUALIFY computed_at = max(computed_at) OVER (PARTITION BY experiment, execution)
