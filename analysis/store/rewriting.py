"""Changing what is stored, while readers are open.

A reader lists a folder and then opens its files, so nothing in a folder that may be read is ever removed
or merged. Instead the parts are linked or rewritten into a new generation, and the views are replaced.
The old generation keeps getting new parts, and is removed once its last reader has gone.
"""

import json
import shutil
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import pyarrow.parquet as pq

from tracefit.analysis.store import catalog, damage, manifest, views_file
from tracefit.analysis.store.manifest import Part
from tracefit.analysis.store.parts import describe, parquet_options, part_name
from tracefit.analysis.store.remote import Edit, SyncState
from tracefit.analysis.store.store import (
    VIEWS_FILE,
    Store,
    copy_of,
    in_use,
    install,
    link_or_copy,
    marker_of,
    unique_name,
    write_atomically,
)

_SMALL_BYTES = 4 << 20
_MERGED_BYTES = 16 << 20
_WORTH_FETCHING = 16  # a worker leaves fewer small parts of a table on the remote as they are
_ROWS_A_GROUP = {"requests": 4096}  # small enough that a query for one run skips the others' tokens
_OPENING_S = 0.5  # between a reader's opening the views file and its locking it


def rewrite(
    store: Store,
    edits: Sequence[Edit] = (),
    *,
    merge: bool = False,
    forget: Collection[Part] = (),
    add: Sequence[tuple[Path, Part]] = (),
) -> None:
    """Make all of these changes or none. The caller holds the lock.

    Parts in `forget` leave the manifest, and the files in `add` join it.
    """
    old = store.generation()
    parts = {part.name: part for part in store.parts() if part not in forget}
    with store.scratch() as scratch:
        new, written = scratch / "next", []
        new.mkdir()
        for table in catalog.table_names():
            own = [edit for edit in edits if edit.table == table]
            dropped = {owner for edit in own if not edit.replace for owner in edit.owners or ()}
            for part in [part for part in parts.values() if part.table == table]:
                if part.rows == sum(span.rows for span in part.spans if span.owner in dropped) > 0:
                    del parts[part.name]  # it need not be read, nor fetched
            candidates = [part for part in parts.values() if part.table == table]
            edited = [p for p in candidates if any(e.owners is None or p.owners & {*e.owners} for e in own)]
            small = _merge_groups(candidates, SyncState.read(old)) if merge else []
            touched = sorted({*edited, *(part for group in small for part in group)}, key=lambda p: p.name)
            lost = damage.unavailable(store, touched, old)  # or a rewrite would give damage a new checksum
            for part in lost:
                _trim_lost(parts, part, dropped)
            groups = [[part for part in group if part not in lost] for group in small]
            alone = set(edited) - set(lost) - {part for group in groups for part in group}
            for group in filter(None, [*groups, *([part] for part in _parts_with_matches(old, alone, own))]):
                written.append((group, _write(old, group, own, new)))
        state = SyncState.read(old)
        for source in (part for group, _ in written for part in group):
            del parts[source.name]
        for file, part in add:
            install(file, new, part)
        link_parts(parts.values(), old, new)
        manifest.extend(new, [*parts.values(), *(p for _, p in written if p), *(p for _, p in add)])
        state.replaced |= (manifest.read(old).keys() - parts.keys()) & state.base
        state.unfetched &= parts.keys()
        state.write(new)
        switch_to(store, new)


def link_parts(parts: Iterable[Part], old: Path, new: Path) -> None:
    """Give parts and their copies a name in another generation."""
    for part in parts:
        for source, target in ((old / part.name, new / part.name), (copy_of(old, part), copy_of(new, part))):
            if source.exists():
                link_or_copy(source, target)


def switch_to(store: Store, folder: Path) -> None:
    """Make a finished folder the next generation, and remove those that nobody reads."""
    new = store.generation().with_name(str(store.marker()["generation"] + 1))
    shutil.rmtree(new, ignore_errors=True)  # of a rewrite that died before it was published
    publish(store, folder.rename(new))
    if store.private:
        return
    time.sleep(_OPENING_S)
    for generation in store.older_generations():
        if generation == store.generation_of_views() or in_use(generation):
            continue
        if not views_file.is_open([*generation.glob("*.duckdb")]):
            shutil.rmtree(generation)


