-- A row is a served request in one version of a trace. Join runs on trace and version = trace_version.
SELECT * EXCLUDE (outcome) FROM trace_rows(false) WHERE outcome IS NULL
