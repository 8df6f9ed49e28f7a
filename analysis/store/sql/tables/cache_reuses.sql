-- A row is one length of time, for all chosen requests or for one tenant's, in one run of `tracefit cache`.
CREATE TABLE cache_reuses (
    trace VARCHAR,  -- The trace's name.
    trace_version INTEGER,  -- Its version.
    workload VARCHAR,  -- Which requests were chosen, such as all or tenant=search.
    computed_at TIMESTAMPTZ,  -- When the row was computed.
    basis VARCHAR,  -- What showed the reuse, as in cache_curve.
    tenant VARCHAR,  -- Null for all requests.
    within_s BIGINT,  -- The time since a token was last sent, from arrival to arrival.
    hit_rate DOUBLE  -- The share of prompt tokens that were last sent at most that long before.
)
