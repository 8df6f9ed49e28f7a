"""What an experiment found, and its document; and the `compare` job, which gives both.

`compare` also takes two runs, or figures that were measured elsewhere.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from tracefit.analysis.comparison import wording
from tracefit.analysis.comparison.compare import (
    compare_experiment,
    compare_figures,
    compare_runs,
    find_execution,
    read_figures,
    save_comparisons,
)
from tracefit.analysis.comparison.estimates import AT_CAPACITY, COST, RATES
from tracefit.analysis.document.model import (
    Document,
    Row,
    Section,
    Table,
    cell_words,
    counted,
    day,
    dollars,
    share,
)
from tracefit.analysis.document.result import Result
from tracefit.analysis.jobs.job import StoreOrPath, job
from tracefit.analysis.jobs.requests import CompareRequest
from tracefit.analysis.metrics.slo import Slo
from tracefit.analysis.runs.result import RunResult, run_answer
from tracefit.analysis.store import Store, open_store
from tracefit.analysis.store.diagnostics import of_runs
from tracefit.analysis.traffic.facts import run_traffic
from tracefit.replay.core.diagnostic import Diagnostic, worst_first
from tracefit.replay.core.errors import InputError
from tracefit.replay.core.prices import HOURS_A_MONTH
from tracefit.replay.core.sql import literal
from tracefit.replay.deployment.serve_line import to_words

_OURS = "WHERE experiment = ? AND execution = ?"
_LATENCY = "ttft_p50_ms ttft_p99_ms tpot_p50_ms tpot_p99_ms"
_COLUMNS = {
    "sweep": f"config workload load output_tok_s {_LATENCY} usd_per_m_output slo_attainment is_knee is_best",
    "shape_map": (
        f"config shape load traffic_share {_LATENCY} output_tok_s peak_kv_usage preemptions "
        "usd_per_m_output meets_slo"
    ),
    "batching": (
        "config workload batching chunked_prefill ttft_p50_ms ttft_p99_ms worst_gap_p50_ms "
        "worst_gap_p99_ms preemptions overloaded"
    ),
    "capacity": (
        "config workload speed request_s usd_per_m_output usd_per_m_output_low usd_per_m_output_high "
        "split_usd_per_m_input split_usd_per_m_output"
    ),
}
_MOST_ROWS, _MOST_CONFIGS, _MOST_CELLS = 60, 8, 12
_NOT_FLAGS = ("model", "gpu", "gpu_count", "engine")
_NOT_STORED = ("command", "url", "host", "image", "env")
_NOT_SHOWN = [
    "Answer quality. Prompts are random tokens of the logged lengths, and output lengths are forced, so "
    "speculative decoding and expert routing may act otherwise on real text.",
    "Other traffic. The figures hold for these requests; another hour or a changed mix may rank configs "
    "differently.",
    "The rest of the bill. Costs are the hourly price over the time served, without idle hours, spare "
    "replicas, storage or network.",
]


@dataclass(frozen=True)
class Outcome:
    experiment: str
    execution: int | None
    comparisons: list[Row]
    tables: dict[str, pl.DataFrame]  # by view: those that say more than the comparisons do
    warnings: list[str]
    succeeded: bool = True

    def as_json(self) -> dict[str, Any]:
        tables = {view: table.to_dicts() for view, table in self.tables.items()}
        return {**{name: value for name, value in vars(self).items() if name != "tables"}, **tables}


def outcome_of(
    store: Store, name: str, execution: int | None = None, price_per_hour: float | None = None
) -> Outcome:
    """Compare an execution's positions, and store the result unless it is for another price."""
    record = find_execution(store, name, execution)
    key = [name, record["execution"]]
    rows = compare_experiment(store, record, price_per_hour)
    stored = (
        f"SELECT 1 FROM parts.comparisons {_OURS} AND computed_at > (SELECT max(ended_at) FROM runs {_OURS})"
    )
    if price_per_hour is None and store.query(stored, key * 2).is_empty():
        save_comparisons(store, rows)
    runs = store.query(
        "SELECT run_id, config, status, requests FROM run_summary "
        f"SEMI JOIN execution_runs USING (run_id) {_OURS} ORDER BY started_at",
        key,
    )
    done = store.query(
        f"SELECT position, config, bool_or(started) AS started FROM parts.positions {_OURS} "
        "GROUP BY ALL ORDER BY position",
        key,
    )
    unstarted = done.filter(~pl.col("started"))["config"].unique(maintain_order=True)
    notes = store.query(
        f"SELECT DISTINCT config || ': ' || note AS note FROM parts.capacities {_OURS} AND note IS NOT NULL",
        key,
    )
    warnings = _one_of_each(store, runs)
    warnings += [f"{config} could not start, so it has no figures." for config in unstarted] + notes[
        "note"
    ].to_list()
    unended = store.query(f"SELECT lease FROM leases {_OURS} AND ended_at IS NULL", key)["lease"]
    warnings += [f"{lease} may still be running, and billing. `tracefit reap` tells." for lease in unended]
    warnings = [*worst_first(warnings)]
    measured = runs.filter(~pl.col("config").is_in(unstarted.implode()))
    enough = len(record["configs"]) - len(unstarted) >= min(2, len(record["configs"]))
    succeeded = (
        enough and done.height >= record["positions"] and bool((measured["status"] == "complete").all())
    )
    return Outcome(
        name, record["execution"], rows, _tables(store, key), warnings, succeeded and unended.is_empty()
    )


