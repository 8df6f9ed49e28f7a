"""The planning flows: a plan, on local cores or on Dask; and the loop that measures it and plans again."""

import logging
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.task_runners import ThreadPoolTaskRunner

from tracefit.analysis.calibration.calibrate import calibrate
from tracefit.analysis.calibration.cases import Case
from tracefit.analysis.calibration.predictions import save_predictions
from tracefit.analysis.calibration.records import cases_of
from tracefit.analysis.experiments.schedule import load_experiment
from tracefit.analysis.jobs.requests import ServerDescription
from tracefit.analysis.planning.candidates import CORES, FanOut, batch_key
from tracefit.analysis.planning.plan import Plan, make_plan, read_problem, stored_plan
from tracefit.analysis.planning.question import Question
from tracefit.analysis.planning.sizing import Batch, Sizing, size_batch
from tracefit.analysis.planning.verify import Verification, read_server, write_verifications
from tracefit.analysis.reports.writing import find_report
from tracefit.analysis.store import Store
from tracefit.analysis.whatif.window import Task
from tracefit.flows.artifacts import artifact_key, logging_to_prefect, publish_summary
from tracefit.flows.clock import scheduled_time
from tracefit.flows.experiment import experiment_flow
from tracefit.flows.parameters import recorded_without_secrets
from tracefit.flows.remote import worker_store
from tracefit.flows.secrets import read_secret
from tracefit.flows.tasks import paid_work
from tracefit.replay.core.errors import InputError, RunError
from tracefit.replay.workload.options import Selection

log = logging.getLogger(__name__)

_CONNECT_S = 15


def _batch_key(_context: object, inputs: dict[str, Any]) -> str:
    return str(inputs["key"])


# It is pure, so a worker that has lost its store, or a plan that was cut short, need not simulate again.
@task(
    name="size-candidates",
    task_run_name="size {setup}",
    cache_key_fn=_batch_key,
    persist_result=True,
    cache_expiration=timedelta(days=30),
)
def size_task(setup: str, key: str, work: Callable[[], list[Sizing]]) -> list[Sizing]:
    """The work comes as a function, which Prefect and Dask pass on without searching it for futures."""
    return work()


def as_tasks(sized_for: Task, batches: Sequence[Batch]) -> list[list[Sizing]]:
    """A task run for the configs of each setup."""
    futures = [
        size_task.submit(
            f"{first.parallel.gpus} × {first.gpu and first.gpu.name}, TP{first.parallel.tensor}",
            batch_key(sized_for, batch),
            partial(size_batch, sized_for, batch),
        )
        for batch in batches
        for first in [batch.fleets[0].replica]
    ]
    return [future.result() for future in futures]


def on_dask(address: str) -> FanOut:
    """Size candidates on the workers of a Dask scheduler. Call it within a flow."""
    try:
        from distributed import Client
        from prefect_dask.task_runners import DaskTaskRunner
    except ImportError:
        raise InputError("--dask needs prefect-dask. Install it, or tracefit with its dask extra.") from None
    try:
        client = Client(address, timeout=_CONNECT_S, set_as_default=False)  # type: ignore[no-untyped-call]
        with client:
            client.wait_for_workers(1, timeout=_CONNECT_S)
    except (OSError, ValueError) as error:
        raise RunError(
            f"No Dask worker answers at {address}: {error}. Start the cluster, or drop --dask."
        ) from None

    def fan_out(sized_for: Task, batches: Sequence[Batch]) -> list[list[Sizing]]:

        @flow(name="tracefit-size-on-dask", task_runner=DaskTaskRunner(address=address), persist_result=False)
        def sizing() -> list[list[Sizing]]:
            return as_tasks(sized_for, batches)

        return sizing()

    return fan_out


