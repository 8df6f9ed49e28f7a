-- A row is a version of a trace. It is written after the version's requests, and so commits them.
CREATE TABLE traces (
    trace VARCHAR, -- the trace's name
    version INTEGER, -- from 1; appending or replacing makes the next
    batch BIGINT, -- marks this version's rows in parts.trace_requests
    shared_requests BIGINT, -- leading requests that are those of the version before, and not stored again
    digest VARCHAR, -- equal for equal content
    stored_at TIMESTAMPTZ, -- when this version was stored
    format VARCHAR, -- of the logs that this version added; synthetic; or deleted, for a version that is kept only for the runs that used it
    sources VARCHAR[], -- the logs that this version added
    clock VARCHAR, -- dates, own (times without a date) or none (lengths only)
    first_us BIGINT,
    span_s DOUBLE, -- last arrival minus first, seconds
    requests BIGINT, -- usable requests
    prompt_tokens BIGINT, -- their sum, cached tokens included
    output_tokens BIGINT, -- their sum, reasoning included
    hash_block_size INTEGER, -- prompt tokens that one prefix hash covers
    skipped VARCHAR, -- JSON: records of the added logs that were left out, by reason
    warnings VARCHAR[], -- what may mislead in this traffic
    diagnostics STRUCT(code VARCHAR, severity VARCHAR, message VARCHAR, remedy VARCHAR, "values" VARCHAR)[],
    appended BOOLEAN, -- whether it adds to the version before, and does not replace it
    unserved BIGINT DEFAULT 0, -- further requests that were cancelled, rejected or logged with no usage; see trace_demand
    models VARCHAR, -- JSON: the usable requests of each model that the log names
    first_new_id BIGINT,
    replaced_us BIGINT[][]
);
