-- A row is a logged request, in the latest version of its trace.
SELECT * FROM trace_rows(true)
