"""JSON logs: a record a line, or documents that hold many."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tracefit.replay.errors import InputError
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
    spool,
)

# Gives the records of a document that it knows, and None for any other.
Unpack = Callable[[dict[str, Any]], list[dict[str, Any]] | None]

_ENVELOPES = ("data", "observations", "results", "records", "items", "logs", "requests", "rows", "trace")
_SPACE = re.compile(r"[\s,\x1e]*")


def open_json(name: str, path: Path, scratch: Path, unpack: Unpack) -> Table | None:
    """The file's records, or None if it is not JSON."""
    head = _first_lines(path)
    parsed = [parse_record(line) if line.startswith(b"{") else None for line in head]
    records = [record for record in parsed if record is not None]
    if head and (parse_record(head[0]) is not None or 2 * len(records) > len(head)):
        records = records or [record for line in head if (record := parse_record(line))]
        packed = any(_inner(record, unpack) is not None for record in records[:20])
        if not packed and not has_line_over(path, MAX_RECORD_BYTES):
            if len(head) > 1 or _only_list(records[0]) is None:
                return LinesTable(name, path, records)
        elif len(head) > 1:
            return spool(name, _by_line(path, unpack), scratch)
    if head and re.match(rb'\s*(\{\s*("|\}|$)|\[\s*([\[\]{]|$))', head[0][:4096]):
        return spool(name, enumerate(_by_document(name, path, unpack), 1), scratch, "record")
    return None


def _first_lines(path: Path) -> list[bytes]:
    lines, size = [], 0
    with path.open("rb") as file:
        for line in file:
            if not line.isspace():
                lines.append(line)
                size += len(line)
            if len(lines) >= SAMPLE_RECORDS or (size > SAMPLE_BYTES and len(lines) > 1):
                break
    return lines


def _is_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _inner(document: dict[str, Any], unpack: Unpack) -> list[Any] | None:
    """The records inside a document or an API's envelope. None if it is a record itself."""
    try:
        if (records := unpack(document)) is not None:
            return records
    except (TypeError, AttributeError, KeyError, ValueError):  # it has a known format's keys, not its shape
        return [None]
    if _is_request(document):
        return None
    for key in _ENVELOPES:
        value = document.get(key)
        if key == "trace" and isinstance(value, dict):
            value = value.get("observations")
        if isinstance(value, list) and (_is_records(value) or not value):
            return value
    return None


def _is_request(document: dict[str, Any]) -> bool:
    """Whether it has counts or text of its own. A token for paging is neither."""
    keys = (key for key in map(str.lower, document) if not key.startswith(("next", "page", "continuation")))
    return any(key in ("usage", "messages", "choices") or "token" in key for key in keys)


def _only_list(document: dict[str, Any]) -> list[Any] | None:
    lists = [value for value in document.values() if _is_records(value)]
    return lists[0] if len(lists) == 1 and not _is_request(document) else None


def _by_line(path: Path, unpack: Unpack) -> Numbered:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.isspace():
                for record in _flattened([parse_record(line)], unpack):
                    yield number, record


def _flattened(values: list[Any], unpack: Unpack) -> Iterator[dict[str, Any] | None]:
    for value in values:
        inner = _inner(value, unpack) if isinstance(value, dict) else None
        for record in [value] if inner is None else inner:
            yield record if isinstance(record, dict) else None


def _by_document(name: str, path: Path, unpack: Unpack) -> Iterator[dict[str, Any] | None]:
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise InputError(
            f"{name} is a JSON document over the limit of {MAX_DOCUMENT_BYTES >> 20} MB. "
            "Write one record a line, which has no limit (for an array: jq -c '.[]')."
        )
    text, decoder, position = path.read_text("utf-8", "replace"), json.JSONDecoder(), 0
    while (space := _SPACE.match(text, position)) and (position := space.end()) < len(text):
        try:
            value, position = decoder.raw_decode(text, position)
        except RecursionError:
            raise InputError(f"{name} nests JSON too deeply to be a log. Export flat records.") from None
        except json.JSONDecodeError as error:
            raise InputError(
                f"{name} is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}. "
                "Repair it, or export it again."
            ) from None
        except ValueError:
            raise InputError(f"{name} holds a number that is too long to read. Export it again.") from None
        if isinstance(value, dict) and _inner(value, unpack) is None:
            value = _only_list(value) or value
        yield from _flattened(value if isinstance(value, list) else [value], unpack)
