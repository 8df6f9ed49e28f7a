-- A row is a logged request in one version of a trace. Join runs on trace and version = trace_version.
SELECT
    b.trace,
    b.version, -- the trace's version, from 1
    r.request_id,
    (r.t_us - b.first_us)::DOUBLE / 1e6 AS arrival_s, -- seconds from the first request; null if the log has no times
    CASE WHEN b.clock = 'dates' THEN to_timestamp(r.t_us::DOUBLE / 1e6) END AS arrived_at, -- UTC; null if the log has no dates
    r.prompt_tokens,
    r.output_tokens,
    r.tenant,
    r.model,
    r.session,
    r.hash_ids,
    r.log_id,
    r.cached_tokens,
    r.logged_ttft_ms,
    r.logged_e2e_ms,
    r.think_s
FROM parts.trace_requests AS r
JOIN trace_batches() AS b ON r.trace = b.trace AND r.batch = b.batch AND r.request_id < b.until_id
