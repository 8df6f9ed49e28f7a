-- A request and its tokens. Times are microseconds from the run's first arrival.
CREATE TABLE requests (
    run_id VARCHAR,
    request_id BIGINT,
    tenant VARCHAR,
    status VARCHAR,
    prompt_tokens INTEGER,
    output_tokens INTEGER,
    cached_tokens INTEGER,
    replica INTEGER,
    arrival_us BIGINT,
    sent_us BIGINT,
    late_us BIGINT,
    late_tokens INTEGER,
    first_us BIGINT,
    last_us BIGINT,
    worst_gap_us BIGINT,
    merged_tokens INTEGER,
    steady_us BIGINT,  -- How long the reply would have streamed at the lower quartile of its gaps.
    gap_high INTEGER[],  -- Each token's gap is gap_high * 256 + gap_low; the first token's is 0.
    gap_low UTINYINT[]
)
