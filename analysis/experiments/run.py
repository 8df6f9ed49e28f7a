"""The `run` job: an experiment from its file to its verdict. A flow runs the same steps as tasks."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from tracefit.analysis.document.model import Document, Section, Table
from tracefit.analysis.document.result import Result
from tracefit.analysis.experiments.compare import CompareResult, Outcome, outcome_of
from tracefit.analysis.experiments.execution import Execution, next_number, to_resume
from tracefit.analysis.experiments.file import read_experiment
from tracefit.analysis.experiments.ledger import lock_file
from tracefit.analysis.experiments.schedule import (
    Experiment,
    Forecast,
    Position,
    estimate,
    fit_traffic,
    load_experiment,
    power_of,
)
from tracefit.analysis.jobs.job import StoreOrPath, job
from tracefit.analysis.jobs.requests import RunRequest
from tracefit.analysis.store import Store, open_store
from tracefit.analysis.store.syncing import checkpoint
from tracefit.replay.backends.backend import Session
from tracefit.replay.core.errors import Check, InputError, NotKnown, TracefitError, refuse_failures
from tracefit.replay.rental.leases import BudgetReached
from tracefit.replay.servers.endpoint import ReadSecret, read_variable
from tracefit.replay.servers.process import locked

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


@dataclass(frozen=True)
class DryRunResult(Result):
    """What an experiment would send and cost, and all that can be checked for free."""

    experiment: Experiment
    expected: Forecast
    checks: list[Check]

    @property
    def warnings(self) -> list[str]:
        budget, traffic = self.experiment.file.budget, self.experiment.traffic
        warnings = [*traffic.warnings] if traffic else []
        priced = any(check.name == "budget" and check.status != "not checked" for check in self.checks)
        if budget and not priced and (self.expected.usd or 0) > budget.max_usd:
            warnings.append(
                f"At these prices the plan does not fit max_usd = {budget.max_usd:g}, and would be refused."
            )
        return warnings

    @property
    def problem(self) -> TracefitError | None:
        """The error with which a run would be refused."""
        try:
            refuse_failures(self.checks)
        except TracefitError as error:
            return error
        return None

    @property
    def exit_status(self) -> int:
        return self.problem.exit_status if self.problem else 0

    def as_json(self) -> dict[str, Any]:
        checks = [{"check": each.name, "status": each.status, "detail": each.detail} for each in self.checks]
        return {
            "experiment": self.experiment.file.name,
            "comparisons": [],
            **asdict(self.expected),
            "checks": checks,
        }

    def document(self) -> Document:
        file, expected = self.experiment.file, self.expected
        spend = "unknown without price_per_hour" if expected.usd is None else f"${expected.usd:,.2f}"
        facts = {
            "Order": ", ".join(expected.order),
            "Each runs": "; ".join(expected.cells),
            "At most": f"{expected.requests:,} requests, {expected.prompt_tokens:,} prompt tokens, "
            f"{expected.output_tokens:,} output tokens",
            "Time": f"about {expected.seconds / 60:,.1f} minutes, assuming that {expected.assumption}",
            "Spend": spend + (f", and at most ${file.budget.max_usd:,.2f}" if file.budget else ""),
            "Rounds": power_of(self.experiment),
        }
        checks = Table(("check", "status", "detail"), [(c.name, c.status, c.detail) for c in self.checks])
        return Document(
            "",
            f"Dry run of {file.name}, on kind = {file.server.kind}",
            facts=facts,
            warnings=self.warnings,
            sections=[Section("Checks", tables=[checks])] if self.checks else [],
        )


@dataclass
class Runner:
    """Carries an experiment out. A flow overrides the single steps, to make tasks and artifacts of them."""

    store: Store
    read_secret: Callable[[str], str] = read_variable
    now: datetime | None = None  # from which relative times count
    flow_run_id: str | None = None

    def run(self, file: Path, resume: bool) -> ExperimentResult:
        with self.begin(file, resume) as execution:
            return self.carry_out(execution)

    @contextmanager
    def begin(self, file: Path, resume: bool, *, extra_start: bool = False) -> Iterator[Execution]:
        """The checked execution. With `extra_start`, the budget must cover another start of the baseline."""
        store, name = self.store, read_experiment(file).name
        with locked(lock_file(store, f"experiment {name}"), f"another run of the experiment {name}"):
            resumed = to_resume(store, name, resume, self.flow_run_id)
            experiment = load_experiment(file, store, self.now, resumed)
            if checkpoint(store, required=True):  # a version just ingested may now have another number
                experiment = load_experiment(file, store, self.now, resumed)
            backend = experiment.backend
            backend.check_this_machine(experiment.configs)
            planned = Execution(store, experiment, resumed.execution if resumed else next_number(store, name))
            starts = [*experiment.configs[:extra_start], *(each.config for each in planned.remaining())]
            booking = planned.booking(starts, self.read_secret, resumed=bool(resumed))
            # A refusal leaves no empty execution in front of the last good one.
            checks = [*backend.preflight(booking, thorough=backend.rents)]
            refuse_failures(checks)
            if backend.rents:
                for check in checks:
                    log.info("Checked %s: %s. %s", check.name, check.status, check.detail)
                log.info("%s", power_of(experiment))
            with self.paid_work():
                execution = Execution.begin(store, experiment, resume=resume, flow_run_id=self.flow_run_id)
                synced = checkpoint(store, required=True)  # another worker may have taken its number
                if synced and (ours := to_resume(store, name, False, self.flow_run_id)):
                    execution = replace(execution, number=ours.execution)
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
            with experiment.backend.acquire(execution.booking(starts, self.read_secret)) as session:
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
        """The context of the work that a flow must not cut short."""
        return nullcontext()

    def show_progress(self, share: float) -> None:
        """Show how much is done. Without a flow, the log's line for each position does that."""

    def show_leases(self, execution: Execution, leases: list[dict[str, Any]]) -> None:
        """Show the rented machines. Without a flow, their total in the log does that."""


def dry_run(store: Store, request: RunRequest, read_secret: ReadSecret = read_variable) -> DryRunResult:
    """Estimate and check an experiment. Nothing is started or rented."""

    def secret_if_set(name: str) -> str:  # a file may be tried on a laptop, and run where its secrets are
        try:
            return read_secret(name)
        except InputError as error:
            raise NotKnown(str(error)) from None

    name = read_experiment(request.file).name
    resumed = to_resume(store, name, request.resume)
    experiment = load_experiment(request.file, store, resumed=resumed)
    planned = Execution(store, experiment, resumed.execution if resumed else next_number(store, name))
    left = planned.remaining()
    booking = planned.booking([each.config for each in left], secret_if_set, resumed=bool(resumed))
    checks = [*experiment.backend.preflight(booking, thorough=True)]
    return DryRunResult(experiment, estimate(experiment, left), checks)


@job(RunRequest)
def run(store: StoreOrPath, request: RunRequest) -> ExperimentResult | DryRunResult:
    """Run an experiment file, and give its verdict."""
    if request.dry_run:
        return dry_run(open_store(store), request)
    return Runner(open_store(store)).run(request.file.absolute(), request.resume)
