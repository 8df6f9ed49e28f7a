"""Opening a store: create it, migrate an older format, and repair what a move or a crash did to it."""

import errno
import json
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import duckdb
import msgspec

from tracefit.analysis.store import catalog, damage, diagnostics, manifest
from tracefit.analysis.store.deletions import EXECUTION_ID, Changes, Deleted, Kind, batches_by_trace
from tracefit.analysis.store.manifest import Part
from tracefit.analysis.store.remote import Edit, read_state
from tracefit.analysis.store.rewriting import marker_of, publish
from tracefit.analysis.store.store import (
    FORMAT_VERSION,
    VIEWS_FILE,
    Store,
    in_use,
    write_atomically,
)
from tracefit.replay.core.errors import InputError

log = logging.getLogger(__name__)

_NAMED_PARTS = 5


class NoStore(InputError):
    """The folder was never made a store."""


def open_store(path: Store | str | Path | None = None, *, create: bool = True) -> Store:
    """The store at `path`, else at $TRACEFIT_STORE, else at ./tracefit-store."""
    if isinstance(path, Store):
        return path
    store = Store(Path(path or os.environ.get("TRACEFIT_STORE") or "tracefit-store").expanduser().resolve())
    if not store.marker_file.exists():
        _create(store, create)
    _check_marker(store)
    store.clear_scratch()
    manifest.unwritten.pop(store.generation(), None)
    _lost(store)  # what follows must not read a damaged part
    if not _try_to_update(store):  # our own connections read it as it is
        names = damage.unlisted(generation := store.generation())
        manifest.unwritten[generation] = {name: damage.entry_of(generation, name) for name in names}
    for part in (lost := damage.lost_in_use(store, _lost(store)))[:_NAMED_PARTS]:
        log.warning("%s Until then, queries on its table fail.", damage.describe_loss(store, part))
    if len(lost) > _NAMED_PARTS:
        log.warning(
            "%s more parts are damaged or missing. `tracefit doctor` lists them.", len(lost) - _NAMED_PARTS
        )
    return store


def _lost(store: Store) -> list[Part]:
    """The lost parts. One that was listed as damaged and has been put back is left to be listed again."""
    with store.reading() as generation:
        parts = manifest.read(generation).values()
        return damage.lost(
            store, (p for p in parts if p.crc is not None or not _is_back(p, generation)), generation
        )


def _is_back(part: Part, generation: Path) -> bool:
    return (generation / part.name).exists() and damage.entry_of(generation, part.name).crc is not None


def _try_to_update(store: Store) -> bool:
    try:
        if writable := os.access(store.root, os.W_OK):
            _bring_up_to_date(store)
    except (OSError, duckdb.IOException) as error:
        if getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, None):
            raise
        log.warning("The store can be read, but not written (%s). Free some disk space.", error)
        return False
    return writable


def _create(store: Store, create: bool) -> None:
    if store.root.is_file():
        raise InputError(
            f"The store must be a folder, and {store.root} is a file. Name its folder in --store."
        )
    # Only the marker may have been lost: then go on with the newest parts.
    numbers = [int(p.name) for p in store.root.glob("parts/*") if p.name.isdigit()]
    if not create and not numbers:
        raise NoStore(
            f"There is no store at {store.root}. Name yours with --store or $TRACEFIT_STORE, "
            "or start one with `tracefit ingest LOG` or `tracefit demo`."
        )
    store.root.mkdir(parents=True, exist_ok=True)
    with store.lock():
        if not store.marker_file.exists():
            generation = store.root / "parts" / str(max(numbers, default=1))
            generation.mkdir(parents=True, exist_ok=True)
            write_atomically(store.marker_file, json.dumps(marker_of(generation)).encode())


def _check_marker(store: Store) -> None:
    try:
        marker = store.marker()
        found, _ = int(marker["format"]), store.generation().stat()
        refuse_newer(f"The store at {store.root}", found, marker.get("columns", {}))
    except (ValueError, KeyError, TypeError, AttributeError, FileNotFoundError):
        raise InputError(
            f"{store.marker_file} is damaged. Restore it, or delete it and run `tracefit doctor` to "
            "rebuild it."
        ) from None


def refuse_newer(what: str, found: int, columns: Mapping[str, list[str]]) -> None:
    """Refuse a newer format or column, which a rewrite by this release would drop."""
    known = catalog.column_names()
    unknown = [
        f"{table}.{name}" for table in columns for name in columns[table] if name not in known.get(table, ())
    ]
    if found > FORMAT_VERSION or unknown:
        newer = f"format {found}" if found > FORMAT_VERSION else f"the column {unknown[0]}"
        raise InputError(
            f"{what} has {newer}, which this tracefit does not know. Upgrade tracefit to open it; nothing "
            "was changed."
        )


def _bring_up_to_date(store: Store) -> None:
    def is_stale() -> bool:
        marker = store.marker()
        with store.reading() as generation:
            return bool(
                (marker.get("root"), marker.get("views")) != (str(store.root), catalog.digest())
                or not (store.root / VIEWS_FILE).exists()
                or damage.stale_schema_parts(generation)
                or damage.unlisted(generation)
                or manifest.out_of_step(generation)
            )

    if is_stale():
        with store.lock():
            if is_stale():
                _migrate(store)
    if any(folder.is_dir() and not in_use(folder) for folder in store.live.glob("*")):
        from tracefit.analysis.store.runs import recover_interrupted

        recover_interrupted(store)


def _migrate(store: Store) -> None:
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
    damage.list_parts(store)
    damage.write_schema_parts(store, generation)
    damage.list_shortfalls(store)
    only_text = store.query(
        "SELECT run_id, unnest(coalesce(e.warnings, s.warnings)) FROM parts.run_starts AS s "
        "LEFT JOIN parts.run_ends AS e USING (run_id) WHERE s.diagnostics IS NULL AND e.diagnostics IS NULL "
        "AND run_id NOT IN (SELECT run_id FROM parts.diagnostics)"
    )
    ended = (row for row in only_text.rows() if not (store.live / row[0]).is_dir())
    diagnostics.add(store, ((run_id, diagnostics.from_released_text(text)) for run_id, text in ended))
    publish(store, generation)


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
    with catalog.new_connection() as db:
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
