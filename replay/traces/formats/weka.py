"""WEKA's agent sessions: one JSON object a session, with its sub-agents nested in it."""

import hashlib
from collections.abc import Iterator
from typing import Any

from tracefit.replay.traces.formats.base import Fields, Format
from tracefit.replay.traces.record import Record


def _unpack(document: dict[str, Any]) -> list[dict[str, Any]] | None:
    if not {"block_size", "requests"} <= document.keys():
        return None
    session = str(document.get("id") or hashlib.sha256(repr(document).encode()).hexdigest()[:12])
    # Equal hashes in two sessions mean nothing unless the file says so, so each session gets its own range.
    local = document.get("hash_id_scope", "local") == "local"
    offset = int.from_bytes(hashlib.sha256(session.encode()).digest()[:8]) >> 2 if local else 0
    return [
        record | {"block_size": document["block_size"]}
        for record in _requests(document["requests"], session, 0.0, offset)
    ]


def _requests(entries: list[Any], session: str, start_s: float, offset: int) -> Iterator[dict[str, Any]]:
    for index, entry in enumerate(entries):
        if (
            entry.get("type") == "subagent"
        ):  # it runs beside its parent, so its turns are a session of their own
            agent = f"{session}/{entry.get('agent_id', index)}"
            yield from _requests(entry.get("requests") or [], agent, start_s + entry["t"], offset)
        else:
            hashes = [offset + block for block in entry.get("hash_ids") or []]
            yield entry | {"weka_session": session, "t": start_s + entry["t"], "hash_ids": hashes}


def _fields(record: Record) -> Fields:
    sizes = [size for size in record.values("block_size") if isinstance(size, int) and 0 < size < 2**24]
    return Fields(
        arrival=record.time("t", unit="s"),
        prompt_tokens=record.count("in"),
        output_tokens=record.count("out"),
        model=record.text("model"),
        session=record.text("weka_session"),
        hash_ids=record.raw("hash_ids"),
        logged_ttft_ms=f"{record.number('ttft')} * 1e3",
        logged_e2e_ms=f"{record.number('api_time')} * 1e3",
        think_s=record.number("think_time"),
        hash_block_size=record.options.hash_block_size or (sizes[0] if sizes else 64),
    )


FORMAT = Format("weka", lambda record: record.has("weka_session"), _fields, _unpack)
