"""The flows that keep a trace and its profile up to date."""

import logging
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Literal

from prefect import flow, task
from prefect.assets import materialize
from prefect.cache_policies import NO_CACHE

from tracefit.analysis.experiments.nightly import period_drift
from tracefit.analysis.store import Store
from tracefit.analysis.store.erasing import erase
from tracefit.analysis.store.traces import IfExists, resolve_version
from tracefit.analysis.traffic.fit import fit_trace, load_to_fit
from tracefit.analysis.traffic.ingest import ingest
from tracefit.flows.tasks import (
    asset,
    logging_to_prefect,
    publish_table,
    recorded_without_secrets,
    retrying,
    scheduled_time,
    worker_store,
)
from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.options import ReadOptions

log = logging.getLogger(__name__)


@recorded_without_secrets
@flow(name="tracefit-ingest")
def ingest_flow(
    logs: list[str],
    name: str,
    options: ReadOptions | None = None,
    if_exists: Literal["append", "replace", "refuse"] = "append",
    store: Path | None = None,
    remote: str | None = None,
) -> dict[str, Any]:
    """Read logs into a stored trace, and return what `tracefit ingest --json` prints.

    Args:
        logs: Files, folders, globs, URLs, tables or databases.
        name: The trace's name.
        options: How the logs are read, where that cannot be detected.
        if_exists: What to do if the trace has other requests. Appending adds no request twice.
        store: The store's folder. Default: $TRACEFIT_STORE, else ./tracefit-store.
        remote: s3://, gs:// or az://BUCKET/PREFIX that keeps the store, if the disk does not last.
    """
    with logging_to_prefect(), worker_store(store, remote) as opened:
        return read_into(opened, logs, name, options, if_exists)


def read_into(
    store: Store, logs: list[str], name: str, options: ReadOptions | None, if_exists: IfExists
) -> dict[str, Any]:
    """Ingest, as the task that materializes the trace."""
    as_task = materialize(
        asset(store.root, "trace", name), name="ingest", task_run_name="ingest {name}", cache_policy=NO_CACHE
    )
    return retrying(as_task(_ingest))(
        store, logs, name, options or ReadOptions(), if_exists, scheduled_time()
    )


def _ingest(
    store: Store, logs: list[str], name: str, options: ReadOptions, if_exists: IfExists, now: datetime
) -> dict[str, Any]:
    stored = ingest(store, logs, name, options, if_exists=if_exists, now=now)
    log.info(f"{stored.trace}, version {stored.version}: {stored.requests:,} requests, {stored.added:,} new.")
    for warning in stored.warnings:
        log.warning("%s", warning)
    result = stored.as_json()
    shown = ("trace", "version", "format", "requests", "added", "prompt_tokens", "output_tokens")
    row = {key: result[key] for key in shown} | {"skipped": sum(stored.skipped.values())}
    publish_table([row], "What was read", stored.trace, "ingest")
    return result


def retention_cutoff(keep_days: int | None) -> datetime | None:
    """The midnight (UTC) before which requests are erased, so that a second run has nothing more to do."""
    if keep_days is None:
        return None
    if not 1 <= keep_days <= 36_500:
        raise InputError("keep_days is 1 to 36,500. Leave it out to keep every request.")
    return scheduled_time().replace(hour=0, minute=0, second=0, microsecond=0) - timedelta(keep_days)


@task(name="retention", task_run_name="retention {name}", cache_policy=NO_CACHE)
def retention_task(store: Store, name: str, cutoff: datetime) -> None:
    erased = erase(store, before=cutoff, trace=name).requests.get(name, 0)
    log.info(f"Erased {erased:,} requests of {name} from before {cutoff:%Y-%m-%d}.")


@recorded_without_secrets
@flow(name="tracefit-fit")
def fit_flow(
    trace: str,
    since: str | None = None,
    until: str | None = None,
    store: Path | None = None,
    remote: str | None = None,
) -> dict[str, Any]:
    """Fit and store a profile. Return its row of `profiles`, and with `since` the drift from the time before.

    Args:
        trace: A stored trace or a log file.
        since: A date and time, or an age such as 1d, counted from the scheduled time.
        until: The end of the period, written like since.
        store: The store's folder. Default: $TRACEFIT_STORE, else ./tracefit-store.
        remote: s3://, gs:// or az://BUCKET/PREFIX that keeps the store, if the disk does not last.
    """
    with logging_to_prefect(), worker_store(store, remote) as opened:
        now = scheduled_time()
        row = retrying(fit_task)(opened, trace, since, until, now)
        publish_table([row], "The profile", row["trace"], "profile")
        return row | {
            "drift": drift_task(opened, row["trace"], row["version"], since, until, now) if since else None
        }


@task(name="fit", cache_policy=NO_CACHE)
def fit_task(store: Store, trace: str, since: str | None, until: str | None, now: datetime) -> dict[str, Any]:
    return fit_trace(store, load_to_fit(store, *resolve_version(store, trace), since, until, now)).row


@task(name="drift", task_run_name="drift {name}", cache_policy=NO_CACHE)
def drift_task(
    store: Store, name: str, version: int | None, since: str, until: str | None, now: datetime
) -> dict[str, Any] | None:
    if row := period_drift(store, name, version, since, until, now):
        publish_table([row], "The traffic against the period before", name, "drift")
    return row
