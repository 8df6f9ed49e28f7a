-- A row is a trace, in its latest version.
SELECT
    trace,
    version,
    stored_at,
    format,
    sources,
    clock,
    CASE WHEN clock = 'dates' THEN to_timestamp(first_us::DOUBLE / 1e6) END AS first_at, -- the first arrival, UTC
    span_s,
    requests - unserved AS requests, -- usable requests
    prompt_tokens,
    output_tokens,
    hash_block_size,
    skipped,
    warnings,
    unserved,
    models
FROM parts.traces
WHERE format <> 'deleted'
QUALIFY version = max(version) OVER (PARTITION BY trace)
