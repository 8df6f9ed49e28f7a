"""The experiment flow: fit the traffic, run each position as a task, and publish the verdict."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from prefect import flow, runtime, task
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.assets import materialize
from prefect.cache_policies import NO_CACHE

from tracefit.analysis.experiments.compare import Outcome, outcome_of
from tracefit.analysis.experiments.execution import Execution
from tracefit.analysis.experiments.run import Runner
from tracefit.analysis.experiments.schedule import Experiment, Position, fit_traffic
from tracefit.analysis.reports.writing import find_report
from tracefit.analysis.store import Store
from tracefit.flows.prefect_server import read_secret
from tracefit.flows.tasks import (
    asset,
    logging_to_prefect,
    paid_work,
    publish_outcome,
    publish_table,
    recorded_without_secrets,
    retrying,
    scheduled_time,
    unless_prefect_is_down,
    worker_store,
)
from tracefit.replay.backends.backend import Session
from tracefit.replay.core.errors import RunError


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
    with logging_to_prefect(), worker_store(store, remote) as opened:
        runner = FlowRunner(opened)
        with runner.begin(file, resume) as execution:
            return runner.result_of(execution)


class FlowRunner(Runner):
    """Runs an experiment's steps as tasks of the current flow run, and publishes what they find."""

    def __init__(self, store: Store) -> None:
        super().__init__(store, read_secret, scheduled_time(), runtime.flow_run.id)
        self._progress: Any = None
        self._page: Path | None = None

    def result_of(
        self, execution: Execution, first: Callable[[Session], None] | None = None
    ) -> dict[str, Any]:
        """Carry it out, and give what `tracefit run --json` prints, or raise `ExperimentFailed` with it."""
        done = self.carry_out(execution, first)
        result = done.as_json() | {"report": str(self._page)}
        if done.problem:
            raise ExperimentFailed(done.problem, result)
        return result

    def fit(self, execution: Execution) -> None:
        retrying(fit_task)(self.store, execution.experiment)

    def run_position(self, execution: Execution, session: Session, position: Position) -> list[str]:
        return position_task(position, partial(super().run_position, execution, session, position))

    def conclude(self, execution: Execution) -> Outcome:
        root, name, traffic = self.store.root, execution.experiment.file.name, execution.experiment.traffic
        as_task = materialize(
            asset(root, "experiment", name),
            asset_deps=[asset(root, "trace", traffic.trace)] if traffic else [],
            name="verdict",
            cache_policy=NO_CACHE,
        )
        outcome, self._page = as_task(verdict)(self.store, name, execution.number)
        return outcome

    def paid_work(self) -> AbstractContextManager[None]:
        return paid_work()

    def show_progress(self, share: float) -> None:
        if self._progress is None:
            self._progress = create_progress_artifact(100 * share, description="Positions done")
            return
        with unless_prefect_is_down():
            update_progress_artifact(self._progress, 100 * share)

    def show_leases(self, execution: Execution, leases: list[dict[str, Any]]) -> None:
        publish_table(leases, "Rented machines", execution.experiment.file.name, "leases")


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
def position_task(position: Position, work: Callable[[], list[str]]) -> list[str]:
    return work()


def verdict(store: Store, experiment: str, execution: int) -> tuple[Outcome, Path]:
    outcome = outcome_of(store, experiment, execution)
    report = find_report(store, experiment, "experiment", execution)
    page = report.write(store)
    publish_outcome(outcome, report.summary)
    return outcome, page
