"""Putting a store's unsynced work on top of a remote that has moved on.

Runs, plans and leases have ids of their own. Only the versions of a trace and the executions of an experiment
are counted, so only they can clash: the remote's keep their numbers, and ours come after them.
"""

import logging
import secrets
from dataclasses import replace

from tracefit.analysis.store import appending, catalog, damage
from tracefit.analysis.store.catalog import among, literal
from tracefit.analysis.store.manifest import Part
from tracefit.analysis.store.remote import Edit, SyncState
from tracefit.analysis.store.rewriting import changing, rewrite
from tracefit.analysis.store.store import Store
from tracefit.analysis.store.traces import append_again
from tracefit.analysis.store.upkeep import tables_with
from tracefit.analysis.store.versions import History, Version
from tracefit.replay.traces.staging import COLUMNS

log = logging.getLogger(__name__)


def rebase(store: Store, draft: Store, own: list[Part]) -> None:
    """Settle the clashes in `draft`, which has the remote's parts and the parts `own` of `store`."""
    if lost := damage.lost(store, own, store.generation()):
        raise damage.DamageError(f"{damage.explain(store, lost[0])} Nothing was synced.")
    edits = _renumbered_executions(store, draft, own)
    ours = {span.owner: span.trace for part in own if part.table == "traces" for span in part.spans}
    for trace in sorted({name for name in ours.values() if name}):
        history = History(store, trace)
        versions = [version for version in history.versions if str(version.batch) in ours]
        theirs = [
            version.batch for version in History(draft, trace).versions if str(version.batch) not in ours
        ]
        if theirs != [version.batch for version in history.versions if version not in versions]:
            edits += _stored_again(history, draft, versions, own)
    if edits:
        state = SyncState.read(draft.generation())
        rewrite(draft, edits, only=lambda part: state.standing(part) == "own")


def _distinct(store: Store, parts: list[Part], table: str, *columns: str) -> set[tuple[str, int]]:
    files = (store.generation() / part.name for part in parts if part.table == table)
    with catalog.new_connection() as db:
        rows = catalog.rows_of(table, filter(lambda file: file.exists(), files))
        return set(db.execute(f"SELECT DISTINCT {', '.join(columns)} FROM {rows}").fetchall())


def _renumbering(table: str, key: str, name: str, column: str, numbers: dict[int, int]) -> Edit:
    cases = " ".join(f"WHEN {old} THEN {new}" for old, new in numbers.items())
    return changing(table, f"{key} = {literal(name)}", {column: f"CASE {column} {cases} ELSE {column} END"})


def _renumbered_executions(store: Store, draft: Store, own: list[Part]) -> list[Edit]:
    def executions(of: Store, *, ours: bool) -> set[tuple[str, int]]:
        parts = [part for part in of.parts("experiments") if (part in own) == ours]
        return _distinct(of, parts, "experiments", "experiment", "execution")

    begun = executions(store, ours=True) - executions(store, ours=False)  # the others were resumed
    taken, edits = executions(draft, ours=False), []
    for name in sorted({name for name, _ in begun & taken}):
        last = max(number for other, number in taken if other == name)
        numbers = {old: new for new, old in enumerate(sorted(n for e, n in begun if e == name), last + 1)}
        for old, new in numbers.items():
            log.info("Another store has run %s too, so this one's execution %s is now %s.", name, old, new)
        edits += [
            _renumbering(t, "experiment", name, "execution", numbers)
            for t in tables_with("experiment", "execution")
        ]
    return edits


def _stored_again(history: History, draft: Store, versions: list[Version], own: list[Part]) -> list[Edit]:
    """Store our versions after the remote's, and give the edits by which what used them still does."""
    trace, batches = history.trace, [str(version.batch) for version in versions]
    users = dict.fromkeys(tables_with("trace", "trace_version"), "trace_version") | {"profiles": "version"}
    used = {
        row
        for table, column in users.items()
        for row in _distinct(history.store, own, table, "trace", column)
    }
    rewrite(
        draft,
        [Edit(table, among("batch", batches), owners=batches) for table in ("traces", "trace_requests")],
    )
    numbers = {}
    for version in versions:
        if version.appended:
            append_again(draft, version, _added(history, version))
        head = History(draft, trace).find()
        if head and head.digest == version.digest:
            numbers[version.version] = head.version
        elif not version.appended or (trace, version.version) in used:
            numbers[version.version] = _copy(history, version, draft)
            if head and version.appended:  # the copy is only for those that used it; the latest has all
                _copy(History(draft, trace), head, draft)
    log.info("Another store has changed %s too, so this one's versions now follow its.", trace)
    return [
        _renumbering(table, "trace", trace, column, numbers) for table, column in users.items() if numbers
    ]


def _from(history: History, version: Version, first_id: int) -> str:
    return (
        f"FROM {history.rows(version, lambda span: span.last_id >= first_id)} WHERE request_id >= {first_id}"
    )


def _added(history: History, version: Version) -> str:
    """A query for the requests of a version that the one before did not have."""
    rows, parent = _from(history, version, version.shared_requests), history.find(version.version - 1)
    if not parent or parent.requests == version.shared_requests:
        return f"{rows} ORDER BY request_id"
    columns, earlier = ", ".join(COLUMNS), _from(history, parent, version.shared_requests)
    return f"FROM (SELECT {columns} {rows} EXCEPT ALL SELECT {columns} {earlier}) ORDER BY t_us"


def _copy(source: History, version: Version, draft: Store) -> int:
    """Make the same requests the draft's latest version, and give its number."""
    target, shared = History(draft, version.trace), 0
    if version.appended and (head := target.find()):
        ours, theirs = (
            [*history.segments(each)][::-1] for history, each in ((source, version), (target, head))
        )
        for (a, a_until), (b, b_until) in zip(ours, theirs, strict=False):
            if a.batch != b.batch or a.shared_requests != shared:
                break
            shared = min(a_until, b_until)
    copy = replace(
        version, version=target.last_number + 1, batch=secrets.randbits(63), shared_requests=shared
    )
    appending.write_rows(draft, copy, _from(source, version, shared))
    return copy.version
