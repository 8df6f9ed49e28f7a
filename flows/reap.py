"""The reap flow. Schedule it wherever machines are rented."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from prefect import flow, task
from prefect.cache_policies import NO_CACHE

from tracefit.analysis.experiments.ledger import reap_machines
from tracefit.analysis.jobs.requests import ReapRequest
from tracefit.analysis.store import open_store
from tracefit.flows.prefect_server import read_secret
from tracefit.flows.tasks import (
    logging_to_prefect,
    publish_table,
    recorded_without_secrets,
    retrying,
    sync_task,
)
from tracefit.replay.core.errors import RunError, TracefitError
from tracefit.replay.rental.reaping import Reaped

log = logging.getLogger(__name__)


@task(name="reap", task_run_name="reap {request.provider}", cache_policy=NO_CACHE)
def reap_task(store: Path | None, request: ReapRequest, keep: Callable[[dict[str, Reaped]], None]) -> None:
    """`keep` gets the findings of each attempt, since a later one no longer sees what was deleted."""
    findings = reap_machines(store, request, read_secret)
    keep({finding.machine: finding for finding in findings})
    for finding in findings:
        log.info("%s: %s; %s", finding.machine, finding.action, finding.reason)
    if failed := [finding.machine for finding in findings if finding.action == "failed"]:
        raise RunError(f"Could not delete {', '.join(failed)}. Do it in the provider's console.")


@recorded_without_secrets
@flow(name="tracefit-reap")
def reap_flow(
    provider: str = "runpod",
    provider_key: str | None = None,
    owner: str | None = None,
    dry_run: bool = False,
    store: Path | None = None,
    remote: str | None = None,
) -> list[dict[str, Any]]:
    """Delete the machines that tracefit leased and whose lease is over. It needs no store.

    Args:
        provider: Where the machines are rented. Those of a provision command are always reaped too.
        provider_key: The NAME of the account's key: an environment variable, or prefect:BLOCK.
        owner: Whose machines. Default: $TRACEFIT_OWNER, else the user's name.
        dry_run: Only list them.
        store: The store's folder. Default: $TRACEFIT_STORE, else ./tracefit-store.
        remote: s3://, gs:// or az://BUCKET/PREFIX that keeps the store, if the disk does not last.
    """
    request = ReapRequest(provider=provider, provider_key=provider_key, owner=owner, dry_run=dry_run)
    with logging_to_prefect():
        found: dict[str, Reaped] = {}
        _sync_if_possible(store, remote)
        try:
            retrying(reap_task)(store, request, found.update)
        finally:
            _sync_if_possible(store, remote)
        rows = [asdict(finding) for finding in found.values()]
        publish_table(rows, "Machines that tracefit leased", "reap")
        return rows


def _sync_if_possible(store: Path | None, remote: str | None) -> None:
    """Sync once. Machines go on billing while a remote is down, so nothing waits for it."""
    try:
        if remote:
            sync_task.fn(open_store(store), remote)
    except (TracefitError, OSError) as error:
        log.warning("The store could not be synced, so other workers' leases may be unknown: %s", error)
