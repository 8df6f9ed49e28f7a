"""Mooncake traces: milliseconds, and a hash for every 512 prompt tokens."""

from tracefit.replay.traces.formats.base import Fields, Format
from tracefit.replay.traces.formats.hashes import block_size
from tracefit.replay.traces.record import NULL, Record

_UNIT_NOTE = "Times that are not dates are taken as milliseconds, as in Mooncake. If not, give --time-unit."


def _fields(record: Record) -> Fields:
    return Fields(
        arrival=record.time("timestamp", unit="ms") if record.has("timestamp") else None,
        prompt_tokens=record.count("input_length"),
        output_tokens=record.count("output_length"),
        tenant=record.text("tenant"),
        model=record.text("model"),
        session=record.text("session_id", "session"),
        think_s=record.number("think_s") if record.has("think_s") else NULL,
        hash_ids=record.raw("hash_ids") if record.has("hash_ids") else NULL,
        hash_block_size=block_size(record, "input_length", "hash_ids", 512),
        notes=[] if record.has("hash_ids") or record.options.time_unit else [_UNIT_NOTE],
    )


def _detect(record: Record) -> bool:
    known = record.has("hash_ids") or record.table.delimiter is None
    return known and record.has("timestamp", "input_length", "output_length")


FORMAT = Format("mooncake", _detect, _fields)
