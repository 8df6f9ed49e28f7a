"""The tables, views and macros in `sql/`, and how they are defined on a DuckDB connection.

A view's file opens with a comment that says what a row is, and each output column's line ends in its
comment. A column without one takes the comment of the same column in a view that it reads.
A macro has no WITH clause, because DuckDB 1.4.1 loses those when it reads a macro from a file.

A table has a folder of parts for each set of columns that it has had. An older folder is read by column
name, with NULL or the column's DEFAULT for what it lacks, so a new column rewrites nothing.
"""

import graphlib
import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import duckdb

from tracefit.analysis.store import manifest
from tracefit.replay.core.sql import literal

if TYPE_CHECKING:
    import pyarrow as pa

Locate = Callable[[Path, str], str]  # from a folder and a pattern to SQL for the files that match there

_MISSING = (
    "is damaged or missing, so the answer would lack rows. `tracefit doctor` says how to repair the store."
)
SQL_FOLDER = Path(__file__).parent / "sql"
# Here a part that holds one run is named run-RUN_ID.*.parquet, and a merged one starts with a digit.
NAMED_BY_RUN = ("run_starts", "run_ends", "requests", "server_metrics", "preemptions", "phases")
RUN_PREFIX = "run-"
# These have no rows: DuckDB refuses a pattern that matches no file.
SCHEMA_PARTS = ("0-schema.parquet", f"{RUN_PREFIX}0.schema.parquet")
_ABOUT_THE_CATALOG = re.compile(
    r"\b(show|describe|pragma|parts|query|information_schema|duckdb_|sqlite_|pg_)", re.IGNORECASE
)
_TABLE_COMMENT = re.compile(r'^\s+"?(\w+)"? \w.*?-- (.+)$', re.MULTILINE)  # the name opens the line
_COLUMN = re.compile(r'"?(\w+)"? (STRUCT\(.*?\)\[\]|[\w\[\]]+)(?: DEFAULT ([^,\n]+))?')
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
    # Sorted, since the order of a set changes with each process, and `digest` must not.
    needs = {name: sorted(_mentioned(each.text, found) - {name}) for name, each in found.items()}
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
    """A digest that changes whenever a definition does."""
    return hashlib.sha256("".join(each.text for each in definitions().values()).encode()).hexdigest()[:16]


def table_names() -> list[str]:
    """The tables that hold parts."""
    return [name.removeprefix("parts.") for name, each in definitions().items() if each.kind == "tables"]


class Column(NamedTuple):
    name: str
    type: str
    default: str  # SQL for its value in parts that lack it


@cache
def columns() -> dict[str, list[Column]]:
    """Every table's columns. They are read from the text, since asking DuckDB would slow every command."""
    found = {}
    for table in sorted(table_names()):
        body = re.sub(r"--.*", "", definitions()[f"parts.{table}"].text).partition("(")[2]
        found[table] = [Column(name, kind, value or "NULL") for name, kind, value in _COLUMN.findall(body)]
    return found


def column_names() -> dict[str, list[str]]:
    """Every table's column names. A store records them, so that a release that lacks one refuses it."""
    return {table: [column.name for column in each] for table, each in columns().items()}


def table_schema(table: str) -> "pa.Schema":
    """The columns of a table's new parts."""
    return _schemas()[table]


@cache
def _schemas() -> dict[str, "pa.Schema"]:
    """Every table's schema, from one query with a struct for each."""
    import pyarrow as pa

    fields = {table: ", ".join(f'"{c.name}" {c.type}' for c in own) for table, own in columns().items()}
    structs = ", ".join(f"NULL::STRUCT({own}) AS {table}" for table, own in fields.items())
    with cursor() as db:
        found = db.sql(f"SELECT {structs}").to_arrow_table().schema
    return {each.name: pa.schema(each.type.fields) for each in found}