def _one_of_each(store: Store, runs: pl.DataFrame) -> list[str]:
    """Warnings that differ only in their figures are shown once, with the configs that had them."""
    alike: dict[tuple[str, ...], tuple[Diagnostic, list[str]]] = {}
    for config, found in zip(runs["config"], of_runs(store, runs["run_id"]).values(), strict=True):
        for each in found:
            alike.setdefault(each.kind, (each, []))[1].append(config)
    warnings: list[str] = []
    for first, configs in alike.values():
        whose = (
            f"{', '.join(dict.fromkeys(configs))}: " if len({*configs}) < runs["config"].n_unique() else ""
        )
        warnings.append(Diagnostic(whose + first, first.code, first.severity, first.remedy, first.values))
    return warnings


def _tables(store: Store, key: list[Any]) -> dict[str, pl.DataFrame]:
    def view(name: str) -> pl.DataFrame:
        return store.query(f"SELECT * EXCLUDE (experiment, execution) FROM {name} {_OURS}", key)

    tables = {"capacity": view("capacity"), "shape_map": view("shape_map"), "sweep": view("sweep")}
    if (
        tables["sweep"].height == 2 == tables["sweep"]["config"].n_unique()
        or not tables["shape_map"].is_empty()
    ):
        del tables["sweep"]
    if (batching := view("batching"))["gate"].count():
        tables = {"batching": batching}
    return {name: table for name, table in tables.items() if not table.is_empty()}


def shown_columns(view: str, table: pl.DataFrame) -> pl.DataFrame:
    """The columns of a view that fit a screen, without those that are empty or name the only workload."""
    return table.select(
        name
        for name in _COLUMNS[view].split()
        if table[name].count()
        and not (name in ("workload", "config") and table[name].n_unique() == 1 < table.height)
    )


def runs_where(store: Store, condition: str) -> pl.DataFrame:
    """Rows of `run_summary`, with the further columns of `runs`."""
    summary = store.query(f"SELECT * FROM run_summary WHERE {condition} ORDER BY started_at")
    more = store.query(f"SELECT * FROM runs WHERE {condition}").drop(
        set(summary.columns) - {"run_id"}, strict=False
    )
    return summary.join(more, on="run_id", maintain_order="left")


@dataclass(frozen=True)
class Focus:
    """The cell that a report leads with: a sweep's best, else the last, which has the user's own traffic."""

    condition: str  # in SQL, for the execution
    runs: pl.DataFrame  # of all cells
    first: Row  # the baseline's run in this one
    comparisons: list[Row]
    deciding: list[Row]  # the best first
    configs: list[str]  # the baseline, and then the best

    @classmethod
    def of(cls, store: Store, outcome: Outcome) -> "Focus | None":
        ours = f"experiment = {literal(outcome.experiment)} AND execution = {outcome.execution}"
        runs = runs_where(store, f"{ours} AND run_id IN (SELECT run_id FROM execution_runs)")
        if (served := runs.filter(pl.col("output_tokens") > 0)).is_empty():
            return None
        baseline = served.filter(position=served["position"][0])
        first, best = baseline.row(-1, named=True), list[str]()
        if (sweep := outcome.tables.get("sweep")) is not None:
            for point in sweep.filter("is_best", workload=first["workload"]).to_dicts():
                alike = baseline.filter(workload=point["workload"], load=point["load"]).to_dicts()
                first, best = (alike[-1], [point["config"]]) if alike else (first, best)
        rows = [
            row
            for row in outcome.comparisons
            if row["workload"] == first["workload"] and row["load"] in (first["load"], AT_CAPACITY)
        ]
        deciding = sorted(
            (row for row in rows if row["deciding"]),
            key=lambda row: row["change_pct"] * (-1 if row["metric"] in RATES else 1),
        )
        configs = [*dict.fromkeys([first["config"], *best, *(row["config"] for row in deciding)])]
        return cls(ours, runs, first, rows, deciding, configs[:_MOST_CONFIGS])

    @property
    def load(self) -> str:
        return AT_CAPACITY if self.first["role"] == "search" else str(self.first["load"])

    @property
    def cell_runs(self) -> pl.DataFrame:
        alike = self.runs.filter(workload=self.first["workload"])
        return alike if self.load == AT_CAPACITY else alike.filter(load=self.load)


