"""The public functions that need more than a re-export. docs/python.md describes them."""

from pathlib import Path

import duckdb

from tracefit.analysis.store import damage, open_store


def connect(store: str | Path | None = None) -> duckdb.DuckDBPyConnection:
    """A DuckDB connection with every view and macro of a store. It blocks no writer.

    `store` defaults to $TRACEFIT_STORE, else ./tracefit-store.
    """
    opened = open_store(store, create=False)
    return opened.connect(lost=damage.fetch_all(opened))
