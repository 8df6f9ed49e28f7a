"""The tables, views and macros in `sql/`, and how they are defined on a DuckDB connection.

A view's file opens with a comment that says what a row is, and each output column's line ends in its
comment. A column without one takes the comment of the same column in a view that it reads.
A macro has no WITH clause, because DuckDB 1.4.1 loses those when it reads a macro from a file.
"""

import graphlib
import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import duckdb
import pyarrow as pa

SQL_FOLDER = Path(__file__).parent / "sql"
# Here a part that holds one run is named run-RUN_ID.*.parquet, and a merged one starts with a digit.
NAMED_BY_RUN = ("run_starts", "run_ends", "requests", "server_metrics", "preemptions")
RUN_PREFIX = "run-"
_ABOUT_THE_CATALOG = re.compile(
    r"\b(show|describe|pragma|parts|query|information_schema|duckdb_|sqlite_|pg_)", re.IGNORECASE
)
_TABLE_COMMENT = re.compile(r'^\s+"?(\w+)"? \w.*?-- (.+)$', re.MULTILINE)  # the name opens the line
_VIEW_COMMENT = re.compile(r'(\w+)"?,?[ \t]+-- (.+)$', re.MULTILINE)  # the name ends it


@dataclass(frozen=True)
class Definition:
    """One file of `sql/`."""

    name: str
    kind: str  # the folder: tables, views or macros
    text: str

    @property
    def about(self) -> str:
        """The comment that opens the file."""
        opening = re.match(r"(?:--.*\n)*", self.text)
        return " ".join(re.findall(r"-- ?(.*)", opening[0])) if opening else ""


@cache
def definitions() -> dict[str, Definition]:
    """Every definition by its SQL name, each after those that it reads."""
    found = {}
    for path in sorted(SQL_FOLDER.glob("*/*.sql")):
        kind = path.parent.name
        name = f"parts.{path.stem}" if kind == "tables" else path.stem
        found[name] = Definition(name, kind, path.read_text(encoding="utf-8"))
    needs = {name: _mentioned(each.text, found) - {name} for name, each in found.items()}
    return {name: found[name] for name in graphlib.TopologicalSorter(needs).static_order()}


def _mentioned(sql: str, names: Iterable[str]) -> set[str]:
    code = re.sub(r"--.*", "", sql)
    sources = re.findall(r"\b(?:FROM|JOIN)\s+([\w.]+)", code, re.IGNORECASE)
    return set(names) & {*sources, *re.findall(r"(\w+)\(", code)}


@cache
def reads(name: str) -> set[str]:
    """The definitions that one reads directly."""
    return _mentioned(definitions()[name].text, definitions()) - {name}


def needed_by(sql: str) -> set[str]:
    """The definitions that one of our own queries reads, directly or not."""
    return _with_sources(_mentioned(sql, definitions()))


def named_in(sql: str) -> set[str] | None:
    """The definitions that any query may read, going by its words. None stands for all, with comments."""
    if _ABOUT_THE_CATALOG.search(sql):
        return None
    return _with_sources(definitions().keys() & re.findall(r"\w+", sql.lower()))


def _with_sources(needed: set[str]) -> set[str]:
    known = definitions()
    for name in reversed(known):
        if name in needed:
            needed |= reads(name)
    return needed


def digest() -> str:
    """Changes whenever a definition does."""
    return hashlib.sha256("".join(each.text for each in definitions().values()).encode()).hexdigest()[:16]


def table_names() -> list[str]:
    """The tables that hold parts."""
    return [name.removeprefix("parts.") for name, each in definitions().items() if each.kind == "tables"]


@cache
def table_schema(table: str) -> pa.Schema:
    """The columns of a table's parts."""
    with new_connection() as connection:
        connection.execute(definitions()[f"parts.{table}"].text)
        return connection.table(table).to_arrow_table().schema


def new_connection() -> duckdb.DuckDBPyConnection:
    """An empty database in memory that shows times in UTC and never downloads an extension."""
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    connection.execute("SET TimeZone = 'UTC'")
    return connection


def literal(text: object) -> str:
    """`text` as an SQL string."""
    return "'" + str(text).replace("'", "''") + "'"


def _pattern(folder: Path, files: str) -> str:
    return literal(re.sub(r"([*?\[])", r"[\1]", folder.as_posix()) + "/" + files)


def _parts_query(parts: Path, table: str) -> str:
    def files(names: str, options: str = "") -> str:
        return f"read_parquet({_pattern(parts / table, names)}, hive_partitioning = false{options})"

    if table not in NAMED_BY_RUN:
        return f"FROM {files('*.parquet')}"
    # DuckDB skips a file unopened when a filter on its name fails, so one run costs the same among many.
    run_id = rf"regexp_extract(filename, '{RUN_PREFIX}([^./]*)\.[^/]*$', 1)"
    return (
        f"SELECT * EXCLUDE (filename) REPLACE ({run_id} AS run_id) "
        f"FROM {files(f'{RUN_PREFIX}*.parquet', ', filename = true')} "
        f"UNION ALL FROM {files('[0-9]*.parquet')}"
    )


def define(
    connection: duckdb.DuckDBPyConnection, parts: Path, live: Path, only: set[str] | None = None
) -> None:
    """Create the views and macros over the parts in `parts`: all of them, with comments, or `only` some."""
    connection.execute("BEGIN; CREATE SCHEMA IF NOT EXISTS parts")
    connection.execute(f"CREATE VIEW IF NOT EXISTS parts.heartbeats AS FROM glob({_pattern(live, '*.beat')})")
    for name, each in definitions().items():
        if only is not None and name not in only:
            continue
        if each.kind == "tables":
            connection.execute(f"CREATE VIEW {name} AS {_parts_query(parts, name.removeprefix('parts.'))}")
        else:
            connection.execute(f"CREATE VIEW {name} AS\n{each.text}" if each.kind == "views" else each.text)
    if only is None:
        add_comments(connection, "VIEW")
    connection.execute("COMMIT")


@cache
def column_comments(name: str) -> dict[str, str]:
    """The comments that a view's columns may take: its own, over those of what it reads."""
    known = definitions()
    comments: dict[str, str] = {}
    for source in sorted(reads(name), key=lambda s: (s != "runs", s))[::-1]:
        comments |= column_comments(source)
    pattern = _TABLE_COMMENT if known[name].kind == "tables" else _VIEW_COMMENT
    return comments | dict(pattern.findall(known[name].text))


def add_comments(connection: duckdb.DuckDBPyConnection, kind: str) -> None:
    """Comment the views of the current database, or its tables that are copies of them."""
    views = {name: each for name, each in definitions().items() if each.kind == "views"}
    columns = connection.execute(
        "SELECT table_name, column_name FROM duckdb_columns() "
        "WHERE database_name = current_database() AND schema_name = 'main' AND NOT internal"
    ).fetchall()
    statements = [
        f"COMMENT ON {kind} {name} IS {literal(views[name].about)}" for name in views.keys() & dict(columns)
    ]
    for view, column in columns:
        if view in views and (comment := column_comments(view).get(column)):
            statements.append(f'COMMENT ON COLUMN {view}."{column}" IS {literal(comment)}')
    connection.execute(";".join(statements))
