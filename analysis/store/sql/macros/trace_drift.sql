-- trace_drift(before_trace, after_trace): a row is one metric of how traffic moved between two traces.
CREATE MACRO trace_drift(before_trace, after_trace) AS TABLE
SELECT
    f.metric,  -- The count or rate of requests, or the mean, p50 or p99 of prompt or output tokens.
    f.b AS before,  -- Its value in the first trace.
    f.a AS after,  -- Its value in the second.
    100 * (f.a / f.b - 1) AS change_pct,  -- The second against the first, percent.
    d.ks,  -- The KS distance between the two distributions of this length, 0 to 1.
    d.noise_ks  -- The distance that chance alone exceeds one time in twenty.
FROM (
    SELECT side, metric, max(figure) FILTER (NOT later) AS b, max(figure) FILTER (later) AS a
    FROM (
        SELECT later, NULL AS side, unnest(['requests', 'requests_per_s']) AS metric,
            unnest([count(*)::DOUBLE, count(*) / nullif(max(arrival_s), 0)]) AS figure
        FROM trace_lengths(before_trace, after_trace) AS l WHERE l.side = 'prompt' GROUP BY later
        UNION ALL
        SELECT later, side, side || unnest(['_mean', '_p50', '_p99']),
            unnest([avg(tokens), quantile_cont(tokens, 0.5), quantile_cont(tokens, 0.99)])
        FROM trace_lengths(before_trace, after_trace) GROUP BY later, side
    )
    GROUP BY side, metric HAVING count(*) = 2
) AS f
LEFT JOIN (
    SELECT side, max(abs(a / n - b / m)) AS ks, least(1, max(1.358 * sqrt(1 / n + 1 / m))) AS noise_ks
    FROM (
        SELECT side, sum(a) OVER whole AS n, sum(b) OVER whole AS m, sum(a) OVER so_far AS a, sum(b) OVER so_far AS b
        FROM (
            SELECT side, tokens, count(*) FILTER (NOT later) AS a, count(*) FILTER (later) AS b
            FROM trace_lengths(before_trace, after_trace) GROUP BY side, tokens
        )
        WINDOW whole AS (PARTITION BY side), so_far AS (PARTITION BY side ORDER BY tokens)
    )
    WHERE n > 0 AND m > 0 GROUP BY side
) AS d ON d.side = f.side
ORDER BY f.side DESC NULLS FIRST, f.metric;
