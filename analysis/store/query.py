"""Users' own queries, and their answers as CSV."""

import csv
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TextIO

import duckdb
import pyarrow as pa

from tracefit.analysis.store import catalog, damage
from tracefit.analysis.store.migrate import open_store
from tracefit.analysis.store.store import Store
from tracefit.replay.core.errors import InputError
from tracefit.replay.core.interruptible import interruptibly


def connect(store: Store | str | Path | None = None) -> duckdb.DuckDBPyConnection:
    """A DuckDB connection with every view and macro of a store. It blocks no writer.

    `store` defaults to $TRACEFIT_STORE, else ./tracefit-store.
    """
    opened = open_store(store, create=False)
    return opened.connect(lost=damage.fetch_all(opened))


def ask(store: Store, query: str, *, limit: int | None = None) -> pa.Table:
    """The answer to `query`, with distinct column names."""
    lost = damage.fetch_all(store)
    try:
        try:  # defining every view takes half a second, which most queries can do without
            table = _answer(store.connect(catalog.named_in(query), lost), query, limit)
        except duckdb.CatalogException:  # with all of them, DuckDB can suggest the nearest name
            table = _answer(store.connect(lost=lost), query, limit)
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
                    raise damage.DamageError(damage.explain(store, named)) from None
        raise InputError(str(error)) from None
    names: list[str] = []
    for name in table.column_names:
        while name in names:
            name += "_1"
        names.append(name)
    return table.rename_columns(names)


def _answer(connection: duckdb.DuckDBPyConnection, query: str, limit: int | None) -> pa.Table:
    def fetch() -> pa.Table:
        answer = connection.sql(query)
        if answer is None:
            raise InputError(
                "That statement returns no rows, and the store cannot be changed in SQL. Use SELECT."
            )
        return (answer if limit is None else answer.limit(limit)).to_arrow_table()

    with connection:
        return interruptibly(connection, fetch)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    # A spreadsheet would run such text as a formula; after an apostrophe it stays text.
    if isinstance(value, str) and (
        value.lstrip().startswith(("=", "+", "-", "@")) or value[:1] in ("\t", "\r")
    ):
        return "'" + value
    return value


def write_csv(schema: pa.Schema, batches: Iterable[pa.RecordBatch], file: TextIO) -> None:
    """Write rows as CSV in which no text can act as a formula."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_csv_cell, schema.names))
    for batch in batches:
        writer.writerows(zip(*(map(_csv_cell, column.to_pylist()) for column in batch.columns), strict=True))
