"""The last layer of tear-down: find the machines whose lease is over, with or without a store."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal

import duckdb

from tracefit.analysis.locks import lock_file, locked
from tracefit.analysis.rental import leases
from tracefit.analysis.rental.leases import Lease
from tracefit.analysis.store import Store, open_store
from tracefit.replay.errors import RunError, TracefitError
from tracefit.replay.servers.providers.provider import Machine, Provider

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Finding:
    """What became of one machine that tracefit leased."""

    machine: str
    owner: str
    deadline: datetime
    price_per_hour: float | None
    action: Literal["deleted", "would delete", "kept", "failed"]
    reason: str


def store_if_any(path: Path | None) -> Store | None:
    """Reaping must work when the store is gone or broken."""
    try:
        store = open_store(path, create=False)
        store.query("SELECT 1 FROM leases")
        with locked(lock_file(store, "reap")):
            return store
    except (TracefitError, OSError, duckdb.Error):
        log.info("There is no usable store, so machines are judged by the deadlines in their names alone.")
        return None


def reap(
    provider: Provider, store: Store | None, owner: str | None = None, *, dry_run: bool = False
) -> list[Finding]:
    """Delete the machines that `owner` or this store leased, and whose lease is over.

    A lease is over at its deadline. The store can show it to be over sooner: it has ended, or the run and
    the watchdog that held it are both dead.
    """
    query = "SELECT lease, ended_at FROM leases WHERE provider = ?"
    known = dict(store.query(query, [provider.name]).iter_rows()) if store else {}
    machines, findings = list(provider.machines()), []
    for machine in machines:
        if parsed := leases.parse_name(machine.name):
            lease = Lease(store, machine.name) if store and machine.name in known else None
            findings.append(_judge(provider, machine, *parsed, lease, leases.owner_name(owner), dry_run))
    if store and not dry_run:
        for name in {name for name, ended_at in known.items() if not ended_at} - {m.name for m in machines}:
            _close_if_gone(provider, Lease(store, name))
    return findings


def _judge(
    provider: Provider,
    machine: Machine,
    owner: str,
    deadline: datetime,
    lease: Lease | None,
    our_name: str,
    dry_run: bool,
) -> Finding:
    about = (machine.name, owner, deadline, machine.price_per_hour)
    if not lease and owner != our_name:
        return Finding(*about, "kept", f"it is {owner}'s")
    with locked(lease.lock_file) if lease else nullcontext() as lock:
        if deadline.timestamp() <= leases.now():
            reason = "its deadline has passed"
        elif lock is not None:
            reason = "its run is over"
        else:
            return Finding(*about, "kept", "its lease is not over")
        if dry_run:
            return Finding(*about, "would delete", reason)
        try:
            provider.delete(machine.id)
        except RunError as error:
            return Finding(*about, "failed", str(error))
        if lease:
            lease.end("reaped")
    return Finding(*about, "deleted", reason)


def _close_if_gone(provider: Provider, lease: Lease) -> None:
    with locked(lease.lock_file) as lock:
        row = lease.row() if lock is not None else None
        # It may have been created, and its holder may have died, since the list was made.
        if row and not row["ended_at"] and not (row["machine_id"] and provider.machine(row["machine_id"])):
            lease.end_unseen(row["deadline"])
