"""Keeping a store and its remote equal, while other stores do the same.

A sync takes the remote's latest snapshot, merges it with this store's rows, and offers the result as the
next snapshot. If another store was quicker, it does so again.
"""

import logging
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import tenacity

from tracefit.analysis.store import catalog, damage, deletions, manifest
from tracefit.analysis.store.deletions import (
    Changes,
    Deleted,
    batches_by_trace,
    drop_trace,
    drop_unused_traces,
    ids_of,
)
from tracefit.analysis.store.erasing import carry_out, erase_files
from tracefit.analysis.store.erasures import erasures_of
from tracefit.analysis.store.manifest import Part, is_sound
from tracefit.analysis.store.migrate import (
    LastSync,
    forget_last_sync,
    read_last_sync,
    unrecorded_deletions,
)
from tracefit.analysis.store.opening import refuse_newer
from tracefit.analysis.store.rebasing import (
    Rebase,
    places_of_runs,
    renumbered_executions,
    renumbered_requests,
)
from tracefit.analysis.store.remote import Edit, Remote, RemoteSnapshot, SyncState
from tracefit.analysis.store.rewriting import link_parts, publish, rewrite, switch_to
from tracefit.analysis.store.store import LARGE_TABLES, Store, unique_name
from tracefit.analysis.store.versions import History
from tracefit.replay.core.errors import InputError, RunError, TracefitError
from tracefit.replay.core.sql import among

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
            sent += _repair_remote(store, remote)
        for part in lost:
            log.warning(
                "%s The remote has no good copy of it; a store that has one sends it at its next sync.",
                damage.describe_loss(store, part),
            )
        received = len({part.name for part in snapshot.parts} - before)
        return Synced(remote.url, number, received, sent, len(lost))


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(_OvertakenError),
    stop=tenacity.stop_after_attempt(20),
    wait=tenacity.wait_random_exponential(multiplier=0.2, max=4),
    reraise=True,
)
def _exchange(store: Store, remote: Remote, *, push: bool) -> tuple[int, RemoteSnapshot, int]:
    """Merge the latest snapshot and push the result. Return its number, itself, and the parts sent."""
    snapshot = remote.snapshot(number := remote.latest())
    refuse_newer(f"The remote {remote.url}", snapshot.format, snapshot.columns)
    if not (number or push):
        raise InputError(f"There is no store at {remote.url}. Check the location.")
    state = _adopt_remote(store, remote, snapshot)
    # What a damaged manifest has forgotten comes back, and is never taken for deleted.
    news = {part.name for part in snapshot.parts} - state.replaced - {p.name for p in store.parts()}
    if (last_sync := read_last_sync(store, snapshot.origin, number)) or news:
        _merge(store, snapshot, last_sync)
    return number, snapshot, _push(store, remote, number, snapshot) if push else 0


@contextmanager
def attached(store: Store) -> Iterator[None]:
    """Within the block, each `checkpoint` of this store syncs it."""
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


def _adopt_remote(store: Store, remote: Remote, snapshot: RemoteSnapshot) -> SyncState:
    """Make this the store's remote. What a worker has left on another one is fetched first."""
    if (state := SyncState.read(store.generation())).url != remote.url:
        damage.fetch_all(store)
        state = SyncState(remote.url)
    state.base = {part.name for part in snapshot.parts} | state.unfetched
    state.write(store.generation())
    return state


def _push(store: Store, remote: Remote, number: int, latest: RemoteSnapshot) -> int:
    """Upload the new parts, commit the next snapshot, and return the number of parts sent."""
    generation, parts = store.generation(), store.parts()
    there, names = {part.name for part in latest.parts}, {part.name for part in parts}
    if names == there:
        remote.remove(name for name, since in latest.retired.items() if not since)  # after a kill, see below
        return 0
    new = [part for part in parts if part.name not in there]
    damage.refuse(store, damage.unavailable(store, new, generation), "Nothing was sent.")
    if not (state := SyncState.read(generation)).marks:
        remote.require_conditional_writes()
    remote.upload(generation, new)
    now = int(time.time())
    retired = {name: latest.retired.get(name, now) for name in (there | latest.retired.keys()) - names}
    expired = [name for name, since in retired.items() if now - since > _RETIRED_S]
    remote.remove(expired)
    # After an erasure, no replaced part may stay for a day, nor any that a broken sync left behind.
    erasures = [each.id for each in erasures_of(store)]
    purged = sorted(remote.files().keys() - names) if {*erasures} - {*latest.erasures} else []
    snapshot = RemoteSnapshot(
        columns=catalog.column_names(),
        parts=parts,
        retired={name: since for name, since in retired.items() if name not in expired}
        | dict.fromkeys(purged, 0),
        erasures=erasures,
        origin=latest.origin or unique_name(),
        writer=unique_name(),
    )
    if not remote.commit(number + 1, snapshot):
        raise _OvertakenError(f"Other stores kept writing to {remote.url}. Nothing is lost: sync again.")
    remote.remove(purged)
    state.base, state.replaced = names, set()
    state.write(generation)
    return len(new)


