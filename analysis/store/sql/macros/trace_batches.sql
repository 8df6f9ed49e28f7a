-- For each version of a trace, or only the latest, the batches that hold its requests, each up to an id.
CREATE MACRO trace_batches(latest) AS TABLE
SELECT seen.trace, seen.version, seen.clock, seen.first_us, stored.batch,
    coalesce(min(stored.shared_requests) OVER (
        PARTITION BY seen.trace, seen.version ORDER BY stored.version DESC
        ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
    ), seen.requests) AS until_id
FROM (
    FROM parts.traces WHERE NOT latest OR format <> 'deleted'
    QUALIFY NOT latest OR version = max(version) OVER (PARTITION BY trace)
) AS seen
JOIN parts.traces AS stored ON stored.trace = seen.trace AND stored.version <= seen.version
QUALIFY until_id > stored.shared_requests;
