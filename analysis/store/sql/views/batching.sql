-- A row is one config under static or continuous batching, with what each does to first tokens and to stalls.
SELECT
    experiment,
    execution,
    config,
    workload,
    load,
    source,
    CASE WHEN gate IS NULL THEN 'continuous' ELSE 'static' END AS batching,  -- static (behind a gate) or continuous.
    gate,
    chunked_prefill,
    max_num_batched_tokens,
    wait_p50_ms,
    ttft_p50_ms,
    ttft_p99_ms,
    worst_gap_p50_ms,
    worst_gap_p99_ms,
    output_tok_s,
    preemptions,
    overloaded,
    failed,
    broken_runs
FROM cells
ORDER BY experiment, execution, workload, first_position, gate NULLS FIRST