def _repair_remote(store: Store, remote: Remote) -> int:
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


# Merging a remote's snapshot

_TRACE_TABLES = ("traces", "trace_requests")


def _merge(real: Store, snapshot: RemoteSnapshot, last_sync: LastSync | None) -> None:
    """Merge a remote's snapshot into the store. The caller holds the lock, and the state names the remote.

    The result has every row of either side once, less what either side knows to be deleted. It depends only
    on what the two hold, and not on which remotes the store has met. It is built in drafts, so that a kill
    leaves the store as it was.
    """
    there = {part.name for part in snapshot.parts}
    with ExitStack() as drafts:
        store, theirs = real, drafts.enter_context(_draft(real, snapshot.parts))
        small = [part for part in snapshot.parts if part.table not in LARGE_TABLES]
        unreadable = damage.unavailable(theirs, small, theirs.generation(), thorough=False)
        # Each side first carries out the other's erasures. The rows that both have are then equal again.
        our_erasures, their_erasures = erasures_of(real), erasures_of(theirs)
        if new_erasures := [each for each in their_erasures if each not in our_erasures]:
            store = drafts.enter_context(_draft(real, real.parts()))
            _forget_unfetched(store, theirs)
            carry_out(store, new_erasures, real.live)
        if pending := [each for each in our_erasures if each not in their_erasures]:
            carry_out(theirs, pending, theirs.live)
        common = there & {part.name for part in store.parts()}
        ours = drafts.enter_context(_draft(store, [part for part in store.parts() if part.name not in there]))
        changes = Changes(store, theirs)
        if last_sync:
            theirs.append("deletions", deletions.as_rows(unrecorded_deletions(last_sync, theirs)))
        deleted = _all_deletions(store, theirs, changes)
        our_edits, their_edits = deletions.edits_for(store, deleted), deletions.edits_for(theirs, deleted)
        given_up = _choose_histories(store, theirs, changes, ids_of("change", deleted))
        # Where the runs' requests are is noted before any edit, to follow them to where they end up.
        origins = [
            (places_of_runs(source), {each.trace: History(source, each.trace) for each, _ in given_up})
            for source in (theirs, store)
            if given_up
        ]
        for history, kept in given_up:
            is_ours = history.store is store
            (our_edits if is_ours else their_edits).extend(drop_trace(history.store, history.trace, kept))
        accepted, replaced = ids_of("part", deleted), SyncState.read(store.generation()).replaced
        _edit(
            theirs, their_edits, _lost_among(theirs, accepted) + [p for p in unreadable if p.name in replaced]
        )
        _edit(ours, [*our_edits, *renumbered_executions(store, theirs)], _lost_among(ours, accepted))
        for side, edits in zip((ours, theirs), _second_copies(ours, theirs, common), strict=True):
            _edit(side, edits)
        damage.refuse(
            store,
            damage.unavailable(ours, ours.parts(), ours.generation(), thorough=False),
            "Nothing was synced.",
        )
        _link_into(theirs, ours, ours.parts(*_TRACE_TABLES))
        rebase = Rebase(theirs, changes, ids_of("change", deleted))
        for history, _ in given_up:
            rebase.replay(history)
        for side, source in ((theirs, theirs), (ours, store)):
            histories = [history for history, _ in given_up if history.store is source]
            _edit(side, [edit for history in histories for edit in rebase.repointed(side, history)])
        for (side, source), (before, known) in zip(((theirs, theirs), (ours, store)), origins, strict=False):
            after = places_of_runs(ours, theirs)
            traces = {history.trace for history, _ in given_up if history.store is source}
            with store.scratch() as scratch:
                edits = renumbered_requests(side, before, known, after, theirs, traces, scratch)
                _refuse_running(real, edits)
                _edit(side, edits)
        _link_into(theirs, ours, [part for part in ours.parts() if part.table not in _TRACE_TABLES])
        _edit(theirs, drop_unused_traces(theirs))
        state = SyncState.read(theirs.generation())
        state.replaced = there - {part.name for part in theirs.parts()}
        state.write(theirs.generation())
        if new_erasures:
            erase_files(real, new_erasures)
        if theirs.parts() != real.parts():
            switch_to(real, theirs.generation())
        else:
            state.unfetched = SyncState.read(real.generation()).unfetched
            state.write(real.generation())
    if last_sync:
        forget_last_sync(real)


