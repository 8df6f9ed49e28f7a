"""`tracefit serve`."""

import logging
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from tracefit.flows.cli.app import COMMON, WATCH, Common, app
from tracefit.flows.cli.output import print_json, say
from tracefit.replay.core.errors import InputError
from tracefit.replay.workload.options import parse_moment

log = logging.getLogger(__name__)

_REAP_EVERY_S = 900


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

    from tracefit.analysis.store.syncing import sync
    from tracefit.flows.artifacts import artifact_key
    from tracefit.flows.nightly import check_nightly, nightly_flow
    from tracefit.flows.prefect_server import read_secret
    from tracefit.flows.reap import reap_flow

    check_nightly(file, logs, publish, store)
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
