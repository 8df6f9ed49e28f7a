"""A comparison in words, for the terminal, Prefect's artifact and the report alike."""

from collections.abc import Sequence
from typing import Any

from tracefit.analysis.comparison.estimates import MOST_ROUNDS
from tracefit.analysis.comparison.metrics import AT_CAPACITY, COST

Row = dict[str, Any]

TABLE_COLUMNS = ("config", "metric", "baseline", "value", "change", "95% interval", "verdict", "method")
_SHOWN = ("output_tok_s", COST, "ttft_p50_ms", "ttft_p95_ms", "tpot_p50_ms", "worst_gap_p99_ms")
_NAMES = {"output_tok_s": "output throughput", "input_tok_s": "input throughput", COST: "cost"}
_LATENCY_NAMES = {"ttft": "TTFT", "tpot": "TPOT", "worst_gap": "worst gap", "e2e": "end-to-end time"}


def metric_name(metric: str) -> str:
    """`ttft_p95_ms` as "p95 TTFT"."""
    if metric in _NAMES:
        return _NAMES[metric]
    latency, statistic, _ = metric.rsplit("_", 2)
    return f"{statistic} {_LATENCY_NAMES[latency]}"


def amount(metric: str, value: float) -> str:
    """A value with its unit."""
    if metric == COST:
        return f"${value:,.3f}" if value >= 0.01 else f"${value:.2g}"
    return f"{value:,.1f} {'ms' if metric.endswith('_ms') else 'tok/s'}"


def interval(row: Row) -> str:
    return "none" if row["low_pct"] is None else f"{row['low_pct']:+.1f}% to {row['high_pct']:+.1f}%"


def cells_of(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """The rows of each workload and load, under a title."""
    cells: dict[str, list[Row]] = {}
    for row in rows:
        title = f"{row['workload']} at {row['load']}" if row["load"] else row["experiment"]
        cells.setdefault(title, []).append(row)
    return cells


def table(cell: Sequence[Row]) -> list[tuple[str, ...]]:
    """The main metrics of one cell, under `TABLE_COLUMNS`. Many configs get fewer metrics each."""
    deciding = {row["metric"] for row in cell if row["deciding"]}
    metrics = {*deciding, *(_SHOWN if len({row["config"] for row in cell}) <= 2 else ())}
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
            f"{row['change_pct']:+.1f}%",
            interval(row),
            "-" if row["low_pct"] is None else row["verdict"],
            row["method"],
        )
        for row in sorted(shown, key=lambda row: row["metric"] not in deciding)
    ]


def answers(cell: Sequence[Row]) -> list[str]:
    """For each config, the verdict in a sentence, with its dollars."""
    costs = {r["config"]: r for r in cell if r["metric"] == COST and r["method"] == "drift_regression"}
    return [_answer(row, costs.get(row["config"])) for row in cell if row["deciding"]]


def _answer(row: Row, cost: Row | None) -> str:
    label = f"{row['source'].upper()}: " if row["source"] in ("simulated", "emulated") else ""
    metric, config, baseline = row["metric"], row["config"], row["baseline"]
    figures = f"{amount(metric, row['value'])} against {amount(metric, row['baseline_value'])}"
    if metric == COST:
        figures += " per million output tokens"
    change = f"{metric_name(metric)} {row['change_pct']:+.1f}%"
    void = any(reason.startswith("The verdict is void") for reason in row["reasons"])
    if row["low_pct"] is None or void:
        text = (
            f"{config} against {baseline}: {change} ({figures}), "
            f"{'but the verdict is void' if void else 'with no interval'}."
        )
    else:
        outcome = "cannot be told from" if row["verdict"] == "inconclusive" else f"is {row['verdict']} than"
        text = f"{config} {outcome} {baseline}: {change} (95% interval {interval(row)}), {figures}."
        if row["more_rounds"]:
            text += f" About {row['more_rounds']} more round{'s' * (row['more_rounds'] > 1)} would settle it."
        elif row["verdict"] == "inconclusive":
            text += f" Not even {MOST_ROUNDS} rounds would settle so small a change: treat it as a tie."
    if cost and metric != COST:
        text += (
            f" It costs {amount(COST, cost['value'])} against {amount(COST, cost['baseline_value'])} per "
            "million output tokens"
        )
        load = row["load"] or ""
        if load.startswith("speed"):
            text += " over the window, idle time included; only the cost at capacity tells configs apart."
        else:
            text += " at capacity." if load == AT_CAPACITY else " over the measured window."
    return label + text


def cautions(rows: Sequence[Row]) -> list[str]:
    """Why the deciding rows are not decision-eligible."""
    return list(dict.fromkeys(reason for row in rows if row["deciding"] for reason in row["reasons"]))