@recorded_without_secrets
@flow(name="tracefit-plan", task_runner=ThreadPoolTaskRunner[Any](CORES))
def plan_flow(
    question: Question,
    store: Path | None = None,
    dask: str | None = None,
    verify: bool = False,
    loop: bool = False,
    server: Path | None = None,
    finalists: int = 3,
    out: Path | None = None,
    remote: str | None = None,
) -> dict[str, Any]:
    """Make a plan, and return what `tracefit plan --json` prints.

    Args:
        question: The trace, the model, the SLO and the search. Its since counts from the scheduled time.
        store: The store's folder. Default: $TRACEFIT_STORE, else ./tracefit-store.
        dask: The address of a Dask scheduler. Default: this machine's cores.
        verify: Write an experiment file for each finalist.
        loop: Run those files too, calibrate on them, and plan again.
        server: A TOML file whose [server], [protocol] and [budget] say where finalists are measured.
        finalists: How many setups are verified.
        out: The folder for experiment and calibration files. Default: plans/ in the store.
        remote: s3://, gs:// or az://BUCKET/PREFIX that keeps the store, if the disk does not last.
    """
    if loop and not server:
        raise InputError("The loop starts servers and may spend money. Say where, with --server FILE.toml.")
    with logging_to_prefect(), worker_store(store, remote) as opened:
        fan_out = on_dask(dask) if dask else as_tasks
        problem = read_problem(opened, question, read_secret, scheduled_time())
        folder = out or opened.root / "plans"
        tables = read_server(server, problem.space)
        plan = make_plan(opened, problem, fan_out)
        files = write_verifications(opened, plan, folder, tables, finalists) if verify or loop else []
        extra: dict[str, Any] = {"verify": [str(each.file) for each in files]}
        if loop:
            log.info("Before measuring: %s", stored_plan(opened, plan.plan_id)["answers"][0])
            with paid_work():
                measured = _measure(opened, plan, files)
            fits = [_calibrate(opened, plan, cases, folder) for cases in measured.values()]
            extra |= {"first_plan_id": plan.plan_id, "calibrations": [*map(str, fits)]}
            run_ids = [case.run_id or "" for cases in measured.values() for case in cases]
            plan = make_plan(opened, problem.with_calibrations(fits), fan_out, measured_runs=run_ids)
        result, report = stored_plan(opened, plan.plan_id), find_report(opened, plan.plan_id, "plan")
        publish_summary(report.summary, "The plan", "plan", result["trace"])
        return result | extra | {"report": str(report.write(opened))}


def _measure(store: Store, plan: Plan, files: Sequence[Verification]) -> dict[str, list[Case]]:
    """The runs that ended well, by GPU. One finalist that cannot be had does not waste the others."""
    if not files:
        raise RunError(
            f"No candidate comes near the SLO, so there is nothing to measure. See the plan {plan.plan_id}."
        )
    for each in files:  # before anything is spent
        experiment = load_experiment(each.file, store)
        experiment.backend.check_this_machine(experiment.configs)
    question, measured = plan.problem.question, dict[str, list[Case]]()
    for each in files:
        try:
            experiment_flow(each.file.absolute(), store.root)
            described = ServerDescription(
                model=question.model or plan.problem.space.model.serve_as,
                gpu=each.gpu,
                gpu_file=question.gpu_file,
            )
            cases = cases_of(store, each.experiment, described, Selection())
        except (InputError, RunError) as error:
            log.warning("%s gave nothing to calibrate on: %s", each.experiment, error)
        else:
            measured.setdefault(each.gpu, []).extend(cases)
    if not measured:
        raise RunError(
            f"No finalist was measured, for the reasons above. The plan {plan.plan_id} is stored, unverified."
        )
    return measured


calibrate_task = task(name="calibrate", cache_policy=NO_CACHE, persist_result=False)(calibrate)


def _calibrate(store: Store, plan: Plan, cases: list[Case], folder: Path) -> Path:
    result = calibrate_task(cases)
    gpu = cases[0].fleet.replica.gpu
    assert gpu
    for warning in result.warnings:
        log.warning("%s: %s", gpu.name, warning)
    path = folder / f"{artifact_key(plan.plan_id, gpu.name).removeprefix('tracefit-')}.json"
    result.calibration.write(path)
    space = plan.problem.space
    save_predictions(store, cases, result.calibration, space.fleet(gpu).replica.calibration)
    return path