def folder_of(table: str) -> str:
    """The folder of a table's new parts."""
    layout = ",".join(f"{column.name} {column.type}" for column in columns()[table])
    layout = layout.replace("TIMESTAMPTZ", "TIMESTAMP WITH TIME ZONE")  # as DuckDB spells it
    return f"{table}.{hashlib.sha256(layout.encode()).hexdigest()[:8]}"


def schema_parts(table: str) -> tuple[str, ...]:
    """The empty parts that each of a table's folders has."""
    return SCHEMA_PARTS if table in NAMED_BY_RUN else SCHEMA_PARTS[:1]


def new_connection(scratch: Path | None = None) -> duckdb.DuckDBPyConnection:
    """An empty database in memory that shows times in UTC and never downloads an extension.

    With a `scratch` folder, its memory is bounded and it spills there.
    """
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    connection.execute("SET GLOBAL TimeZone = 'UTC'")
    if scratch:
        connection.execute(f"SET temp_directory = {literal(scratch / 'spill')}; SET memory_limit = '1GB'")
    return connection


def new_reader() -> duckdb.DuckDBPyConnection:
    """A connection that is kept. It caches no file, since it would hold every part that it has read."""
    return new_connection().execute("SET enable_external_file_cache = false")


_shared_reader = cache(new_reader)


def cursor() -> duckdb.DuckDBPyConnection:
    """A connection for queries that name their own files and define nothing. A new database takes 15 ms."""
    return _shared_reader().cursor()


def glob_text(folder: Path) -> str:
    """A folder's path, with its wildcards escaped."""
    return re.sub(r"([*?\[])", r"[\1]", folder.as_posix())


def _pattern(folder: Path, files: str) -> str:
    return literal(f"{glob_text(folder)}/{files}")


def _selection(table: str, present: Collection[str]) -> str:
    return ", ".join(
        f'"{name}"' if name in present else f'({default})::{kind} AS "{name}"'
        for name, kind, default in columns()[table]
    )


def _union(table: str, sources: Iterable[tuple[Path, str]]) -> str:
    """Today's columns from several sources, each given with a file that has its columns."""
    selects = []
    for file, source in sources:
        selection = "*"
        if file.parent.name != folder_of(table):
            import pyarrow.parquet as pq

            selection = _selection(table, pq.read_schema(file).names)
        selects.append(f"SELECT {selection} FROM {source}")
    return " UNION ALL ".join(selects) or f"SELECT {_selection(table, ())} WHERE false"


def file_rows(file: Path) -> str:
    """One Parquet file, as something to select from."""
    return f"read_parquet({_pattern(file.parent, file.name)}, hive_partitioning = false)"


def rows_of(table: str, files: Iterable[Path]) -> str:
    """A subquery for the rows of these parts, in their order."""
    sources = []
    for folder, group in groupby(files, lambda file: file.parent):
        names = [file.name for file in group]
        listed = ", ".join(_pattern(folder, name) for name in names)
        sources.append((folder / names[0], f"read_parquet([{listed}], hive_partitioning = false)"))
    return f"({_union(table, sources)})"


def table_query(
    parts: Path, table: str, locate: Locate = _pattern, problems: Sequence[str] | None = None
) -> str:
    """A query for a table's rows.

    With `problems`, even none, it fails if a listed part is missing or one of these queries has a row.
    """

    def source(folder: Path) -> str:
        def files(names: str, options: str = "") -> str:
            return f"read_parquet({locate(folder, names)}, hive_partitioning = false{options})"

        if table not in NAMED_BY_RUN:
            return files("*.parquet")
        # DuckDB skips a file unopened when a filter on its name fails, so one run costs the same among many.
        run_id = rf"regexp_extract(filename, '{RUN_PREFIX}([^./]*)\.[^/]*$', 1)"
        return (
            f"(SELECT * EXCLUDE (filename) REPLACE ({run_id} AS run_id) "
            f"FROM {files(f'{RUN_PREFIX}*.parquet', ', filename = true')} "
            f"UNION ALL FROM {files('[0-9]*.parquet')})"
        )

    folders = (folder for folder in sorted(parts.iterdir()) if folder.name.partition(".")[0] == table)
    schemas = (folder / SCHEMA_PARTS[0] for folder in folders)
    rows = _union(table, ((file, source(file.parent)) for file in schemas if file.exists()))
    if problems is None:
        return rows
    found = " UNION ALL ".join([_missing_parts(parts, table, locate), *problems])
    # Every column depends on the error, so that no filter can make DuckDB skip it.
    nothing = ", ".join(f'failure::{kind} AS "{name}"' for name, kind, _ in columns()[table])
    failure = "CASE WHEN count(*) > 0 THEN error(min(problem)) ELSE min(problem) END AS failure"
    return (
        f"SELECT {nothing} FROM (SELECT {failure} FROM ({found})) WHERE failure IS NOT NULL UNION ALL {rows}"
    )


