"""How a single run is shown."""

from typing import Any

from tracefit.analysis.store import Store
from tracefit.flows.cli.output import cell, log_diagnostics, print_json, print_table, say

_LATENCIES = {
    "ttft": "TTFT",
    "tpot": "TPOT",
    "worst_gap": "worst gap",
    "e2e": "end to end",
    "wait": "client wait",
}


def _classes(store: Store, run_id: str) -> list[dict[str, Any]]:
    columns = "slo_class, requests, slo_attainment, slo_target, keeps_target"
    return store.query(f"SELECT {columns} FROM slo_by_class WHERE run_id = ? ORDER BY 1", [run_id]).to_dicts()


def show_run(store: Store, run_id: str, as_json: bool, **more_json: object) -> int:
    """Print a run's `run_summary` row and its warnings, and return the exit status."""
    row = store.query("SELECT * FROM run_summary WHERE run_id = ?", [run_id]).row(0, named=True)
    log_diagnostics(row["warnings"])
    status = 0 if row["status"] == "complete" else 1
    classes = _classes(store, run_id) if row["slo_classes_short"] is not None else []
    if as_json:
        print_json(row | {"slo_by_class": classes} | more_json)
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
    for each in classes:
        say(
            f"  {each['slo_class']}: {each['slo_attainment']:.1%} of {each['requests']:,} requests, which "
            f"{'keeps' if each['keeps_target'] else 'MISSES'} its target of {100 * each['slo_target']:g}%"
        )
    if row["prefix_hit_rate"]:
        say(f"Prefix cache: {row['prefix_hit_rate']:.1%} of prompt tokens were hits")
    if row["peak_kv_usage"] is not None:
        say(f"KV cache: peak use {row['peak_kv_usage']:.0%}, {cell(row['preemptions'])} preemptions")
    if row["usd_per_m_output"] is not None:
        say(f"Cost: ${row['usd_per_m_output']:.3f} per million output tokens over the run's window")
        if row["load"].startswith("speed") and not row["overloaded"]:
            say("  With recorded timing this includes idle time; compare configs by their cost at capacity.")
    return status
