"""Bringing a store up to date, after an older release or a kill. Only this file knows the old formats."""

import json
import logging
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec

from tracefit.analysis.store import catalog, damage, diagnostics, manifest
from tracefit.analysis.store.deletions import EXECUTION_ID, Changes, Deleted, Kind, batches_by_trace
from tracefit.analysis.store.manifest import Part, Span
from tracefit.analysis.store.parts import entry_of
from tracefit.analysis.store.remote import Edit, read_state
from tracefit.analysis.store.rewriting import publish
from tracefit.analysis.store.store import (
    LARGE_TABLES,
    Store,
    install,
    marker_of,
    write_atomically,
)

log = logging.getLogger(__name__)

_UNKNOWN = "unknown-part-of-"
# Once a loss is accepted, a run has a diagnostic, and a trace has a version that shares no earlier rows.
_STATED = """
SELECT 'trace_requests', batch::VARCHAR, requests - shared_requests, trace, version FROM parts.traces
QUALIFY version >= coalesce(max(version) FILTER (shared_requests = 0) OVER (PARTITION BY trace), 0)
UNION ALL
SELECT 'requests', run_id, requests, NULL, 0 FROM parts.run_ends
WHERE run_id NOT IN (SELECT run_id FROM parts.diagnostics WHERE code IN ('run_rows_lost', 'run_rows_erased'))
"""


def migrate(store: Store) -> None:
    """Migrate format 1, or finish after a kill. Each step only adds, and can be repeated."""
    generation, marker = store.generation(), store.marker()
    if "views" in marker and marker["format"] > 1 and not (generation / manifest.FILE).exists():
        log.warning("The store's manifest was lost, and is written again.")
    manifest.extend(generation, manifest.out_of_step(generation))
    if marker["format"] == 1:
        set_aside = (file.name.replace("-", "/", 1) for file in store.root.glob("damaged/*.parquet"))
        listed = manifest.read(generation)
        manifest.extend(generation, (Part(name, 0, 0, None, 0) for name in set_aside if name not in listed))
    if "deletions" not in marker.get("columns", {}):
        _set_last_sync_aside(store)
    pinned = {key: marker[key] for key in marker.keys() & {"views_read"}}
    # From here on, an older release keeps out. Without `views`, the next command carries on after a kill.
    write_atomically(store.marker_file, json.dumps(marker_of(generation) | pinned).encode())
    _list_parts(store)
    damage.write_schema_parts(store, generation)
    _list_shortfalls(store)
    only_text = store.query(
        "SELECT run_id, unnest(coalesce(e.warnings, s.warnings)) FROM parts.run_starts AS s "
        "LEFT JOIN parts.run_ends AS e USING (run_id) WHERE s.diagnostics IS NULL AND e.diagnostics IS NULL "
        "AND run_id NOT IN (SELECT run_id FROM parts.diagnostics)"
    )
    ended = (row for row in only_text.rows() if not (store.live / row[0]).is_dir())
    diagnostics.add(store, ((run_id, diagnostics.from_released_text(text)) for run_id, text in ended))
    publish(store, generation)


def _list_parts(store: Store) -> None:
    """Enter the unlisted files in the manifest. The caller holds the lock."""
    generation = store.generation()
    parts = [entry_of(generation, name) for name in damage.unlisted(generation)]
    with store.scratch() as scratch:
        for part in parts:
            if part.crc is not None and part.table not in LARGE_TABLES:
                install(Path(shutil.copyfile(generation / part.name, scratch / "part")), generation, part)
    manifest.extend(generation, parts)
    damage.lost(store, parts, generation)  # which moves the damaged ones aside


def _list_shortfalls(store: Store) -> None:
    """List the rows that a version or a run states and no listed part has, as a lost part.

    So they are missed even if the manifest was lost with them. The caller holds the lock.
    """
    parts = store.parts("trace_requests", "requests")
    earlier = [part for part in parts if _UNKNOWN in part.name]
    held, short = manifest.rows_by_owner(set(parts) - set(earlier)), []
    if all(part.spans for part in parts):  # else a part of unknown content is lost, which explains it
        for table, owner, rows, trace, version in store.query(_STATED).rows():
            if rows > held[owner]:
                span = Span(owner, rows - held[owner], trace, version)
                name = f"{catalog.folder_of(table)}/{_UNKNOWN}{owner}.parquet"
                short.append(Part(name, span.rows, 0, None, 0, (span,)))
    struck = [msgspec.structs.replace(part, size=-1) for part in earlier if part not in short]
    manifest.extend(store.generation(), [*struck, *(part for part in short if part not in earlier)])


# Deletions from before stores recorded them

_LAST_SYNC_FILE = "last-sync-of-format-2.json"
_IDS: dict[str, tuple[Kind, str]] = {
    "run_starts": ("run", "run_id"),
    "plans": ("plan", "plan_id"),
    "experiments": ("execution", EXECUTION_ID),
    "traces": ("change", "batch::VARCHAR"),
}


class LastSync(msgspec.Struct):
    """What a store knew of its one remote before stores recorded their deletions.

    That is which of its rows the remote had, and which deletions it had yet to send. Both are set aside when
    the store is first opened. What the remote has lost by the next sync was deleted by another store.
    """

    origin: str
    number: int
    base: set[str]
    derived: set[str]  # local parts that were rewritten from those in `base`
    deletions: list[Edit]
    synced: set[Deleted] = set()


def _held(store: Store, table: str, parts: list[Part], where: str = "true") -> set[Deleted]:
    kind, key = _IDS[table]
    files = (store.generation() / part.name for part in parts if part.table == table)
    with catalog.cursor() as db:
        rows = catalog.rows_of(table, filter(lambda file: file.exists(), files))
        return {
            Deleted(kind, each)
            for (each,) in db.execute(f"SELECT {key} FROM {rows} WHERE {where}").fetchall()
        }


def _set_last_sync_aside(store: Store) -> None:
    """Keep the old sync state for the next sync. The caller holds the lock."""
    if (
        (old := read_state(store.generation(), LastSync))
        and old.origin
        and not (store.root / _LAST_SYNC_FILE).exists()
    ):
        synced = [part for part in store.parts() if part.name in old.base or part.name in old.derived]
        old.synced = {each for table in _IDS for each in _held(store, table, synced)}
        write_atomically(store.root / _LAST_SYNC_FILE, msgspec.json.encode(old))


def read_last_sync(store: Store, origin: str, number: int) -> LastSync | None:
    """What was set aside, if it is about this remote, and the remote has not been put back to before it."""
    with suppress(FileNotFoundError, msgspec.DecodeError):
        old = msgspec.json.decode((store.root / _LAST_SYNC_FILE).read_bytes(), type=LastSync)
        return old if old.origin == origin and old.number <= number else None
    return None


def unrecorded_deletions(old: LastSync, theirs: Store) -> set[Deleted]:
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


def forget_last_sync(store: Store) -> None:
    (store.root / _LAST_SYNC_FILE).unlink()
