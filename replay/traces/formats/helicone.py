"""Helicone request exports."""

from tracefit.replay.traces.formats import base
from tracefit.replay.traces.record import Record, plus


def _fields(record: Record) -> base.Fields:
    cached, output = record.count("prompt_cache_read_tokens"), record.count("completion_tokens")
    prompt = plus(record.count("prompt_tokens"), cached, record.count("prompt_cache_write_tokens"))
    details = record.values("prompt_cache_read_tokens", "prompt_cache_write_tokens", "reasoning_tokens")
    note = (
        "Helicone's cached and reasoning tokens were added to its counts, as its newer exports need. "
        "If yours "
        "already include them, add --map prompt_tokens=prompt_tokens --map output_tokens=completion_tokens."
    )
    return base.Fields(
        arrival=record.time("request_created_at"),
        prompt_tokens=prompt,
        output_tokens=plus(output, record.count("reasoning_tokens")),
        cached_tokens=cached,
        tenant=record.text("request_user_id"),
        model=record.text("request_model", "response_model", "model"),
        session=record.text("request_properties.Helicone-Session-Id", "properties.Helicone-Session-Id"),
        log_id=record.text("request_id"),
        logged_ttft_ms=f"nullif({record.number('time_to_first_token')}, 0)",
        logged_e2e_ms=record.number("delay_ms"),
        skip={
            base.FAILED: base.http_error(record, "response_status"),
            base.NOT_GENERATION: base.other_endpoint(record, "request_path"),
            base.CACHE_HIT: f"{prompt} = 0 AND {output} = 0",
        },
        notes=[note] if any(str(value) != "0" for value in details) else [],
    )


FORMAT = base.Format("helicone", lambda record: record.has("request_created_at", "prompt_tokens"), _fields)
