"""The store as the ledger of leases and the home of locks, and the `reap` job.

Run as a module, this is what a lease's watchdog does.
"""

import hashlib
import logging
import os
import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import duckdb

from tracefit.analysis.jobs.requests import ReapRequest
from tracefit.analysis.store import Store, open_store
from tracefit.analysis.store.syncing import checkpoint
from tracefit.replay.core.errors import InputError, TracefitError
from tracefit.replay.rental.commands import Commands
from tracefit.replay.rental.leases import Lease, LeaseRow
from tracefit.replay.rental.reaping import Reaped, reap, reap_provisioned, tear_down
from tracefit.replay.rental.runpod import ACCOUNTS
from tracefit.replay.servers.endpoint import ReadSecret, read_variable
from tracefit.replay.servers.process import locked

log = logging.getLogger(__name__)

_ROWS = f"""
SELECT {", ".join(field.name for field in fields(LeaseRow))}
FROM leases JOIN (
    SELECT lease, arg_max(holder, happened_at) AS holder, max(provider_arguments) AS provider_arguments
    FROM parts.leases GROUP BY lease
) USING (lease)
ORDER BY requested_at
"""


def lock_file(store: Store, subject: str) -> Path:
    """The store's lock on `subject`, which may be any text."""
    (store.root / "locks").mkdir(exist_ok=True)
    return store.root / "locks" / hashlib.sha256(subject.encode()).hexdigest()[:16]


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


def _ledger_if_any(path: Path | None) -> StoreLedger | None:
    """The store's ledger, or None: reaping must work when the store is gone or broken."""
    try:
        ledger = StoreLedger(open_store(path, create=False))
        ledger.rows()
        with locked(ledger.lock_file("reap")):
            return ledger
    except (TracefitError, OSError, duckdb.Error):
        log.info("There is no usable store, so machines are judged by the deadlines in their names alone.")
        return None


def reap_machines(
    store: Path | None, request: ReapRequest, read_secret: ReadSecret = read_variable
) -> list[Reaped]:
    """Reap the machines of the user's own commands, and the provider's unless only the former are in use."""
    providers, owner = [*ACCOUNTS, Commands.name], request.owner
    if request.provider not in providers:
        raise InputError(f"There is no provider {request.provider!r}. Choose from {', '.join(providers)}.")
    if request.forget:
        _forget(open_store(store, create=False), request.forget)
    ledger = _ledger_if_any(store)
    findings = reap_provisioned(ledger, owner, dry_run=request.dry_run) if ledger else []
    if account := ACCOUNTS.get(request.provider):
        used = {row.provider for row in ledger.rows()} if ledger else set()
        if request.provider_key or used != {Commands.name} or os.environ.get(account.key_variable):
            provider = account(read_secret(request.provider_key or account.key_variable))
            findings += reap(provider, ledger, owner, dry_run=request.dry_run)
    return findings


def _forget(store: Store, name: str) -> None:
    lease = Lease(StoreLedger(store), name)
    if not (row := lease.row()) or row.ended_at:
        raise InputError(f"The store has no open lease {name}. `tracefit reap --dry-run` lists them.")
    lease.end_unseen(row.deadline)


if __name__ == "__main__":
    # The store is not opened, because its repairs would fail on a full disk.
    tear_down(StoreLedger(Store(Path(sys.argv[1]))), sys.stdin.read())
