"""The rows of an ingest, held in DuckDB, which spills them to disk, and never in Python."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

from tracefit.replay.core.errors import InputError
from tracefit.replay.core.sql import interruptibly, literal
from tracefit.replay.traces.formats.mapping import (
    CACHE_HIT,
    FAILED,
    NOT_GENERATION,
    WRAPPER,
    ZERO_TOKENS,
    Columns,
    Fields,
)
from tracefit.replay.traces.options import ReadOptions
from tracefit.replay.traces.record import MAX_COUNT, NULL, Record
from tracefit.replay.traces.trace import CANCELLED, NO_USAGE, REJECTED
from tracefit.replay.traces.vocabulary import plain

# A stored request's columns after its id. `t_us` is the arrival, which is `jitter_us` after the logged time.
COLUMNS = {
    "t_us": "BIGINT",
    "jitter_us": "BIGINT",
    "prompt_tokens": "INTEGER",
    "output_tokens": "INTEGER",
    "tenant": "VARCHAR",
    "model": "VARCHAR",
    "session": "VARCHAR",
    "hash_ids": "BIGINT[]",
    "log_id": "VARCHAR",
    "cached_tokens": "INTEGER",
    "logged_ttft_ms": "DOUBLE",
    "logged_e2e_ms": "DOUBLE",
    "think_s": "DOUBLE",
    "lineage": "BIGINT[]",
    "outcome": "VARCHAR",
    "logged_usd": "DOUBLE",
    "logged_replicas": "INTEGER",
    "logged_kv_tokens": "INTEGER",
}
_TYPES = COLUMNS | {"node": "BIGINT", "parent": "BIGINT", "previous_turn": "VARCHAR"}
_TYPES |= {"unexplained": "BIGINT", "running_total": "DOUBLE", "unread_latency": "BOOLEAN"}
_TYPES |= {"failure": f"ENUM('{CANCELLED}', '{REJECTED}')"}
_ALWAYS = ("t_us", "prompt_tokens", "output_tokens")
_MEMORY_LIMIT = "850MB"
_SLICE_ROWS, _MARK_EVERY = 400_000, 997

NEW = "skip IS NULL AND file >= 0"  # the usable rows of the logs that are being read
EARLIER = -1  # the `file` of rows that the trace already had
BLANK, DUPLICATE, MALFORMED, TOTAL_ROW = "blank", "duplicate", "malformed", "total_row"
STRAY_TIME, IMPOSSIBLE_COUNT = "stray_time", "impossible_count"
OTHER_PERIOD, ERASED = "other_period", "erased"
BAD = {
    MALFORMED: "not a whole record",
    "bad_count": "a token count is not a whole number from 0 to 2,147,483,647",
    "bad_time": "the time is missing or cannot be read",
    "bad_hashes": "the hashes are not a list",
}
_REASONS = (
    *BAD,
    *(FAILED, NOT_GENERATION, NO_USAGE, CACHE_HIT, WRAPPER),
    *(BLANK, DUPLICATE, TOTAL_ROW, STRAY_TIME, IMPOSSIBLE_COUNT, ZERO_TOKENS, "other_model", "other_tenant"),
    *(OTHER_PERIOD, ERASED),
)


class TraceTotals(NamedTuple):
    """The usable rows, summed. Tokens, `first_us` and `span_s` are those of the served requests."""

    requests: int  # served or not
    added: int  # the served ones that are new
    prompt_tokens: int
    output_tokens: int
    first_us: int | None
    span_s: float | None
    digest: str  # equal for equal requests
    unserved: int = 0
    earliest_us: int | None = None  # served or not
    models: Mapping[str, int] = {}  # the served requests of each

    @property
    def served(self) -> int:
        return self.requests - self.unserved


class Staging:
    """The table `staged` has a row for every record, in file order, with the reason if it is skipped.

    It has only the columns that some file fills, because an empty column costs as much as a full one.
    """

    def __init__(self, scratch: Path, options: ReadOptions) -> None:
        self.options = options
        self.columns = list(_ALWAYS)
        self.rows = 0
        self.repairs: dict[str, str] = {}  # by column; made as rows are read, since an UPDATE is slow
        self.db = duckdb.connect(
            config={
                "memory_limit": _MEMORY_LIMIT,
                "temp_directory": str(scratch / "spill"),
                "autoinstall_known_extensions": False,
            }
        )
        # In Jupyter without ipywidgets the bar is off, and DuckDB refuses any attempt to set it.
        if self.db.execute("SELECT current_setting('enable_progress_bar')").fetchall()[0][0]:
            self.db.execute("SET enable_progress_bar = false")
        # This optimizer lifts the slow spellings out of the branches that seldom need them.
        self.db.execute("SET disabled_optimizers = 'common_subexpressions'")
        self.db.execute("SET threads = least(current_setting('threads'), 4)")  # each holds buffers
        try:
            self.db.execute("SET TimeZone = ?", [options.timezone])
        except duckdb.Error:
            raise InputError(
                f"There is no time zone {options.timezone!r}. Name one such as Europe/Paris."
            ) from None
        always = ", ".join(f"{name} {COLUMNS[name]}" for name in _ALWAYS)
        self.db.execute(f"CREATE TYPE reason AS ENUM {_REASONS}")
        self.db.execute(f"CREATE TABLE staged (file INTEGER, skip reason, {always})")

    def one(self, query: str) -> tuple[Any, ...]:
        """The only row of a query."""
        return interruptibly(self.db, lambda: self.db.execute(query).fetchall()[0])

    def run(self, statements: str) -> None:
        """Statements that may take long."""
        interruptibly(self.db, lambda: self.db.execute(statements))

    def require(self, *columns: str) -> None:
        """Make sure that the table has these columns."""
        for name in columns:
            if name not in self.columns:
                self.db.execute(f"ALTER TABLE staged ADD COLUMN {name} {_TYPES[name]}")
                self.columns.append(name)

    def add_rows(self, query: str, file: int = EARLIER) -> None:
        """Stage finished requests, which `query` gives in order: by default, those of a stored trace.

        Those with an outcome stay skipped until `keep_unserved` has compared them with the others.
        """
        counts = self.one(f"SELECT {', '.join(f'count({name})' for name in COLUMNS)} FROM ({query})")
        filled = [name for name, count in zip(COLUMNS, counts, strict=True) if count]
        self.require(*filled)
        skip = f"if(outcome IS NULL, NULL, '{FAILED}')::reason AS skip"
        self.rows += self.one(
            f"INSERT INTO staged BY NAME SELECT {file} AS file, {skip}, {', '.join(filled)} FROM ({query})"
        )[0]

    def add(self, file: int, record: Record, fields: Fields) -> int:
        """Stage a file's records, and give their number."""
        values = {name: getattr(fields, name, NULL) for name in _TYPES}
        values["t_us"] = fields.arrival.sql if fields.arrival else NULL
        values["unexplained"] = fields.stated_total
        values = {name: sql for name, sql in values.items() if name in _ALWAYS or sql != NULL}
        if "hash_ids" in values:
            values["hash_ids"] = _hashes(values["hash_ids"])
        self.require(*values)
        failure = values.pop("failure", None)
        named = ", ".join(f"{sql} AS {name}" for name, sql in ({"model": NULL} | values).items())
        skip = _skip(record, fields)
        stored = ", ".join(f"{_checked(name)} AS {name}" for name in values)
        if failure:
            stored += f", if(skip = '{FAILED}', {failure}, NULL) AS failure"
        self.db.execute("DROP TABLE IF EXISTS reject_errors; DROP TABLE IF EXISTS reject_scans")
        rows: int = self.one(
            f"INSERT INTO staged BY NAME SELECT {file} AS file, skip, {stored} "
            f"FROM (SELECT *, {skip} AS skip FROM (SELECT *, {named} FROM ({record.query()})))"
        )[0]
        self.rows += rows
        return rows

    def bad_rows(self, file: int, limit: int) -> list[tuple[int, str]]:
        """The first bad rows of a file: each one's rowid, and its reason."""
        return self.db.execute(
            "SELECT rowid, skip FROM staged "
            f"WHERE file = {file} AND skip IN {tuple(BAD)} ORDER BY rowid LIMIT {limit}"
        ).fetchall()

    def keep_only(self, column: str, wanted: list[str], *, may_be_empty: bool) -> None:
        """Skip the requests of other models or tenants. Unless `may_be_empty`, some must be left."""
        self.require(column)
        found = [
            row[0]
            for row in self.db.execute(
                f"SELECT {column} FROM staged WHERE {NEW} AND {column} IS NOT NULL GROUP BY 1 ORDER BY "
                "count(*) DESC, 1"
            ).fetchall()
        ]
        if not may_be_empty and not set(wanted) & set(found):
            remedy = (
                f"It has: {', '.join(found[:20])}."
                if found
                else f"Name its column with --map {column}=COLUMN."
            )
            raise InputError(f"No request in the log has the {column} {' or '.join(wanted)}. {remedy}")
        self.db.execute(
            f"UPDATE staged SET skip = 'other_{column}' "
            f"WHERE {NEW} AND NOT coalesce({column} IN ({', '.join(map(literal, wanted))}), false)"
        )

    def leave_out(self, condition: str, reason: str) -> None:
        """Skip the new requests that meet a condition, whether or not they were served."""
        unserved = "outcome" in self.columns
        self.run(
            f"UPDATE staged SET skip = '{reason}'{', outcome = NULL' if unserved else ''} WHERE file >= 0 "
            f"AND (skip IS NULL{' OR outcome IS NOT NULL' if unserved else ''}) AND ({condition})"
        )

    def selected(self, names: Iterable[str]) -> str:
        """A select list of those of these columns that are filled, with their repairs."""
        return ", ".join(
            f"{self.repairs.get(name, name)} AS {name}" for name in names if name in self.columns
        )

    def requests(self) -> Iterator[pa.Table]:
        """The usable rows in arrival order, ties in file order, with the filled `COLUMNS`.

        They come in slices, each sorted on its own, because a sort of the whole would spill to disk.
        """
        usable = "FROM staged WHERE skip IS NULL"
        early = f"SELECT t_us < lag(t_us) OVER () AS early {usable}"
        key = "t_us" if self.one(f"SELECT bool_or(early) FROM ({early})")[0] else "rowid"
        marks = self.db.execute(f"SELECT {key} {usable} AND rowid % {_MARK_EVERY} = 0 ORDER BY 1").fetchall()
        step = _SLICE_ROWS // _MARK_EVERY
        bounds = [-(2**63), *(mark for (mark,) in marks[step::step]), 2**63 - 1]
        for low, high in pairwise(bounds):
            within = f"{key} >= {low} AND {key} < {high}"
            rows = self.db.sql(f"SELECT {self.selected(COLUMNS)} {usable} AND {within}").to_arrow_table()
            yield rows if key == "rowid" else rows.take(np.argsort(rows["t_us"].to_numpy(), kind="stable"))

    def totals(self) -> TraceTotals:
        """Sums over the usable rows. Without times, the order of the rows counts in the digest."""
        row = row_hash(self.columns, "rowid")
        usable = f"SELECT rowid AS rowid, file, {self.selected(COLUMNS)} FROM staged WHERE skip IS NULL"
        served = "outcome IS NULL" if "outcome" in self.columns else "true"
        *sums, digest, unserved, earliest_us = self.one(
            f"SELECT count(*), count(*) FILTER (file >= 0 AND {served}), {served_sums(served)}, "
            f"sum({row}), count(*) FILTER (NOT ({served})), min(t_us) FROM ({usable})"
        )
        models = served_models(self.db, f"({usable})", served) if "model" in self.columns else {}
        return TraceTotals._make([*sums, f"{(digest or 0) % 2**64:016x}", unserved, earliest_us, models])


