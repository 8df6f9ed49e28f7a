"""`tracefit run`."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from tracefit.flows.cli.app import COMMON, Common, app
from tracefit.flows.cli.output import fail, print_json, say

if TYPE_CHECKING:
    from tracefit.analysis.experiments.schedule import Experiment, Position

log = logging.getLogger(__name__)


@app.command
def run(file: Path, /, *, dry_run: bool = False, resume: bool = False, common: Common = COMMON) -> int:
    """Run an experiment file as a Prefect flow, and print the verdict.

    Example: `tracefit run sample_traces/sweep.toml`

    Parameters
    ----------
    file
        The experiment file, in TOML.
    dry_run
        Print the order, the ceilings, and the expected time and spend. Nothing is sent and no key is read.
    resume
        Keep the finished positions of this experiment's latest execution, and run the rest.
    """
    from tracefit.analysis.experiments.execution import Execution, to_resume
    from tracefit.analysis.experiments.file import read_experiment
    from tracefit.analysis.experiments.outcome import outcome_of
    from tracefit.analysis.experiments.places import check_place, check_startable
    from tracefit.analysis.experiments.schedule import load_experiment
    from tracefit.flows.cli.verdict import show_outcome
    from tracefit.flows.prefect_server import prefect_api

    store = common.open()
    # Bad input is refused here, before the wait for Prefect.
    resumed = to_resume(store, read_experiment(file).name, resume)
    experiment = load_experiment(file, store, resumed=resumed)
    check_place(experiment)
    if dry_run:
        left = Execution(store, experiment, resumed["execution"]).remaining() if resumed else None
        _show_estimate(experiment, left, common.json)
        return 0
    check_startable(experiment)
    with prefect_api():
        from tracefit.flows.experiment import ExperimentFailed, experiment_flow

        failure = None
        try:
            result = experiment_flow(file.absolute(), store.root, resume)
        except ExperimentFailed as error:
            result, failure = error.result, error
    outcome = outcome_of(store, result["experiment"], result["execution"])
    show_outcome(outcome, common.json, report=result["report"])
    if not common.json:
        say(f"\nReport: {result['report']}")
    return fail(str(failure), 1) if failure else 0


def _show_estimate(experiment: "Experiment", positions: "list[Position] | None", as_json: bool) -> None:
    from tracefit.analysis.experiments.estimate import estimate

    expected = estimate(experiment, positions)
    for warning in experiment.traffic.warnings if experiment.traffic else ():
        log.warning("%s", warning)
    budget = experiment.file.budget
    if budget and (expected.usd or 0) > budget.max_usd:
        log.warning(
            "At these prices the plan does not fit max_usd = %g, and would be refused.", budget.max_usd
        )
    if as_json:
        print_json({"experiment": experiment.file.name, "comparisons": [], **asdict(expected)})
        return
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
