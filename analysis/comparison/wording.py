"""A comparison in words, for the terminal, Prefect's artifact and the report alike."""

from collections.abc import Mapping, Sequence

import polars as pl

from tracefit.analysis.comparison.estimates import AT_CAPACITY, COST, MOST_ROUNDS
from tracefit.analysis.document.model import Row, cell_words, counted, label_words, small_dollars
from tracefit.replay.core.diagnostic import as_diagnostic

TABLE_COLUMNS = (
    "config", "metric", "baseline", "value", "raw change", "drift removed", "95% interval", "verdict",
    "method",
)  # fmt: skip
SHOWN_METRICS = (
    "output_tok_s",
    COST,
    "ttft_p50_ms",
    "ttft_p95_ms",
    "tpot_p50_ms",
    "itl_p99_ms",
    "worst_gap_p99_ms",
)
_NAMES = {"output_tok_s": "output throughput", "input_tok_s": "input throughput", COST: "cost"}
_LATENCY_NAMES = {
    "ttft": "TTFT",
    "tpot": "TPOT",
    "itl": "ITL",
    "worst_gap": "worst gap",
    "e2e": "end-to-end time",
}


def metric_name(metric: str) -> str:
    """A metric in words: `ttft_p95_ms` is "p95 TTFT"."""
    if metric in _NAMES:
        return _NAMES[metric]
    latency, statistic, _ = metric.rsplit("_", 2)
    return f"{statistic} {_LATENCY_NAMES[latency]}"


def amount(metric: str, value: float) -> str:
    """A value with its unit."""
    if metric == COST:
        return small_dollars(value)
    return f"{value:,.1f} {'ms' if metric.endswith('_ms') else 'tok/s'}"


def interval(row: Row) -> str:
    return "none" if row["low_pct"] is None else f"{row['low_pct']:+.1f}% to {row['high_pct']:+.1f}%"


