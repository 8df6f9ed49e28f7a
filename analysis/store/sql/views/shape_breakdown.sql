-- A row is the requests of one run that lie nearest to one shape, in log lengths. The shapes are its experiment's, or else a grid of 128, 1,000 and 8,000 tokens.
WITH own AS (
    SELECT r.run_id, h.shape, h.prompt_tokens AS prompt, h.output_tokens AS output
    FROM runs AS r JOIN parts.shapes AS h USING (experiment, execution)
), centres AS (
    SELECT * FROM own
    UNION ALL
    SELECT run_id, prompt || '/' || output, prompt, output
    FROM runs, (VALUES (128), (1000), (8000)) AS p(prompt), (VALUES (128), (1000), (8000)) AS o(output)
    WHERE run_id NOT IN (SELECT run_id FROM own)
), nearest AS (
    SELECT q.run_id, q.request_id, arg_min(c.shape, ln(q.prompt_tokens / c.prompt) ** 2 + ln(q.output_tokens / c.output) ** 2) AS shape
    FROM parts.requests AS q JOIN centres AS c USING (run_id)
    WHERE q.status = 'ok' AND q.output_tokens > 0 AND q.prompt_tokens > 0
    GROUP BY q.run_id, q.request_id
)
SELECT
    r.run_id,
    r.experiment,
    r.execution,
    r.config,
    r.workload,
    r.load,
    r.source,
    n.shape,
    count(*) AS requests,  -- Its ok requests. Failed ones have no output length, and are in run_summary.
    count(*) / sum(count(*)) OVER (PARTITION BY r.run_id) AS share,  -- Their share of the run's ok requests.
    median(q.ttft_ms) AS ttft_p50_ms,  -- Median TTFT, ms.
    quantile_cont(q.ttft_ms, 0.99) AS ttft_p99_ms,  -- p99 TTFT, ms.
    median(q.tpot_ms) AS tpot_p50_ms,  -- Median TPOT, ms.
    quantile_cont(q.tpot_ms, 0.99) AS tpot_p99_ms,  -- p99 TPOT, ms.
    sum(q.preemptions)::BIGINT AS preemptions,  -- Preemptions of these requests.
    avg(CASE WHEN r.status = 'complete' THEN j.within_slo::INTEGER END) AS within_slo,  -- The share of them within the SLO's limits; null with no SLO, or unless the run is complete.
    r.status
FROM requests AS q
JOIN nearest AS n USING (run_id, request_id)
LEFT JOIN request_slo AS j USING (run_id, request_id)
JOIN runs AS r USING (run_id)
GROUP BY r.run_id, r.experiment, r.execution, r.config, r.workload, r.load, r.source, r.status, n.shape
