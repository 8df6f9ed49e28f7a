"""Langfuse observations: storage exports, the API, and a trace downloaded from the UI."""

from tracefit.replay.traces.formats.base import FAILED, NOT_GENERATION, Fields, Format, elapsed_ms
from tracefit.replay.traces.record import Record, first_of


def _bucket(usage: str, pattern: str) -> str:
    """Langfuse takes each detail out of its parent, so a whole count is the sum of the keys that name it."""
    entries = f"map_entries(try_cast(try_cast({usage} AS JSON) AS MAP(VARCHAR, BIGINT)))"
    return f"list_sum([e.value FOR e IN {entries} IF regexp_matches(e.key, '{pattern}')])"


def _fields(record: Record) -> Fields:
    usage, start = record.raw("usage_details", "usageDetails"), record.time("start_time", "startTime")
    prompt, output, total = (
        record.count(f"usage_details.{key}", f"usageDetails.{key}", f"usage.{key}")
        for key in ("input", "output", "total")
    )
    inside = f"{prompt}::BIGINT + {output} = {total}"  # then the details were never taken out
    return Fields(
        arrival=start,
        prompt_tokens=f"if({inside}, {prompt}, {first_of(_bucket(usage, 'input'), prompt)})",
        output_tokens=f"if({inside}, {output}, {first_of(_bucket(usage, 'output'), output)})",
        cached_tokens=_bucket(usage, "cached|cache_read"),
        tenant=record.text("user_id", "userId"),
        model=record.text("provided_model_name", "providedModelName", "model"),
        session=record.text("session_id", "sessionId"),
        log_id=record.text("id"),
        logged_ttft_ms=elapsed_ms(start, record.time("completion_start_time", "completionStartTime")),
        logged_e2e_ms=elapsed_ms(start, record.time("end_time", "endTime")),
        skip={
            NOT_GENERATION: f"{record.word('type')} <> 'generation'",
            FAILED: f"{record.word('level')} = 'error'",
        },
    )


def _detect(record: Record) -> bool:
    return record.has("type", "start_time") and (record.has("usage_details") or record.has("usage.input"))


FORMAT = Format("langfuse", _detect, _fields)