def cells_of(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """The rows of each workload and load, under a title."""
    cells: dict[str, list[Row]] = {}
    for row in rows:
        title = cell_words(row["workload"], row["load"]) if row["load"] else row["experiment"]
        cells.setdefault(title, []).append(row)
    return cells


def table(cell: Sequence[Row]) -> list[tuple[str, ...]]:
    """The main metrics of one cell, under `TABLE_COLUMNS`. Many configs get fewer metrics each."""
    deciding = {row["metric"] for row in cell if row["deciding"]}
    metrics = {*deciding, *(SHOWN_METRICS if len({row["config"] for row in cell}) <= 2 else ())}
    shown = [
        r
        for r in cell
        if r["metric"] in metrics and (r["method"] == "drift_regression" or r["metric"] in deciding)
    ]
    return [
        (
            row["config"],
            metric_name(row["metric"]),
            amount(row["metric"], row["baseline_value"]),
            amount(row["metric"], row["value"]),
            f"{row['raw_change_pct']:+.1f}%",
            f"{row['change_pct']:+.1f}%",
            interval(row),
            "-" if row["low_pct"] is None else row["verdict"],
            row["method"],
        )
        for row in sorted(shown, key=lambda row: row["metric"] not in deciding)
    ]


def answers(cell: Sequence[Row]) -> list[str]:
    """One sentence for each config, with its verdict and its cost."""
    return [f"{claim(row)}: {evidence(row, cell)}" for row in cell if row["deciding"]]


def is_void(row: Row) -> bool:
    return any(as_diagnostic(reason).severity == "error" for reason in row["reasons"])


def claim(row: Row) -> str:
    """The verdict without its figures, such as `fp8 is better than bf16`."""
    relation = "cannot be told from" if row["verdict"] == "inconclusive" else f"is {row['verdict']} than"
    relation = "against" if row["low_pct"] is None or is_void(row) else relation
    return f"{row['config']} {relation} {row['baseline']}"


def _figures(row: Row) -> str:
    """The two means. Where they do not give the row's change, it says what they do give."""
    metric, raw = row["metric"], f"{row['raw_change_pct']:+.1f}%"
    text = f"{amount(metric, row['value'])} against {amount(metric, row['baseline_value'])}"
    text += " per million output tokens" if metric == COST else ""
    agree = abs(row["raw_change_pct"] - row["change_pct"]) < 0.05
    return text if agree else f"{text}, which is {raw} before drift is removed"


def evidence(row: Row, cell: Sequence[Row]) -> str:
    """The figures behind the claim of a deciding row of `cell`."""
    metric, figures = row["metric"], _figures(row)
    costs = (r for r in cell if r["metric"] == COST and r["method"] == "drift_regression")
    cost = next((r for r in costs if r["config"] == row["config"]), None)
    change = f"{metric_name(metric)} {row['change_pct']:+.1f}%"
    if row["low_pct"] is None or is_void(row):
        text = f"{change} ({figures}), {'but the verdict is void' if is_void(row) else 'with no interval'}."
    else:
        text = f"{change} (95% interval {interval(row)}), {figures}."
        if row["more_rounds"]:
            text += f" About {counted(row['more_rounds'], 'more round')} would settle it."
        elif row["verdict"] == "inconclusive":
            text += f" Not even {MOST_ROUNDS} rounds would settle so small a change: treat it as a tie."
    if cost and metric != COST:
        text += (
            f" It costs {amount(COST, cost['value'])} against {amount(COST, cost['baseline_value'])} per "
            "million output tokens"
        )
        load = row["load"] or ""
        if load.startswith("speed"):
            text += " over the window, idle time included. At a fixed load that just follows the price; "
            text += "the cost at capacity says more."
        else:
            text += " at capacity." if load == AT_CAPACITY else " over the measured window."
    return text


def headline(tables: Mapping[str, pl.DataFrame]) -> list[str]:
    """The answer of a capacity search, a sweep or a shape map. No answer is pooled over workloads."""
    if "capacity" in tables:
        return [_at_capacity(rows) for rows in tables["capacity"].partition_by("workload")]
    if "sweep" in tables and tables["sweep"]["meets_slo"].count():
        return [_best_point(rows) for rows in tables["sweep"].partition_by("workload")]
    if "shape_map" in tables and (shapes := tables["shape_map"].drop_nulls(COST).sort(COST)).height:
        low, high = (
            f"{amount(COST, r[COST])} ({r['shape']} {label_words(r['load'])})"
            for r in shapes[[0, -1]].to_dicts()
        )
        met = (
            f" {shapes['meets_slo'].sum()} of {shapes.height} cells meet the SLO."
            if shapes["meets_slo"].count()
            else ""
        )
        return [f"By shape, a million output tokens cost from {low} to {high}.{met}"]
    return []


def _at_capacity(rows: pl.DataFrame) -> str:
    row = rows.sort(COST, "speed", descending=[False, True], nulls_last=True).row(0, named=True)
    if row["speed"] is None:
        return f"No config is shown to meet the SLO on {row['workload']} at any speed that was tried."
    text = (
        f"{row['config']} keeps the SLO up to {row['speed']:.3g} times the recorded load "
        f"({row['request_s']:.3g} requests a second)"
    )
    if row[COST]:
        low, high = amount(COST, row[f"{COST}_low"]), amount(COST, row[f"{COST}_high"])
        text += f", where a million output tokens cost {amount(COST, row[COST])} ({low} to {high})"
    return f"{text}."


def _best_point(rows: pl.DataFrame) -> str:
    row = rows.sort("is_best", "slo_attainment", descending=True, nulls_last=True).row(0, named=True)
    where = f"{row['config']} {label_words(row['load'])}"
    if not row["is_best"]:
        return (
            f"No point meets the SLO. The closest is {where}, with {row['slo_attainment']:.1%} "
            "of requests within it."
        )
    cost = f" and {amount(COST, row[COST])} per million output tokens" if row[COST] else ""
    if row["speed"]:
        return (
            f"{rows['meets_slo'].sum()} of {rows.height} points meet the SLO, among them "
            f"{where}, with {row['output_tok_s']:,.0f} output tokens a second{cost}, idle time included."
        )
    return (
        f"The best point within the SLO is {where}: {row['output_tok_s']:,.0f} output tokens a second{cost}."
    )


def cautions(rows: Sequence[Row]) -> list[str]:
    """Why the deciding rows are not decision-eligible. Of reasons that differ only in figures, the last."""
    reasons = (reason for row in rows if row["deciding"] for reason in row["reasons"])
    return list({as_diagnostic(reason).kind: reason for reason in reasons}.values())