def _forget_unfetched(draft: Store, theirs: Store) -> None:
    """Drop what a worker had left on the remote, where an erasure has replaced it with parts of `theirs`."""
    absent = [part for part in draft.parts() if part.name in SyncState.read(draft.generation()).unfetched]
    edits, there = list[Edit](), batches_by_trace(theirs)
    for trace, batches in batches_by_trace(draft).items():
        if there.get(trace, [])[: len(batches)] == batches and any(
            part.owners & {*batches} for part in absent
        ):
            edits += [*drop_trace(draft, trace), Edit("profiles", deletions.of_trace("profiles", trace))]
    _edit(draft, edits, [part for part in absent if part.table not in _TRACE_TABLES])


@contextmanager
def _draft(store: Store, parts: Sequence[Part]) -> Iterator[Store]:
    """A private store of these parts, which fetches those that `store` has no file of when it needs them."""
    state = SyncState.read(old := store.generation())
    with store.scratch() as scratch:
        draft, first = Store(scratch, private=True), scratch / "parts" / "1"
        first.mkdir(parents=True)
        link_parts(parts, old, first)
        manifest.extend(first, parts)
        absent = {part.name for part in parts if not (first / part.name).exists()}
        state.unfetched = absent & (state.base)
        state.write(first)
        publish(draft, first)
        yield draft


def _edit(draft: Store, edits: Sequence[Edit], forget: Collection[Part] = ()) -> None:
    if edits or forget:
        rewrite(draft, edits, forget=forget)


def _refuse_running(store: Store, edits: Sequence[Edit]) -> None:
    """Refuse to renumber a run in progress, whose remaining rows would keep their old ids."""
    for run_id in sorted({owner for edit in edits for owner in edit.owners or ()}):
        if (store.live / run_id).is_dir():
            raise RunError(
                f"Run {run_id} is replaying a trace that another store has changed too. Nothing was synced: "
                "sync again when the run has ended."
            )


def _link_into(draft: Store, source: Store, parts: Sequence[Part]) -> None:
    link_parts(parts, source.generation(), draft.generation())
    manifest.extend(draft.generation(), parts)
    damage.write_schema_parts(draft, draft.generation())


def _lost_among(draft: Store, names: Collection[str]) -> list[Part]:
    return damage.unavailable(draft, [p for p in draft.parts() if p.name in names], draft.generation())


def _all_deletions(store: Store, theirs: Store, changes: Changes) -> dict[Deleted, datetime]:
    """Both sides' deletions, and those that follow from them, which are recorded in `theirs`."""
    damage.refuse(
        store, damage.lost(store, store.parts("deletions"), store.generation()), "Nothing was synced."
    )
    known = deletions.recorded(theirs)
    news = {each: at for each, at in deletions.recorded(store).items() if each not in known}
    # A trace's deletion also takes what the remote had gained of that trace before it, but nothing later.
    for trace, batches in batches_by_trace(theirs).items():
        named = {Deleted("change", change) for change in changes.seen_in(batches)} & news.keys()
        if at := max((news[each] for each in named), default=None):
            earlier = theirs.query(
                "SELECT batch FROM parts.traces WHERE trace = ? AND stored_at < ?", [trace, at]
            )
            gained = {
                Deleted("change", change) for batch in earlier["batch"] if (change := changes.of(batch))
            }
            theirs.append("deletions", deletions.as_rows(gained - news.keys(), at))
    return news | deletions.recorded(theirs)


def _choose_histories(
    ours: Store, theirs: Store, changes: Changes, deleted: set[str]
) -> list[tuple[History, list[str]]]:
    """The histories that cannot be kept as they are, each with the batches of the one that is kept.

    The remote's is kept, unless it holds a deleted change or this store's merely continues it.
    """
    given_up, here, there = [], batches_by_trace(ours), batches_by_trace(theirs)
    for trace in sorted(here.keys() | there.keys()):
        sides = ((theirs, there.get(trace, [])), (ours, here.get(trace, [])))
        kept: list[str] = []
        for _, batches in sides:
            if batches[: len(kept)] == kept and deleted.isdisjoint(map(changes.of, batches)):
                kept = batches
        given_up += [
            (History(side, trace), kept) for side, batches in sides if batches != kept[: len(batches)]
        ]
    return given_up


