"""Lines of text: records after a prefix, `key=value` pairs, and the engines' own logs."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.containers import sglang_log, vllm_log
from tracefit.replay.traces.containers.envelopes import PAYLOADS, Entry, has_counts, without
from tracefit.replay.traces.table import SAMPLE_RECORDS, Numbered, parse_record
from tracefit.replay.traces.vocabulary import plain

NO_RECORD = {"text_line": True}  # stands for a line that the program wrote about something else
_ENGINES = (vllm_log, sglang_log)
_TGI = "text_generation_router"
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_TIME = re.compile(r"\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[-+]\d\d:?\d\d)?")
_PREFIX = re.compile(
    r"(?!\s*(?:\{|\[\s*[\[{\"]))[^{]{0,300}?(\d\d:\d\d:\d\d|\b(INFO|WARN|ERROR|DEBUG)|[]|:] \{)"
)
_OBJECT = re.compile(r"""\{\s*["']""")
_PAIR = re.compile(
    r"(?<![\w.-])([A-Za-z][\w.-]{0,80})(?:=|(?<=tokens): ?)"
    r"""("[^"]*"|'[^']*'|[^\s,;()]{1,500}+(?![^\s,;)]))"""
)
_OUTCOME = re.compile(r"(status(_code)?|error)$")
_MAX_LITERAL = 1 << 16


def numbered(path: Path) -> Numbered:
    """A file's lines that are not blank."""
    with path.open(encoding="utf-8", errors="replace", newline="\n") as file:
        yield from ((number, line) for number, line in enumerate(file, 1) if not line.isspace())


def has_prefix(line: str) -> bool:
    """Whether a line begins as loggers and `kubectl logs` begin theirs."""
    return bool(_PREFIX.match(line))


def is_text_log(path: Path) -> bool:
    """Whether its first lines are an engine's, or hold records."""
    return any(_is_logged(line) for _, line in islice(numbered(path), SAMPLE_RECORDS))


def payload_key(records: Sequence[dict[str, Any]]) -> tuple[str, ...] | None:
    """Where a shipper such as Docker, CloudWatch or Splunk put the line, if the records are only shipped."""
    for record in records:
        for key, text in _texts(record):
            if _is_logged(text):
                return None if any(map(has_counts, records)) else key
    return None


def payloads(entries: Iterable[Entry], key: tuple[str, ...]) -> Iterator[Entry]:
    """The shipped lines. The shipper's own fields become their envelope."""
    for line, value, envelope in entries:
        if not isinstance(value, dict):
            yield Entry(line, value, envelope)
            continue
        holder = value[key[0]] if len(key) > 1 and isinstance(value.get(key[0]), dict) else value
        text = holder.get(key[-1])
        yield Entry(line, text or "", envelope | without(value, key[0]) | without(holder, key[-1]))


def records(name: str, entries: Iterable[Entry], sample: Sequence[str]) -> Iterator[Entry]:
    """The records that the lines hold. An engine spreads one over several lines."""
    if any(_TGI in line[:1000] for line in sample) and not any(map(has_counts, map(record_in, sample))):
        raise InputError(
            f"{name} is a TGI log, which has times but no token counts. Use your gateway's or client's log."
        )
    for engine in _ENGINES:
        if any(map(engine.SIGNATURE.match, sample)) and not any(
            has_counts(parse_record(line[line.find("{") :])) for line in sample
        ):
            texts = ((line, value) for line, value, _ in entries if isinstance(value, str))
            yield from (Entry(line, record, {}) for line, record in engine.requests(name, texts))
            return
    for line, value, envelope in entries:
        if isinstance(value, str):
            if times := _TIME.findall(re.split("[{=]", value[:300])[0]):  # the last is the program's own
                kept = {key: each for key, each in envelope.items() if "time" not in key.lower()}
                envelope = kept | {"timestamp": times[-1]}
            value = record_in(value)
        yield Entry(line, value, envelope)


def record_in(line: str) -> dict[str, Any] | None:
    """The line's record, NO_RECORD if it has none, or None if it has a damaged one."""
    line = _COLOURS.sub("", line)
    found = None
    if start := _OBJECT.search(line):
        text = line[start.start() :]
        with suppress(ValueError, RecursionError):
            found = parse_record(text) or json.JSONDecoder().raw_decode(text)[0]
        if found is None and len(text) < _MAX_LITERAL:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # Python's repr
                found = json.loads(json.dumps(ast.literal_eval(text[: text.rfind("}") + 1])))
    before = line[: start.start()] if start else line
    pairs = {key: value.strip("\"'") for key, value in _PAIR.findall(before[:_MAX_LITERAL])}
    if isinstance(found, dict):
        return pairs | found
    if has_counts(pairs) or (len(pairs) > 2 and any(map(_OUTCOME.search, pairs))):
        return pairs
    return None if start or line.lstrip().startswith("{") else NO_RECORD


def _is_logged(line: str) -> bool:
    if _TGI in line[:1000] or any(engine.SIGNATURE.match(line) for engine in _ENGINES):
        return True
    return (record := record_in(line)) is not None and record is not NO_RECORD


def _texts(record: dict[str, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    for key, value in record.items():
        if isinstance(value, str) and len(value) > 15 and len(key) < 15 and plain(key) in PAYLOADS:
            yield (*above, key), value
        elif isinstance(value, dict) and not above and key in ("result", "attributes", "fields"):
            yield from _texts(value, (key,))
