-- A row is an output token. t_ms and merged cost more than gap_ms, so filter on run_id when you use them.
WITH unpacked AS (
    SELECT
        run_id,
        request_id,
        first_us,
        unnest(range(len(gap_low))) AS token_index,
        unnest(gap_high)::BIGINT * 256 + unnest(gap_low) AS gap_us
    FROM parts.requests
)
SELECT
    run_id,  -- The run.
    request_id,  -- The request's id in the trace.
    token_index,  -- The token's place in the reply, from 0.
    (first_us + sum(gap_us) OVER reply)::BIGINT / 1000 AS t_ms,  -- When it came, ms from the run's first arrival.
    CASE WHEN token_index > 0 THEN gap_us / 1000 END AS gap_ms,  -- Since the previous token, ms; null for the first.
    (token_index > 0 AND gap_us = 0) OR coalesce(lead(gap_us) OVER reply = 0, false)
        AS merged  -- Whether it came in one event or read with others, whose time it shares.
FROM unpacked
WINDOW reply AS (PARTITION BY run_id, request_id ORDER BY token_index ROWS UNBOUNDED PRECEDING)
