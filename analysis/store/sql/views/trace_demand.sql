-- A row is a logged request of any outcome, in the latest version of its trace. A count that was not logged is null.
SELECT
    * EXCLUDE (outcome),
    coalesce(outcome, 'served') AS outcome -- served, cancelled, rejected (turned away for overload) or no_usage
FROM trace_rows(true)
