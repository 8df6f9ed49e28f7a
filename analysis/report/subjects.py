"""The pages of an experiment, a run and a trace."""

import json
from typing import Any

import polars as pl

from tracefit.analysis.comparison import wording
from tracefit.analysis.comparison.metrics import COST, RATES
from tracefit.analysis.experiments.outcome import Outcome, outcome_of, shown_columns
from tracefit.analysis.report import effects, latency
from tracefit.analysis.report.figure import PALETTE, Figure, Page
from tracefit.analysis.report.traffic import traffic_figures
from tracefit.analysis.store import Store
from tracefit.analysis.store.catalog import literal
from tracefit.analysis.store.damage import require_runs

Row = dict[str, Any]

_MOST_ROWS = 60
_NOT_SHOWN = [
    "Answer quality. Prompts are random tokens of the logged lengths, and output lengths are forced, so "
    "speculative decoding and expert routing may act otherwise on real text.",
    "Other traffic. The figures hold for these requests; another hour or a changed mix may rank configs "
    "differently.",
    "The rest of the bill. Costs are the hourly price over the time served, without idle hours, spare "
    "replicas, storage or network.",
]


def _runs(store: Store, condition: str) -> pl.DataFrame:
    """Rows of `run_summary`, with the further columns of `runs`."""
    summary = store.query(f"SELECT * FROM run_summary WHERE {condition} ORDER BY started_at")
    more = store.query(f"SELECT * FROM runs WHERE {condition}").drop(
        set(summary.columns) - {"run_id"}, strict=False
    )
    return summary.join(more, on="run_id", maintain_order="left")


def experiment_page(store: Store, name: str, execution: int | None = None) -> Page:
    outcome = outcome_of(store, name, execution)
    ours = f"experiment = {literal(name)} AND execution = {outcome.execution}"
    runs = _runs(store, f"{ours} AND run_id IN (SELECT run_id FROM counted_runs)").filter(
        pl.col("output_tokens") > 0
    )
    title = f"Experiment {name}" + (f", execution {outcome.execution}" if outcome.execution != 1 else "")
    warnings = [*wording.cautions(outcome.comparisons), *outcome.warnings]
    if runs.is_empty():
        return Page(
            title,
            None,
            ["No position of this experiment has a result."],
            warnings=warnings,
            limits=_NOT_SHOWN,
        )
    # The charts of one cell show the last, which has the user's own traffic and the highest load.
    first = runs.filter(position=runs["position"][0]).row(-1, named=True)
    cell = [
        r
        for r in outcome.comparisons
        if r["workload"] == first["workload"] and r["load"] in (first["load"], "capacity")
    ]
    deciding = sorted(
        (r for r in cell if r["deciding"]),
        key=lambda r: r["change_pct"] * (-1 if r["metric"] in RATES else 1),
    )
    names = list(dict.fromkeys([first["config"], *(r["config"] for r in deciding)]))[: len(PALETTE)]
    page = Page(
        title,
        first["source"],
        _answers(outcome, cell, deciding, first),
        _trust(runs, deciding),
        warnings,
        limits=_NOT_SHOWN,
    )
    if runs["config"].n_unique() > len(names):
        page.trust.append(f"The charts show the baseline and the best {len(names) - 1} configs.")
    for view, table in outcome.tables.items():
        shown = shown_columns(view, table)
        more = f", first {_MOST_ROWS} rows" if shown.height > _MOST_ROWS else ""
        page.tables[f"The {view} view{more}"] = (shown.columns, shown.head(_MOST_ROWS).rows())
    where = f", for {first['workload']} at {deciding[0]['load'] if deciding else first['load']}"
    if deciding:
        page.tables[f"Against {deciding[0]['baseline']}{where}"] = (
            wording.TABLE_COLUMNS,
            wording.table(cell)[:_MOST_ROWS],
        )
        page.figures += [
            effects.positions(store, deciding[0], names),
            effects.effects(store, deciding[0], names),
        ]
    alike = runs.filter(workload=first["workload"])
    hardest = alike.sort("preemptions", "ttft_p95_ms", nulls_last=True, descending=True).row(0, named=True)
    page.figures += [
        effects.capacity_search(store, ours, first, names),
        None if "shape_map" in outcome.tables else effects.curve(store, ours, first),
        effects.shape_map(store, ours, first["source"]),
        latency.distributions(
            store, effects.of_cell(deciding[0] if deciding else first), names, first, where
        ),
        latency.timeline(store, hardest),
        *_traffic(store, first),
    ]
    return page


