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
    requests,
    prompt_tokens,
    output_tokens,
    hash_block_size,
    skipped,
    warnings
FROM parts.traces
QUALIFY version = max(version) OVER (PARTITION BY trace)
