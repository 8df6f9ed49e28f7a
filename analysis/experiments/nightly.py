"""The check of an experiment's baseline on requests that never change, so that only the server can."""

import logging
from typing import Any

import polars as pl

from tracefit.analysis.experiments.check import Check, MetricFinding, run_check
from tracefit.analysis.experiments.execution import Execution
from tracefit.analysis.experiments.replay import retry_on_new_host
from tracefit.analysis.experiments.schedule import served_by
from tracefit.analysis.store.loading import load_trace
from tracefit.analysis.store.runs import Label
from tracefit.analysis.store.traces import save_trace
from tracefit.replay.backends.backend import Session
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload.options import Selection
from tracefit.replay.workload.select import select

log = logging.getLogger(__name__)

_SINCE_THE_START = """
SELECT * FROM run_summary SEMI JOIN parts.checks USING (run_id)
WHERE trace = ? AND started_at >= (SELECT started_at FROM experiments WHERE experiment = ? AND execution = ?)
ORDER BY started_at
"""


def check_baseline(execution: Execution, session: Session, reference: str, *, reset: bool) -> dict[str, Any]:
    """Replay the stored trace `reference` at the experiment's first load, and judge the run."""
    store, experiment = execution.store, execution.experiment
    if store.query("SELECT 1 FROM traces WHERE trace = ?", [reference]).is_empty():
        assert experiment.traffic
        # They were chosen for this server, under however many names the log had them.
        chosen = experiment.traffic.measured.with_columns(model=pl.lit(None, pl.String))
        save_trace(store, Trace.from_frame(reference, chosen, experiment.traffic.hash_block_size))
        log.info(f"Pinned these {chosen.height:,} requests as {reference}, which every later check replays.")
    trace, baseline = load_trace(store, reference), experiment.configs[0]
    if (workload := select(trace, Selection())).undecided_models:
        own = Selection(log_model=experiment.file.workload.log_model)
        workload = select(trace, own, served=served_by(experiment.backend, baseline))
    label = Label(config=baseline.name, price_per_hour=baseline.price_per_hour, slo=experiment.file.slo)
    log.info("Checking %s on %s", baseline.name, reference)
    load = experiment.cells[0].load
    return retry_on_new_host(
        session,
        baseline,
        lambda target: run_check(store, target, workload, load, label, reset=reset).as_json(),
    )


def finished_check(execution: Execution, reference: str) -> dict[str, Any] | None:
    """The check that an earlier attempt at this execution saw through."""
    runs = execution.store.query(_SINCE_THE_START, [reference, *execution.key])
    if runs.is_empty():
        return None
    run = runs.row(0, named=True)
    rows = execution.store.query(
        "SELECT * EXCLUDE (run_id) FROM parts.checks WHERE run_id = ?", [run["run_id"]]
    )
    return Check(run, [MetricFinding(**row) for row in rows.to_dicts()]).as_json()
