"""Merging a remote's snapshot into a store.

The result has every row of either side once, less what either side knows to be deleted. It depends only on
what the two hold, and not on which remotes the store has met. It is built in drafts, so that a kill leaves
the store as it was.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime

from tracefit.analysis.store import damage, deletions, manifest, overlap, sync_migration
from tracefit.analysis.store.changes import Changes, batches_by_trace, dropping, no_longer_used
from tracefit.analysis.store.deletions import Deleted, ids_of
from tracefit.analysis.store.manifest import Part
from tracefit.analysis.store.rebasing import Rebase, renumbered_executions
from tracefit.analysis.store.remote import Edit, Snapshot, SyncState
from tracefit.analysis.store.request_ids import places_of_runs, renumbered_requests
from tracefit.analysis.store.rewriting import link_parts, publish, rewrite, switch_to
from tracefit.analysis.store.store import LARGE_TABLES, Store
from tracefit.analysis.store.versions import History
from tracefit.replay.core.errors import RunError

_TRACE_TABLES = ("traces", "trace_requests")


def merge(store: Store, snapshot: Snapshot, last_sync: sync_migration.LastSync | None) -> None:
    """The caller holds the lock, and the store's state names the remote."""
    there = {part.name for part in snapshot.parts}
    common = there & {part.name for part in store.parts()}
    with (
        _draft(store, snapshot.parts) as theirs,
        _draft(store, [part for part in store.parts() if part.name not in there]) as ours,
    ):
        small = [part for part in snapshot.parts if part.table not in LARGE_TABLES]
        unreadable = damage.unavailable(theirs, small, theirs.generation(), thorough=False)
        changes = Changes(store, theirs)
        if last_sync:
            theirs.append("deletions", deletions.as_rows(sync_migration.unrecorded(last_sync, theirs)))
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
            (our_edits if is_ours else their_edits).extend(dropping(history.store, history.trace, kept))
        accepted, replaced = ids_of("part", deleted), SyncState.read(store.generation()).replaced
        _edit(theirs, their_edits, _lost(theirs, accepted) + [p for p in unreadable if p.name in replaced])
        _edit(ours, [*our_edits, *renumbered_executions(store, theirs)], _lost(ours, accepted))
        for side, edits in zip((ours, theirs), overlap.second_copies(ours, theirs, common), strict=True):
            _edit(side, edits)
        if lost := damage.unavailable(ours, ours.parts(), ours.generation(), thorough=False):
            raise damage.DamageError(f"{damage.explain(store, lost[0])} Nothing was synced.")
        _take(theirs, ours, ours.parts(*_TRACE_TABLES))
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
                _refuse_running(store, edits)
                _edit(side, edits)
        _take(theirs, ours, [part for part in ours.parts() if part.table not in _TRACE_TABLES])
        _edit(theirs, no_longer_used(theirs))
        state = SyncState.read(theirs.generation())
        state.replaced = there - {part.name for part in theirs.parts()}
        state.write(theirs.generation())
        if theirs.parts() != store.parts():
            switch_to(store, theirs.generation())
        else:
            state.unfetched = SyncState.read(store.generation()).unfetched
            state.write(store.generation())
    if last_sync:
        sync_migration.finish(store)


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
    """The rows that a run has yet to write would keep their old ids."""
    for run_id in sorted({owner for edit in edits for owner in edit.owners or ()}):
        if (store.live / run_id).is_dir():
            raise RunError(
                f"Run {run_id} is replaying a trace that another store has changed too. Nothing was synced: "
                "sync again when the run has ended."
            )


def _take(draft: Store, source: Store, parts: Sequence[Part]) -> None:
    link_parts(parts, source.generation(), draft.generation())
    manifest.extend(draft.generation(), parts)
    damage.write_schema_parts(draft, draft.generation())


def _lost(draft: Store, names: Collection[str]) -> list[Part]:
    return damage.unavailable(draft, [p for p in draft.parts() if p.name in names], draft.generation())


def _all_deletions(store: Store, theirs: Store, changes: Changes) -> dict[Deleted, datetime]:
    """Both sides' deletions, and those that follow from them, which are recorded in `theirs`."""
    if lost := damage.lost(store, store.parts("deletions"), store.generation()):
        raise damage.DamageError(f"{damage.explain(store, lost[0])} Nothing was synced.")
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
