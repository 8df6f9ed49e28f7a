"""Plain DuckDB clients, each in a process of its own."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

READER = """
import duckdb, sys
connection = duckdb.connect(sys.argv[1], read_only=sys.argv[2] == "True")
connection.execute("SET enable_progress_bar = false")
for query in sys.stdin:
    try:
        print((connection.execute(query).fetchall() or [[""]])[0][0], flush=True)
    except duckdb.Error as error:
        print("ERROR", *str(error).split(), flush=True)
"""


def old_python(version):
    """A Python that has this version of DuckDB; ours for None."""
    cache = Path(os.environ.get("TRACEFIT_CACHE", Path.home() / ".cache/tracefit"))
    python = cache / f"duckdb-{version}" / "bin" / "python" if version else Path(sys.executable)
    assert python.exists(), "run this with `make test-system`, which installs the older DuckDB"
    return python


@contextmanager
def analyst(path, read_only=True, python=sys.executable):
    """Another process that holds a DuckDB file open, as a function from a query to its first value."""
    words = [python, "-c", READER, str(path), str(read_only)]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(query):
            print(query, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        assert ask("SELECT 1") == "1"
        yield ask
