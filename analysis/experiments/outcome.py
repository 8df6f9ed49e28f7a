"""What an experiment found: its comparisons, its cells, and whatever went wrong."""

from dataclasses import dataclass
from typing import Any

import polars as pl

from tracefit.analysis.comparison.compare import compare_experiment, find_execution, save_comparisons
from tracefit.analysis.document.model import Row
from tracefit.analysis.store import Store
from tracefit.analysis.store.diagnostics import of_runs
from tracefit.replay.core.diagnostic import Diagnostic, worst_first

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
