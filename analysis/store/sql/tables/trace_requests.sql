-- A row is a request, as the version of a trace that first had it at this position stored it. Here
-- request_id is that position. The views show stable_id under that name, where a row has one.
CREATE TABLE trace_requests (
    trace VARCHAR, -- the trace's name
    version INTEGER,
    batch BIGINT,
    request_id BIGINT, -- never given to another request of the trace; from 0 in arrival order, until late logs are appended
    t_us BIGINT,
    jitter_us BIGINT,
    prompt_tokens INTEGER, -- the whole prompt, cached tokens included
    output_tokens INTEGER, -- everything generated, reasoning included
    tenant VARCHAR, -- who sent it, where the log says
    model VARCHAR, -- the model that the log names
    session VARCHAR, -- shared by the turns of a conversation
    hash_ids BIGINT[], -- one for each block of traces.hash_block_size prompt tokens; equal hashes are equal text
    log_id VARCHAR, -- the log's own request id
    cached_tokens INTEGER, -- prompt tokens that the logged server found in its prefix cache
    logged_ttft_ms DOUBLE, -- time to first token as logged, milliseconds
    logged_e2e_ms DOUBLE, -- time to last token as logged, milliseconds
    think_s DOUBLE, -- from the end of the session's previous reply to this request as logged, seconds
    lineage BIGINT[], -- hashes of the ids of its span and of the spans that it ran in
    outcome VARCHAR,
    stable_id BIGINT,
    logged_usd DOUBLE, -- what the log says that it cost, $
    logged_replicas INTEGER, -- the replicas that served its model when it arrived, as vLLM's metrics show them
    logged_kv_tokens INTEGER -- the tokens that its replica's KV cache holds, likewise
);
