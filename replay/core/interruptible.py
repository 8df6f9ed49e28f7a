"""Long DuckDB queries that a signal can stop."""

from collections.abc import Callable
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
