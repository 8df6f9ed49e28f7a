-- A row is one preemption. A run has as many rows as its server counted.
SELECT
    p.run_id,
    r.experiment,
    r.execution,
    r.config,
    r.source,
    p.request_id,  -- The victim; null when unattributed.
    p.t_us / 1000 AS t_ms,  -- When, ms from the run's first arrival: if inferred, the victim's last token before it; if unattributed, the sample that counted it.
    p.stall_us / 1000 * (row_number() OVER (PARTITION BY p.run_id, p.request_id, p.tokens_at_risk ORDER BY p.t_us) = 1)::INTEGER
        AS stall_ms,  -- The victim's wait for its next token, ms; 0 for a further preemption within the same wait.
    p.tokens_at_risk,  -- Its prompt and output so far, which are computed again unless still cached.
    p.recomputed_tokens,  -- Tokens that were computed again; only a simulation knows them.
    p.basis,  -- exact (simulated), inferred (from token times) or unattributed (seen only by the counter).
    p.basis = 'inferred' AS inferred,  -- Whether the victim was inferred from token times.
    r.status
FROM parts.preemptions AS p
JOIN runs AS r USING (run_id)
