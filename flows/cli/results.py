"""How a single run is shown."""

import logging

from tracefit.analysis.store import Store
from tracefit.flows.cli.output import cell, print_json, print_table, say

log = logging.getLogger(__name__)

_LATENCIES = {
    "ttft": "TTFT",
    "tpot": "TPOT",
    "worst_gap": "worst gap",
    "e2e": "end to end",
    "wait": "client wait",
}


def show_run(store: Store, run_id: str, as_json: bool, **more_json: object) -> int:
    """Print a run's `run_summary` row and its warnings, and return the exit status."""
    row = store.query("SELECT * FROM run_summary WHERE run_id = ?", [run_id]).row(0, named=True)
    for warning in row["warnings"]:
        log.warning("%s", warning)
    status = 0 if row["status"] == "complete" else 1
    if as_json:
        print_json(row | more_json)
        return status
    source = row["source"] if row["source"] == "measured" else row["source"].upper()
    say(f"Run {run_id}: {row['status']}, {source}; {row['trace']} ({row['workload']}) at {row['load']}")
    say(
        f"{row['requests']:,} requests, {row['failed']:,} failed, in {cell(row['duration_s'])} s: "
        f"{cell(row['output_tok_s'])} output and {cell(row['input_tok_s'])} input tokens a second\n"
    )
    statistics = ("mean", "p50", "p95", "p99")
    print_table(
        ("ms", *statistics),
        ((title, *(row[f"{name}_{s}_ms"] for s in statistics)) for name, title in _LATENCIES.items()),
    )
    say()
    if row["slo_attainment"] is not None:
        say(f"SLO attainment: {row['slo_attainment']:.1%}")
    if row["peak_kv_usage"] is not None:
        say(f"KV cache: peak use {row['peak_kv_usage']:.0%}, {cell(row['preemptions'])} preemptions")
    if row["usd_per_m_output"] is not None:
        say(f"Cost: ${row['usd_per_m_output']:.3f} per million output tokens over the run's window")
        if row["load"].startswith("speed") and not row["overloaded"]:
            say("  With recorded timing this includes idle time; compare configs by their cost at capacity.")
    return status