def _trim_lost(parts: dict[str, Part], lost: Part, dropped: set[str]) -> None:
    """Take the dropped rows out of a lost part's entry, since nothing misses them any more."""
    if lost.owners & dropped:
        del parts[lost.name]
        if spans := tuple(span for span in lost.spans if span.owner not in dropped):
            rows = sum(span.rows for span in spans)
            parts[lost.name] = msgspec.structs.replace(lost, spans=spans, rows=rows, crc=None)


def _merge_groups(parts: list[Part], state: SyncState) -> list[list[Part]]:
    """Small parts to merge."""
    groups: list[list[Part]] = [[]]
    parts = [part for part in parts if part.size < _SMALL_BYTES]
    if sum(part.name in state.unfetched for part in parts) < _WORTH_FETCHING:
        parts = [part for part in parts if part.name not in state.unfetched]
    held = 0
    for part in parts:
        if (held := held + part.size) > _MERGED_BYTES:
            groups.append([])
            held = part.size
        groups[-1].append(part)
    return [group for group in groups if len(group) > 1]


def _parts_with_matches(generation: Path, parts: Collection[Part], edits: Sequence[Edit]) -> Iterator[Part]:
    if not parts:
        return
    condition = " OR ".join(f"({edit.where})" for edit in edits)
    with catalog.cursor() as db:
        for part in parts:
            rows = catalog.rows_of(part.table, [generation / part.name])
            if db.execute(f"SELECT 1 FROM {rows} WHERE {condition} LIMIT 1").fetchall():
                yield part


def _write(old: Path, parts: list[Part], edits: Sequence[Edit], new: Path) -> Part | None:
    table, file = parts[0].table, new / "part"
    schema, size = catalog.table_schema(table), _ROWS_A_GROUP.get(table, 100_000)
    query = catalog.rows_of(table, [old / part.name for part in parts])
    for edit in edits:
        if edit.replace:
            query = f"(SELECT * REPLACE ({edit.replace}) FROM {query})"
        else:
            query = f"(FROM {query} WHERE NOT coalesce({edit.where}, false))"
    with catalog.cursor() as db, pq.ParquetWriter(file, schema, **parquet_options(schema)) as writer:
        for batch in db.sql(f"FROM {query}").to_arrow_reader(size):
            writer.write_batch(batch.cast(schema), row_group_size=size)
    part = describe(file, part_name(table))
    if not part.rows:
        file.unlink()
        return None
    if table in catalog.NAMED_BY_RUN and len(part.spans) == 1:
        part = msgspec.structs.replace(part, name=part_name(table, part.spans[0].owner))
    install(file, new, part)
    return part


def update_edit(table: str, where: str, values: dict[str, str], owners: list[str] | None = None) -> Edit:
    """The edit that sets columns to SQL values in the rows that meet `where`."""
    cases = (
        f'CASE WHEN {where} THEN {value} ELSE "{name}" END AS "{name}"' for name, value in values.items()
    )
    return Edit(table, where, ", ".join(cases), owners)


def publish(store: Store, generation: Path) -> None:
    """Point the views file and the marker at `generation`. The caller holds the lock."""
    store.live.mkdir(exist_ok=True)
    damage.write_schema_parts(store, generation)
    if store.private or _write_views(store, generation):
        views: dict[str, Any] = {"views": catalog.digest()}
    else:  # the next command tries again, and until then the old views need their generation
        views = {"views_read": store.marker().get("views_read") or store.marker()["generation"]}
    marker = marker_of(generation) | {"root": str(store.root)} | views
    write_atomically(store.marker_file, json.dumps(marker).encode())


def _write_views(store: Store, generation: Path) -> bool:
    """Replace the views file, unless a client has it open for writing, whose tables would then be lost."""
    views = store.root / VIEWS_FILE
    with views_file.next_file(store, generation) as file:
        if file and views.exists():
            # Analysts who have this file open still read the old generation; their locks on it show who does.
            if (old := store.generation_of_views()) != generation and old.is_dir():
                link_or_copy(views, old / f"{unique_name()}.duckdb")
            # After a kill between the next two steps, the next command writes the views again.
            write_atomically(store.marker_file, json.dumps(marker_of(store.generation())).encode())
        if file:
            Path(f"{views}.wal").unlink(missing_ok=True)  # the new file has what was in it
            file.replace(views)
    return bool(file)