def row_hash(columns: Iterable[str], position: str) -> str:
    """SQL for a request's part in the digest of its trace."""
    row = f"hash(coalesce(t_us, {position}), prompt_tokens, output_tokens)"
    for name in columns:
        if name in COLUMNS and name not in (
            *_ALWAYS,
            "lineage",
        ):  # an empty column must hash as an absent one
            row = f"xor({row}, if({name} IS NULL, 0::UBIGINT, hash('{name}', {name})))"
    return f"hash({row})"


def served_sums(served: str = "outcome IS NULL") -> str:
    """A select list for the served requests: prompt tokens, output tokens, first arrival, and span."""
    prompts, outputs, first, last = (
        f"{each} FILTER ({served})"
        for each in ("sum(prompt_tokens)", "sum(output_tokens)", "min(t_us)", "max(t_us)")
    )
    return f"{prompts}, {outputs}, {first}, ({last} - {first})::DOUBLE / 1e6"


def served_models(
    db: duckdb.DuckDBPyConnection, rows: str, served: str = "outcome IS NULL"
) -> dict[str, int]:
    """The number of served requests of each model in the subquery `rows`, the most first."""
    query = f"SELECT model, count(*) FROM {rows} WHERE {served} AND model IS NOT NULL GROUP BY 1"
    return dict(db.execute(f"{query} ORDER BY 2 DESC, 1").fetchall())


