"""Opening a log's container: from bytes to a table of records, whatever the records' format."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.containers import envelopes, lines
from tracefit.replay.traces.containers.envelopes import ENVELOPE, Entry, Unpack
from tracefit.replay.traces.containers.spreadsheets import has_header, open_delimited, sheets_as_csv
from tracefit.replay.traces.sources import (
    MAX_DOCUMENT_BYTES,
    PARQUET,
    ZIP,
    Source,
    decode,
    has_line_over,
    head,
)
from tracefit.replay.traces.table import (
    MAX_RECORD_BYTES,
    SAMPLE_BYTES,
    SAMPLE_RECORDS,
    LinesTable,
    LogTable,
    Numbered,
    open_parquet,
    parse_record,
    spool,
)

_MAX_LAYERS = 4


def open_tables(source: Source, scratch: Path, unpack: Unpack, sheet: str | None) -> Iterator[LogTable]:
    """A table for the file, or one for each sheet of a workbook. A file of blanks has none."""
    name, path = source.name, decode(source, scratch)
    start = head(path)
    if start.startswith(PARQUET):
        yield _opened(open_parquet(name, path), scratch, unpack)
    elif start.startswith(ZIP):
        for label, copy in sheets_as_csv(name, path, scratch, sheet):
            yield _opened(open_delimited(label, copy, scratch, "row"), scratch, unpack)
    elif start.strip() or path.stat().st_size > len(start):
        found = _open_json(name, path)
        if found is None and not has_header(path) and lines.is_text_log(path):
            found = lines.numbered(path), "line"
        if isinstance(found, tuple):
            yield spool(name, _records(name, found[0], unpack, whole=found[1] == "record"), scratch, found[1])
        else:
            yield _opened(found or open_delimited(name, path, scratch), scratch, unpack)


def _opened(table: LogTable, scratch: Path, unpack: Unpack) -> LogTable:
    """The table itself, which DuckDB reads fastest, unless its rows only hold the records."""
    packed = any(envelopes.is_container(record, unpack) for record in _unlike(table.sample))
    if not packed and not lines.payload_key(table.sample):
        return table
    table.sample = []  # whole documents, which every garbage collection would walk
    return spool(table.name, _records(table.name, table.records(), unpack), scratch, table.place)


def _unlike(sample: list[dict[str, Any]]) -> Iterable[dict[str, Any]]:
    """The first records, and one for each other set of keys."""
    return [*sample[:50], *{tuple(record): record for record in sample}.values()]


def _records(name: str, values: Numbered, unpack: Unpack, *, whole: bool = False) -> Numbered:
    """Takes off one layer after another. In a `whole` document, records are numbered instead of lines."""
    entries: Iterator[Entry] = (Entry(line, value, {}) for line, value in values)
    try:
        for layer in range(_MAX_LAYERS):
            entries = envelopes.flatten(entries, unpack, whole=whole and not layer)
            first = list(islice(entries, SAMPLE_RECORDS))
            entries, sample = chain(first, entries), [entry.value for entry in first]
            if key := lines.payload_key([value for value in sample if isinstance(value, dict)]):
                entries = lines.payloads(entries, key)
            elif any(isinstance(value, str) for value in sample):
                entries = lines.records(name, entries, [value for value in sample if isinstance(value, str)])
            else:
                break
        for number, (line, value, envelope) in enumerate(entries, 1):
            if isinstance(value, str):
                value = lines.record_in(value)
            if not isinstance(value, dict):
                value = None
            elif envelope and value is not lines.NO_RECORD:
                value = {**value, ENVELOPE: envelope}
            yield number if whole else line, value
    except RecursionError:
        raise InputError(f"{name} nests JSON too deeply to be a log. Export flat records.") from None


_SPACE = re.compile(r"[\s,\x1e]*")


def _open_json(name: str, path: Path) -> LogTable | tuple[Numbered, str] | None:
    """A table that DuckDB can scan; else the values, and what their position is called; None if not JSON."""
    head = _first_lines(path)
    parsed = [parse_record(line) if line.startswith(b"{") else None for line in head]
    records = [record for record in parsed if record is not None]
    if len(head) > 1 and (parse_record(head[0]) is not None or 2 * len(records) > len(head)):
        table = LinesTable(name, path, records or [record for line in head if (record := parse_record(line))])
        others = (line.decode(errors="replace") for line, r in zip(head, parsed, strict=True) if r is None)
        if any(map(lines.has_prefix, others)):
            return lines.numbered(path), "line"
        return (table.records(), "line") if has_line_over(path, MAX_RECORD_BYTES) else table
    if head and re.match(rb'\s*(\{\s*("|\}|$)|\[\s*([\[\]{"]|$))', head[0][:4096]):
        return _documents(name, path), "record"
    return None


def _first_lines(path: Path) -> list[bytes]:
    found, size = [], 0
    with path.open("rb") as file:
        for line in file:
            if not line.isspace():
                found.append(line)
                size += len(line)
            if len(found) >= SAMPLE_RECORDS or (size > SAMPLE_BYTES and len(found) > 1):
                break
    return found


def _documents(name: str, path: Path) -> Numbered:
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise InputError(
            f"{name} is a JSON document over the limit of {MAX_DOCUMENT_BYTES >> 20} MB. "
            "Write one record a line, which has no limit (for an array: jq -c '.[]')."
        )
    text, decoder, position = path.read_text("utf-8", "replace"), json.JSONDecoder(), 0
    while (space := _SPACE.match(text, position)) and (position := space.end()) < len(text):
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{name} is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}. "
                "Repair it, or export it again."
            ) from None
        except ValueError:
            raise InputError(f"{name} holds a number that is too long to read. Export it again.") from None
        yield 0, value
