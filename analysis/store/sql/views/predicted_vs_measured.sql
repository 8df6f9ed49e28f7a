-- A row is one metric of a measured or emulated run, beside a simulation of it: one that `calibrate` made, or any of the same requests, load, model, GPU and config.
WITH described AS (
    SELECT
        r.run_id, r.source, r.experiment, r.config, r.model, r.gpu, r.workload_digest, r.load, r.replicas,
        r.prediction, r.kv_tokens,
        json_extract_string(r.effective_config, [
            'max_num_seqs', 'max_num_batched_tokens', 'tensor_parallel_size', 'enable_chunked_prefill',
            'enable_prefix_caching', 'async_scheduling', 'kv_cache_dtype'
        ]) AS settings,
        coalesce(json_extract_string(r.effective_config, 'quantization'), 'none') AS quantization,
        ['ttft_mean_ms', 'ttft_p50_ms', 'ttft_p95_ms', 'tpot_mean_ms', 'tpot_p50_ms', 'tpot_p95_ms',
            'e2e_mean_ms', 'output_tok_s'] AS metrics,
        [e.ttft_mean_ms, e.ttft_p50_ms, e.ttft_p95_ms, e.tpot_mean_ms, e.tpot_p50_ms, e.tpot_p95_ms,
            e.e2e_mean_ms, e.output_tok_s] AS figures
    FROM runs AS r
    JOIN parts.run_ends AS e USING (run_id)
    WHERE r.status = 'complete'
),
pairs AS (
    SELECT m.run_id, p.run_id AS simulated_run_id
    FROM described AS m
    JOIN described AS p USING (workload_digest, load, replicas)
    WHERE m.source <> 'simulated' AND p.source = 'simulated'
        AND json_extract_string(p.prediction, 'of_run') IS NULL
        AND (m.settings[1] IS NULL OR m.quantization = p.quantization)
        -- A setting that the server did not report is taken to agree.
        AND coalesce(
            m.settings[1] = p.settings[1] AND m.settings[2] = p.settings[2] AND m.settings[3] = p.settings[3]
            AND m.settings[4] = p.settings[4] AND m.settings[5] = p.settings[5] AND m.settings[6] = p.settings[6]
            AND m.settings[7] = p.settings[7] AND abs(m.kv_tokens / p.kv_tokens - 1) < 0.25,
            true
        )
        AND list_contains(json_extract_string(p.prediction, '$.model_names[*]'), lower(m.model))
        AND (m.gpu IS NULL OR p.gpu IS NULL OR list_contains(
            json_extract_string(p.prediction, '$.gpu_names[*]'),
            regexp_replace(lower(m.gpu), 'nvidia|geforce|amd|instinct|[\s_-]', '', 'g')
        ))
    UNION ALL
    SELECT json_extract_string(prediction, 'of_run'), run_id FROM described WHERE source = 'simulated'
),
figures AS (
    SELECT m.run_id, m.source, m.experiment, m.config, m.model, p.gpu, m.kv_tokens, p.run_id AS simulated_run_id,
        p.prediction, p.kv_tokens AS simulated_kv_tokens,
        unnest(m.metrics) AS metric, unnest(m.figures) AS measured, unnest(p.figures) AS predicted
    FROM pairs
    JOIN described AS m ON m.run_id = pairs.run_id
    JOIN described AS p ON p.run_id = pairs.simulated_run_id
)
SELECT
    run_id,
    source,
    experiment,
    config,
    model,
    gpu,
    simulated_run_id,  -- The simulated run.
    json_extract_string(prediction, 'basis') AS basis,  -- built-in, calibrated, or given step time.
    coalesce(json_extract_string(prediction, 'fitted_to_it') = 'true', false)
        AS fitted_to_it,  -- True where `calibrate` made the simulation with a fit to this run, which flatters its error.
    metric,  -- A column of run_summary.
    measured,  -- Its value in the run.
    predicted,  -- Its value in the simulation.
    predicted * json_extract_string(prediction, left(metric, 4) || '_low')::DOUBLE
        AS predicted_low,  -- The fast end of the prediction's range, for TTFT and TPOT.
    predicted * json_extract_string(prediction, left(metric, 4) || '_high')::DOUBLE
        AS predicted_high,  -- The slow end.
    100 * (predicted / nullif(measured, 0) - 1) AS error_pct,  -- 100 * (predicted / measured - 1).
    kv_tokens,
    simulated_kv_tokens  -- The cache size that the simulation had, in tokens.
FROM figures
WHERE measured IS NOT NULL AND predicted IS NOT NULL
ORDER BY run_id, simulated_run_id, metric
