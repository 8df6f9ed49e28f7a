-- A row is a logged request in one version of a trace. Join runs on trace and version = trace_version.
SELECT * FROM trace_rows(false)
