"""Deletions from before stores recorded them, which a store must work out at its first sync since.

Such a store knew which of its rows its one remote had, and which deletions it had yet to send. Both are
set aside when it is first opened. What that remote has lost since then was deleted by another store.
"""

from contextlib import suppress

import msgspec

from tracefit.analysis.store import catalog
from tracefit.analysis.store.changes import Changes, batches_by_trace
from tracefit.analysis.store.deletions import EXECUTION_ID, Deleted, Kind
from tracefit.analysis.store.manifest import Part
from tracefit.analysis.store.remote import Edit, read_state
from tracefit.analysis.store.store import Store, write_atomically

_FILE = "last-sync-of-format-2.json"
_IDS: dict[str, tuple[Kind, str]] = {
    "run_starts": ("run", "run_id"),
    "plans": ("plan", "plan_id"),
    "experiments": ("execution", EXECUTION_ID),
    "traces": ("change", "batch::VARCHAR"),
}


class LastSync(msgspec.Struct):
    origin: str
    number: int
    base: set[str]
    derived: set[str]  # local parts that were rewritten from those in `base`
    deletions: list[Edit]
    synced: set[Deleted] = set()


def _held(store: Store, table: str, parts: list[Part], where: str = "true") -> set[Deleted]:
    kind, key = _IDS[table]
    files = (store.generation() / part.name for part in parts if part.table == table)
    with catalog.new_connection() as db:
        rows = catalog.rows_of(table, filter(lambda file: file.exists(), files))
        return {
            Deleted(kind, each)
            for (each,) in db.execute(f"SELECT {key} FROM {rows} WHERE {where}").fetchall()
        }


def set_aside(store: Store) -> None:
    """The caller holds the lock."""
    if (old := read_state(store.generation(), LastSync)) and old.origin and not (store.root / _FILE).exists():
        synced = [part for part in store.parts() if part.name in old.base or part.name in old.derived]
        old.synced = {each for table in _IDS for each in _held(store, table, synced)}
        write_atomically(store.root / _FILE, msgspec.json.encode(old))


def last_sync(store: Store, origin: str, number: int) -> LastSync | None:
    """What was set aside, if it is about this remote, and the remote has not been put back to before it."""
    with suppress(FileNotFoundError, msgspec.DecodeError):
        old = msgspec.json.decode((store.root / _FILE).read_bytes(), type=LastSync)
        return old if old.origin == origin and old.number <= number else None
    return None


def unrecorded(old: LastSync, theirs: Store) -> set[Deleted]:
    """What either side has deleted since that sync."""
    parts = theirs.parts(*_IDS)
    found = set()
    if all((theirs.generation() / part.name).exists() for part in parts):  # damage is no deletion
        seen = Changes(theirs).seen_in(
            [batch for each in batches_by_trace(theirs).values() for batch in each]
        )
        found = old.synced.difference(*(_held(theirs, table, parts) for table in _IDS))
        found -= {Deleted("change", change) for change in seen}
    for edit in old.deletions:
        if edit.table in _IDS and edit.owners:
            found |= {Deleted(_IDS[edit.table][0], owner) for owner in edit.owners}
        elif edit.table in _IDS:
            found |= _held(theirs, edit.table, parts, edit.where)
    return found


def finish(store: Store) -> None:
    (store.root / _FILE).unlink()
