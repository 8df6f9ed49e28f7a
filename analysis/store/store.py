"""Reading and appending parts, under the store's one lock."""

import fcntl
import json
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import duckdb

from tracefit.analysis.store import catalog, manifest
from tracefit.analysis.store.manifest import Part
from tracefit.analysis.store.manifest import unique_name as unique_name
from tracefit.replay.core.errors import is_interruption
from tracefit.replay.core.sql import interruptibly

if TYPE_CHECKING:
    import polars as pl

T = TypeVar("T")

FORMAT_VERSION = 2
VIEWS_FILE = "tracefit.duckdb"
# These grow with the traffic. The others are small: they are kept twice, and every worker fetches them.
LARGE_TABLES = ("trace_requests", "requests", "server_metrics", "preemptions", "phases")
COPIES = "copies"
_KEPT_READERS = 4  # a sync reads the store and its drafts in turn

_this_thread = threading.local()  # the stores whose lock it holds, and its readers


def link_or_copy(source: Path, target: Path) -> None:
    """Give a file a second name; where the disk has no hard links, copy it into place atomically."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target.with_suffix(".copy"))
        target.with_suffix(".copy").rename(target)


def copy_of(generation: Path, part: Part) -> Path:
    """Where a small table's part is kept a second time."""
    return generation / COPIES / part.name.replace("/", "-").replace(".parquet", ".copy")


def install(file: Path, generation: Path, part: Part) -> None:
    """Rename a finished file into a generation."""
    os.utime(file, (part.stamp, part.stamp))
    with file.open("rb") as written:
        os.fsync(written.fileno())
    (generation / part.folder).mkdir(parents=True, exist_ok=True)
    if part.table not in LARGE_TABLES:
        (generation / COPIES).mkdir(exist_ok=True)
        Path(shutil.copy2(file, f"{file}.copy")).replace(copy_of(generation, part))
    file.replace(generation / part.name)


def write_atomically(path: Path, data: bytes) -> None:
    """Replace a small file. The caller holds the lock."""
    with path.with_suffix(".new").open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    path.with_suffix(".new").replace(path)


def marker_of(generation: Path) -> dict[str, Any]:
    return {"format": FORMAT_VERSION, "generation": int(generation.name), "columns": catalog.column_names()}