def _hashes(text: str) -> str:
    """64-bit integers stay as they are. Any other id, such as hex text, gets a stable one."""
    each = "coalesce(try_cast(id AS BIGINT), (md5_number(id) % 9223372036854775807)::BIGINT)"
    # The cast makes a null of each id that is no such integer. The list of one has it run only once.
    plain = f"[ids FOR ids IN [try_cast({text} AS BIGINT[])] IF list_count(ids) = len(ids)][1]"
    return f"coalesce({plain}, [{each} FOR id IN try_cast({text} AS VARCHAR[])])"


def span_key(text: str) -> str:
    """A span's id as a number, which joins in little memory. It is stored, so it must never change."""
    return f"(md5_number_lower({text}::VARCHAR) >> 1)::BIGINT"


def _checked(name: str) -> str:
    if name in ("node", "parent"):
        return span_key(name)
    if name == "cached_tokens":
        return f"if({name} >= 0, try_cast({name} AS INTEGER), NULL)"
    if name == "unexplained":  # the tokens of a stated total that are in neither count
        return f"if({name} > 0, try_cast({name} - prompt_tokens - output_tokens AS BIGINT), NULL)"
    if name.endswith("_ms"):  # logs write 0 for what they did not time
        return f"if({name} > 0, {name}, NULL)"
    return (
        f"if({name} >= 0, {name}, NULL)"
        if _TYPES[name] == "DOUBLE"
        else f"try_cast({name} AS {_TYPES[name]})"
    )


