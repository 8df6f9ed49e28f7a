"""Getting data out of a store: users' own queries, and copies of its views as DuckDB, Parquet or CSV."""

import csv
import json
import tempfile
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TextIO, TypeVar

import duckdb

from tracefit.analysis.store import catalog, damage
from tracefit.analysis.store.opening import open_store
from tracefit.analysis.store.remote import refuse_secrets
from tracefit.analysis.store.store import Store
from tracefit.replay.core.errors import InputError
from tracefit.replay.core.sql import interruptibly, literal
from tracefit.replay.traces.remote import filesystem, is_url, is_web, remotely

if TYPE_CHECKING:
    import pyarrow as pa

T = TypeVar("T")


def connect(store: Store | str | Path | None = None) -> duckdb.DuckDBPyConnection:
    """A DuckDB connection with every view and macro of a store. It blocks no writer.

    `store` defaults to $TRACEFIT_STORE, else ./tracefit-store.
    """
    opened = open_store(store, create=False)
    return opened.connect(lost=damage.fetch_all(opened))


def ask(store: Store, query: str, fetch: Callable[[duckdb.DuckDBPyRelation], T]) -> tuple[list[str], T]:
    """Distinct names for the columns of a user's query, and its rows in the form that `fetch` gives."""
    lost = damage.fetch_all(store)
    try:
        try:  # defining every view takes half a second, which most queries can do without
            return _answer(store.connect(catalog.named_in(query), lost), query, fetch)
        except duckdb.CatalogException:  # with all of them, DuckDB can suggest the nearest name
            return _answer(store.connect(lost=lost), query, fetch)
    except (duckdb.ParserException, duckdb.BinderException, duckdb.CatalogException) as error:
        raise InputError(
            f"{error}\n`SHOW TABLES` lists the views, and `DESCRIBE NAME` their columns."
        ) from None
    except duckdb.Error as error:
        if (
            isinstance(error, duckdb.IOException | duckdb.InvalidInputException)
            or type(error) is duckdb.Error
        ):
            with store.reading() as generation:
                if lost := damage.lost(store, store.parts(), generation, thorough=True):
                    named = next((part for part in lost if part.name in str(error)), lost[0])
                    raise damage.DamageError(damage.describe_loss(store, named)) from None
        raise InputError(str(error)) from None


def _answer(
    connection: duckdb.DuckDBPyConnection, query: str, fetch: Callable[[duckdb.DuckDBPyRelation], T]
) -> tuple[list[str], T]:
    def run() -> tuple[list[str], T]:
        if (answer := connection.sql(query)) is None:
            raise InputError(
                "That statement returns no rows, and the store cannot be changed in SQL. Use SELECT."
            )
        names: list[str] = []
        for name in answer.columns:
            while name in names:
                name += "_1"
            names.append(name)
        return names, fetch(answer)

    with connection:
        return interruptibly(connection, run)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    # A spreadsheet would run such text as a formula; after an apostrophe it stays text.
    if isinstance(value, str) and (
        value.lstrip().startswith(("=", "+", "-", "@")) or value[:1] in ("\t", "\r")
    ):
        return "'" + value
    return value


def write_csv(names: Sequence[str], batches: Iterable["pa.RecordBatch"], file: TextIO) -> None:
    """Write rows as CSV in which no text can act as a formula."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_csv_cell, names))
    for batch in batches:
        writer.writerows(zip(*(map(_csv_cell, column.to_pylist()) for column in batch.columns), strict=True))


Format = Literal["duckdb", "parquet", "csv"]


def export_views(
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
    damage.refuse(store, damage.fetch_all(store))  # the copy would look whole
    folder = store.root / "tmp" if remote else target.parent if file_format == "duckdb" else target
    folder.mkdir(parents=True, exist_ok=True)
    connection = store.connect({*catalog.definitions()})  # by name, which leaves out the slow comments
    with connection, tempfile.TemporaryDirectory(dir=folder, prefix=".export-") as scratch:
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
        f"FROM memory.main.tokens WHERE run_id = {literal(run_id)} ORDER BY request_id, token_index"
        for (run_id,) in runs
    ] or ["FROM memory.main.tokens LIMIT 0"]


def _write_database(connection: duckdb.DuckDBPyConnection, views: list[str], path: Path) -> None:
    connection.execute(f"ATTACH {literal(path)} AS copy (STORAGE_VERSION 'v1.0.0')")
    for view in views:
        first, *others = _pieces(connection, view)
        connection.execute(f"CREATE TABLE copy.{view} AS {first}")
        for piece in others:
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
    import pyarrow.parquet as pq

    readers = (connection.sql(piece).to_arrow_reader(100_000) for piece in _pieces(connection, view))
    schema = (first := next(readers)).schema
    batches = chain(first, chain.from_iterable(readers))
    if path.suffix == ".csv":
        with path.open(
            "w", encoding="utf-8-sig", newline=""
        ) as file:  # the mark tells Excel that it is UTF-8
            write_csv(schema.names, batches, file)
    else:
        with pq.ParquetWriter(path, schema, compression="zstd") as writer:
            for batch in batches:
                writer.write_batch(batch)
