-- A row is a logged request, in the latest version of its trace.
SELECT *
FROM trace_version_requests
SEMI JOIN (SELECT trace, max(version) AS version FROM parts.traces GROUP BY trace) USING (trace, version)
