-- A row is a logged request that was served and has its token counts, in the latest version of its trace.
SELECT * EXCLUDE (outcome) FROM trace_rows(true) WHERE outcome IS NULL
