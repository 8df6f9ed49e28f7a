"""`tracefit run`."""

import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from tracefit import analysis
from tracefit.flows.cli.app import COMMON, MEASURE, Common, app
from tracefit.flows.cli.options import show
from tracefit.flows.cli.output import fail, log_diagnostics, print_json, print_table, say
from tracefit.replay.core.errors import InputError, NotKnown, refuse_failures

if TYPE_CHECKING:
    from tracefit.analysis.experiments.estimate import Estimate
    from tracefit.analysis.experiments.run import ExperimentResult
    from tracefit.analysis.experiments.schedule import Experiment
    from tracefit.analysis.store import Store

log = logging.getLogger(__name__)


@app.command(group=MEASURE)
def run(file: Path, /, *, dry_run: bool = False, resume: bool = False, common: Common = COMMON) -> int:
    """Run an experiment file, and print the verdict. It is a flow run if you have set a Prefect server.

    Example: `tracefit run sample_traces/sweep.toml`

    Parameters
    ----------
    file
        The experiment file, in TOML.
    dry_run
        Print the order, the expected time and spend, and what the rounds can detect, and check all that can
        be known for free. Nothing is started or rented.
    resume
        Keep the finished positions of this experiment's latest execution, and run the rest.
    """
    from tracefit.analysis.experiments.execution import to_resume
    from tracefit.analysis.experiments.file import read_experiment
    from tracefit.analysis.experiments.schedule import load_experiment
    from tracefit.flows.prefect_server import has_prefect_server

    store = common.open()
    # Bad input is refused here, before the wait for Prefect.
    resumed = to_resume(store, read_experiment(file).name, resume)
    experiment = load_experiment(file, store, resumed=resumed)
    if dry_run:
        _dry_run(store, experiment, resumed["execution"] if resumed else None, common.json)
        return 0
    experiment.backend.check_this_machine(experiment.configs)
    if has_prefect_server() or any(name.startswith("prefect:") for name in experiment.backend.secret_names()):
        result, page = _as_a_flow(store, file, resume)
    else:
        with _terminated_as_if_interrupted():
            result = analysis.run(store, file, resume=resume)
        found = result.outcome
        page = analysis.report(store, found.experiment, kind="experiment", execution=found.execution).report
    show(result, common, report=str(page))
    if not common.json:
        say(f"\nReport: {page}")
    return fail(result.problem, 1) if result.problem else 0


def _as_a_flow(store: "Store", file: Path, resume: bool) -> tuple["ExperimentResult", Path | None]:
    from tracefit.analysis.experiments.outcome import outcome_of
    from tracefit.analysis.experiments.run import ExperimentResult
    from tracefit.flows.prefect_server import prefect_api

    with prefect_api():
        from tracefit.flows.experiment import ExperimentFailed, experiment_flow

        try:
            printed, problem = experiment_flow(file.absolute(), store.root, resume), None
        except ExperimentFailed as error:
            printed, problem = error.result, str(error)
    outcome = outcome_of(store, printed["experiment"], printed["execution"])
    return ExperimentResult(outcome, store, problem), Path(printed["report"])


@contextmanager
def _terminated_as_if_interrupted() -> Iterator[None]:
    """So that SIGTERM, too, deletes the rented machines before the command ends."""
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, usual)


def _secret_if_set(name: str) -> str:
    """A file may be tried on a laptop, and run where its secrets are."""
    from tracefit.flows.prefect_server import read_secret

    try:
        return read_secret(name)
    except InputError as error:
        raise NotKnown(str(error)) from None


def _dry_run(store: "Store", experiment: "Experiment", resumed: int | None, as_json: bool) -> None:
    from tracefit.analysis.experiments.estimate import estimate
    from tracefit.analysis.experiments.execution import Execution, booking_of, next_number
    from tracefit.flows.prefect_server import prefect_api

    number, backend = resumed or next_number(store, experiment.file.name), experiment.backend
    left = Execution(store, experiment, number).remaining()
    booking = booking_of(
        store, experiment, number, [p.config for p in left], _secret_if_set, resumed=bool(resumed)
    )
    with (
        prefect_api()
        if any(name.startswith("prefect:") for name in backend.secret_names())
        else nullcontext()
    ):
        checks = [*backend.preflight(booking, thorough=True)]
    expected, budget = estimate(experiment, left), experiment.file.budget
    log_diagnostics(experiment.traffic.warnings if experiment.traffic else ())
    priced = any(check.name == "budget" and check.status != "not checked" for check in checks)
    if budget and not priced and (expected.usd or 0) > budget.max_usd:
        log.warning(
            "At these prices the plan does not fit max_usd = %g, and would be refused.", budget.max_usd
        )
    rows = [{"check": check.name, "status": check.status, "detail": check.detail} for check in checks]
    if as_json:
        print_json(
            {"experiment": experiment.file.name, "comparisons": [], **asdict(expected), "checks": rows}
        )
    else:
        _show_estimate(experiment, expected)
        if rows:
            say()
            print_table([*rows[0]], ([*row.values()] for row in rows))
    refuse_failures(checks)


def _show_estimate(experiment: "Experiment", expected: "Estimate") -> None:
    from tracefit.analysis.experiments.estimate import power_of

    budget = experiment.file.budget
    spend = "unknown without price_per_hour" if expected.usd is None else f"${expected.usd:,.2f}"
    say(f"Experiment {experiment.file.name}, on kind = {experiment.file.server.kind}")
    say(f"Order:     {', '.join(expected.order)}")
    say(f"Each runs: {'; '.join(expected.cells)}")
    say(
        f"At most:   {expected.requests:,} requests, {expected.prompt_tokens:,} prompt tokens, "
        f"{expected.output_tokens:,} output tokens"
    )
    say(f"Time:      about {expected.seconds / 60:,.1f} minutes, assuming that {expected.assumption}")
    say(f"Spend:     {spend}" + (f", and at most ${budget.max_usd:,.2f}" if budget else ""))
    say(f"Rounds:    {power_of(experiment)}")
