-- One execution of an experiment file.
CREATE TABLE experiments (
    experiment VARCHAR,
    execution INTEGER,
    started_at TIMESTAMPTZ,
    digest VARCHAR,  -- A digest of what is measured; a resume must match it.
    flow_run_id VARCHAR,
    configs VARCHAR[],  -- The first is the baseline.
    metric VARCHAR,
    as_of TIMESTAMPTZ,  -- What since and until count back from. With the next three, it pins a resume's requests.
    trace_source VARCHAR,  -- The trace as the file names it.
    trace VARCHAR,
    trace_version INTEGER,
    positions INTEGER,
    varied VARCHAR[],  -- What the configs differ in on purpose, such as max_num_seqs or gpu.
    period_since TIMESTAMPTZ,
    period_until TIMESTAMPTZ
)
