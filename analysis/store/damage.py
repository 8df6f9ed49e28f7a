"""Finding the parts that are not what the manifest says, and putting back those that have a copy."""

import logging
import os
import shutil
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from tracefit.analysis.store import catalog, manifest
from tracefit.analysis.store.manifest import Part, is_sound
from tracefit.analysis.store.remote import Remote, SyncState
from tracefit.analysis.store.store import LARGE_TABLES, Store, copy_of, install
from tracefit.replay.core.errors import RunError
from tracefit.replay.core.text import first_few

log = logging.getLogger(__name__)

_SCHEMA_STAMP = 1_000_000_000  # the modification time of a schema part that nothing has written to
ACCEPT = "If it is gone for good, `tracefit doctor --accept-loss` goes on without it."


class DamageError(RunError):
    """Rows that a command needs are damaged or missing."""


def lost(store: Store, parts: Iterable[Part], generation: Path, *, thorough: bool = False) -> list[Part]:
    """The parts that are damaged or missing, and have no copy here. Unfetched ones are not lost."""
    unfetched = SyncState.read(generation).unfetched
    bad = [
        p
        for p in parts
        if p.name not in unfetched and not is_sound(generation / p.name, p, thorough=thorough)
    ]
    return [part for part in bad if not _restore(store, generation, part)]


def _restore(store: Store, generation: Path, part: Part) -> bool:
    """Move a bad file to `damaged/`, where it hides no other's rows, and put its copy in its stead."""
    file, copy = generation / part.name, copy_of(generation, part)
    if not (file.exists() or copy.exists()):
        return False
    with suppress(OSError), store.lock():  # the disk may be full, or read-only
        if is_sound(file, part, thorough=True):
            return True
        if file.exists():
            (store.root / "damaged").mkdir(exist_ok=True)
            file.replace(store.root / "damaged" / part.name.replace("/", "-"))
        if is_sound(copy, part, thorough=True):
            with store.scratch() as scratch:
                install(Path(shutil.copyfile(copy, scratch / "part")), generation, part)
            log.warning("The part %s was damaged or missing, and is restored from its copy.", part.name)
            return True
    return False


def unavailable(
    store: Store, parts: Sequence[Part], generation: Path, *, thorough: bool = True
) -> list[Part]:
    """Make these parts readable, from the remote if need be, and return those that cannot be."""
    state = SyncState.read(generation)
    bad = lost(store, parts, generation, thorough=thorough) + [p for p in parts if p.name in state.unfetched]
    if state.url and (wanted := [part for part in bad if part.name in state.base]):
        with store.lock(), store.scratch() as scratch:
            for part, file in zip(wanted, Remote(state.url).download(wanted, scratch), strict=True):
                if is_sound(file, part, thorough=True):
                    install(file, generation, part)
                    bad.remove(part)
            write_schema_parts(store, generation)
            state = SyncState.read(generation)
            state.unfetched -= {part.name for part in wanted}
            state.write(generation)
    return bad


def orphans(store: Store) -> list[str]:
    """The batches of ingests that were killed before they wrote their version's record."""
    records = store.parts("traces")
    if any(part.crc is None for part in records):
        return []
    stated = [span for part in records for span in part.spans]
    batches, numbers = {span.owner for span in stated}, {(span.trace, span.version) for span in stated}
    latest = dict(sorted(numbers))
    return sorted(
        {
            span.owner
            for part in store.parts("trace_requests")
            for span in part.spans
            if span.owner not in batches
            # A number that no record has, below the latest, belongs to a record that was lost.
            and ((span.trace, span.version) in numbers or span.version > latest.get(span.trace, 0))
        }
    )


def lost_in_use(store: Store, parts: list[Part]) -> list[Part]:
    """The lost parts whose rows count. Those that a killed ingest left are struck from the manifest."""
    if any(part.table == "trace_requests" for part in parts):
        with suppress(OSError), store.lock():
            unused = set(orphans(store))
            struck = [part for part in parts if part.owners and part.owners <= unused]
            manifest.extend(store.generation(), (msgspec.structs.replace(part, size=-1) for part in struck))
            return [part for part in parts if part not in struck]
    return parts


def fetch_all(store: Store) -> list[Part]:
    """Fetch what a worker's store has left on the remote, and give the parts that are lost."""
    with store.reading() as generation:
        parts = list(manifest.read(generation).values())
        fetching = unavailable if SyncState.read(generation).unfetched else lost
        return fetching(store, parts, generation, thorough=False)


def require_runs(store: Store, run_ids: Collection[str]) -> None:
    """Refuse unless these runs, and the small tables that say how runs belong together, are whole."""
    with store.reading() as generation:
        parts = manifest.read(generation).values()
        needed = [
            part for part in parts if part.table in LARGE_TABLES and not part.owners.isdisjoint(run_ids)
        ]
        small = [part for part in parts if part.table not in (*LARGE_TABLES, "traces", "profiles")]
        refuse(store, unavailable(store, needed, generation) + lost(store, small, generation))


def describe_loss(store: Store, part: Part) -> str:
    """What a lost part held, and how to get it back."""
    remedy = f"Put a good copy back at {store.generation() / part.name}"
    if versions := sorted((span.trace, span.version) for span in part.spans if span.trace):
        whose = first_few([f"{trace} version {version}" for trace, version in versions], 3)
        remedy += ", or ingest the same logs again" if part.table == "trace_requests" else ""
    else:
        whose = first_few([f"run {owner}" for owner in sorted(part.owners)], 3) or part.table
    rows = f"{part.rows:,} rows" if part.rows else "rows"
    return f"The part {part.name} is damaged or missing, with {rows} of {whose}. {remedy}. {ACCEPT}"


def refuse(store: Store, lost: Sequence[Part], outcome: str = "") -> None:
    """Raise if any part is lost."""
    if lost:
        raise DamageError(f"{describe_loss(store, lost[0])} {outcome}".rstrip())


def unlisted(generation: Path) -> list[str]:
    """Files that readers see and the manifest has no checksum of."""
    listed = {name for name, part in manifest.read(generation).items() if part.crc is not None}
    found = (
        f"{folder.name}/{name}"
        for folder in _folders(generation)
        for name in os.listdir(folder)
        if name.endswith(".parquet") and name not in catalog.SCHEMA_PARTS
    )
    return sorted(set(found) - listed)


def _folders(generation: Path) -> list[Path]:
    tables = catalog.table_names()
    return [path for path in generation.iterdir() if path.name.partition(".")[0] in tables and path.is_dir()]


def stale_schema_parts(generation: Path) -> list[Path]:
    """The empty parts that are missing, or that something has written to."""
    folders = {*_folders(generation), *(generation / catalog.folder_of(t) for t in catalog.table_names())}
    files = (
        folder / name for folder in folders for name in catalog.schema_parts(folder.name.partition(".")[0])
    )
    return sorted(file for file in files if not file.exists() or file.stat().st_mtime != _SCHEMA_STAMP)


def write_schema_parts(store: Store, generation: Path) -> None:
    """Give each folder its empty parts, with the columns of its other ones. The caller holds the lock."""
    from tracefit.analysis.store.parts import empty_part

    with store.scratch() as scratch:
        for file in stale_schema_parts(generation):
            file.parent.mkdir(exist_ok=True)
            (scratch / "empty").write_bytes(empty_part(file.parent))
            os.utime(scratch / "empty", (_SCHEMA_STAMP, _SCHEMA_STAMP))
            (scratch / "empty").replace(file)
