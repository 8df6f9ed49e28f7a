"""Keeping a store and its remote equal, while other stores do the same.

A sync takes the remote's latest snapshot, merges it with this store's rows, and offers the result as the
next snapshot. If another store was quicker, it does so again.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import tenacity

from tracefit.analysis.store import catalog, damage, sync_migration
from tracefit.analysis.store.manifest import is_sound
from tracefit.analysis.store.merging import merge
from tracefit.analysis.store.migrate import refuse_newer
from tracefit.analysis.store.remote import Remote, Snapshot, SyncState
from tracefit.analysis.store.rewriting import publish
from tracefit.analysis.store.store import LARGE_TABLES, Store, unique_name
from tracefit.replay.core.errors import InputError, RunError, TracefitError

log = logging.getLogger(__name__)

_RETIRED_S = 86_400  # how long a replaced part stays on the remote, for workers that still count on it

_attached: list[Path] = []  # the stores of the flows in this process that have a remote


class _OvertakenError(RunError):
    """Another store committed the next snapshot first."""


@dataclass(frozen=True)
class Synced:
    """What a sync did, in parts."""

    remote: str
    snapshot: int
    received: int = 0
    sent: int = 0
    lost: int = 0  # damaged or missing both here and there


def sync(store: Store, location: str | None = None, *, everything: bool = True, push: bool = True) -> Synced:
    """Sync with `location`, by default the last. Without `everything`, large parts come when read."""
    with store.lock():
        if not (location := location or SyncState.read(store.generation()).url):
            raise InputError("This store has not synced before. Name the remote, such as s3://BUCKET/PREFIX.")
        remote, before = Remote(location), {part.name for part in store.parts()}
        number, snapshot, sent = _exchange(store, remote, push=push)
        generation = store.generation()
        wanted = [part for part in store.parts() if everything or part.table not in LARGE_TABLES]
        folders = {*generation.iterdir()}
        lost = damage.unavailable(store, wanted, generation, thorough=False)
        if folders != {*generation.iterdir()}:
            publish(store, generation)
        if push:
            number += {part.name for part in snapshot.parts} != {part.name for part in store.parts()}
            sent += _send_again(store, remote)
        for part in lost:
            log.warning(
                "%s The remote has no good copy of it; a store that has one sends it at its next sync.",
                damage.explain(store, part),
            )
        received = len({part.name for part in snapshot.parts} - before)
        return Synced(remote.url, number, received, sent, len(lost))


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(_OvertakenError),
    stop=tenacity.stop_after_attempt(20),
    wait=tenacity.wait_random_exponential(multiplier=0.2, max=4),
    reraise=True,
)
def _exchange(store: Store, remote: Remote, *, push: bool) -> tuple[int, Snapshot, int]:
    """Merge the latest snapshot and push the result. Return its number, itself, and the parts sent."""
    snapshot = remote.snapshot(number := remote.latest())
    refuse_newer(f"The remote {remote.url}", snapshot.format, snapshot.columns)
    if not (number or push):
        raise InputError(f"There is no store at {remote.url}. Check the location.")
    state = _meet(store, remote, snapshot)
    # What a damaged manifest has forgotten comes back, and is never taken for deleted.
    news = {part.name for part in snapshot.parts} - state.replaced - {p.name for p in store.parts()}
    if (last_sync := sync_migration.last_sync(store, snapshot.origin, number)) or news:
        merge(store, snapshot, last_sync)
    return number, snapshot, _push(store, remote, number, snapshot) if push else 0


@contextmanager
def attached(store: Store) -> Iterator[None]:
    """Meanwhile, each `checkpoint` of this store syncs it."""
    _attached.append(store.root)
    try:
        yield
    finally:
        _attached.remove(store.root)


def checkpoint(store: Store, *, required: bool = False) -> bool:
    """Sync a worker's store, so that its work so far outlives it. Gives whether it is one.

    New versions and executions may get other numbers by it, so read those afterwards. A failure is only
    logged unless `required`, since it must not end a run that is being paid for.
    """
    if store.root in _attached:
        try:
            sync(store, everything=False)
        except (TracefitError, OSError) as error:
            if required:
                raise
            log.warning("The store could not be synced just now, and will be later: %s", error)
    return store.root in _attached


def _meet(store: Store, remote: Remote, snapshot: Snapshot) -> SyncState:
    """Make this the store's remote. What a worker has left on another one is fetched first."""
    if (state := SyncState.read(store.generation())).url != remote.url:
        damage.fetch_all(store)
        state = SyncState(remote.url)
    state.base = {part.name for part in snapshot.parts} | state.unfetched
    state.write(store.generation())
    return state


def _push(store: Store, remote: Remote, number: int, latest: Snapshot) -> int:
    """Upload the new parts, commit the next snapshot, and return the number of parts sent."""
    generation, parts = store.generation(), store.parts()
    there, names = {part.name for part in latest.parts}, {part.name for part in parts}
    if names == there:
        return 0
    new = [part for part in parts if part.name not in there]
    if lost := damage.unavailable(store, new, generation):
        raise damage.DamageError(f"{damage.explain(store, lost[0])} Nothing was sent.")
    if not (state := SyncState.read(generation)).marks:
        remote.require_conditional_writes()
    remote.upload(generation, new)
    now = int(time.time())
    retired = {name: latest.retired.get(name, now) for name in (there | latest.retired.keys()) - names}
    expired = [name for name, since in retired.items() if now - since > _RETIRED_S]
    remote.remove(expired)
    snapshot = Snapshot(
        columns=catalog.column_names(),
        parts=parts,
        retired={name: since for name, since in retired.items() if name not in expired},
        origin=latest.origin or unique_name(),
        writer=unique_name(),
    )
    if not remote.commit(number + 1, snapshot):
        raise _OvertakenError(f"Other stores kept writing to {remote.url}. Nothing is lost: sync again.")
    state.base, state.replaced = names, set()
    state.write(generation)
    return len(new)


def _send_again(store: Store, remote: Remote) -> int:
    """Put back the parts that the remote has lost or something there has written to, and count them."""
    generation, files = store.generation(), remote.files()
    state = SyncState.read(generation)
    held = [part for part in store.parts() if (generation / part.name).exists()]
    bad = [part for part in held if files.get(part.name, (None,))[0] != part.size]
    written = [p for p in held if p not in bad and state.marks.get(p.name) not in (None, files[p.name][1])]
    with store.scratch() as scratch:
        copies = zip(written, remote.download(written, scratch), strict=True)
        bad += [part for part, file in copies if not is_sound(file, part, thorough=True)]
    bad = [part for part in bad if is_sound(generation / part.name, part, thorough=True)]
    remote.upload(generation, bad)
    state.marks = {name: mark for name, (_, mark) in files.items()}
    state.write(generation)
    return len(bad)
