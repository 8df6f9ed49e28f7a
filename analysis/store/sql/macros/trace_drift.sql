-- trace_drift(before_trace, after_trace): a row is one metric of how traffic moved between two traces.
CREATE MACRO trace_drift(before_trace, after_trace) AS TABLE
WITH sides AS (
    SELECT s.later, r.arrival_s, r.prompt_tokens, r.output_tokens
    FROM trace_requests AS r
    JOIN (SELECT false AS later, before_trace AS name UNION ALL SELECT true, after_trace) AS s ON r.trace = s.name
), lengths AS (
    SELECT later, 'prompt' AS side, prompt_tokens AS tokens FROM sides
    UNION ALL
    SELECT later, 'output', output_tokens FROM sides
), counted AS (
    SELECT side, tokens, count(*) FILTER (NOT later) AS a, count(*) FILTER (later) AS b
    FROM lengths GROUP BY side, tokens
), cumulative AS (
    SELECT side, sum(a) OVER whole AS n, sum(b) OVER whole AS m, sum(a) OVER so_far AS a, sum(b) OVER so_far AS b
    FROM counted
    WINDOW whole AS (PARTITION BY side), so_far AS (PARTITION BY side ORDER BY tokens)
), distances AS (
    SELECT side, max(abs(a / n - b / m)) AS ks, least(1, max(1.358 * sqrt(1 / n + 1 / m))) AS noise_ks
    FROM cumulative WHERE n > 0 AND m > 0 GROUP BY side
), figures AS (
    SELECT later, NULL AS side, 'requests' AS metric, count(*)::DOUBLE AS figure FROM sides GROUP BY later
    UNION ALL
    SELECT later, NULL, 'requests_per_s', count(*) / nullif(max(arrival_s), 0) FROM sides GROUP BY later
    UNION ALL
    SELECT later, side, side || '_mean', avg(tokens) FROM lengths GROUP BY later, side
    UNION ALL
    SELECT later, side, side || '_p50', quantile_cont(tokens, 0.5) FROM lengths GROUP BY later, side
    UNION ALL
    SELECT later, side, side || '_p99', quantile_cont(tokens, 0.99) FROM lengths GROUP BY later, side
)
SELECT
    b.metric,  -- The count or rate of requests, or the mean, p50 or p99 of prompt or output tokens.
    b.figure AS before,  -- Its value in the first trace.
    a.figure AS after,  -- Its value in the second.
    100 * (a.figure / b.figure - 1) AS change_pct,  -- The second against the first, percent.
    d.ks,  -- The KS distance between the two distributions of this length, 0 to 1.
    d.noise_ks  -- The distance that chance alone exceeds one time in twenty.
FROM figures AS b
JOIN figures AS a ON a.metric = b.metric AND a.later AND NOT b.later
LEFT JOIN distances AS d ON d.side = b.side
ORDER BY b.side DESC NULLS FIRST, b.metric;
