"""Opening a log's container: from bytes to a table of records, whatever the records' format."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.containers import envelopes, lines
from tracefit.replay.traces.containers.delimited import has_header, open_delimited
from tracefit.replay.traces.containers.documents import open_json
from tracefit.replay.traces.containers.envelopes import ENVELOPE, Entry, Unpack
from tracefit.replay.traces.containers.workbook import sheets_as_csv
from tracefit.replay.traces.decode import PARQUET, ZIP, decode, head
from tracefit.replay.traces.sources import Source
from tracefit.replay.traces.table import SAMPLE_RECORDS, Numbered, Table, open_parquet, spool

_MAX_LAYERS = 4


def open_tables(source: Source, scratch: Path, unpack: Unpack, sheet: str | None) -> Iterator[Table]:
    """A table for the file, or one for each sheet of a workbook. A file of blanks has none."""
    name, path = source.name, decode(source, scratch)
    start = head(path)
    if start.startswith(PARQUET):
        yield _opened(open_parquet(name, path), scratch, unpack)
    elif start.startswith(ZIP):
        for label, copy in sheets_as_csv(name, path, scratch, sheet):
            yield _opened(open_delimited(label, copy, scratch, "row"), scratch, unpack)
    elif start.strip() or path.stat().st_size > len(start):
        found = open_json(name, path)
        if found is None and not has_header(path) and lines.is_text_log(path):
            found = lines.numbered(path), "line"
        if isinstance(found, tuple):
            yield spool(name, _records(name, found[0], unpack, whole=found[1] == "record"), scratch, found[1])
        else:
            yield _opened(found or open_delimited(name, path, scratch), scratch, unpack)


def _opened(table: Table, scratch: Path, unpack: Unpack) -> Table:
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
