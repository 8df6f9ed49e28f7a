"""The `run` job: an experiment from its file to its verdict. A flow runs the same steps as tasks."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from tracefit.analysis.experiments.compare import CompareResult
from tracefit.analysis.experiments.estimate import power_of
from tracefit.analysis.experiments.execution import Execution, booking_of, next_number, to_resume
from tracefit.analysis.experiments.file import read_experiment
from tracefit.analysis.experiments.ledger import lock_file
from tracefit.analysis.experiments.outcome import Outcome, outcome_of
from tracefit.analysis.experiments.schedule import Position, fit_traffic, load_experiment
from tracefit.analysis.jobs.job import StoreOrPath, job
from tracefit.analysis.jobs.requests import RunRequest
from tracefit.analysis.store import Store, open_store
from tracefit.analysis.store.syncing import checkpoint
from tracefit.replay.backends.backend import Session
from tracefit.replay.core.errors import refuse_failures
from tracefit.replay.rental.leases import BudgetReached
from tracefit.replay.servers.endpoint import read_variable
from tracefit.replay.servers.locks import locked

log = logging.getLogger(__name__)

_LEASES = """
SELECT lease, gpu, gpu_count, ending, price_per_hour, billed_s, measured_s, usd
FROM leases WHERE experiment = ? AND execution = ?
"""


@dataclass(frozen=True)
class ExperimentResult(CompareResult):
    problem: str | None = None  # why it did not succeed

    @property
    def exit_status(self) -> int:
        return int(self.problem is not None)


@dataclass
class Runner:
    """Carries an experiment out. A flow overrides the single steps, to make tasks and artifacts of them."""

    store: Store
    read_secret: Callable[[str], str] = read_variable
    now: datetime | None = None  # from which relative times count
    flow_run_id: str | None = None

    @contextmanager
    def begin(self, file: Path, resume: bool, *, extra_start: bool = False) -> Iterator[Execution]:
        """The checked execution. With `extra_start`, the budget must cover another start of the baseline."""
        store, name = self.store, read_experiment(file).name
        with locked(lock_file(store, f"experiment {name}"), f"another run of the experiment {name}"):
            resumed = to_resume(store, name, resume, self.flow_run_id)
            experiment = load_experiment(file, store, self.now, resumed)
            if checkpoint(
                store, required=True
            ):  # a version that was just ingested may now have another number
                experiment = load_experiment(file, store, self.now, resumed)
            backend = experiment.backend
            backend.check_this_machine(experiment.configs)
            number = resumed["execution"] if resumed else next_number(store, name)
            remaining = Execution(store, experiment, number).remaining()
            starts = [*experiment.configs[:extra_start], *(position.config for position in remaining)]
            booking = booking_of(store, experiment, number, starts, self.read_secret, resumed=bool(resumed))
            # A refusal leaves no empty execution in front of the last good one.
            checks = [*backend.preflight(booking, thorough=backend.rents)]
            refuse_failures(checks)
            if backend.rents:
                for check in checks:
                    log.info("Checked %s: %s. %s", check.name, check.status, check.detail)
                log.info("%s", power_of(experiment))
            with self.paid_work():
                execution = Execution.begin(store, experiment, resume=resume, flow_run_id=self.flow_run_id)
                if checkpoint(store, required=True) and (
                    ours := to_resume(store, name, False, self.flow_run_id)
                ):
                    execution = replace(
                        execution, number=ours["execution"]
                    )  # another worker may have been first
                yield execution

    def carry_out(
        self, execution: Execution, first: Callable[[Session], None] | None = None
    ) -> ExperimentResult:
        """Run the remaining positions. `first` may use the baseline on the same machine."""
        experiment, positions = execution.experiment, execution.remaining()
        starts = [*experiment.configs[: bool(first)], *(position.config for position in positions)]
        total, problem = len(experiment.positions()), None
        if experiment.traffic:
            self.fit(execution)
        self.show_progress(1 - len(positions) / total)
        try:
            booking = booking_of(self.store, experiment, execution.number, starts, self.read_secret)
            with experiment.backend.acquire(booking) as session:
                if first:
                    first(session)
                for done, position in enumerate(positions, total - len(positions) + 1):
                    self.run_position(execution, session, position)
                    self.show_progress(done / total)
        except BudgetReached as error:
            if len(execution.remaining()) == total:
                raise
            problem = str(error)
        finally:
            if (leases := self.store.query(_LEASES, execution.key)).height:
                billed_s, measured_s, usd = leases.select("billed_s", "measured_s", "usd").sum().row(0)
                log.info(
                    f"Rented for {billed_s / 60:.1f} minutes, {measured_s / 60:.1f} of them measured: "
                    f"${usd:.2f}."
                )
                self.show_leases(execution, leases.to_dicts())
        outcome = self.conclude(execution)
        if not (problem or outcome.succeeded):
            problem = f"{outcome.experiment} did not succeed. Its warnings and its report say why."
        return ExperimentResult(outcome, self.store, problem)

    def fit(self, execution: Execution) -> None:
        fit_traffic(self.store, execution.experiment)

    def run_position(self, execution: Execution, session: Session, position: Position) -> list[str]:
        total = len(execution.experiment.positions())
        log.info("Position %s of %s: %s", position.number, total, position.config.name)
        run_ids = execution.run_position(session, position)
        checkpoint(self.store)
        return run_ids

    def conclude(self, execution: Execution) -> Outcome:
        return outcome_of(self.store, execution.experiment.file.name, execution.number)

    def paid_work(self) -> AbstractContextManager[None]:
        """Around the work that a flow must not cut short."""
        return nullcontext()

    def show_progress(self, share: float) -> None:
        """The log has a line for each position already."""

    def show_leases(self, execution: Execution, leases: list[dict[str, Any]]) -> None:
        """The log has their total already."""


@job(RunRequest)
def run(store: StoreOrPath, request: RunRequest) -> ExperimentResult:
    """Run an experiment file, and give its verdict."""
    runner = Runner(open_store(store))
    with runner.begin(Path(request.file).absolute(), request.resume) as execution:
        return runner.carry_out(execution)
