-- A row is one thing to know about a run before you rely on its figures.
WITH recorded AS (
    SELECT run_id, unnest(CASE WHEN e.run_id IS NULL THEN s.diagnostics ELSE e.diagnostics END) AS found
    FROM parts.run_starts AS s
    LEFT JOIN parts.run_ends AS e USING (run_id)
)
SELECT run_id, found.* FROM recorded
UNION ALL BY NAME
SELECT DISTINCT * FROM parts.diagnostics