def _missing_parts(parts: Path, table: str, locate: Locate) -> str:
    # A part is written before its entry, so listing the entries first never finds a new one missing.
    patterns = (
        locate(folder, f"{table}{layout}/*{suffix}")
        for folder, suffix in ((parts / manifest.ENTRIES, manifest.ENTRY), (parts, ".parquet"))
        for layout in ("", ".*")
    )
    return (
        rf"SELECT regexp_extract(file, '([^/]+/[^/]+)\.\w+$', 1) || {literal(f'.parquet {_MISSING}')} "
        f"AS problem FROM glob([{', '.join(patterns)}]) "
        f"GROUP BY problem HAVING bool_and(ends_with(file, '{manifest.ENTRY}'))"
    )


def define(
    connection: duckdb.DuckDBPyConnection,
    parts: Path,
    live: Path,
    only: set[str] | None = None,
    lost: Sequence[manifest.Part] | None = None,
) -> None:
    """Create the views and macros over the parts in `parts`: all of them, with comments, or `only` some.

    With `lost`, even if it is empty, a table fails when one of its parts is missing or is among those.
    """
    tables = {"heartbeats": f"FROM glob({_pattern(live, '*.beat')})"}
    for table in table_names():
        if only is None or f"parts.{table}" in only:
            known = [f"SELECT {literal(f'{p.name} {_MISSING}')}" for p in lost or () if p.table == table]
            tables[table] = table_query(parts, table, problems=None if lost is None else known[:1])
    create(connection, tables, only)


def create(
    connection: duckdb.DuckDBPyConnection, tables: dict[str, str], only: set[str] | None = None
) -> None:
    """Create the views and macros over `tables`, which has a query for each, and for `heartbeats`."""
    # Creating a view binds all that it reads, which is slow for real parts. So those come last.
    statements = ["BEGIN", "CREATE SCHEMA IF NOT EXISTS parts"]
    for table in tables:
        empty = "SELECT '' AS file" if table == "heartbeats" else _union(table, ())
        statements.append(f"CREATE OR REPLACE VIEW parts.{table} AS {empty}")
    for name, each in definitions().items():
        if each.kind == "views" and (only is None or name in only):
            statements.append(f"CREATE OR REPLACE VIEW {name} AS\n{each.text}")
        elif each.kind == "macros" and (only is None or name in only):
            statements.append(each.text.replace("CREATE MACRO", "CREATE OR REPLACE MACRO"))
    connection.execute("\n;".join(statements))
    if only is None:
        add_comments(connection, "VIEW")
    real = (f"CREATE OR REPLACE VIEW parts.{table} AS {query}" for table, query in tables.items())
    connection.execute(";".join([*real, "COMMIT"]))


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
    found = connection.execute(
        "SELECT table_name, column_name FROM duckdb_columns() "
        "WHERE database_name = current_database() AND schema_name = 'main' AND NOT internal"
    ).fetchall()
    statements = [
        f"COMMENT ON {kind} {name} IS {literal(views[name].about)}" for name in views.keys() & dict(found)
    ]
    for view, column in found:
        if view in views and (comment := column_comments(view).get(column)):
            statements.append(f'COMMENT ON COLUMN {view}."{column}" IS {literal(comment)}')
    connection.execute(";".join(statements))
