"""A log as a table of text columns that DuckDB scans, whatever kind of file it came in."""

import json
import tempfile
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import duckdb
import msgspec

from tracefit.replay.core.errors import InputError
from tracefit.replay.core.sql import identifier, literal
from tracefit.replay.traces.sources import save

SAMPLE_RECORDS = 2000
SAMPLE_BYTES = 8 << 20
MAX_RECORD_BYTES = 32 << 20

Numbered = Iterable[tuple[int, Any]]  # a line number and its value, which is None if the line is bad


@dataclass
class LogTable:
    """A log's records. `sample` has the first ones, from which the format and the spellings are judged."""

    name: str
    path: Path
    sample: list[dict[str, Any]]
    place: str = "line"  # what a position in the file is called
    delimiter: str | None = None
    fixed_columns: ClassVar[bool] = True  # whether the sample shows every column

    def scan(self, columns: Mapping[str, str]) -> str:
        """A query with `columns` as c0, c1, ..., a row for each record in file order.

        Each maps to its SQL type, which is VARCHAR unless the table is JSON.
        """
        raise NotImplementedError

    def records(self) -> Numbered:
        """Every record, by way of Python."""
        raise NotImplementedError

    def lines(self, ordinals: Sequence[int]) -> list[int]:
        """Where the rows at these ascending 0-based positions are in the file."""
        return [ordinal + 1 for ordinal in ordinals]

    def dropped(self, db: duckdb.DuckDBPyConnection, rows: int) -> list[int] | None:
        """The bad lines that the last scan left out of its `rows`, or None if it needs `read_leniently`."""
        return []

    def read_leniently(self, scratch: Path) -> "LogTable | None":
        """This table by a slower and more forgiving route, if there is one."""
        return None


class ParquetTable(LogTable):
    """Nested columns are read as JSON, like those of the other kinds."""

    def scan(self, columns: Mapping[str, str]) -> str:
        source = f"read_parquet({literal(self.path)}, hive_partitioning=false)"
        with duckdb.connect() as db:
            types = {row[0]: row[1] for row in db.execute(f"DESCRIBE FROM {source}").fetchall()}
        texts = (
            f"to_json({identifier(column)})" if _is_nested(types[column]) else identifier(column)
            for column in columns
        )
        return f"SELECT {', '.join(f'{text}::VARCHAR AS c{i}' for i, text in enumerate(texts))} FROM {source}"

    def records(self) -> Numbered:
        with duckdb.connect() as db:
            try:
                db.execute(
                    "SELECT to_json(log_row) FROM read_parquet(?, hive_partitioning=false) log_row",
                    [str(self.path)],
                )
                rows = (row for batch in iter(lambda: db.fetchmany(100), []) for row in batch)
                yield from enumerate((parse_record(text) for (text,) in rows), 1)
            except duckdb.Error:
                raise InputError(
                    f"{self.name} is not a whole Parquet file. Copy or export it again."
                ) from None


def _is_nested(sql_type: str) -> bool:
    return sql_type.endswith("]") or sql_type.startswith(("STRUCT", "MAP", "VARIANT"))


def open_parquet(name: str, path: Path) -> LogTable:
    """A Parquet file, with its sample in the shape that JSON would give."""
    table = ParquetTable(name, path, [], "row")
    table.sample = [record or {} for _, record in islice(table.records(), SAMPLE_RECORDS)]
    return table


def parse_record(text: str | bytes) -> dict[str, Any] | None:
    """A JSON object, or None. NaN is allowed, as DuckDB allows it and Python writes it."""
    try:
        try:
            value = msgspec.json.decode(text)
        except msgspec.DecodeError:
            value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


class LinesTable(LogTable):
    """JSON Lines. A line that is not an object is a row of nulls."""

    fixed_columns = False

    def scan(self, columns: Mapping[str, str]) -> str:
        types = ", ".join(f"{literal(column)}: {literal(kind)}" for column, kind in columns.items())
        return (
            f"SELECT * FROM read_json({literal(self.path)}, format='newline_delimited', columns={{{types}}}, "
            f"ignore_errors=true, maximum_object_size={MAX_RECORD_BYTES}, compression='uncompressed', "
            f"hive_partitioning=false) AS log({', '.join(f'c{i}' for i in range(len(columns)))})"
        )

    def records(self) -> Numbered:
        with self.path.open("rb") as file:
            yield from ((n, parse_record(line)) for n, line in enumerate(file, 1) if not line.isspace())

    def lines(self, ordinals: Sequence[int]) -> list[int]:
        with self.path.open("rb") as file:
            numbers = (number for number, line in enumerate(file, 1) if not line.isspace())
            return list(_at(numbers, ordinals))


def _at(values: Iterator[int], positions: Sequence[int]) -> Iterator[int]:
    passed = 0
    for position in positions:
        yield from islice(values, position - passed, position - passed + 1)
        passed = position + 1


@dataclass
class SpooledTable(LinesTable):
    """Records that Python read and wrote again as JSON Lines, with the lines that they came from."""

    origins: Sequence[int] = ()

    def lines(self, ordinals: Sequence[int]) -> list[int]:
        return [self.origins[ordinal] for ordinal in ordinals]


def spool(name: str, records: Numbered, scratch: Path, place: str = "line") -> SpooledTable:
    """Write records to a file that DuckDB can scan. A late record joins the sample if it has a new field."""
    origins = array("q")
    table = SpooledTable(name, Path(tempfile.mkdtemp(dir=scratch), "records"), [], place, origins=origins)

    def texts() -> Iterator[bytes]:
        sampled, seen = 0, set[Any]()
        for line, record in records:
            yield (text := _encoded(record)) + b"\n"
            origins.append(line)
            if record and text != b"null":
                fields = {*record}.union(*(value for value in record.values() if isinstance(value, dict)))
                share = 1 if fields <= seen else 2
                if len(table.sample) < share * SAMPLE_RECORDS and sampled < share * SAMPLE_BYTES:
                    table.sample.append(record)
                    sampled, seen = sampled + len(text), seen | fields

    save(name, texts(), table.path)
    return table


def _encoded(record: Mapping[str, Any] | None) -> bytes:
    try:
        text = msgspec.json.encode(record)
    except (RecursionError, ValueError):
        return b"null"
    return text if len(text) < MAX_RECORD_BYTES else b"null"
