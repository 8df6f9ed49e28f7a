"""Opening a store: create it, and see whether a move, a crash or an older release has left work to do."""

import errno
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path

import duckdb

from tracefit.analysis.store import catalog, damage, manifest
from tracefit.analysis.store.manifest import Part
from tracefit.analysis.store.store import (
    FORMAT_VERSION,
    VIEWS_FILE,
    Store,
    in_use,
    marker_of,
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
        manifest.unwritten[generation] = {name: _entry_of(generation, name) for name in names}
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
    return (generation / part.name).exists() and _entry_of(generation, part.name).crc is not None


def _entry_of(generation: Path, name: str) -> Part:
    from tracefit.analysis.store.parts import entry_of

    return entry_of(generation, name)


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
                from tracefit.analysis.store.migrate import migrate

                migrate(store)
    if any(folder.is_dir() and not in_use(folder) for folder in store.live.glob("*")):
        from tracefit.analysis.store.runs import recover_interrupted

        recover_interrupted(store)
