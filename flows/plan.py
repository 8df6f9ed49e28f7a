"""The planning flows: a plan, on local cores or on Dask; and the loop that measures it and plans again."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from prefect import flow, task
from prefect.task_runners import ThreadPoolTaskRunner

from tracefit.analysis.planning.plan import plan_and_check
from tracefit.analysis.planning.question import Checking, Question
from tracefit.analysis.planning.search import FanOut, batch_key
from tracefit.analysis.planning.space import read_problem
from tracefit.analysis.reports.writing import find_report
from tracefit.analysis.store import Store
from tracefit.analysis.whatif.demand import Task
from tracefit.analysis.whatif.runner import CORES
from tracefit.analysis.whatif.sizing import Batch, Sizing, size_batch
from tracefit.flows.experiment import experiment_flow
from tracefit.flows.prefect_server import read_secret
from tracefit.flows.tasks import (
    logging_to_prefect,
    paid_work,
    publish_summary,
    recorded_without_secrets,
    scheduled_time,
    worker_store,
)
from tracefit.replay.core.errors import InputError, RunError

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
    """Size candidates on the workers of a Dask scheduler."""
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
    measures = verify or loop
    checking = Checking(
        verify=verify,
        loop=loop,
        finalists=finalists,
        server=server if measures else None,
        out=out if measures else None,
    )
    with logging_to_prefect(), worker_store(store, remote) as opened:
        fan_out = on_dask(dask) if dask else as_tasks
        problem = read_problem(opened, question, read_secret, scheduled_time())
        result = plan_and_check(opened, problem, checking, fan_out, _as_a_subflow)
        report = find_report(opened, result.plan_id, "plan")
        publish_summary(report.summary, "The plan", "plan", result.plan.trace)
        return result.as_json() | {"report": str(report.write(opened))}


def _as_a_subflow(store: Store, file: Path) -> None:
    with paid_work():
        experiment_flow(file, store.root)
