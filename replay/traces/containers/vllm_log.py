"""vLLM's own text log. Only at DEBUG does it list token ids, which are counted and never kept."""

import re
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.table import Numbered

_PREFIX = (
    r"^[^{\n\"]{0,200}?(?:DEBUG|INFO|WARNING)\S{0,6} (?:\S{1,8})??(\d\d)-(\d\d) (\d\d):(\d\d):(\d\d)(\.\d+)?"
)
SIGNATURE = re.compile(_PREFIX)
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


def requests(name: str, lines: Iterable[tuple[int, str]]) -> Numbered:
    """A record for each prompt, joined to its reply by the request's id."""
    found: dict[str, dict[str, Any]] = {}
    prompts: dict[str, list[dict[str, Any]]] = {}  # a completion's prompts are; its replies are X
    answering: dict[str, dict[str, Any]] = {}
    for number, line in lines:
        if not (event := _EVENT.match(line)):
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