def _answers(outcome: Outcome, cell: list[Row], deciding: list[Row], first: Row) -> list[str]:
    order = [row["config"] for row in deciding]
    answers = wording.answers(
        sorted(cell, key=lambda row: order.index(row["config"]) if row["config"] in order else 0)
    )[:3]
    lead = wording.headline(outcome.tables)
    if len(wording.cells_of(outcome.comparisons)) > 1:
        answers = [f"For {first['workload']} at {cell[0]['load']}: {answer}" for answer in answers]
    return [*lead, *answers] or [_run_answer(first)]


def _run_answer(run: Row) -> str:
    if not run["output_tok_s"]:
        return f"The run is {run['status']}, and has no figures."
    cost = (
        f", at {wording.amount(COST, run[COST])} per million output tokens over its window"
        if run[COST]
        else ""
    )
    return (
        f"{run['requests']:,} requests at {run['load']} ran at {run['output_tok_s']:,.0f} output tokens "
        "a second "
        f"with a p95 TTFT of {run['ttft_p95_ms']:,.0f} ms{cost}. It is one config, so there is no interval."
    )


def _trust(runs: pl.DataFrame, deciding: list[Row]) -> list[str]:
    run = runs.row(0, named=True)
    served = ", ".join(
        " / ".join(map(str, values))
        for column in ("model", "gpu", "engine", "engine_version")
        if (values := runs[column].drop_nulls().unique(maintain_order=True).to_list())
    )
    facts = [
        f"{runs.height:,} run{'s' * (runs.height > 1)} on {served}: "
        f"{runs['requests'].sum():,} requests, "
        f"{runs['failed'].sum():,} failed, and {runs['output_tokens'].sum():,} output tokens."
    ]
    if deciding and all(row["decision_eligible"] for row in deciding):
        facts.insert(
            0,
            "Decision-eligible: equal work, no failed request, a punctual client, and configs read back "
            "from the server.",
        )
    if deciding and deciding[0]["low_pct"] is not None:
        facts.append(
            "Each start of the server is one observation. The interval covers machine noise, with linear "
            "drift removed."
        )
    if (prediction := json.loads(run["prediction"] or "{}")).get("tpot_low") and run["gpu"]:
        facts.append(
            f"Below saturation, expect a real server's TPOT at {prediction['tpot_low']:.2f} to "
            f"{prediction['tpot_high']:.2f} "
            f"times these figures, and its TTFT at {prediction['ttft_low']:.2f} to "
            f"{prediction['ttft_high']:.2f} times."
        )
    return facts


def _traffic(store: Store, run: Row) -> list[Figure | None]:
    return (
        traffic_figures(store, run["trace"], run["trace_version"], run["run_id"])
        if run["trace_version"]
        else []
    )


def run_page(store: Store, run_id: str) -> Page:
    require_runs(store, [run_id])
    this = f"run_id = {literal(run_id)}"
    runs = _runs(store, this)
    run = runs.row(0, named=True)
    trust = _trust(runs, []) if run["requests"] else []
    page = Page(f"Run {run_id}", run["source"], [_run_answer(run)], trust, run["warnings"], limits=_NOT_SHOWN)
    page.figures = [
        latency.distributions(store, this, [run["config"] or "this run"], run, ""),
        latency.timeline(store, run),
        *_traffic(store, run),
    ]
    return page


def trace_page(store: Store, name: str) -> Page:
    trace = store.query("SELECT * FROM traces WHERE trace = ?", [name]).row(0, named=True)
    count, span_s = trace["requests"], trace["span_s"]
    pace = f" over {span_s / 60:,.1f} minutes, {count / span_s:.3g} a second," if span_s else ""
    answer = (
        f"{count:,} requests{pace} with a mean prompt of {trace['prompt_tokens'] / count:,.0f} tokens "
        "and a mean "
        f"output of {trace['output_tokens'] / count:,.0f}."
    )
    skipped = json.loads(trace["skipped"]) if isinstance(trace["skipped"], str) else trace["skipped"]
    left_out = ", ".join(f"{n:,} {reason}" for reason, n in dict(skipped or {}).items()) or "none"
    limits = [
        "Cost. `tracefit plan` prices this traffic on each GPU, and `tracefit run` measures it.",
        "Requests that the log left out, or that users never sent because the service was slow.",
    ]
    trust = [f"Version {trace['version']}, read as {trace['format']}. Records skipped: {left_out}."]
    figures = traffic_figures(store, name, trace["version"])
    return Page(
        f"Trace {name}", None, [answer], trust, trace["warnings"] or [], figures=figures, limits=limits
    )
