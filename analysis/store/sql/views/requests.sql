-- A row is a request in a run. Warm-up and lead-in requests have none.
WITH victims AS (
    SELECT run_id, request_id, count(*) AS times FROM parts.preemptions GROUP BY ALL
), counted AS (
    SELECT run_id FROM parts.run_ends WHERE preemptions IS NOT NULL
)
SELECT
    q.* EXCLUDE (
        arrival_us, sent_us, late_us, late_tokens, first_us, last_us, worst_gap_us, merged_tokens, steady_us,
        gap_high, gap_low, ended_us, first_tokens
    ),
    q.arrival_us / 1000 AS arrival_ms,  -- When it arrived, ms from the run's first arrival.
    (q.sent_us - q.arrival_us) / 1000 AS wait_ms,  -- From arrival to send, ms: a gate, a cap or the client's lateness.
    q.late_us / 1000 AS late_ms,  -- The part of wait_ms that was the client's own lateness, ms.
    (q.first_us - q.arrival_us) / 1000 AS ttft_ms,  -- From arrival to the first token, ms.
    (q.last_us - q.first_us) / nullif(q.output_tokens - coalesce(q.first_tokens, 1), 0) / 1000
        AS tpot_ms,  -- (last token - first) / the tokens after the first chunk, ms; null for a reply of one chunk.
    q.worst_gap_us / 1000 AS worst_gap_ms,  -- The longest gap between two of its tokens, ms.
    (q.last_us - q.arrival_us) / 1000 AS e2e_ms,  -- From arrival to the last token, ms.
    CASE WHEN counted.run_id IS NOT NULL THEN coalesce(v.times, 0) END
        AS preemptions  -- Times it was preempted: exact if simulated, else inferred; null with no counter.
FROM parts.requests AS q
LEFT JOIN victims AS v ON v.run_id = q.run_id AND v.request_id = q.request_id
LEFT JOIN counted ON counted.run_id = q.run_id
