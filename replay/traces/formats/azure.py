"""The Azure LLM inference traces of 2023, 2024 and 2025."""

from tracefit.replay.traces.formats.base import Fields, Format
from tracefit.replay.traces.record import Record


def _fields(record: Record) -> Fields:
    return Fields(
        arrival=record.time("TIMESTAMP"),
        prompt_tokens=record.count("ContextTokens"),
        output_tokens=record.count("GeneratedTokens"),
    )


FORMAT = Format("azure", lambda record: record.has("TIMESTAMP", "ContextTokens", "GeneratedTokens"), _fields)
