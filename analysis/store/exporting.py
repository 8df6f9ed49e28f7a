"""Copies of the store's views that need no store: one DuckDB file, or a folder of Parquet or CSV."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from tracefit.analysis.store import catalog, damage
from tracefit.analysis.store.query import write_csv
from tracefit.analysis.store.remote import refuse_secrets
from tracefit.analysis.store.store import Store
from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.remote import filesystem, is_url, is_web, remotely

Format = Literal["duckdb", "parquet", "csv"]


def export(
    store: Store, out: str | Path, file_format: Format = "duckdb", *, tokens: bool = True
) -> list[str]:
    """Write every view as a real table, and return their names. A file appears whole or not at all.

    `out` is a file for DuckDB, which may be an fsspec URL, and a folder for the other formats.
    """
    views = [
        name
        for name, each in catalog.definitions().items()
        if each.kind == "views" and (tokens or name != "tokens")
    ]
    refuse_secrets(str(out))
    remote = is_url(out)
    if remote and (file_format != "duckdb" or is_web(str(out))):
        raise InputError(
            "Only a .duckdb file can go to s3://, gs:// or az://. Export to a folder, and copy that."
        )
    target = Path(out).expanduser().resolve()
    if target.is_relative_to(store.root) and not remote:
        raise InputError(
            f"{out} is inside the store, whose own files it could replace. Choose a path outside it."
        )
    if lost := damage.fetch_all(store):  # the copy would look whole
        raise damage.DamageError(damage.explain(store, lost[0]))
    folder = store.root / "tmp" if remote else target.parent if file_format == "duckdb" else target
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".export-") as scratch, store.connect() as connection:
        if file_format != "duckdb":
            for view in views:
                name = f"{view}.{file_format}"
                _write_file(connection, view, Path(scratch, name))
                Path(scratch, name).replace(folder / name)
        else:
            _write_database(connection, views, Path(scratch, "export.duckdb"))
            if remote:
                fs, path = filesystem(str(out))
                remotely(str(out), lambda: fs.put_file(f"{scratch}/export.duckdb", path))
            else:
                Path(scratch, "export.duckdb").replace(target)
    return views


def _pieces(connection: duckdb.DuckDBPyConnection, view: str) -> list[str]:
    """Queries that together give the view. Tokens go a run at a time, which bounds the memory."""
    if view != "tokens":
        return [f"FROM memory.main.{view}"]
    runs = connection.sql("SELECT run_id FROM memory.main.runs ORDER BY run_id").fetchall()
    return [
        f"FROM memory.main.tokens WHERE run_id = {catalog.literal(run_id)} ORDER BY request_id, token_index"
        for (run_id,) in runs
    ]


def _write_database(connection: duckdb.DuckDBPyConnection, views: list[str], path: Path) -> None:
    connection.execute(f"ATTACH {catalog.literal(path)} AS copy (STORAGE_VERSION 'v1.0.0')")
    for view in views:
        connection.execute(f"CREATE TABLE copy.{view} AS FROM {view} LIMIT 0")
        for piece in _pieces(connection, view):
            connection.execute(f"INSERT INTO copy.{view} {piece}")
    connection.execute("USE copy")
    catalog.add_comments(connection, "TABLE")
    copied = set(views)
    for name, each in catalog.definitions().items():
        if each.kind == "macros" and catalog.reads(name) <= copied:
            connection.execute(each.text)
            copied.add(name)
    connection.execute("USE memory; DETACH copy")


def _write_file(connection: duckdb.DuckDBPyConnection, view: str, path: Path) -> None:
    schema = connection.sql(f"FROM {view} LIMIT 0").to_arrow_table().schema

    def batches() -> Iterator[pa.RecordBatch]:
        for piece in _pieces(connection, view):
            yield from connection.sql(piece).to_arrow_reader(100_000)

    if path.suffix == ".csv":
        with path.open(
            "w", encoding="utf-8-sig", newline=""
        ) as file:  # the mark tells Excel that it is UTF-8
            write_csv(schema, batches(), file)
    else:
        with pq.ParquetWriter(path, schema, compression="zstd") as writer:
            for batch in batches():
                writer.write_batch(batch)
