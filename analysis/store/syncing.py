"""Keeping a store and its remote equal, while other stores do the same.

A sync takes the remote's latest snapshot, puts this store's own changes on top, and offers the result as the
next snapshot. If another store was quicker, it does so again.
"""

import logging
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from tracefit.analysis.store import catalog, damage, manifest
from tracefit.analysis.store.manifest import Part
from tracefit.analysis.store.opening import publish, refuse_newer
from tracefit.analysis.store.rebasing import rebase
from tracefit.analysis.store.remote import Remote, Snapshot, SyncState
from tracefit.analysis.store.rewriting import link_parts, rewrite, switch_to
from tracefit.analysis.store.store import LARGE_TABLES, Store, unique_name
from tracefit.replay.errors import InputError, RunError, TracefitError

log = logging.getLogger(__name__)

_ATTEMPTS = 20
_RETIRED_S = 86_400  # how long a replaced part stays on the remote, for workers that still count on it

_attached: list[Path] = []  # the stores of the flows in this process that have a remote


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
        for attempt in range(_ATTEMPTS):
            snapshot = remote.snapshot(number := remote.latest())
            refuse_newer(f"The remote {remote.url}", snapshot.format, snapshot.columns)
            if not (number or push):
                raise InputError(f"There is no store at {remote.url}. Check the location.")
            state = _settled(store, remote, number, snapshot)
            # What a damaged manifest has forgotten comes back, and is never taken for deleted.
            if state.number != number or state.base - state.replaced - {part.name for part in store.parts()}:
                _pull(store, number, snapshot)
            if (sent := _push(store, remote, snapshot) if push else 0) is not None:
                break
            time.sleep(random.uniform(0, 0.2 * (attempt + 1)))
        else:
            raise RunError(f"Other stores kept writing to {remote.url}. Nothing is lost: sync again.")
        generation = store.generation()
        wanted = [part for part in store.parts() if everything or part.table not in LARGE_TABLES]
        folders = {*generation.iterdir()}
        lost = damage.unavailable(store, wanted, generation, thorough=False)
        if folders != {*generation.iterdir()}:
            publish(store, generation)
        for part in lost:
            log.warning("%s The remote has no good copy of it.", damage.explain(store, part))
        received = len({part.name for part in snapshot.parts} - before)
        return Synced(remote.url, SyncState.read(generation).number, received, sent, len(lost))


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


def _settled(store: Store, remote: Remote, number: int, snapshot: Snapshot) -> SyncState:
    """The store's state, after a push whose end it did not see, or with a remote that is new to it."""
    state = SyncState.read(store.generation())
    offered = remote.snapshot(state.number + 1) if state.writer and number > state.number else None
    if offered and offered.writer == state.writer:
        _accepted(state, offered)
    state.writer, state.pushed = "", set()
    if state.number and (state.origin != snapshot.origin or number < state.number):
        damage.fetch_all(store)
        state = SyncState()
    state.url = remote.url
    state.write(store.generation())
    return state


def _accepted(state: SyncState, snapshot: Snapshot) -> None:
    state.number, state.origin, state.base = (
        state.number + 1,
        snapshot.origin,
        {p.name for p in snapshot.parts},
    )
    state.replaced &= state.base
    state.derived = (state.derived | state.pushed) - state.base
    state.deletions = state.deletions[state.pushed_deletions :]
    state.writer, state.pushed = "", set()


def _pull(store: Store, number: int, snapshot: Snapshot) -> None:
    """Build the result in a draft, so that a kill leaves the store as it was."""
    old, state = store.generation(), SyncState.read(store.generation())
    here, there = ({part.name: part for part in parts} for parts in (store.parts(), snapshot.parts))
    own = [part for part in here.values() if state.standing(part) == "own" and part.name not in there]
    _refuse_twins(own, snapshot)
    replaced = state.base & state.replaced
    if state.deletions or replaced - there.keys():  # both have rewritten a part, so the remote's stands
        replaced, state.derived = set(), set()
    kept = [*own, *(part for part in here.values() if part.name in state.derived)]
    merged = [*kept, *(part for name, part in there.items() if name not in replaced)]
    state.unfetched = {p.name for p in merged if p.name in there and not (old / p.name).exists()}
    state.number, state.origin, state.base = number, snapshot.origin, set(there)
    state.replaced = replaced
    with store.scratch() as scratch:
        draft, first = Store(scratch, private=True), scratch / "parts" / "1"
        first.mkdir(parents=True)
        link_parts(merged, old, first)
        manifest.extend(first, merged)
        state.write(first)
        publish(draft, first)
        damage.unavailable(draft, [p for p in merged if p.table not in LARGE_TABLES], first, thorough=False)
        if state.deletions:
            # A trace goes with the versions that it has gained, which `owners` does not name.
            again = [
                msgspec.structs.replace(e, owners=None) if "trace" in e.table else e for e in state.deletions
            ]
            rewrite(draft, again, only=lambda part: part.name in there)
        rebase(store, draft, own)
        switch_to(store, draft.generation())


def _refuse_twins(own: list[Part], snapshot: Snapshot) -> None:
    def records(parts: list[Part]) -> set[str]:
        return {owner for part in parts if part.table in ("traces", "run_starts") for owner in part.owners}

    if records(own) & records(snapshot.parts):
        raise InputError(
            "This store and the remote hold the same runs or traces in different parts, as copies of one "
            "store do after a compaction, so a sync would count them twice. Sync into an empty folder."
        )


def _push(store: Store, remote: Remote, latest: Snapshot) -> int | None:
    """The number of parts sent, or None if another store has written meanwhile."""
    generation, parts = store.generation(), store.parts()
    state, names = SyncState.read(generation), {part.name for part in parts}
    if names == state.base:
        return 0
    new = [part for part in parts if part.name not in state.base]
    if lost := damage.lost(store, new, generation, thorough=True):
        raise damage.DamageError(f"{damage.explain(store, lost[0])} Nothing was sent.")
    if not state.number:
        remote.require_conditional_writes()
    remote.upload(generation, new)
    now = int(time.time())
    retired = dict.fromkeys(state.base - names, now) | latest.retired
    expired = [name for name, since in retired.items() if now - since > _RETIRED_S and name not in names]
    remote.remove(expired)
    snapshot = Snapshot(
        columns=catalog.column_names(),
        parts=parts,
        retired={name: since for name, since in retired.items() if name not in expired},
        origin=latest.origin or unique_name(),
        writer=unique_name(),
    )
    state.writer, state.pushed_deletions = snapshot.writer, len(state.deletions)
    state.pushed = {part.name for part in new} - state.derived
    state.write(generation)
    if not remote.commit(state.number + 1, snapshot):
        return None
    _accepted(state, snapshot)
    state.write(generation)
    return len(new)