def experiment_document(store: Store, outcome: Outcome) -> Document:
    record = find_execution(store, outcome.experiment, outcome.execution)
    title = f"Experiment {outcome.experiment}" + (
        f", execution {outcome.execution}" if outcome.execution != 1 else ""
    )
    summary = Document(
        title,
        "No position of this experiment has a result.",
        dated=record["started_at"],
        warnings=outcome.warnings,
        limits=_NOT_SHOWN,
    )
    if not (focus := Focus.of(store, outcome)):
        return summary
    first, deciding, cells = focus.first, focus.deciding, wording.cells_of(outcome.comparisons)
    where = f"For {cell_words(first['workload'], focus.load)}: " if len(cells) > 1 else ""
    answers = [f"{wording.claim(row)}: {wording.evidence(row, focus.comparisons)}" for row in deciding[:3]]
    if lead := wording.headline(outcome.tables):
        summary.decision, summary.evidence = lead[0], [*lead[1:], *(where + each for each in answers)]
    elif deciding:
        summary.decision = where + wording.claim(deciding[0])
        evidence = wording.evidence(deciding[0], focus.comparisons)
        summary.evidence = [evidence, *answers[1:]]
    else:
        summary.decision = run_answer(first)
    if focus.cell_runs.height < focus.runs.height:
        summary.evidence.append(f"The figures below are for {cell_words(first['workload'], focus.load)}.")
    summary.source = first["source"]
    summary.table = _configs(store, focus, record["varied"] or [])
    summary.facts = _facts(store, focus.cell_runs, first, focus.load)
    if cautions := wording.cautions(outcome.comparisons):
        void = any(wording.is_void(row) for row in outcome.comparisons if row["deciding"])
        summary.caution = "Void verdict" if void else "Not decision-eligible"
    elif not outcome.succeeded:
        summary.caution = "Did not succeed: see the diagnostics"
    summary.trust = [*cautions, *_trust(focus.runs, deciding)]
    if (more := focus.runs["config"].n_unique() - len(focus.configs)) > 0:
        summary.trust.append(f"The first table and the charts leave out {counted(more, 'config')}.")
    for view, table in outcome.tables.items():
        shown = shown_columns(view, table)
        cut = f", first {_MOST_ROWS} rows" if shown.height > _MOST_ROWS else ""
        columns = [name.replace("_", " ") for name in shown.columns]
        rows = shown.head(_MOST_ROWS).rows()
        summary.sections.append(Section(f"The {view} view{cut}", tables=[Table(columns, rows)]))
    for name, compared in [*cells.items()][-_MOST_CELLS:]:
        changes = Table(wording.TABLE_COLUMNS, wording.table(compared)[:_MOST_ROWS])
        summary.sections.append(Section(f"Against {compared[0]['baseline']}, for {name}", tables=[changes]))
    return summary


def _changed(run: Row, varied: list[str]) -> str:
    """A run's value of each thing that the configs differ in."""
    requested, effective = (json.loads(run[key] or "{}") for key in ("requested_config", "effective_config"))
    words = []
    for name in varied:
        flag = f"--{name.replace('_', '-')}"
        if name in _NOT_FLAGS:
            words.append(f"{name} {run[name]}")
        elif name in _NOT_STORED:
            words.append(f"its own {name}")
        elif (value := requested.get(name, effective.get(name))) is None:
            words.append(f"{flag} unset")
        else:
            words.append(" ".join(to_words({name: value})) or f"{flag} {value}")
    return ", ".join(words)


