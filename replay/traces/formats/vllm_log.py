"""vLLM's own text log. Only at DEBUG does it list token ids, which are counted and never kept."""

import re
from datetime import datetime
from pathlib import Path
from typing import Any

from tracefit.replay.errors import InputError
from tracefit.replay.traces.formats.base import FAILED, Fields, Format
from tracefit.replay.traces.record import Record
from tracefit.replay.traces.table import Table, spool

_PREFIX = (
    r"^[^{\n\"]{0,200}?(?:DEBUG|INFO|WARNING)\S{0,6} (?:\S{1,8})??(\d\d)-(\d\d) (\d\d):(\d\d):(\d\d)(\.\d+)?"
)
_EVENT = re.compile(
    _PREFIX + r"\S* \S+ (Request|Received request|Generated response) ([^\s:]+)( \(streaming \w+\))?"
)
# The prompt's text comes first and may hold anything, so the ids are looked for from the line's end.
_PROMPT_IDS = re.compile(r"prompt_token_ids: \[([\d, ]*)\], (?:prompt_embeds shape|lora_request): [^']*$")
_OUTPUT_IDS = re.compile(r"output_token_ids: \[([\d, ]*)\](?:, finish_reason: \w+)?\s*$")
_FINISH = re.compile(r"finish_reason: (\w+)\s*$")
_WHAT_TO_TURN_ON = (
    "Export vLLM's spans with --otlp-traces-endpoint, or use your gateway's log, or start vLLM with "
    "VLLM_LOGGING_LEVEL=DEBUG, --enable-log-requests and --enable-log-outputs."
)


def open_vllm_log(name: str, path: Path, scratch: Path) -> Table | None:
    """A record for each request, joined by its id. None if this is not vLLM's log."""
    with path.open(encoding="utf-8", errors="replace") as file:
        if not re.search(_PREFIX, file.read(1 << 16), re.MULTILINE):
            return None
        file.seek(0)
        requests: dict[str, dict[str, Any]] = {}
        for number, line in enumerate(file, 1):
            if event := _EVENT.match(line):
                _note(requests, number, event, line)
    if not any("prompt" in request and "output" in request for request in requests.values()):
        raise InputError(
            f"{name} is a vLLM log with no token counts ({len(requests):,} requests seen; at INFO it "
            "has none, "
            f"and max_tokens is a cap, not a length). {_WHAT_TO_TURN_ON}"
        )
    _add_seconds(list(requests.values()))
    return spool(name, ((request.pop("line"), request) for request in requests.values()), scratch)


def _note(requests: dict[str, dict[str, Any]], number: int, event: re.Match[str], line: str) -> None:
    kind, request_id, stream = event[7], event[8], event[9] or ""
    if kind != "Generated response":
        if kind == "Request" and " details: " not in line[: event.end() + 10]:
            return
        request = requests.setdefault(
            request_id, {"vllm_request": request_id, "line": number, "stamp": event.groups()[:6]}
        )
        if ids := _PROMPT_IDS.search(line, max(0, line.rfind("prompt_token_ids: ["))):
            request["prompt"] = _count(ids[1])
    elif (answered := requests.get(request_id)) is not None:
        ids = _OUTPUT_IDS.search(line, max(0, line.rfind("output_token_ids: [")))
        if ids:
            answered["output"] = _count(ids[1]) + (answered.get("output", 0) if "delta" in stream else 0)
        finish = _FINISH.search(line[-60:])
        if "delta" not in stream or (finish and finish[1] != "None"):
            answered["finished"] = not finish or finish[1] not in ("abort", "error")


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


def _fields(record: Record) -> Fields:
    prompts = record.values("prompt")
    capped = len(prompts) >= 10 and prompts.count(max(prompts)) > len(prompts) / 5
    return Fields(
        arrival=record.time("seconds", unit="s"),
        prompt_tokens=record.count("prompt"),
        output_tokens=record.count("output"),
        log_id=record.text("vllm_request"),
        skip={FAILED: f"{record.word('finished')} IS DISTINCT FROM 'true'"},
        notes=[f"Many prompts have exactly {max(prompts)} tokens: --max-log-len may have cut them."]
        if capped
        else [],
    )


FORMAT = Format("vllm-log", lambda record: record.has("vllm_request"), _fields)
