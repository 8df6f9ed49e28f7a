"""Which figures the page of an experiment and of a run has."""

from tracefit.analysis.document.figure import Clock, Figure
from tracefit.analysis.document.model import Row
from tracefit.analysis.document.words import cell_words
from tracefit.analysis.experiments.document import Focus
from tracefit.analysis.experiments.outcome import Outcome
from tracefit.analysis.reports import effects, latency, phases
from tracefit.analysis.reports.traffic import traffic_figures
from tracefit.analysis.store import Store
from tracefit.analysis.store.catalog import literal
from tracefit.analysis.traffic.facts import logged_period


def experiment_figures(store: Store, outcome: Outcome) -> list[Figure | None]:
    if not (focus := Focus.of(store, outcome)):
        return []
    first, names, ours = focus.first, focus.configs, focus.condition
    lead = focus.deciding[0] if focus.deciding else None
    cell, where = effects.of_cell(lead or first), f", for {cell_words(first['workload'], focus.load)}"
    alike = focus.runs.filter(workload=first["workload"]).drop_nulls("ttft_p95_ms")
    hardest = alike.sort("preemptions", "ttft_p95_ms", nulls_last=True, descending=True).row(0, named=True)
    return [
        *([effects.effects(store, lead, names), effects.positions(store, lead, names)] if lead else []),
        effects.capacity_search(store, ours, first, names),
        None if "shape_map" in outcome.tables else effects.curve(store, ours, first),
        effects.shape_map(store, ours, first["source"]),
        phases.of_runs(store, cell, names, first),
        latency.distributions(store, cell, names, first, where),
        latency.timeline(store, hardest, _clock(store, hardest)),
        *traffic_figures(store, first["trace"], first["trace_version"], first["run_id"]),
    ]


def run_figures(store: Store, run: Row) -> list[Figure | None]:
    this, names = f"run_id = {literal(run['run_id'])}", [run["config"] or "this run"]
    return [
        phases.of_runs(store, this, names, run),
        latency.distributions(store, this, names, run, ""),
        latency.timeline(store, run, _clock(store, run)),
        *traffic_figures(store, run["trace"], run["trace_version"], run["run_id"]),
    ]


def _clock(store: Store, run: Row) -> Clock:
    """A closed loop, or one that waits for turns, does not keep the log's time."""
    logged = logged_period(store, run) if run["speed"] and "wait_for_turns" not in run["load"] else None
    return Clock(logged[0], run["speed"]) if logged else Clock()
