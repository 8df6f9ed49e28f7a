"""JSON logs: a value a line, or whole documents."""

import json
import re
from pathlib import Path

from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.containers import lines
from tracefit.replay.traces.decode import has_line_over
from tracefit.replay.traces.sources import MAX_DOCUMENT_BYTES
from tracefit.replay.traces.table import (
    MAX_RECORD_BYTES,
    SAMPLE_BYTES,
    SAMPLE_RECORDS,
    LinesTable,
    Numbered,
    Table,
    parse_record,
)

_SPACE = re.compile(r"[\s,\x1e]*")


def open_json(name: str, path: Path) -> Table | tuple[Numbered, str] | None:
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
