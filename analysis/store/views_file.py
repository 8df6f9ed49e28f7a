"""Writing `tracefit.duckdb`, the file of views that analysts open in a DuckDB client of their own.

Three things set it apart from our own connections:

- Each macro stands alone, since DuckDB looks up the names in an attached one in the caller's database.
- The views find the parts beside the file that was opened, so that a copy of the store reads its own.
- The file is the analysts' too: whatever else is in it is kept.
"""

import errno
import hashlib
import logging
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from pathlib import Path

import duckdb

from tracefit.analysis.store import catalog
from tracefit.analysis.store.store import VIEWS_FILE, Store, unique_name
from tracefit.replay.core.sql import literal

log = logging.getLogger(__name__)

# DuckDB holds a POSIX lock on an open file. Closing a file drops all of a process's locks on it, and this
# process may have a connection of the user's. So another process looks at the locks, and makes the copy.
_IS_LOCKED = (
    "import fcntl, sys\nfor name in sys.argv[1:]: fcntl.lockf(open(name, 'r+b'), fcntl.LOCK_EX | "
    "fcntl.LOCK_NB)"
)
_COPY = """
import fcntl, os, shutil, sys
source, target = sys.argv[1:]
try:
    with open(source, "rb") as file:
        fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        with open(target, "wb") as copy:
            shutil.copyfileobj(file, copy)
        if os.path.exists(source + ".wal"):
            shutil.copyfile(source + ".wal", target + ".wal")
        print(0, flush=True)
        sys.stdin.read()
except OSError as error:
    print(error.errno)
"""
_PYTHON = (sys.executable, "-I", "-S", "-c")
_COPIED = (
    " is an attached copy of a store, and would read the original. Run `tracefit list --store FOLDER` on the "
    "copy once, and attach it again."
)
_MACRO = re.compile(r"CREATE MACRO \w+\((.*?)\) AS\s+(TABLE\b)?(.*)", re.DOTALL)
_SOURCE = re.compile(r"\b(FROM|JOIN)\s+([\w.]+)(\s+AS\b)?")


def is_open(files: list[Path]) -> bool:
    """Whether a DuckDB client has one of these files open."""
    return bool(files) and subprocess.run([*_PYTHON, _IS_LOCKED, *files], capture_output=True).returncode != 0


@contextmanager
def next_file(store: Store, generation: Path) -> Iterator[Path | None]:
    """A file that may take the place of the present one within the block, where no client can write to that.

    It is None if a client has the present one open for writing.
    """
    present = store.root / VIEWS_FILE
    with store.scratch() as scratch:
        file = scratch / VIEWS_FILE
        words = [*_PYTHON, _COPY, str(present), str(file)]
        with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as copying:
            assert copying.stdout
            if (code := int(copying.stdout.readline() or errno.EIO)) in (errno.EAGAIN, errno.EACCES):
                yield None
                return
            if code not in (0, errno.ENOENT):
                raise OSError(code, os.strerror(code), str(present))
            with _opened(store, file) as connection:
                _define(connection, store, generation)
            yield file


def _opened(store: Store, file: Path) -> duckdb.DuckDBPyConnection:
    connection = catalog.new_connection()
    try:
        # DuckDB 1.x must be able to open a new file. An old one keeps the version that it has.
        options = "" if file.exists() else "(STORAGE_VERSION 'v1.0.0')"
        return connection.execute(f"ATTACH {literal(file)} AS tracefit {options}; USE tracefit")
    except duckdb.Error as error:
        connection.close()
        if not file.exists():
            raise
        (store.root / "damaged").mkdir(exist_ok=True)
        kept = file.rename(store.root / "damaged" / f"{unique_name()}.duckdb")
        Path(f"{file}.wal").unlink(missing_ok=True)
        log.warning(
            "%s cannot be opened, and is written again. The old one is %s. (%s)", VIEWS_FILE, kept, error
        )
        return _opened(store, file)


