"""`tracefit run`, `reap` and `serve`: the commands that may need a Prefect server."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from tracefit import analysis
from tracefit.analysis.jobs.requests import ReapRequest, RunRequest
from tracefit.flows.cli.app import COMMON, MEASURE, WATCH, Common, app
from tracefit.flows.cli.options import command, show
from tracefit.flows.cli.output import fail, print_json, print_table, say
from tracefit.replay.core.errors import InputError
from tracefit.replay.workload.options import parse_moment

if TYPE_CHECKING:
    from tracefit.analysis.experiments.run import ExperimentResult
    from tracefit.analysis.store import Store

log = logging.getLogger(__name__)

_REAP_EVERY_S = 900


@command(RunRequest, MEASURE)
def run(request: RunRequest, common: Common) -> int:
    """Run an experiment file, and print the verdict. It is a flow run if you have set a Prefect server.

    Example: `tracefit run sample_traces/sweep.toml`
    """
    from tracefit.analysis.experiments.execution import to_resume
    from tracefit.analysis.experiments.file import read_experiment
    from tracefit.analysis.experiments.run import Runner, dry_run
    from tracefit.analysis.experiments.schedule import load_experiment
    from tracefit.flows.prefect_server import has_prefect_server, read_secret_outside_a_flow

    store, file = common.open(), request.file
    if request.dry_run:
        checked = dry_run(store, request, cache(read_secret_outside_a_flow))
        show(checked, common)
        return fail(str(checked.problem), checked.exit_status) if checked.problem else 0
    # Bad input is refused here, before the wait for Prefect.
    resumed = to_resume(store, read_experiment(file).name, request.resume)
    experiment = load_experiment(file, store, resumed=resumed)
    experiment.backend.check_this_machine(experiment.configs)
    if has_prefect_server() or any(name.startswith("prefect:") for name in experiment.backend.secret_names()):
        result, page = _as_a_flow(store, file, request.resume)
    else:
        with _terminated_as_if_interrupted():
            result = Runner(store).run(file.absolute(), request.resume)
        found = result.outcome
        page = analysis.report(store, found.experiment, kind="experiment", execution=found.execution).report
    show(result, common, report=str(page))
    if not common.json:
        say(f"\nReport: {page}")
    return fail(result.problem, 1) if result.problem else 0


def _as_a_flow(store: "Store", file: Path, resume: bool) -> tuple["ExperimentResult", Path | None]:
    from tracefit.analysis.experiments.compare import outcome_of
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
    """Treat SIGTERM like Ctrl-C, so that the rented machines are deleted before the command ends."""
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, usual)


@command(ReapRequest, WATCH)
def reap(request: ReapRequest, common: Common) -> int:
    """Delete the machines that tracefit leased and whose lease is over. It needs no store.

    Example: `tracefit reap --dry-run`
    """
    from tracefit.analysis.experiments.ledger import reap_machines
    from tracefit.flows.prefect_server import read_secret_outside_a_flow

    findings = reap_machines(common.store, request, read_secret_outside_a_flow)
    if common.json:
        print_json([asdict(finding) for finding in findings])
    elif findings:
        columns = ("machine", "price_per_hour", "action", "reason")
        print_table(columns, ([getattr(finding, name) for name in columns] for finding in findings))
    else:
        say("There is no machine that tracefit leased.")
    return int(any(finding.action == "failed" for finding in findings))


@app.command(group=WATCH)
def serve(
    file: Path,
    /,
    *,
    cron: str = "0 2 * * *",
    timezone: str = "UTC",
    logs: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    publish: str | None = None,
    remote: str | None = None,
    drop_tokens_before: str | None = None,
    common: Common = COMMON,
) -> None:
    """Run the nightly flow on a schedule until stopped, and `reap` every 15 minutes if it rents.

    Example: `tracefit serve nightly.toml --logs s3://logs/vllm/ --cron "0 2 * * *"`

    Parameters
    ----------
    file
        The experiment file. It is read anew for each run.
    cron
        When to run.
    timezone
        The schedule's time zone, such as Europe/Paris.
    logs
        Files, folders, quoted globs or URLs to append to the file's trace before each run.
    publish
        A folder or s3://BUCKET/PREFIX that gets a copy of the store after each run.
    remote
        s3://, gs:// or az://BUCKET/PREFIX that the store syncs with.
    drop_tokens_before
        An age such as 90d. Older runs lose their token times, and keep all else.
    """
    from tracefit.analysis.experiments.configs import backend_of, configs_of
    from tracefit.analysis.experiments.file import read_experiment
    from tracefit.flows.prefect_server import prefect_api

    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "INFO")  # the runs' logs are its output
    os.environ.setdefault("DO_NOT_TRACK", "1")
    store, described = common.open(), read_experiment(file)
    backend = backend_of(described, file.absolute().parent)
    configs_of(described, backend)

    import prefect
    from prefect.client.schemas.schedules import CronSchedule
    from prefect.types.entrypoint import EntrypointType

    from tracefit.analysis.experiments.nightly import nightly_trace
    from tracefit.analysis.store.syncing import sync
    from tracefit.flows.nightly import nightly_flow
    from tracefit.flows.prefect_server import read_secret
    from tracefit.flows.reap import reap_flow
    from tracefit.flows.tasks import artifact_key

    nightly_trace(file, logs, publish, store)
    if drop_tokens_before:
        parse_moment(drop_tokens_before, "--drop-tokens-before", datetime.now(UTC))
    if remote:  # now, and not at two in the morning
        sync(store, remote, everything=False)
    try:
        schedule = CronSchedule(cron=cron, timezone=timezone)
    except ValueError:
        raise InputError(
            f"{cron!r} in {timezone!r} is no schedule. Write one such as --cron '0 2 * * *' --timezone UTC."
        ) from None
    name = artifact_key(described.name).removeprefix("tracefit-")
    # By module, because the flows are installed and not in the working folder.
    common_to_all: dict[str, Any] = {"name": name, "entrypoint_type": EntrypointType.MODULE_PATH}
    kept = {"store": str(store.root), "remote": remote}
    parameters = {"file": str(file.absolute()), "logs": logs, "publish": publish, **kept}
    parameters["drop_tokens_before"] = drop_tokens_before
    deployments: list[Any] = [
        nightly_flow.to_deployment(schedules=[schedule], parameters=parameters, **common_to_all)
    ]
    if backend.rents:
        key_name = dict(backend.keys).get("provider_key")
        parameters = {"provider": backend.kind, "provider_key": key_name, **kept}
        deployments.append(
            reap_flow.to_deployment(interval=_REAP_EVERY_S, parameters=parameters, **common_to_all)
        )
    with prefect_api(schedules=True):
        for secret in backend.secret_names():  # now, and not at two in the morning
            read_secret(secret)
        names = [f"{deployment.flow_name}/{name}" for deployment in deployments]
        if common.json:
            print_json({"deployments": names})
        else:
            say(f"Serving {' and '.join(names)}. The nightly flow runs at {cron} ({timezone}). Ctrl-C stops.")
        prefect.serve(*deployments, print_starting_message=False)