def _configs(store: Store, focus: Focus, varied: list[str]) -> Table:
    metric = focus.deciding[0]["metric"] if focus.deciding else COST
    # The comparison's own means, so that the table agrees with the verdict.
    means = {
        (row[config], row["metric"]): row[value]
        for row in focus.comparisons
        for config, value in (("baseline", "baseline_value"), ("config", "value"))
    }
    cells = store.query(
        f"SELECT config, meets_slo, {COST} FROM cells WHERE {focus.condition} AND workload = ? AND load = ?",
        [focus.first["workload"], focus.load],
    ).rows_by_key("config", named=True, unique=True)
    metrics, rows = [*dict.fromkeys((metric, COST))], []
    for config in focus.configs:
        runs, pooled = focus.cell_runs.filter(config=config), cells.get(config, {})
        run, attained = runs.row(0, named=True), None
        if not runs["slo_attainment"].null_count():
            attained = runs.select(pl.col("slo_attainment").dot("requests") / pl.sum("requests")).item()
        values = [means.get((config, name), pooled.get(name)) for name in metrics]
        price = run["price_per_hour"]
        rows.append(
            (
                config + (" (baseline)" if config == focus.configs[0] and len(focus.configs) > 1 else ""),
                _changed(run, varied),
                share(attained),
                pooled.get("meets_slo"),
                *(value and wording.amount(name, value) for name, value in zip(metrics, values, strict=True)),
                price and dollars(price * HOURS_A_MONTH),
            )
        )
    names = ["per million output tokens" if name == COST else wording.metric_name(name) for name in metrics]
    return Table(
        ("config", "what differs", "within SLO", "meets SLO", *names, "a month"), rows
    ).without_empty_columns()


def _facts(store: Store, runs: pl.DataFrame, first: Row, load: str) -> dict[str, str]:
    slo = Slo.from_columns(first)
    priced = runs.drop_nulls("price_per_hour").unique(["config", "price_per_hour"], maintain_order=True)
    prices = [f"${price:,.2f} an hour" for price in priced["price_per_hour"]]
    if len(set(prices)) > 1:
        prices = [f"{price} for {config}" for price, config in zip(prices, priced["config"], strict=True)]
    price = (
        f"{', '.join([*dict.fromkeys(prices)][:_MOST_CONFIGS])}, as priced when it ran on "
        f"{day(first['started_at'])}. A month is {HOURS_A_MONTH} hours."
    )
    return {
        "SLO": f"{slo.words}." if slo else "None was set, so there is no attainment.",
        "Price": price if prices else "None was given, so there are no costs.",
        "Traffic": run_traffic(store, first, load),
    }


def _trust(runs: pl.DataFrame, deciding: list[Row]) -> list[str]:
    run = runs.row(0, named=True)
    served = ", ".join(
        " / ".join(map(str, values))
        for column in ("model", "gpu", "engine", "engine_version")
        if (values := runs[column].drop_nulls().unique(maintain_order=True).to_list())
    )
    facts = [
        f"{runs.height:,} run{'s' if runs.height > 1 else ''} on {served}: "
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


def run_document(store: Store, runs: pl.DataFrame) -> Document:
    """A run's document, with what its page adds. `runs` has the run's one row of `runs_where`."""
    run = runs.row(0, named=True)
    document = RunResult.of(store, run["run_id"]).document()
    document.warnings = of_runs(store, [run["run_id"]])[run["run_id"]] or document.warnings
    document.limits = _NOT_SHOWN
    if run["requests"]:
        document.facts = _facts(store, runs, run, run["load"])
        document.trust = [*_trust(runs, []), "It is one run of one config, so there is no interval."]
    return document


@dataclass(frozen=True)
class CompareResult(Result):
    outcome: Outcome
    store: Store | None = field(default=None, repr=False)  # that has the experiment, if it is one

    @property
    def warnings(self) -> list[str]:
        return self.outcome.warnings

    def as_json(self) -> dict[str, Any]:
        return self.outcome.as_json()

    def document(self) -> Document:
        if self.store:
            return experiment_document(self.store, self.outcome)
        rows = self.outcome.comparisons
        first, *others = wording.answers(rows) or ["There is no figure that both have."]
        return Document(
            self.outcome.experiment,
            first,
            rows[0]["source"] if rows else None,
            caution="Not decision-eligible",
            evidence=others,
            table=Table(wording.TABLE_COLUMNS, wording.table(rows)),
            trust=wording.cautions(rows),
        )


@job(CompareRequest)
def compare(store: StoreOrPath, request: CompareRequest) -> CompareResult:
    """Give the verdict of a stored experiment, of two runs, or of throughputs measured elsewhere."""
    name, *other = request.subjects
    if other:
        rows = compare_runs(open_store(store, create=False), name, other[0], request.price)
        return CompareResult(Outcome(f"{other[0]} against {name}", None, rows, {}, []))
    if (path := Path(name)).is_file():
        rows = compare_figures(path.stem, *read_figures(path), request.price)
        return CompareResult(Outcome(path.stem, None, rows, {}, []))
    if path.suffix.lower() == ".csv":
        raise InputError(f"There is no file {path}. Check the path.")
    store = open_store(store, create=False)
    return CompareResult(outcome_of(store, name, request.execution, request.price), store)
