"""What every user of DuckDB needs: quoting, and queries that a signal can stop."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import duckdb

Answer = TypeVar("Answer")


def interruptibly(connection: duckdb.DuckDBPyConnection, query: Callable[[], Answer]) -> Answer:
    """The result of `query`, which uses `connection`.

    DuckDB looks for signals only between its tasks, and one task may be the whole query. So the query gets
    a thread of its own, and this one stays free to take the signal.
    """
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(query)
        try:
            return running.result()
        finally:
            while not running.done():  # again and again, since a query that has yet to start forgets it
                connection.interrupt()
                wait([running], timeout=0.05)


def literal(text: object) -> str:
    """Quote a value as an SQL string."""
    return "'" + str(text).replace("'", "''").replace("\0", "") + "'"


def identifier(name: str) -> str:
    """Quote a name as an SQL column."""
    return '"' + name.replace('"', '""') + '"'


def among(column: str, values: Iterable[object]) -> str:
    """The SQL condition that `column` has one of these values."""
    return f"{column} IN ({', '.join(map(literal, values)) or 'NULL'})"
