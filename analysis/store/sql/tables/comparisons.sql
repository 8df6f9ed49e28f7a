-- A config against the baseline, on one metric, by one method.
CREATE TABLE comparisons (
    experiment VARCHAR,
    execution INTEGER,
    computed_at TIMESTAMPTZ,
    config VARCHAR,
    baseline VARCHAR,
    workload VARCHAR,
    load VARCHAR,
    source VARCHAR,
    metric VARCHAR,
    deciding BOOLEAN,
    method VARCHAR,
    baseline_value DOUBLE,
    value DOUBLE,
    change_pct DOUBLE,
    low_pct DOUBLE,
    high_pct DOUBLE,
    verdict VARCHAR,
    more_rounds INTEGER,
    decision_eligible BOOLEAN,
    reasons VARCHAR[],
    reason_codes VARCHAR[]
)
