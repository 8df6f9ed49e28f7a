-- A row is the prefix cache's hit rate at one size, from the latest `tracefit cache` of those requests.
SELECT *
FROM parts.cache_curves
QUALIFY computed_at = max(computed_at) OVER (PARTITION BY trace, trace_version, workload)
