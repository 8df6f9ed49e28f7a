-- A row is the share of prompt tokens that come again within one length of time, from the latest `tracefit cache` of those requests.
SELECT *
FROM parts.cache_reuses
QUALIFY computed_at = max(computed_at) OVER (PARTITION BY trace, trace_version, workload)
