"""Lines of text: records after a prefix, `key=value` pairs, and the engines' own logs."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import islice
from pathlib import Path
from typing import Any

from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.containers.envelopes import PAYLOADS, Entry, has_counts, without
from tracefit.replay.traces.table import SAMPLE_RECORDS, Numbered, parse_record
from tracefit.replay.traces.vocabulary import plain

NO_RECORD = {"text_line": True}  # stands for a line that the program wrote about something else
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
    """Whether a file's first lines are an engine's log, or hold records."""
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
    for signature, requests in _ENGINES.items():
        if any(map(signature.match, sample)) and not any(
            has_counts(parse_record(line[line.find("{") :])) for line in sample
        ):
            texts = ((line, value) for line, value, _ in entries if isinstance(value, str))
            yield from (Entry(line, record, {}) for line, record in requests(name, texts))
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
    if _TGI in line[:1000] or any(signature.match(line) for signature in _ENGINES):
        return True
    return (record := record_in(line)) is not None and record is not NO_RECORD


def _texts(record: dict[str, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    for key, value in record.items():
        if isinstance(value, str) and len(value) > 15 and len(key) < 15 and plain(key) in PAYLOADS:
            yield (*above, key), value
        elif isinstance(value, dict) and not above and key in ("result", "attributes", "fields"):
            yield from _texts(value, (key,))


# vLLM's own log

_VLLM_PREFIX = (
    r"^[^{\n\"]{0,200}?(?:DEBUG|INFO|WARNING)\S{0,6} (?:\S{1,8})??(\d\d)-(\d\d) (\d\d):(\d\d):(\d\d)(\.\d+)?"
)
_VLLM_LINE = re.compile(_VLLM_PREFIX)
_VLLM_EVENT = re.compile(
    _VLLM_PREFIX + r"\S* \S+ (Request|Received request|Generated response) ([^\s:]+)( \(streaming \w+\))?"
)
# The prompt's text comes first and may hold anything, so the ids are looked for from the line's end.
_PROMPT_IDS = re.compile(r"prompt_token_ids: \[([\d, ]*)\], (?:prompt_embeds shape|lora_request): [^']*$")
_OUTPUT_IDS = re.compile(r"output_token_ids: \[([\d, ]*)\](?:, finish_reason: \w+)?\s*$")
_FINISH = re.compile(r"finish_reason: (\w+)\s*$")
_WHAT_TO_TURN_ON = (
    "Export vLLM's spans with --otlp-traces-endpoint, or use your gateway's log, or start vLLM with "
    "VLLM_LOGGING_LEVEL=DEBUG, --enable-log-requests and --enable-log-outputs."
)


def _vllm_requests(name: str, lines: Iterable[tuple[int, str]]) -> Numbered:
    """A record for each prompt in vLLM's log, joined to its reply by the request's id.

    Only at DEBUG does the log list token ids, which are counted and never kept.
    """
    found: dict[str, dict[str, Any]] = {}
    prompts: dict[str, list[dict[str, Any]]] = {}  # a completion's prompts are; its replies are X
    answering: dict[str, dict[str, Any]] = {}
    for number, line in lines:
        if not (event := _VLLM_EVENT.match(line)):
            continue
        kind, request_id, details = event[7], event[8], " details: " in line[: event.end() + 10]
        if kind == "Generated response":
            parts = [found[request_id]] if request_id in found else prompts.get(request_id)
            if parts and (details or request_id not in answering or "output_token_ids: [" in line):
                answering[request_id] = next((part for part in parts if "finished" not in part), parts[-1])
            if parts:
                _note_reply(answering[request_id], event[9] or "", line)
        elif kind == "Received request" or details:
            if request_id not in found:
                found[request_id] = {"vllm_request": request_id, "line": number, "stamp": event.groups()[:6]}
                prompts.setdefault(re.sub(r"[-_]\d+$", "", request_id), []).append(found[request_id])
            if ids := _PROMPT_IDS.search(line, max(0, line.rfind("prompt_token_ids: ["))):
                found[request_id]["prompt"] = _count(ids[1])
    if not any("prompt" in request and "output" in request for request in found.values()):
        raise InputError(
            f"{name} is a vLLM log with no token counts ({len(found):,} requests seen; at INFO it has none, "
            f"and max_tokens is a cap, not a length). {_WHAT_TO_TURN_ON}"
        )
    _add_seconds(list(found.values()))
    return [(request.pop("line"), request) for request in found.values()]


def _note_reply(request: dict[str, Any], stream: str, line: str) -> None:
    if ids := _OUTPUT_IDS.search(line, max(0, line.rfind("output_token_ids: ["))):
        request["output"] = _count(ids[1]) + (0 if "complete" in stream else request.get("output", 0))
    finish = _FINISH.search(line[-60:])
    if "delta" not in stream or (finish and finish[1] != "None"):
        request["finished"] = not finish or finish[1] not in ("abort", "error")


def _count(ids: str) -> int:
    return ids.count(",") + 1 if ids.strip() else 0


def _add_seconds(requests: list[dict[str, Any]]) -> None:
    """The log has no year: count from a New Year, with a 29 February only if the log has one."""
    year = 2000 if any(request["stamp"][:2] == ("02", "29") for request in requests) else 2001
    years_s, month = 0.0, 0
    for request in requests:
        *fields, fraction = request.pop("stamp")
        try:
            moment = datetime.strptime(f"{year} {' '.join(fields)}", "%Y %m %d %H %M %S")
        except ValueError:
            continue
        if moment.month < month - 6:
            years_s += (datetime(year + 1, 1, 1) - datetime(year, 1, 1)).total_seconds()
        month = moment.month
        request["seconds"] = years_s + (moment - datetime(year, 1, 1)).total_seconds() + float(fraction or 0)


# SGLang's log, with --log-requests

_SGLANG_PREFIX = r"[^{\n\"]{0,200}?\[(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d+)?)[^\]]*\] "
_SGLANG_LINE = re.compile(
    _SGLANG_PREFIX + r"(Receive: obj=|Finish: obj=|Prefill batch|Decode batch|server_args=)"
)
_SGLANG_EVENT = re.compile(_SGLANG_PREFIX + r"(Receive|Finish): obj=GenerateReqInput\(")
_IDS = re.compile(r"\brid=('[^']+'|\[[^\]]*\])")
_REPLY = re.compile(r"'meta_info': \{'id': '([^']+)'")
_FIGURE = re.compile(r"'(prompt_tokens|completion_tokens|cached_tokens|e2e_latency)': (\d[\d.e-]*)")


def _sglang_requests(name: str, lines: Iterable[tuple[int, str]]) -> Numbered:
    """A record for each request in SGLang's log, which has a line for its arrival and one for its counts."""
    found: dict[str, dict[str, Any]] = {}
    for number, line in lines:
        if not (event := _SGLANG_EVENT.match(line)):
            continue
        if event[2] == "Receive":
            for request_id in re.findall(r"'([^']+)'", ids[1]) if (ids := _IDS.search(line)) else ():
                found[request_id] = {"line": number, "received": event[1], "status": "aborted"}
            continue
        replies = _REPLY.split(line[line.rfind("), out=") :])[1:]
        for request_id, reply in zip(replies[::2], replies[1::2], strict=True):
            request = found.setdefault(request_id, {"line": number})
            request |= dict(_FIGURE.findall(reply))
            request["status"] = "aborted" if "'type': 'abort'" in reply else "finished"
            if "received" not in request:  # it came before the log begins, or had no id yet
                request["received"] = _before(event[1], request.get("e2e_latency", "0"))
    if not any("prompt_tokens" in request for request in found.values()):
        raise InputError(f"{name} is an SGLang log with no token counts. Start SGLang with --log-requests.")
    return [(request.pop("line"), {"sglang_request": key, **request}) for key, request in found.items()]


def _before(time: str, seconds: str) -> str | None:
    try:
        return str(datetime.fromisoformat(time) - timedelta(seconds=float(seconds)))
    except (ValueError, OverflowError):
        return None


_ENGINES = {_VLLM_LINE: _vllm_requests, _SGLANG_LINE: _sglang_requests}
