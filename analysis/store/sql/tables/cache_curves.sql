-- A row is one cache size, for all chosen requests or for one tenant's, in one run of `tracefit cache`.
CREATE TABLE cache_curves (
    trace VARCHAR,  -- The trace's name.
    trace_version INTEGER,  -- Its version.
    workload VARCHAR,  -- Which requests were chosen, such as all or tenant=search.
    computed_at TIMESTAMPTZ,  -- When the curve was computed.
    basis VARCHAR,  -- What showed the reuse: hashes, sessions, cached_tokens or prefix_reuse. Only hashes need no assumption.
    tenant VARCHAR,  -- Null for all requests. A tenant's requests share the cache with the others'.
    prompt_tokens BIGINT,  -- The prompt tokens of those requests.
    ceiling DOUBLE,  -- The hit rate of an endless cache.
    cache_tokens BIGINT,  -- The size of one LRU cache that every request goes through.
    hit_rate DOUBLE  -- The share of prompt tokens that it serves.
)
