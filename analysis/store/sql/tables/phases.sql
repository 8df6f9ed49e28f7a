-- What the time of a request that succeeded went to, in microseconds. Its own prefill is what these leave.
CREATE TABLE phases (
    run_id VARCHAR,
    request_id BIGINT,
    sequence_slots_us BIGINT,  -- This and the next two are null where the server's queue was not sampled.
    kv_cache_us BIGINT,
    token_budget_us BIGINT,
    other_prefills_us BIGINT,
    decode_us BIGINT,
    preempted_us BIGINT
)