def _skip(record: Record, fields: Fields) -> str:
    delimited = record.table.delimiter is not None and record.table.fixed_columns
    broken, unrelated = record.emptiness()
    conditions = [
        (BLANK if delimited else MALFORMED, broken),
        (NOT_GENERATION, unrelated),
        *fields.skip,
        (
            "bad_count",
            f"{record.bad_count} OR greatest(prompt_tokens, output_tokens) NOT BETWEEN 0 AND {MAX_COUNT}",
        ),
        (NOT_GENERATION, fields.other_records),
        (NO_USAGE, "prompt_tokens IS NULL OR output_tokens IS NULL"),
        (ZERO_TOKENS, "prompt_tokens <= 0 OR output_tokens <= 0"),
    ]
    if fields.arrival:
        conditions.append(("bad_time", "t_us IS NULL"))
    if fields.hash_ids != NULL:
        conditions.append(("bad_hashes", f"hash_ids IS NULL AND {fields.hash_ids} IS NOT NULL"))
    cases = (
        f"WHEN {condition} THEN '{reason}'::reason" for reason, condition in conditions if condition != NULL
    )
    return f"CASE {' '.join(cases)} END"


_KEY = (
    r"^(?:(?:Bearer|Basic) \S{8}|(?:[sprk]k|gsk|hf|gh[pousr]|github_pat|glpat|xox[a-z]|xai|nvapi|rpa|pplx)"
    r"[-_]\S*\d|sk-\S{16}|(?:AKIA|ASIA|AIza)\w{16}|eyJ[\w-]{8,}\.)"
)
_SHORTEST_KEY = 12
_COLUMN_OF_KEYS = re.compile(r"(key|token|secret|password|authorization)$")


def clean_names(staging: Staging, columns: Columns) -> list[str]:
    """Normalize the names, and put a digest in the place of each key. Returns notes on it."""
    notes = []
    for column in (name for name in ("tenant", "model", "session") if name in staging.columns):
        is_key = f"strlen(name) >= {_SHORTEST_KEY} AND regexp_matches(name, '{_KEY}')"
        if any(_COLUMN_OF_KEYS.search(plain(path)) for path in columns.get(column, "").split("|")):
            is_key = "true"
        names = f"SELECT {'' if column == 'session' else 'DISTINCT'} {column} AS name FROM staged"
        staging.run(
            f"CREATE OR REPLACE TABLE renamed AS SELECT DISTINCT name, {is_key} AS is_key FROM ({names}) "
            f"WHERE name IS NOT NULL AND ({is_key} OR name <> nfc_normalize(name))"
        )
        changed, keys = staging.one("SELECT count(*), count(*) FILTER (is_key) FROM renamed")
        if changed:
            stored = "if(is_key, 'key-' || sha256(name)[:12], nfc_normalize(name))"
            staging.run(f"UPDATE staged SET {column} = {stored} FROM renamed WHERE {column} = name")
        if keys:
            notes.append(
                f"{keys:,} of the log's {column} names are API keys. Each is stored as key- and the first 12 "
                "digits of its SHA-256."
            )
    return notes
