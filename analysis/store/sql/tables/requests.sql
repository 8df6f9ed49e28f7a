-- A request and its tokens. Times are microseconds from the run's first arrival.
CREATE TABLE requests (
    run_id VARCHAR,  -- The run.
    request_id BIGINT,  -- The request's id in the trace.
    tenant VARCHAR,  -- The tenant, from the trace.
    status VARCHAR,  -- ok, or the reason for the failure.
    prompt_tokens INTEGER,  -- Prompt tokens sent.
    output_tokens INTEGER,  -- Output tokens that came.
    cached_tokens INTEGER,  -- Prompt tokens found in the prefix cache, where the server says.
    replica INTEGER,  -- The replica that served it, from 0.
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
    gap_low UTINYINT[],
    ended_us BIGINT,  -- When the client saw a failed request end.
    offloaded_tokens INTEGER,  -- The cached tokens that were loaded from the CPU; only a simulation knows them.
    first_tokens INTEGER  -- The tokens of the reply's first chunk.
)
