"""Opening a store: make it, check its format, and repair what a move, a crash or a bad disk did to it."""

import json
import logging
import os
import shutil
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tracefit.analysis.store import catalog
from tracefit.analysis.store.store import (
    FORMAT_VERSION,
    SCHEMA_PARTS,
    VIEWS_FILE,
    Store,
    in_use,
    link_or_copy,
    schema_parts,
    unique_name,
)
from tracefit.replay.errors import InputError

log = logging.getLogger(__name__)

_STALE_SCRATCH_S = 60  # a scratch folder is locked just after it is made


def open_store(path: str | Path | None = None, *, create: bool = True) -> Store:
    """The store at `path`, else at $TRACEFIT_STORE, else at ./tracefit-store."""
    store = Store(Path(path or os.environ.get("TRACEFIT_STORE") or "tracefit-store").expanduser().resolve())
    if not store.marker_file.exists():
        _create(store, create)
    marker = _checked_marker(store)
    fresh = (marker.get("root"), marker.get("views")) == (str(store.root), catalog.digest())
    if not os.access(store.root, os.W_OK):
        return store  # our own connections need no repair to read it
    set_aside_damaged(store)
    if not fresh or not (store.root / VIEWS_FILE).exists() or _lacks_schema_part(store):
        with store.lock():
            publish(store, store.generation())
    _clear_scratch(store)
    if any(folder.is_dir() and not in_use(folder) for folder in store.live.glob("*")):
        from tracefit.analysis.store.runs import recover_interrupted

        recover_interrupted(store)
    return store


def _create(store: Store, create: bool) -> None:
    if store.root.is_file():
        raise InputError(
            f"The store must be a folder, and {store.root} is a file. Name its folder in --store."
        )
    if not create:
        raise InputError(
            f"There is no store at {store.root}. Name yours with --store or $TRACEFIT_STORE, "
            "or start one with `tracefit ingest LOG` or `tracefit demo`."
        )
    store.root.mkdir(parents=True, exist_ok=True)
    with store.lock():
        if not store.marker_file.exists():
            # Only the marker may have been lost: go on with the newest parts, if there are any.
            numbers = [int(p.name) for p in store.root.glob("parts/*") if p.name.isdigit()]
            publish(store, store.root / "parts" / str(max(numbers, default=1)))


def _checked_marker(store: Store) -> dict[str, object]:
    try:
        marker = store.marker()
        found, _ = int(marker["format"]), int(marker["generation"])
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{store.marker_file} is damaged. Restore it, or delete it and run `tracefit compact` to "
            "rebuild it."
        ) from None
    if found > FORMAT_VERSION:
        raise InputError(
            f"The store at {store.root} has format {found}, and this tracefit reads up to format "
            f"{FORMAT_VERSION}. Upgrade tracefit to open it; nothing was changed."
        )
    return marker


def _lacks_schema_part(store: Store) -> bool:
    generation = store.generation()
    return not all(
        (generation / table / name).exists()
        for table in catalog.table_names()
        for name in schema_parts(table)
    )


def publish(store: Store, generation: Path) -> None:
    """Point the views file and the marker at `generation`. The caller holds the lock."""
    store.live.mkdir(exist_ok=True)
    views = store.root / VIEWS_FILE
    with store.scratch() as scratch:
        for table in catalog.table_names():
            (generation / table).mkdir(parents=True, exist_ok=True)
            for part in (generation / table / name for name in schema_parts(table)):
                if not part.exists():
                    empty = catalog.table_schema(table).empty_table()
                    pq.write_table(empty, scratch / table, store_schema=False)
                    (scratch / table).rename(part)
        with catalog.new_connection() as connection:
            # DuckDB 1.x must be able to open the file.
            connection.execute(
                f"ATTACH {catalog.literal(scratch / VIEWS_FILE)} AS tracefit (STORAGE_VERSION 'v1.0.0'); "
                "USE tracefit"
            )
            catalog.define(connection, generation, store.live)
        if views.exists() and store.marker_file.exists() and store.generation() != generation:
            # Analysts who have this file open still read the old generation; their locks on it show who does.
            link_or_copy(views, store.generation() / f"{unique_name()}.duckdb")
        (scratch / VIEWS_FILE).replace(views)
        marker = {
            "format": FORMAT_VERSION,
            "generation": int(generation.name),
            "root": str(store.root),
            "views": catalog.digest(),
        }
        with (scratch / "marker").open("w", encoding="utf-8") as file:
            json.dump(marker, file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        (scratch / "marker").replace(store.marker_file)


def _is_whole(part: Path, thorough: bool) -> bool:
    try:
        if thorough:
            for _ in pq.ParquetFile(part).iter_batches(batch_size=4096):
                pass
            return True
        with part.open("rb") as file:
            head = file.read(4)
            file.seek(max(part.stat().st_size - 4, 0))
            return head == file.read(4) == b"PAR1"
    except FileNotFoundError:  # rewritten meanwhile
        return True
    except PermissionError:
        raise
    except (OSError, pa.ArrowException):
        return False


def set_aside_damaged(store: Store, *, thorough: bool = False) -> bool:
    """Move unreadable parts to `damaged/`, so that they hide no others, and name all that lie there.

    The quick check reads each file's ends; the thorough one reads it all. Returns whether any moved.
    """
    damaged = store.root / "damaged"
    found = [part for part in store.generation().glob("*/*.parquet") if not _is_whole(part, thorough)]
    if found:
        with store.lock():
            damaged.mkdir(exist_ok=True)
            for part in filter(Path.exists, found):
                if part.name in SCHEMA_PARTS:
                    part.unlink()
                else:
                    part.replace(damaged / f"{part.parent.name}-{part.name}")
            publish(store, store.generation())
    for part in sorted(damaged.glob("*.parquet")) if found or not thorough else ():
        log.warning(
            "The part %s is damaged, so its rows are missing from every answer. Put a good copy back "
            "under %s, then delete this one.",
            part,
            store.generation(),
        )
    return bool(found)


def _clear_scratch(store: Store) -> None:
    for folder in store.root.glob("tmp/tmp*"):
        try:
            stale = time.time() - folder.stat().st_mtime > _STALE_SCRATCH_S
        except FileNotFoundError:
            continue
        if stale and not in_use(folder):
            shutil.rmtree(folder, ignore_errors=True)
