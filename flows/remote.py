"""The flows' `remote` parameter, for workers whose disks do not last."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tracefit.analysis.store import Store, open_store
from tracefit.analysis.store.syncing import attached, sync
from tracefit.flows.retries import retried

log = logging.getLogger(__name__)


@contextmanager
def worker_store(path: Path | None, remote: str | None) -> Iterator[Store]:
    """The flow's store. With a remote it is synced before and after, even if the flow fails."""
    store = open_store(path)
    if not remote:
        yield store
        return

    def exchange() -> None:
        done = sync(store, remote, everything=False)
        log.info(
            "Synced with %s: %s parts are new there, and %s were sent.", done.remote, done.received, done.sent
        )

    retried("sync", exchange)
    try:
        with attached(store):
            yield store
    finally:
        retried("sync", exchange)
