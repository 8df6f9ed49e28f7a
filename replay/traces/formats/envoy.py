"""Envoy AI Gateway access logs, with the documented key names."""

from tracefit.replay.traces.formats import base
from tracefit.replay.traces.record import Record


def _fields(record: Record) -> base.Fields:
    return base.Fields(
        arrival=record.time("start_time"),
        prompt_tokens=record.count("gen_ai.usage.input_tokens"),
        output_tokens=record.count("gen_ai.usage.output_tokens"),
        model=record.text("gen_ai.request.model", "gen_ai.response.model"),
        session=record.text("session.id"),
        log_id=record.text("x-request-id"),
        logged_e2e_ms=record.number("duration"),
        skip={
            base.FAILED: base.http_error(record, "response_code"),
            base.NOT_GENERATION: f"{record.word('method')} <> 'post' "
            f"OR {base.other_endpoint(record, 'x-envoy-origin-path', 'path')}",
        },
    )


def _detect(record: Record) -> bool:
    return record.has("start_time", "response_code", "gen_ai.usage.input_tokens")


FORMAT = base.Format("envoy", _detect, _fields)