class Store:
    """A store's folder. Get one from `open_store`."""

    def __init__(self, root: Path, *, private: bool = False) -> None:
        self.root = root
        self.private = private  # a draft of a generation, which has no readers and so no views file
        self.live = root / "live"
        self.marker_file = root / "store.json"

    def marker(self) -> dict[str, Any]:
        """The format version, the current generation, and what the views were built for."""
        marker: dict[str, Any] = json.loads(self.marker_file.read_text(encoding="utf-8"))
        return marker

    def generation(self) -> Path:
        """The folder of today's parts. Compacting and deleting start a new one."""
        return self.root / "parts" / str(self.marker()["generation"])

    def generation_of_views(self) -> Path:
        """The folder that the views file reads. It stays behind while a client has that open for writing."""
        marker = self.marker()
        return self.root / "parts" / str(marker.get("views_read") or marker["generation"])

    def older_generations(self) -> list[Path]:
        """Folders that are kept for readers who opened the store before it was last rewritten."""
        current = int(self.marker()["generation"])
        return [p for p in (self.root / "parts").iterdir() if p.name.isdigit() and int(p.name) < current]

    def parts(self, *tables: str) -> list[Part]:
        """The parts that these tables, or all, should have."""
        listed = manifest.read(self.generation())
        return [listed[name] for name in sorted(listed) if not tables or listed[name].table in tables]

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keep every other writer out. A thread may take it again while it holds it."""
        roots: set[Path] = vars(_this_thread).setdefault("roots", set())
        if self.root in roots:
            yield
            return
        with (self.root / "lock").open("a" if os.access(self.root, os.W_OK) else "r") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            roots.add(self.root)
            try:
                yield
            finally:
                roots.remove(self.root)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary folder from which files can be renamed into the store."""
        (self.root / "tmp").mkdir(exist_ok=True)
        while True:
            folder = Path(tempfile.mkdtemp(dir=self.root / "tmp"))
            with suppress(FileNotFoundError):  # another command took it for a dead one's before it was locked
                held = _hold(folder)
                break
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            os.close(held)

    def clear_scratch(self) -> None:
        """Remove what killed commands were working on."""
        for folder in self.root.glob("tmp/tmp*"):
            with suppress(OSError):
                held = _hold(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder, ignore_errors=True)
                os.close(held)

    def append(self, table: str, frame: "pl.DataFrame") -> None:
        """Commit `frame` as one part. Columns that it lacks are null."""
        from tracefit.analysis.store.parts import write_part

        if not frame.is_empty():
            with self.scratch() as folder:
                self.commit(*write_part(table, frame, folder))

    def append_row(self, table: str, row: dict[str, Any]) -> None:
        """Commit one row."""
        import polars as pl

        self.append(table, pl.DataFrame([row]))

    def commit(self, file: Path, part: Part) -> None:
        """Add a finished Parquet file, written in a `scratch` folder, by renaming it."""
        with self.lock():
            generation = self.generation()
            install(file, generation, part)
            manifest.extend(generation, [part])
            for older in self.older_generations():
                if (older / part.folder).is_dir():
                    link_or_copy(generation / part.name, older / part.name)

    def _hold_generation(self) -> tuple[Path, int]:
        """Today's generation, and a descriptor that keeps it on disk until it is closed."""
        while True:
            generation = self.generation()
            with suppress(FileNotFoundError):  # rewritten and removed since the line above
                return generation, _hold(generation)
            if generation == self.generation():
                raise FileNotFoundError(generation)

    @contextmanager
    def reading(self) -> Iterator[Path]:
        """Today's generation, which stays on disk meanwhile."""
        generation, held = self._hold_generation()
        try:
            yield generation
        finally:
            os.close(held)

    def connect(self, only: set[str] | None = None, lost: Sequence[Part] = ()) -> duckdb.DuckDBPyConnection:
        """A connection with every view and macro, or `only` some. It is in memory, so it blocks no writer.

        A query on a table fails if one of its parts is missing, or is among `lost`.
        """
        generation, reading = self._hold_generation()
        connection = catalog.new_connection()
        weakref.finalize(connection, os.close, reading)
        catalog.define(connection, generation, self.live, only, lost)
        return connection

    def query(self, sql: str, params: Sequence[Any] = ()) -> "pl.DataFrame":
        """The result of one of our own queries. Only the views that follow FROM or JOIN are defined.

        It reads the parts that are there, as repairs and workers must. A caller checks those that it needs.
        """
        rows: pl.DataFrame = self._ask(sql, lambda db: db.sql(sql, params=list(params) or None).pl())
        return rows

    def records(self, sql: str) -> list[dict[str, Any]]:
        """The same as `query(sql).to_dicts()`, for a command that is over before Polars would have loaded."""

        def fetch(db: duckdb.DuckDBPyConnection) -> list[dict[str, Any]]:
            names = [name for name, *_ in db.execute(sql).description]
            return [dict(zip(names, row, strict=True)) for row in db.fetchall()]

        return self._ask(sql, fetch)

    def _ask(self, sql: str, fetch: Callable[[duckdb.DuckDBPyConnection], T]) -> T:
        generation, reading = self._hold_generation()
        try:
            # Connecting and defining cost more than most queries, so each thread keeps its last connections.
            kept = vars(_this_thread).setdefault("readers", {})
            folders = frozenset(generation.glob(f"*/{catalog.SCHEMA_PARTS[0]}"))
            db, defined = kept.pop(folders, None) or (catalog.new_reader(), set())
            if missing := catalog.needed_by(sql) - defined:
                catalog.define(db, generation, self.live, missing)
            rows = interruptibly(db, lambda: fetch(db))
            kept[folders] = db, defined | missing  # but not after an error
            if len(kept) > _KEPT_READERS:
                del kept[next(iter(kept))]
            return rows
        except RuntimeError as error:
            if is_interruption(error):
                raise KeyboardInterrupt from None
            raise
        finally:
            os.close(reading)


def _hold(path: Path, how: int = fcntl.LOCK_SH) -> int:
    """A descriptor that locks a file or folder that is still there."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        path.stat()
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def in_use(path: Path) -> bool:
    """Whether a living process holds a lock on this file or folder."""
    try:
        os.close(_hold(path, fcntl.LOCK_EX | fcntl.LOCK_NB))
    except (BlockingIOError, FileNotFoundError) as error:
        return isinstance(error, BlockingIOError)
    return False
