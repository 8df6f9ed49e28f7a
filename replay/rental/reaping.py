"""Deleting machines when the run that rented them cannot.

First a lease's watchdog tries. `reap` is the last resort, and works with or without a store.
"""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from importlib import import_module
from typing import Literal

from tracefit.replay.core.errors import RunError
from tracefit.replay.rental import leases
from tracefit.replay.rental.commands import Commands
from tracefit.replay.rental.leases import Lease, LeaseRow, Ledger
from tracefit.replay.rental.provider import Machine, Provider
from tracefit.replay.servers.process import locked
from tracefit.replay.servers.watchdog import watchdog


def watched(
    lease: Lease, provider: Provider, deadline: float, lock: int
) -> AbstractContextManager[Callable[[], None]]:
    """A watchdog for this lease, and the function that dismisses it."""
    orders = json.dumps(
        [lease.name, type(provider).__module__, type(provider).__name__, provider.arguments()]
    )
    command = lease.ledger.teardown_command()
    return watchdog(command, orders, patience_s=provider.patience_s, deadline=deadline, locks=[lock])


def tear_down(ledger: Ledger, orders: str) -> None:
    """What the watchdog does: delete the lease's machine, and end the lease."""
    name, module, kind, arguments = json.loads(orders)
    provider: Provider = getattr(import_module(module), kind)(*arguments)
    found = provider.delete_named(name)  # first, because it needs no disk
    lease = Lease(ledger, name)
    row = lease.row()
    if not found and not (row and row.machine_id):
        found = provider.delete_named(name, expected=True)
    if row and not row.ended_at:
        if found and not row.machine_id:
            lease.note_machine("created", found[0])
        lease.end("watchdog")


@dataclass(frozen=True)
class Reaped:
    """What became of one machine that tracefit leased."""

    machine: str
    owner: str
    deadline: datetime
    price_per_hour: float | None
    action: Literal["deleted", "would delete", "kept", "failed"]
    reason: str


def reap(
    provider: Provider, ledger: Ledger | None, owner: str | None = None, *, dry_run: bool = False
) -> list[Reaped]:
    """Delete the machines that `owner` or this store leased, and whose lease is over.

    A lease is over at its deadline. The store can show it to be over sooner: it has ended, or the run and
    the watchdog that held it are both dead.
    """
    if not provider.lists_machines:
        return reap_provisioned(ledger, owner, dry_run=dry_run) if ledger else []
    known = {row.lease: row for row in ledger.rows() if row.provider == provider.name} if ledger else {}
    machines = list(provider.machines())
    findings = [
        _judge(provider.delete, machine, ledger, known.get(machine.name), owner, dry_run)
        for machine in machines
        if leases.parse_name(machine.name)
    ]
    if ledger and not dry_run:
        for name in {name for name, row in known.items() if not row.ended_at} - {m.name for m in machines}:
            _close_if_gone(provider, Lease(ledger, name))
    return findings


def reap_provisioned(ledger: Ledger, owner: str | None = None, *, dry_run: bool = False) -> list[Reaped]:
    """Reap the machines of the user's own provision command, which only their leases know."""
    return [
        _judge(
            partial(_release, row.provider_arguments),
            Machine(row.lease, row.lease, "running", row.price_per_hour),
            ledger,
            row,
            owner,
            dry_run,
        )
        for row in ledger.rows()
        if row.provider_arguments and not row.ended_at
    ]


def _release(stored_arguments: str, name: str) -> None:
    Commands.of_lease(name, stored_arguments).delete(name)


def _judge(
    delete: Callable[[str], None],
    machine: Machine,
    ledger: Ledger | None,
    row: LeaseRow | None,
    our_name: str | None,
    dry_run: bool,
) -> Reaped:
    parsed = leases.parse_name(machine.name)
    assert parsed
    (owner, deadline), lease = parsed, Lease(ledger, machine.name) if ledger and row else None
    about = (machine.name, owner, deadline, machine.price_per_hour)
    with locked(lease.lock_file) if lease else nullcontext() as lock:
        held_here = bool(lease and row and row.holder == lease.holder)
        # A release command runs as us, so that of another store's lease is run only for our own name.
        if owner != leases.owner_name(our_name) and not (held_here or (row and not row.provider_arguments)):
            return Reaped(*about, "kept", f"it is {owner}'s")
        if deadline.timestamp() <= leases.now():
            reason = "its deadline has passed"
        elif lock is not None and row and (held_here or row.ended_at):
            reason = "its run is over"
        else:
            elsewhere = ", as far as a copy of its store can tell" if lease and not held_here else ""
            return Reaped(*about, "kept", f"its lease is not over{elsewhere}")
        if dry_run:
            return Reaped(*about, "would delete", reason)
        try:
            delete(machine.id)
        except RunError as error:
            return Reaped(*about, "failed", str(error))
        if lease:
            lease.end("reaped")
    return Reaped(*about, "deleted", reason)


def _close_if_gone(provider: Provider, lease: Lease) -> None:
    with locked(lease.lock_file) as lock:
        row = lease.row() if lock is not None else None
        if not row or row.ended_at:
            return
        # It may have been created since the list was taken; or be about to be, by a holder elsewhere.
        if row.machine_id:
            gone = not provider.machine(row.machine_id)
        else:
            gone = row.holder == lease.holder or row.deadline.timestamp() <= leases.now()
        if gone:
            lease.end_unseen(row.deadline)
