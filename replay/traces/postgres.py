"""A PostgreSQL table or query. The rows of each day are a source, marked by their count and checksum."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from typing import Any

from tracefit.replay.core.errors import InputError, RunError
from tracefit.replay.core.sql import identifier
from tracefit.replay.traces.options import ReadOptions
from tracefit.replay.traces.remote import Unavailable, missing_extra
from tracefit.replay.traces.sources import Source, save

SCHEMES = ("postgresql://", "postgres://")
_TIME_TYPES = (1114, 1184)  # the OIDs of timestamp and timestamptz
_CONNECT_S = 15
_LITELLM = '"LiteLLM_SpendLogs"'
# Only these leave the database. The table's other columns may hold prompts, replies and keys.
_LITELLM_COLUMNS = (
    "startTime", "endTime", "completionStartTime", "request_id", "call_type", "model", "model_group",
    "prompt_tokens", "completion_tokens", "total_tokens", "spend", "team_id", "session_id", "cache_hit",
    "status",
)  # fmt: skip
_LITELLM_METADATA = """jsonb_build_object(
    'status', metadata -> 'status',
    'usage_object', metadata -> 'usage_object',
    'user_api_key_team_alias', metadata -> 'user_api_key_team_alias',
    'user_api_key_team_id', metadata -> 'user_api_key_team_id',
    'error_information', jsonb_build_object(
        'error_code', metadata #> '{error_information,error_code}',
        'error_class', metadata #> '{error_information,error_class}')
) AS metadata"""


def public_url(url: str) -> str:
    """The host, port and database, without the user, the password or any setting."""
    try:
        import psycopg
    except ImportError:
        raise missing_extra("postgresql://", "postgres") from None
    try:
        parts = psycopg.conninfo.conninfo_to_dict(url)
        host, port, database = (str(parts.get(key) or "") for key in ("host", "port", "dbname"))
    except psycopg.Error:  # its message quotes the URL
        host = port = database = "@"
    if "@" in host + port + database:  # then a part of the password was taken for one of them
        raise InputError(
            "The PostgreSQL URL cannot be read. Write postgresql://USER@HOST:PORT/DATABASE, and put the "
            "password in PGPASSWORD or ~/.pgpass."
        )
    return f"postgresql://{host}{port and f':{port}'}/{database}"


@contextmanager
def _connected(url: str) -> Iterator[Any]:
    name = public_url(url)
    import psycopg

    try:
        with psycopg.connect(url, connect_timeout=_CONNECT_S, application_name="tracefit") as connection:
            connection.read_only = True
            connection.execute("SET LOCAL TimeZone = 'UTC'")
            yield connection
    except psycopg.Error as error:
        cause = error.diag.message_primary or " ".join(str(error).split("\n")[0].split())
        if isinstance(error, psycopg.DataError):  # its message quotes a value, which may be a prompt
            cause = type(error).__name__
        if isinstance(error, psycopg.OperationalError) and not any(
            sign in cause for sign in ("password", "does not exist", "pg_hba")
        ):
            raise RunError(f"Cannot reach {name} ({cause}). Try again later.") from None
        raise Unavailable(
            f"{name} refused ({cause}). Check the URL, PGPASSWORD and --query. Without --query, the table "
            f"{_LITELLM} is read."
        ) from None


def days(url: str, options: ReadOptions) -> list[Source]:
    """The rows, split by the day of their first timestamp column. Without one they are a single source."""
    name = public_url(url)
    with _connected(url) as connection:
        query = (options.query or "").strip().rstrip(";") or _litellm_query(connection, options)
        rows = f"(\n{query}\n) AS log_row"
        # A prepared statement is a single one, so the query cannot end the read-only transaction.
        columns = connection.execute(f"SELECT * FROM {rows} LIMIT 0", prepare=True).description
        time = next((identifier(each.name) for each in columns if each.type_code in _TIME_TYPES), None)
        found = connection.execute(
            f"SELECT {time or 'NULL'}::date, count(*), sum(hashtextextended(log_row::text, 0)) FROM {rows} "
            "GROUP BY 1 ORDER BY 1"
        ).fetchall()
    if not found:
        raise InputError(f"{name} gives no rows. Check the database, --query and --since.")
    return [
        Source(
            f"{name} ({day or 'rows without a date'})",
            partial(_fetch, url, f"{rows} WHERE {_on(time or 'NULL', day)}"),
            f"{count} {checksum}",
            table=name,
        )
        for day, count, checksum in found
    ]


def _litellm_query(connection: Any, options: ReadOptions) -> str:
    """LiteLLM has added columns over its releases, so only those that the table has are asked for."""
    present = {each.name for each in connection.execute(f"SELECT * FROM {_LITELLM} LIMIT 0").description}
    columns = [identifier(name) for name in _LITELLM_COLUMNS if name in present]
    query = f"SELECT {', '.join([*columns, _LITELLM_METADATA])} FROM {_LITELLM} WHERE true"
    # LiteLLM writes UTC. The margin of a day allows for --timezone, and the exact period is chosen later.
    for test, moment, margin in zip((">=", "<"), options.period, (-1, 2), strict=True):
        query += f""" AND "startTime" {test} '{moment.date() + timedelta(margin)}'""" if moment else ""
    return query


def _on(time: str, day: date | None) -> str:
    return f"{time} >= '{day}' AND {time} < '{day + timedelta(1)}'" if day else f"{time} IS NULL"


def _fetch(url: str, rows: str, path: Path) -> None:
    with (
        _connected(url) as connection,
        connection.cursor().copy(f"COPY (SELECT to_jsonb(log_row) FROM {rows}) TO STDOUT") as copy,
    ):
        # COPY doubles each backslash. JSON has no other character that it would escape.
        save(public_url(url), (bytes(line).replace(b"\\\\", b"\\") for line in copy), path)
