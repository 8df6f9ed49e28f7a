"""The experiment flow: fit the traffic, run each position as a task, and publish the verdict."""

import logging
from pathlib import Path
from typing import Any

from prefect import flow, runtime, task
from prefect.cache_policies import NO_CACHE

from tracefit.analysis.experiments.execution import Execution
from tracefit.analysis.experiments.outcome import outcome_of
from tracefit.analysis.experiments.places import check_place, check_startable, open_place
from tracefit.analysis.experiments.schedule import fit_traffic, load_experiment
from tracefit.analysis.report.writing import write_report
from tracefit.analysis.store import open_store
from tracefit.flows.artifacts import logging_to_prefect, publish_outcome
from tracefit.flows.secrets import read_secret

log = logging.getLogger(__name__)


@flow(name="tracefit-experiment")
def experiment_flow(file: Path, store: Path | None = None, resume: bool = False) -> dict[str, Any]:
    """Run an experiment file, and return what `tracefit run --json` prints.

    Args:
        file: The experiment file.
        store: The store's folder. Default: $TRACEFIT_STORE, else ./tracefit-store.
        resume: Keep the finished positions of the latest execution, and run the rest.
    """
    with logging_to_prefect():
        opened = open_store(store)
        experiment = load_experiment(file, opened, runtime.flow_run.scheduled_start_time)
        check_place(experiment)
        check_startable(experiment)
        execution = Execution.begin(opened, experiment, resume=resume, flow_run_id=runtime.flow_run.id)
        positions = {position.number: position for position in execution.remaining()}
        total = len(experiment.positions())
        if experiment.traffic:
            task(lambda: fit_traffic(opened, experiment), name="fit", cache_policy=NO_CACHE)()
        with open_place(experiment, read_secret) as place:
            # A measurement is never retried or cached: it would be another observation under the same name.
            @task(name="position", task_run_name="position {number}", cache_policy=NO_CACHE)
            def run_position(number: int) -> list[str]:
                log.info("Position %s of %s: %s", number, total, positions[number].config.name)
                return execution.run_position(place, positions[number])

            for number in positions:
                run_position(number)
        outcome = outcome_of(opened, experiment.file.name, execution.number)
        publish_outcome(outcome)
        report = write_report(opened, outcome.experiment, kind="experiment", execution=execution.number)
        return outcome.as_json() | {"report": str(report)}
