"""The flows' `remote` parameter, for workers whose disks do not last."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prefect import task
from prefect.cache_policies import NO_CACHE

from tracefit.analysis.store import Store, open_store
from tracefit.analysis.store.syncing import attached, sync
from tracefit.flows.tasks import paid_work, retrying

log = logging.getLogger(__name__)


@task(name="sync", cache_policy=NO_CACHE)
def sync_task(store: Store, remote: str) -> None:
    done = sync(store, remote, everything=False)
    log.info(
        "Synced with %s: %s parts were new there, and %s were sent.", done.remote, done.received, done.sent
    )


@contextmanager
def worker_store(path: Path | None, remote: str | None) -> Iterator[Store]:
    """The flow's store. With a remote it is synced before and after, even if the flow fails."""
    store = open_store(path)
    if not remote:
        yield store
        return
    retrying(sync_task)(store, remote)
    try:
        with attached(store):
            yield store
    finally:
        with paid_work():  # until it is sent, this disk has the only copy
            retrying(sync_task)(store, remote)
