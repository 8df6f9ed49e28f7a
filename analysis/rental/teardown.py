"""Deleting a lease's machine. Run as a module, this is what the watchdog does when the flow cannot."""

import json
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from tracefit.analysis.rental.leases import Lease
from tracefit.analysis.store import Store
from tracefit.replay.servers.providers import PROVIDERS
from tracefit.replay.servers.providers.provider import Machine, Provider
from tracefit.replay.servers.watchdog import watchdog

_LATE_S = 10  # for which a machine may be missing from the list after the call that created it
_PATIENCE_S = 6 * 3600


def named(provider: Provider, name: str, *, expected: bool = False) -> list[Machine]:
    """The machines of this name. If one is `expected`, wait a little for it to show."""
    deadline = time.monotonic() + _LATE_S * expected
    while not (found := [m for m in provider.machines() if m.name == name]) and time.monotonic() < deadline:
        time.sleep(2)
    return found


def delete_named(provider: Provider, name: str, *, expected: bool = False) -> list[Machine]:
    """Delete the machines of this name, and return them."""
    found = named(provider, name, expected=expected)
    for machine in found:
        provider.delete(machine.id)
    return found


def watched(
    lease: Lease, provider: Provider, deadline: float, lock: int
) -> AbstractContextManager[Callable[[], None]]:
    """A watchdog for this lease, and the function that dismisses it."""
    orders = [str(lease.store.root), lease.name, provider.name, provider.key, provider.url]
    command = [sys.executable, "-P", "-m", "tracefit.analysis.rental.teardown"]
    return watchdog(command, json.dumps(orders), patience_s=_PATIENCE_S, deadline=deadline, locks=[lock])


def _main() -> None:
    root, name, kind, key, url = json.load(sys.stdin)
    provider = PROVIDERS[kind](key, url)
    found = delete_named(provider, name)  # first, because it needs no disk
    lease = Lease(Store(Path(root)), name)  # not opened, because its repairs would fail on a full disk
    row = lease.row() if lease.store.marker_file.exists() else None
    if not found and not (row and row["machine_id"]):
        found = delete_named(provider, name, expected=True)
    if row and not row["ended_at"]:
        if found and not row["machine_id"]:
            lease.note_machine("created", found[0])
        lease.end("watchdog")


if __name__ == "__main__":
    _main()
