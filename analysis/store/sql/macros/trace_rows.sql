-- The requests of every version of every trace, or only of the latest, whatever their outcome.
CREATE MACRO trace_rows(latest) AS TABLE
SELECT
    b.trace,
    b.version, -- the trace's version, from 1
    coalesce(r.stable_id, r.request_id) AS request_id, -- never given to another request of the trace; from 0 in arrival order, until late logs are appended
    (r.t_us - b.first_us)::DOUBLE / 1e6 AS arrival_s, -- seconds from the first usable request; null if the log has no times
    CASE WHEN b.clock = 'dates' THEN to_timestamp(r.t_us::DOUBLE / 1e6) END AS arrived_at, -- UTC; null if the log has no dates
    r.* EXCLUDE (trace, version, batch, request_id, t_us, jitter_us, lineage, stable_id)
FROM parts.trace_requests AS r
JOIN trace_batches(latest) AS b ON r.trace = b.trace AND r.batch = b.batch AND r.request_id < b.until_id;
