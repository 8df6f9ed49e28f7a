"""Deleting a lease's machine when the flow cannot: the watchdog, and what it does."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module

from tracefit.replay.rental.leases import Lease, Ledger
from tracefit.replay.rental.provider import Provider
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
