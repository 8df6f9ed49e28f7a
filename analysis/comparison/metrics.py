"""The metrics that get a verdict. Each is a column of `run_summary`; counts are not among them."""

RATES = ("output_tok_s", "input_tok_s")  # the only ones of which more is better
COST = "usd_per_m_output"
LATENCIES = tuple(
    f"{name}_{statistic}_ms"
    for name in ("ttft", "tpot", "worst_gap", "e2e")
    for statistic in ("mean", "p50", "p95", "p99")
)
METRICS = (*RATES, COST, *LATENCIES)
AT_CAPACITY = "capacity"  # the `load` of a comparison between capacity searches


def deciding_metric(chosen: str | None, load: str, priced: bool) -> str:
    """Under recorded timing every config serves the same tokens in the same time, so latency decides."""
    if chosen:
        return chosen
    if load == AT_CAPACITY:
        return COST if priced else RATES[0]
    return RATES[0] if load.startswith("concurrency") else "ttft_p95_ms"
