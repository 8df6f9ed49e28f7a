"""The code of the formats that need more than their table in formats.toml."""

import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from tracefit.replay.core.errors import InputError
from tracefit.replay.traces import diagnostics
from tracefit.replay.traces.formats.mapping import Fields
from tracefit.replay.traces.record import NULL, Record, first_of, plus

_VLLM_BENCH_ARRAYS = ("input_lens", "output_lens", "start_times", "ttfts", "latencies", "errors", "itls")


def _unpack_vllm_bench(document: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The requests of `vllm bench serve --save-detailed`: one object of parallel arrays."""
    if not isinstance(document.get("input_lens"), list):
        if {"num_prompts", "total_input_tokens"} <= document.keys():
            raise InputError("This vllm bench result has only totals. Run it again with --save-detailed.")
        return None
    arrays = {key: document[key] for key in _VLLM_BENCH_ARRAYS if document.get(key)}
    records = [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]
    for record in records:
        gaps = record.pop("itls", None)
        if gaps is not None and "ttfts" in record:
            record.setdefault("latencies", record["ttfts"] + sum(gaps))
        record.update(model_id=document.get("model_id"), errors=bool(record.get("errors")))
    return records


_SHORT_GAP = 20  # 50 requests a second as milliseconds, and 3 a minute as seconds: both are common
_UNIT_NOTE = "Times that are not dates are taken as milliseconds, as in Mooncake. If not, give --time-unit."


def _adjust_mooncake(record: Record, fields: Fields) -> None:
    """Mooncake's times are milliseconds, but other programs write its layout in seconds. Ask, or warn."""
    told = record.options.time_unit or any(
        pair.startswith(("arriv", "time", "end")) for pair in record.options.map
    )
    times = [time for time in record.numbers("timestamp") if time is not None]
    if told or not fields.arrival or fields.arrival.dated or len(set(times)) < 2:
        return
    gap = (max(times) - min(times)) / (len(times) - 1)
    fractions = 2 * sum(time % 1 > 0 for time in times) > len(times)
    if gap < _SHORT_GAP and fractions:
        raise InputError(
            f"{record.table.name} has times with fractions, where Mooncake has whole milliseconds. They "
            f"give {1 / gap:.3g} requests a second as seconds, and {1e3 / gap:,.0f} as milliseconds. Say "
            "which with --time-unit s or --time-unit ms."
        )
    if gap < _SHORT_GAP and len(times) >= 8:
        fields.warnings.append(diagnostics.TIME_UNIT_ASSUMED(rate=1e3 / gap))
    elif fractions or not record.has("hash_ids"):
        fields.notes.append(_UNIT_NOTE)


# A session is named after its first turn, or after the one before the first that the log has.
BAILIAN_SESSIONS = """
UPDATE staged SET session = turns.root FROM (
    WITH RECURSIVE logged AS (SELECT session, previous_turn FROM staged WHERE previous_turn IS NOT NULL),
    turns(turn, root) AS (
        SELECT session, coalesce(nullif(previous_turn, '-1'), session) FROM logged
        WHERE previous_turn NOT IN (SELECT session FROM logged WHERE session IS NOT NULL)
        UNION
        SELECT session, root FROM logged JOIN turns ON previous_turn = turn
    ) SELECT turn, min(root) AS root FROM turns GROUP BY turn
) AS turns WHERE session = turn AND previous_turn IS NOT NULL"""


def _adjust_bailian(record: Record, fields: Fields) -> None:
    """Qwen-Bailian's turns name the turn before them. Until all are staged, a session is the turn's id."""
    if fields.columns.get("session") == "chat_id":
        fields.previous_turn = f"coalesce({record.text('parent_chat_id')}, '-1')"


def _unpack_weka(document: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The requests of a WEKA agent session: one JSON object, with its sub-agents nested in it."""
    if not {"block_size", "requests"} <= document.keys():
        return None
    session = str(document.get("id") or hashlib.sha256(repr(document).encode()).hexdigest()[:12])
    # Equal hashes in two sessions mean nothing unless the file says so, so each session gets its own range.
    local = document.get("hash_id_scope", "local") == "local"
    offset = int.from_bytes(hashlib.sha256(session.encode()).digest()[:8]) >> 2 if local else 0
    return [
        record | {"block_size": document["block_size"]}
        for record in _weka_requests(document["requests"], session, 0.0, offset)
    ]


def _weka_requests(entries: list[Any], session: str, start_s: float, offset: int) -> Iterator[dict[str, Any]]:
    for index, entry in enumerate(entries):
        if (
            entry.get("type") == "subagent"
        ):  # it runs beside its parent, so its turns are a session of their own
            agent = f"{session}/{entry.get('agent_id', index)}"
            yield from _weka_requests(entry.get("requests") or [], agent, start_s + entry["t"], offset)
        else:
            hashes = [offset + block for block in entry.get("hash_ids") or []]
            yield entry | {"weka_session": session, "t": start_s + entry["t"], "hash_ids": hashes}


def _adjust_weka(record: Record, fields: Fields) -> None:
    """A WEKA file states its block size."""
    sizes = [size for size in record.values("block_size") if isinstance(size, int) and 0 < size < 2**24]
    if "hash_ids" not in fields.columns:
        fields.columns["hash_ids"], fields.hash_ids = "hash_ids", record.raw("hash_ids")
        fields.hash_block_size = record.options.hash_block_size or (sizes[0] if sizes else 64)


_DETAILS = ("usage_details", "usageDetails")


def _adjust_langfuse(record: Record, fields: Fields) -> None:
    """Langfuse takes each detail out of its parent, so a whole count is the sum of the keys that name it."""
    keys = [path for path in record.paths if re.match(r"usage_?details\.", path, re.IGNORECASE)]

    def bucket(pattern: str) -> str:
        if (details := record.raw(*_DETAILS)) == NULL or any(
            (key,) in record.sampled for key in keys
        ):  # a table with a column for each key
            return f"nullif({plus('0', *(record.count(key) for key in keys if re.search(pattern, key)))}, 0)"
        entries = f"map_entries(try_cast(try_cast({details} AS JSON) AS MAP(VARCHAR, BIGINT)))"
        return f"list_sum([e.value FOR e IN {entries} IF regexp_matches(e.key, '{pattern}')])"

    prompt, output, total = (
        record.count(*(f"{parent}.{key}" for parent in (*_DETAILS, "usage")))
        for key in ("input", "output", "total")
    )
    inside = f"{prompt}::BIGINT + {output} = {total}"  # then the details were never taken out
    for field, pattern, sql in (
        ("prompt_tokens", "input", f"if({inside}, {prompt}, {first_of(bucket('input'), prompt)})"),
        ("output_tokens", "output", f"if({inside}, {output}, {first_of(bucket('output'), output)})"),
        ("cached_tokens", "cached|cache_read", bucket("cached|cache_read")),
    ):
        if field not in fields.columns:
            setattr(fields, field, sql)
            fields.columns[field] = (
                "+".join(key for key in keys if re.search(pattern, key)) or f"usage.{pattern}"
            )
    fields.stated_total = total


def _adjust_vllm_log(record: Record, fields: Fields) -> None:
    prompts = record.values("prompt")
    if len(prompts) >= 10 and prompts.count(max(prompts)) > len(prompts) / 5:
        fields.notes.append(
            f"Many prompts have exactly {max(prompts)} tokens: --max-log-len may have cut them."
        )


def unpack(document: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The records of a JSON document, if some format knows it."""
    records = _unpack_weka(document)
    return _unpack_vllm_bench(document) if records is None else records


ADJUSTMENTS: dict[str, Callable[[Record, Fields], None]] = {
    "bailian": _adjust_bailian,
    "langfuse": _adjust_langfuse,
    "mooncake": _adjust_mooncake,
    "vllm-log": _adjust_vllm_log,
    "weka": _adjust_weka,
}
