"""The experiment flow: fit the traffic, run each position as a task, and publish the verdict."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from prefect import flow, runtime, task
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.assets import materialize
from prefect.cache_policies import NO_CACHE

from tracefit.analysis.experiments.booking import booking_of
from tracefit.analysis.experiments.estimate import power_of
from tracefit.analysis.experiments.execution import Execution, next_number, to_resume
from tracefit.analysis.experiments.file import read_experiment
from tracefit.analysis.experiments.locks import lock_file
from tracefit.analysis.experiments.outcome import Outcome, outcome_of
from tracefit.analysis.experiments.schedule import Experiment, Position, fit_traffic, load_experiment
from tracefit.analysis.reports.writing import find_report
from tracefit.analysis.store import Store
from tracefit.analysis.store.syncing import checkpoint
from tracefit.flows.artifacts import (
    logging_to_prefect,
    publish_outcome,
    publish_table,
    unless_prefect_is_down,
)
from tracefit.flows.assets import asset
from tracefit.flows.clock import scheduled_time
from tracefit.flows.parameters import recorded_without_secrets
from tracefit.flows.remote import worker_store
from tracefit.flows.secrets import read_secret
from tracefit.flows.tasks import paid_work, retrying
from tracefit.replay.backends.backend import Session
from tracefit.replay.core.checks import refuse_failures
from tracefit.replay.core.errors import RunError
from tracefit.replay.rental.budget import BudgetReached
from tracefit.replay.servers.locks import locked

log = logging.getLogger(__name__)

_LEASES = """
SELECT lease, gpu, gpu_count, ending, price_per_hour, billed_s, measured_s, usd
FROM leases WHERE experiment = ? AND execution = ?
"""


class ExperimentFailed(RunError):
    """An experiment came to an end, but not a good one. `result` is what it found."""

    def __init__(self, message: str, result: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.result = result or {}


@recorded_without_secrets
@flow(name="tracefit-experiment")
def experiment_flow(
    file: Path, store: Path | None = None, resume: bool = False, remote: str | None = None
) -> dict[str, Any]:
    """Run an experiment file, and return what `tracefit run --json` prints.

    A run that Prefect retries or reschedules goes on where it was. Relative times count from the scheduled
    time. The run fails if a position is missing or invalid.

    Args:
        file: The experiment file.
        store: The store's folder. Default: $TRACEFIT_STORE, else ./tracefit-store.
        resume: Keep the finished positions of the latest execution, and run the rest.
        remote: s3://, gs:// or az://BUCKET/PREFIX that keeps the store, if the disk does not last.
    """
    with (
        logging_to_prefect(),
        worker_store(store, remote) as opened,
        begun(file, opened, resume) as execution,
    ):
        return carry_out(execution)


@contextmanager
def begun(file: Path, store: Store, resume: bool, *, extra_start: bool = False) -> Iterator[Execution]:
    """This flow run's execution. With `extra_start`, the budget must cover one more start of the baseline."""
    name, flow_run_id = read_experiment(file).name, runtime.flow_run.id
    with locked(lock_file(store, f"experiment {name}"), f"another run of the experiment {name}"):
        resumed = to_resume(store, name, resume, flow_run_id)
        experiment = load_experiment(file, store, scheduled_time(), resumed)
        if checkpoint(store, required=True):  # a version that was just ingested may now have another number
            experiment = load_experiment(file, store, scheduled_time(), resumed)
        backend = experiment.backend
        backend.check_this_machine(experiment.configs)
        number = resumed["execution"] if resumed else next_number(store, name)
        starts = [
            *experiment.configs[:extra_start],
            *(p.config for p in Execution(store, experiment, number).remaining()),
        ]
        booking = booking_of(store, experiment, number, starts, read_secret, resumed=bool(resumed))
        # A refusal leaves no empty execution in front of the last good one.
        checks = [*backend.preflight(booking, thorough=backend.rents)]
        refuse_failures(checks)
        if backend.rents:
            for check in checks:
                log.info("Checked %s: %s. %s", check.name, check.status, check.detail)
            log.info("%s", power_of(experiment))
        with paid_work():
            execution = Execution.begin(store, experiment, resume=resume, flow_run_id=flow_run_id)
            if checkpoint(store, required=True) and (ours := to_resume(store, name, False, flow_run_id)):
                execution = replace(execution, number=ours["execution"])  # another worker may have been first
            yield execution


@task(name="fit", task_run_name="fit {experiment.traffic.trace}", cache_policy=NO_CACHE)
def fit_task(store: Store, experiment: Experiment) -> None:
    fit_traffic(store, experiment)


# A measurement is never retried or cached: it would be another observation under the same name.
@task(
    name="position",
    task_run_name="position {position.number}: {position.config.name}",
    cache_policy=NO_CACHE,
    retries=0,
)
def position_task(execution: Execution, session: Session, position: Position) -> list[str]:
    log.info(
        "Position %s of %s: %s", position.number, len(execution.experiment.positions()), position.config.name
    )
    run_ids = execution.run_position(session, position)
    checkpoint(execution.store)
    return run_ids


def verdict(store: Store, experiment: str, execution: int) -> tuple[Outcome, Path]:
    outcome = outcome_of(store, experiment, execution)
    report = find_report(store, experiment, "experiment", execution)
    page = report.write(store)
    publish_outcome(outcome, report.summary)
    return outcome, page


def carry_out(execution: Execution, first: Callable[[Session], None] | None = None) -> dict[str, Any]:
    """Run the remaining positions, and publish. `first` may use the baseline on the same machine."""
    store, experiment, positions = execution.store, execution.experiment, execution.remaining()
    starts = [*experiment.configs[: bool(first)], *(position.config for position in positions)]
    total, problem, traffic = len(experiment.positions()), None, experiment.traffic
    if traffic:
        retrying(fit_task)(store, experiment)
    progress: Any = create_progress_artifact(100 * (1 - len(positions) / total), description="Positions done")
    try:
        with experiment.backend.acquire(
            booking_of(store, experiment, execution.number, starts, read_secret)
        ) as session:
            if first:
                first(session)
            for done, position in enumerate(positions, total - len(positions) + 1):
                position_task(execution, session, position)
                with unless_prefect_is_down():
                    update_progress_artifact(progress, 100 * done / total)
    except BudgetReached as error:
        if len(execution.remaining()) == total:
            raise
        problem = str(error)
    finally:
        if (leases := store.query(_LEASES, execution.key)).height:
            billed_s, measured_s, usd = leases.select("billed_s", "measured_s", "usd").sum().row(0)
            log.info(
                f"Rented for {billed_s / 60:.1f} minutes, {measured_s / 60:.1f} of them measured: ${usd:.2f}."
            )
            publish_table(leases.to_dicts(), "Rented machines", experiment.file.name, "leases")
    outcome, report = materialize(
        asset(store.root, "experiment", experiment.file.name),
        asset_deps=[asset(store.root, "trace", traffic.trace)] if traffic else [],
        name="verdict",
        cache_policy=NO_CACHE,
    )(verdict)(store, experiment.file.name, execution.number)
    result = outcome.as_json() | {"report": str(report)}
    if problem or not outcome.succeeded:
        problem = problem or f"{outcome.experiment} did not succeed. Its warnings and its report say why."
        raise ExperimentFailed(problem, result)
    return result
