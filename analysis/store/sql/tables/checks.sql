-- One metric of one check.
CREATE TABLE checks (
    run_id VARCHAR,
    metric VARCHAR,  -- A column of run_summary.
    value DOUBLE,  -- The run's figure.
    usual DOUBLE,  -- The geometric mean of the history; null with too little of it.
    change_pct DOUBLE,  -- The value against usual, percent.
    limit_pct DOUBLE,  -- The change at which the check fails, from the history's own noise, percent.
    history INTEGER,  -- Earlier runs that it was judged against.
    verdict VARCHAR  -- ok, regression, learning (too little history), doubtful (a late client, or other traffic) or reset.
)
