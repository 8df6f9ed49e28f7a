-- One preemption.
CREATE TABLE preemptions (
    run_id VARCHAR,
    request_id BIGINT,
    t_us BIGINT,
    stall_us BIGINT,
    tokens_at_risk BIGINT,
    recomputed_tokens BIGINT,
    basis VARCHAR
)