def _define(connection: duckdb.DuckDBPyConnection, store: Store, generation: Path) -> None:
    # This schema's name tells the file from that of any other store, in a client that has several open.
    mark = f"tracefit_{hashlib.sha256(bytes(store.root)).hexdigest()[:12]}"
    folder = catalog.glob_text(store.root)
    # A view cannot ask for its file's path before it lists the parts. But the main database's path is the
    # default of temp_directory, and a query on the mark can be planned only if this file is that database.
    opened_here = (
        f"current_setting('temp_directory') LIKE '%{VIEWS_FILE}.tmp' AND starts_with("
        f"""json_serialize_plan('FROM tracefit.{mark}.mark'), '{{"error":false')"""
    )
    beside = f"left(current_setting('temp_directory'), -{len(VIEWS_FILE) + 4})"
    escaped = rf"regexp_replace({beside}, '([*?\[])', '[\1]', 'g')"
    root = f"CASE WHEN {opened_here} THEN {escaped} ELSE {literal(folder + '/')} END"
    # An attached copy would read the original. DuckDB 1.x gives a path as it was typed.
    a_copy = (
        f"SELECT path || {literal(_COPIED)} AS problem FROM duckdb_databases() "
        f"WHERE database_name IN (SELECT database_name FROM duckdb_schemas() WHERE schema_name = '{mark}') "
        f"AND parse_filename(path) = '{VIEWS_FILE}' AND NOT (database_name = 'tracefit' AND {opened_here}) "
        f"AND NOT ends_with({literal(store.root / VIEWS_FILE)}, "
        r"regexp_replace(path, '^(.*/)?\.\.?/|^(\w)', '/\2'))"
    )

    def locate(folder: Path, files: str) -> str:
        return f"({root} || {literal(catalog.glob_text(folder.relative_to(store.root)) + '/' + files)})"

    _make_room(connection)
    connection.execute(f"CREATE SCHEMA {mark}; CREATE VIEW {mark}.mark AS SELECT 1")
    tables = {
        table: catalog.table_query(generation, table, locate, [a_copy]) for table in catalog.table_names()
    }
    tables["heartbeats"] = f"FROM glob({locate(store.live, '*.beat')})"
    catalog.create(connection, tables)
    queries = {f"parts.{table}": query for table, query in tables.items()}
    for name, each in catalog.definitions().items():
        if each.kind == "views":
            queries[name] = _with_sources(_with_macros(name), queries)
        elif each.kind == "macros" and catalog.reads(name):
            alone = _with_sources(_with_macros(name), queries, quoted=True)
            connection.execute(alone.replace("CREATE", "CREATE OR REPLACE", 1))
    connection.execute("CHECKPOINT")


def _make_room(connection: duckdb.DuckDBPyConnection) -> None:
    ours = "database_name = 'tracefit'"
    marks = (
        f"SELECT schema_name FROM duckdb_schemas() WHERE {ours} AND schema_name ~ 'tracefit_[0-9a-f]{{12}}'"
    )
    for (mark,) in connection.execute(marks).fetchall():
        connection.execute(f"DROP SCHEMA {mark} CASCADE")
    tables = f"SELECT lower(table_name) FROM duckdb_tables() WHERE {ours} AND schema_name = 'main'"
    taken = {name for (name,) in connection.execute(tables).fetchall()}
    for name in sorted(taken & catalog.definitions().keys()):
        other = next(each for n in count(1) if (each := f"own_{name}_{n}") not in taken)
        connection.execute(f"ALTER TABLE {name} RENAME TO {other}")
        log.warning(
            "Your table %s in %s has the name of one of the store's views, so it is now %s.",
            name,
            VIEWS_FILE,
            other,
        )


def _with_sources(sql: str, queries: dict[str, str], *, quoted: bool = False) -> str:
    """Replace each view's name with its query. In a macro the query is `quoted`, to keep its WITH."""

    def expanded(found: re.Match[str]) -> str:
        keyword, name, alias = found.groups()
        if name not in queries:
            return found[0]
        # DuckDB 1.1 drops an alias that directly follows query().
        source = f"(FROM query({literal(queries[name])}))" if quoted else f"({queries[name]})"
        return f"{keyword} {source}{alias or ' AS ' + name.rpartition('.')[2]}"

    return _SOURCE.sub(expanded, sql)


@cache
def _with_macros(name: str) -> str:
    """A definition without its comments, and with each macro's body in the place of a call to it."""
    known = catalog.definitions()
    sql = re.sub(r"('[^'\n]*')|--.*", r"\1", known[name].text).strip().rstrip(";")
    for macro in sorted(each for each in catalog.reads(name) if known[each].kind == "macros"):
        parsed = _MACRO.match(_with_macros(macro))
        assert parsed, macro
        while call := re.search(rf"\b{macro}\(", sql):
            arguments, end = _arguments(sql, call.end())
            values = dict(zip(parsed[1].split(", "), arguments, strict=True))
            pieces = re.split(rf"(?<![.\w])({'|'.join(values)})\b", parsed[3])
            body = "".join(f"({values[piece]})" if i % 2 else piece for i, piece in enumerate(pieces))
            sql = f"{sql[: call.start()]}({body}){sql[end:]}"
    return sql


def _arguments(sql: str, start: int) -> tuple[list[str], int]:
    """The arguments of the call whose bracket ends at `start`, and where the call ends."""
    arguments, depth = [], 0
    for sign in re.compile(r"'[^']*'|[][(),]").finditer(sql, start):
        if not depth and sign[0] in (",", ")"):
            arguments.append(sql[start : sign.start()].strip())
            start = sign.end()
            if sign[0] == ")":
                break
        depth += (sign[0] in ("(", "[")) - (sign[0] in (")", "]"))
    return arguments, start