# Rows that both sides have under different part names, as after a compaction

_OWNER = dict.fromkeys(catalog.NAMED_BY_RUN, "run_id") | {"traces": "batch", "trace_requests": "batch"}
_RENUMBERED = ("trace", "trace_version", "version")  # these may differ between two copies of one row


def _unit(table: str) -> str:
    """SQL for the unit in which a store's rows are compared with a remote's, whose parts may be compacted.

    It is the run or the batch where the manifest counts those, and otherwise the single row.
    """
    # A deleted execution's leases stay, and then nothing says which number it has elsewhere.
    ignored = ("execution",) if table == "leases" else _RENUMBERED
    columns = ", ".join(f'"{name}"' for name in catalog.column_names()[table] if name not in ignored)
    return _OWNER.get(table) or f"md5(({columns})::VARCHAR)"


@dataclass
class _Side:
    """The parts of one table that only this side has."""

    units: dict[Part, set[str]]
    unreadable: set[Part]

    @classmethod
    def of(cls, store: Store, parts: Sequence[Part], unreadable: Collection[Part]) -> "_Side":
        units = {part: part.owners if part.table in _OWNER else set() for part in parts}
        if to_read := [part for part in parts if part.table not in _OWNER and part not in unreadable]:
            with catalog.cursor() as db:
                for part in to_read:
                    rows = catalog.rows_of(part.table, [store.generation() / part.name])
                    found = db.execute(f"SELECT {_unit(part.table)} FROM {rows}").fetchall()
                    units[part] = {unit for (unit,) in found}
        return cls(units, {*unreadable})

    def ranks(self) -> dict[str, tuple[int, bool]]:
        """A rank for each unit, to choose between two copies: more rows win, and then dropped token times."""
        readable = self.units.keys() - self.unreadable
        rows = manifest.rows_by_owner(readable)
        timed = {span.owner for part in readable for span in part.spans if span.token_times}
        return {unit: (rows[unit], unit not in timed) for units in self.units.values() for unit in units}

    def holding(self, units: set[str]) -> list[Part]:
        return [part for part, own in self.units.items() if own & units]


def _ours_to_keep(ours: _Side, theirs: _Side) -> tuple[set[str], set[str]]:
    """The units that both have, and those of them that are taken from our parts."""
    our_ranks, their_ranks = ours.ranks(), theirs.ranks()
    both = our_ranks.keys() & their_ranks.keys()
    our_parts, their_parts = ours.holding(both), theirs.holding(both)
    covered = all(
        unit in both and our_ranks[unit] >= their_ranks[unit] for p in their_parts for unit in theirs.units[p]
    )
    if covered and len(our_parts) < len(their_parts):  # our compaction stands
        return both, both
    return both, {unit for unit in both if our_ranks[unit] > their_ranks[unit]}


def _second_copies(ours: Store, theirs: Store, common: Collection[str]) -> tuple[list[Edit], list[Edit]]:
    """The edits of each side after which no row is in both. `theirs` also has the parts named in `common`."""
    our_edits, their_edits = list[Edit](), list[Edit]()
    our_parts, their_parts = ours.parts(), [part for part in theirs.parts() if part.name not in common]
    our_folder, their_folder = ours.generation(), theirs.generation()
    for table in sorted({part.table for part in our_parts} & {part.table for part in their_parts}):
        here, there = ([part for part in parts if part.table == table] for parts in (our_parts, their_parts))
        absent = [part for part in here if not (our_folder / part.name).exists()]
        our_side = _Side.of(ours, here, absent + damage.lost(ours, here, our_folder, thorough=True))
        their_side = _Side.of(theirs, there, damage.lost(theirs, there, their_folder))
        both, keep = _ours_to_keep(our_side, their_side)
        # A good copy is given up only for one that has been fetched and checked.
        at_hand = {unit for part in here if part not in our_side.unreadable for unit in our_side.units[part]}
        if bad := damage.unavailable(theirs, their_side.holding(at_hand & (both - keep)), their_folder):
            their_side.unreadable.update(bad)
            both, keep = _ours_to_keep(our_side, their_side)
        for edits, units in ((our_edits, sorted(both - keep)), (their_edits, sorted(keep))):
            if units:
                edits.append(
                    Edit(table, among(_unit(table), units), owners=units if table in _OWNER else None)
                )
    return our_edits, their_edits
