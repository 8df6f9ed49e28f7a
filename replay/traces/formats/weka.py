"""WEKA's agent sessions: one JSON object a session, with its sub-agents nested in it."""

import hashlib
from collections.abc import Iterator
from typing import Any

from tracefit.replay.traces.formats.base import Fields
from tracefit.replay.traces.record import Record


def unpack(document: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The requests of a session."""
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


def adjust(record: Record, fields: Fields) -> None:
    """The file states its block size."""
    sizes = [size for size in record.values("block_size") if isinstance(size, int) and 0 < size < 2**24]
    if "hash_ids" not in fields.columns:
        fields.columns["hash_ids"], fields.hash_ids = "hash_ids", record.raw("hash_ids")
        fields.hash_block_size = record.options.hash_block_size or (sizes[0] if sizes else 64)
