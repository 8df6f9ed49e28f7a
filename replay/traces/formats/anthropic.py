"""Anthropic messages, bare or as batch results. Neither has a time."""

from tracefit.replay.traces.formats.base import FAILED, Fields, Format
from tracefit.replay.traces.record import Record, plus


def _fields(record: Record) -> Fields:
    message = "result.message." if record.has("result.type") else ""
    cached = record.count(f"{message}usage.cache_read_input_tokens")
    written = record.count(f"{message}usage.cache_creation_input_tokens")
    return Fields(
        arrival=record.time("timestamp", "created_at") if record.values("timestamp", "created_at") else None,
        prompt_tokens=plus(record.count(f"{message}usage.input_tokens"), cached, written),
        output_tokens=record.count(f"{message}usage.output_tokens"),
        cached_tokens=cached,
        model=record.text(f"{message}model"),
        log_id=record.text(f"{message}id"),
        skip={FAILED: f"{record.word('result.type')} <> 'succeeded' OR {record.word('type')} = 'error'"},
    )


def _detect(record: Record) -> bool:
    bare = "message" in record.values("type") and record.has("usage.input_tokens")
    return bare or record.has("custom_id", "result.type")


FORMAT = Format("anthropic", _detect, _fields)
