"""The store as the ledger of leases. Run as a module, this is what a lease's watchdog does."""

import hashlib
import logging
import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import duckdb

from tracefit.analysis.store import Store, open_store
from tracefit.analysis.store.syncing import checkpoint
from tracefit.replay.core.errors import TracefitError
from tracefit.replay.rental.leases import LeaseRow
from tracefit.replay.rental.reaping import tear_down
from tracefit.replay.servers.locks import locked


def lock_file(store: Store, subject: str) -> Path:
    """The store's lock on `subject`, which may be any text."""
    (store.root / "locks").mkdir(exist_ok=True)
    return store.root / "locks" / hashlib.sha256(subject.encode()).hexdigest()[:16]


log = logging.getLogger(__name__)

_ROWS = f"""
SELECT {", ".join(field.name for field in fields(LeaseRow))}
FROM leases JOIN (
    SELECT lease, arg_max(holder, happened_at) AS holder, max(provider_arguments) AS provider_arguments
    FROM parts.leases GROUP BY lease
) USING (lease)
ORDER BY requested_at
"""


@dataclass(frozen=True)
class StoreLedger:
    store: Store

    def lock_file(self, subject: str) -> Path:
        return lock_file(self.store, subject)

    def rows(self) -> list[LeaseRow]:
        there = self.store.marker_file.exists()  # a watchdog may outlive the store
        return [LeaseRow(*row) for row in self.store.query(_ROWS).iter_rows()] if there else []

    def append(self, event: dict[str, Any]) -> None:
        self.store.append_row("leases", event)
        # A machine is asked for only once other workers can know of it.
        checkpoint(self.store, required=event["event"] == "requested")

    def teardown_command(self) -> list[str]:
        return [sys.executable, "-P", "-m", __name__, str(self.store.root)]


def ledger_if_any(path: Path | None) -> StoreLedger | None:
    """Reaping must work when the store is gone or broken."""
    try:
        ledger = StoreLedger(open_store(path, create=False))
        ledger.rows()
        with locked(ledger.lock_file("reap")):
            return ledger
    except (TracefitError, OSError, duckdb.Error):
        log.info("There is no usable store, so machines are judged by the deadlines in their names alone.")
        return None


if __name__ == "__main__":
    # The store is not opened, because its repairs would fail on a full disk.
    tear_down(StoreLedger(Store(Path(sys.argv[1]))), sys.stdin.read())
