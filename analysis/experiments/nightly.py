"""What a night adds to its experiment: the traffic's drift, and a check of the baseline.

The check replays requests that never change, so that only the server can.
"""

import logging
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

import polars as pl

from tracefit.analysis.document.model import Row
from tracefit.analysis.experiments.check import CheckResult, MetricFinding, run_check
from tracefit.analysis.experiments.execution import Execution
from tracefit.analysis.experiments.file import read_experiment
from tracefit.analysis.experiments.replay import retry_on_new_host
from tracefit.analysis.experiments.schedule import served_by
from tracefit.analysis.store import Store
from tracefit.analysis.store.loading import TIMES_AND_LENGTHS, load_period, load_trace
from tracefit.analysis.store.runs import Label
from tracefit.analysis.store.traces import save_trace
from tracefit.replay.backends.backend import Session
from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.remote import is_url, is_web
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload.options import Selection, parse_moment
from tracefit.replay.workload.quality import drift
from tracefit.replay.workload.select import select

log = logging.getLogger(__name__)

_SINCE_THE_START = """
SELECT * FROM run_summary SEMI JOIN parts.checks USING (run_id)
WHERE trace = ? AND started_at >= (SELECT started_at FROM experiments WHERE experiment = ? AND execution = ?)
ORDER BY started_at
"""


def check_baseline(execution: Execution, session: Session, reference: str, *, reset: bool) -> CheckResult:
    """Replay the stored trace `reference` at the experiment's first load, and judge the run."""
    store, experiment = execution.store, execution.experiment
    if store.query("SELECT 1 FROM traces WHERE trace = ? AND requests > 0", [reference]).is_empty():
        assert experiment.traffic
        # They were chosen for this server, under however many names the log had them.
        chosen = experiment.traffic.measured.with_columns(model=pl.lit(None, pl.String))
        pinned = Trace.from_frame(reference, chosen, experiment.traffic.hash_block_size)
        save_trace(store, pinned, if_exists="replace")  # an erasure may have emptied it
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
        lambda server: run_check(store, server, workload, load, label, reset=reset),
    )


def finished_check(execution: Execution, reference: str) -> CheckResult | None:
    """The check that an earlier attempt at this execution saw through."""
    runs = execution.store.query(_SINCE_THE_START, [reference, *execution.key])
    if runs.is_empty():
        return None
    run = runs.row(0, named=True)
    rows = execution.store.query(
        "SELECT * EXCLUDE (run_id) FROM parts.checks WHERE run_id = ?", [run["run_id"]]
    )
    return CheckResult(run, [MetricFinding(**row) for row in rows.to_dicts()])


def nightly_trace(file: Path, logs: list[str] | None, publish: str | None, store: Store) -> str:
    """The name of the trace that the logs are added to. What would fail only after paid work is refused."""
    trace = read_experiment(file).workload.trace
    if not trace or (logs and ("/" in trace or (file.parent / trace).exists())):
        raise InputError(
            f'{file} must name the stored trace that the logs are added to, as in trace = "prod", and no '
            "file or folder beside it may have that name."
        )
    if publish and (is_web(publish) or not is_url(publish)):
        target = Path(publish).expanduser().resolve()
        if "://" in publish or target.is_relative_to(store.root) or target.is_file():
            raise InputError(
                "publish must be a folder outside the store, or s3://, gs:// or az://BUCKET/PREFIX."
            )
    return trace


def period_drift(
    store: Store, name: str, version: int | None, since: str, until: str | None, now: datetime
) -> Row | None:
    """How a period's traffic differs from that of the equally long one before it, if both have any."""
    start, end = parse_moment(since, "since", now), parse_moment(until, "until", now) if until else now
    before, after = (
        load_period(
            store, name, version, a.isoformat(), b.isoformat(), columns=TIMES_AND_LENGTHS, may_be_empty=True
        ).requests
        for a, b in ((start - (end - start), start), (start, end))
    )
    if before.is_empty() or after.is_empty():
        log.info("%s has no traffic in the period before this one, so its drift is not known.", name)
        return None
    found = drift(before, after)
    log.info(
        f"Against the period before: {after.height:,} requests for {before.height:,}, mean prompts "
        f"{found.prompt_mean_change_pct:+.0f}%, mean outputs {found.output_mean_change_pct:+.0f}%. The "
        f"lengths {'differ by more than' if found.moved else 'are within'} chance."
    )
    return {"requests_before": before.height, "requests": after.height, **asdict(found)}
