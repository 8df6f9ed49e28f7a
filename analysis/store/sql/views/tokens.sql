-- A row is an output token. t_ms costs far more than gap_ms, so filter on run_id when you use it.
WITH packed AS (
    SELECT *, [gap_high[i]::BIGINT * 256 + gap_low[i] FOR i IN range(1, len(gap_low) + 1)] AS gaps
    FROM parts.requests
), summed AS (
    -- Running sums by doubling, within each row: a window would hold all of a run's tokens in memory.
    SELECT *, list_reduce(
        [gaps] || [[1::BIGINT << power] FOR power IN range(ceil(log2(greatest(len(gaps), 1)))::INTEGER)],
        lambda sums, reach: [
            CASE WHEN i > reach[1] THEN sums[i] + sums[i - reach[1]] ELSE sums[i] END FOR i IN range(1, len(sums) + 1)
        ]
    ) AS elapsed
    FROM packed
), unpacked AS (
    SELECT
        run_id, request_id, first_us, gaps, elapsed,
        unnest(range(len(gap_low))) AS token_index,
        unnest(gap_high)::BIGINT * 256 + unnest(gap_low) AS gap_us
    FROM summed
)
SELECT
    run_id,  -- The run.
    request_id,  -- The request's id in the trace.
    token_index,  -- The token's position in the reply, from 0.
    (first_us + elapsed[token_index + 1]) / 1000 AS t_ms,  -- When it came, ms from the run's first arrival.
    CASE WHEN token_index > 0 THEN gap_us / 1000 END AS gap_ms,  -- Since the previous token, ms; null for the first.
    (token_index > 0 AND gap_us = 0) OR coalesce(gaps[token_index + 2] = 0, false)
        AS merged  -- Whether it came in one event or read with others, whose time it shares.
FROM unpacked
