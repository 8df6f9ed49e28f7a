-- How a run ended, and its figures as analysis/metrics computed them.
CREATE TABLE run_ends (
    run_id VARCHAR,
    ended_at TIMESTAMPTZ,  -- When the end record was written.
    status VARCHAR,
    clock VARCHAR,
    client_late BOOLEAN,  -- Whether the client fell behind by enough to move the figures.
    warnings VARCHAR[],
    diagnostics STRUCT(code VARCHAR, severity VARCHAR, message VARCHAR, remedy VARCHAR, "values" VARCHAR)[],
    requests BIGINT,  -- Requests that ended, failed ones included.
    failed BIGINT,  -- Requests whose status is not ok.
    prompt_tokens BIGINT,  -- Prompt tokens of ok requests.
    output_tokens BIGINT,  -- Output tokens of ok requests.
    overloaded BOOLEAN,  -- Whether the backlog kept growing, so that latency only reflects the run's length.
    duration_s DOUBLE,  -- Seconds from the first arrival to the last token.
    span_s DOUBLE,  -- Seconds from the first arrival to the last.
    output_tok_s DOUBLE,  -- output_tokens / duration_s.
    input_tok_s DOUBLE,  -- prompt_tokens / duration_s.
    ttft_mean_ms DOUBLE,  -- Mean time from arrival to first token over ok requests, ms.
    ttft_p50_ms DOUBLE,  -- Median time from arrival to first token over ok requests, ms.
    ttft_p95_ms DOUBLE,  -- 95th percentile of time from arrival to first token over ok requests, ms.
    ttft_p99_ms DOUBLE,  -- 99th percentile of time from arrival to first token over ok requests, ms.
    tpot_mean_ms DOUBLE,  -- Mean TPOT over ok requests, ms.
    tpot_p50_ms DOUBLE,  -- Median TPOT over ok requests, ms.
    tpot_p95_ms DOUBLE,  -- 95th percentile of TPOT over ok requests, ms.
    tpot_p99_ms DOUBLE,  -- 99th percentile of TPOT over ok requests, ms.
    worst_gap_mean_ms DOUBLE,  -- Mean longest gap between a reply's tokens over ok requests, ms.
    worst_gap_p50_ms DOUBLE,  -- Median longest gap between a reply's tokens over ok requests, ms.
    worst_gap_p95_ms DOUBLE,  -- 95th percentile of longest gap between a reply's tokens over ok requests, ms.
    worst_gap_p99_ms DOUBLE,  -- 99th percentile of longest gap between a reply's tokens over ok requests, ms.
    e2e_mean_ms DOUBLE,  -- Mean time from arrival to last token over ok requests, ms.
    e2e_p50_ms DOUBLE,  -- Median time from arrival to last token over ok requests, ms.
    e2e_p95_ms DOUBLE,  -- 95th percentile of time from arrival to last token over ok requests, ms.
    e2e_p99_ms DOUBLE,  -- 99th percentile of time from arrival to last token over ok requests, ms.
    wait_mean_ms DOUBLE,  -- Mean time from arrival to send over ok requests, ms.
    wait_p50_ms DOUBLE,  -- Median time from arrival to send over ok requests, ms.
    wait_p95_ms DOUBLE,  -- 95th percentile of time from arrival to send over ok requests, ms.
    wait_p99_ms DOUBLE,  -- 99th percentile of time from arrival to send over ok requests, ms.
    slo_attainment DOUBLE,  -- The share of all requests that were ok and met every limit; null with no SLO.
    late_p99_ms DOUBLE,  -- 99th percentile of the client's own lateness in sending, ms.
    late_read_share DOUBLE,  -- The share of tokens whose time the client blurred by reading late.
    merged_share DOUBLE,  -- The share of tokens that came in one event or read with others.
    input_share DOUBLE,  -- The share of busy time that went to prompts, 0 to 1.
    preemptions BIGINT,  -- Preemptions during the run, over all replicas; null where the server has no counter.
    recomputed_tokens BIGINT,  -- Tokens computed again after preemption; only a simulation knows them.
    peak_kv_usage DOUBLE,  -- The highest sampled use of any one replica's KV cache, 0 to 1.
    peak_waiting INTEGER,  -- The longest sampled queue of any one replica, in requests.
    peak_in_flight INTEGER,  -- The most requests that were sent and unfinished at once, over all replicas, failed ones included.
    peak_prefill_tokens BIGINT,  -- The most prompt tokens that were sent and still without a first token at once, over all replicas.
    prefix_hit_rate DOUBLE,  -- The share of prompt tokens found in the prefix cache.
    acceptance_rate DOUBLE,  -- The share of draft tokens that the server accepted; null without speculative decoding.
    slo_classes_short INTEGER,  -- How many classes of the SLO miss their attainment; null if it has no classes.
    itl_mean_ms DOUBLE,  -- Mean inter-token latency over all gaps of ok requests, ms. Tokens that come together make one gap.
    itl_p50_ms DOUBLE,  -- Median inter-token latency, ms.
    itl_p95_ms DOUBLE,  -- 95th percentile of inter-token latency, ms.
    itl_p99_ms DOUBLE,  -- 99th percentile of inter-token latency, ms.
    prompt_weight DOUBLE,  -- What cost_by_tenant divides by, kept once some of the requests are erased.
    itl_attainment DOUBLE  -- The share of those gaps that are within the SLO's itl_ms; null with no such limit.
)
