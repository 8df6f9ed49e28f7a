"""SGLang's log with `--log-requests`: a request is received on one line, and finished with its counts."""

import re
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any

from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.table import Numbered

_TIME = r"[^{\n\"]{0,200}?\[(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d+)?)[^\]]*\] "
SIGNATURE = re.compile(_TIME + r"(Receive: obj=|Finish: obj=|Prefill batch|Decode batch|server_args=)")
_EVENT = re.compile(_TIME + r"(Receive|Finish): obj=GenerateReqInput\(")
_IDS = re.compile(r"\brid=('[^']+'|\[[^\]]*\])")
_REPLY = re.compile(r"'meta_info': \{'id': '([^']+)'")
_FIGURE = re.compile(r"'(prompt_tokens|completion_tokens|cached_tokens|e2e_latency)': (\d[\d.e-]*)")


def requests(name: str, lines: Iterable[tuple[int, str]]) -> Numbered:
    """A record for each request, joined by its id."""
    found: dict[str, dict[str, Any]] = {}
    for number, line in lines:
        if not (event := _EVENT.match(line)):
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
