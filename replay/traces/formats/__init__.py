"""The log formats, one module each. To add one, write its `Format` and list it here."""

from typing import Any

from tracefit.replay.errors import InputError
from tracefit.replay.traces.formats import (
    anthropic,
    azure,
    bailian,
    bedrock,
    burstgpt,
    envoy,
    guessed,
    helicone,
    kong,
    langfuse,
    litellm,
    mooncake,
    openai,
    otel,
    vllm_bench,
    vllm_log,
    weka,
)
from tracefit.replay.traces.formats.base import Format
from tracefit.replay.traces.record import Record

# In order of detection: Bailian has all of Mooncake's keys, and any table is the last resort.
_MODULES = (
    otel,
    weka,
    vllm_log,
    vllm_bench,
    litellm,
    langfuse,
    helicone,
    envoy,
    kong,
    bedrock,
    anthropic,
    openai,
    azure,
    burstgpt,
    bailian,
    mooncake,
    guessed,
)
FORMATS: dict[str, Format] = {module.FORMAT.name: module.FORMAT for module in _MODULES}


def named(name: str) -> Format:
    """The format that the user asked for."""
    if name.lower() in ("csv", "tsv", "json", "jsonl", "parquet"):  # the kind of file is seen from its bytes
        return guessed.FORMAT
    if name.lower() not in FORMATS:
        raise InputError(f"There is no format {name!r}. Choose from: {', '.join(sorted(FORMATS))}.")
    return FORMATS[name.lower()]


def detect(record: Record) -> Format:
    """The format that the record's fields show."""
    return next(candidate for candidate in FORMATS.values() if candidate.detect(record))


def unpack(document: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The records of a JSON document, if some format knows it."""
    unpacked = (candidate.unpack(document) for candidate in FORMATS.values() if candidate.unpack)
    return next((records for records in unpacked if records is not None), None)
