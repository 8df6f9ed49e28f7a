"""OpenTelemetry spans as OTLP JSON: the GenAI conventions old and new, OpenInference, and vLLM's own."""

from typing import Any

from tracefit.replay.traces.formats.base import FAILED, NOT_GENERATION, WRAPPER, Fields, Format, elapsed_ms
from tracefit.replay.traces.record import Record, first_of

_USED = ("gen_ai.usage.", "gen_ai.latency.", "llm.token_count.")
_NAMES = {
    "gen_ai.operation.name": "operation",
    "openinference.span.kind": "operation",
    "gen_ai.request.model": "model",
    "gen_ai.response.model": "model",
    "llm.model_name": "model",
    "gen_ai.conversation.id": "session",
    "session.id": "session",
    "tenant.id": "tenant",
}
_NO_GENERATION = "embed|tool|agent|retriev|rerank|chain|workflow"

# A span with usage is a wrapper if a usable span lies anywhere beneath it, in whichever file.
_KEEP_INNERMOST = f"""
UPDATE staged SET skip = '{WRAPPER}'
WHERE prompt_tokens > 0 AND output_tokens > 0 AND node IN (
    WITH RECURSIVE above(node) AS (
        SELECT parent FROM staged WHERE skip IS NULL AND parent IS NOT NULL
        UNION
        SELECT staged.parent FROM staged JOIN above USING (node) WHERE staged.parent IS NOT NULL
    ) FROM above
)"""


def _unpack(document: dict[str, Any]) -> list[dict[str, Any]] | None:
    resources = document.get("resourceSpans", document.get("batches"))  # Grafana Tempo has older names
    if resources is None:
        return None
    return [
        _flat(span)
        for resource in resources
        for scope in resource.get("scopeSpans") or resource.get("instrumentationLibrarySpans") or []
        for span in scope.get("spans") or []
    ]


def _flat(span: dict[str, Any]) -> dict[str, Any]:
    trace, parent = span.get("traceId"), span.get("parentSpanId")
    attributes: dict[str, Any] = {}
    flat: dict[str, Any] = {
        "otel_span": f"{trace}/{span['spanId']}" if span.get("spanId") else None,
        "parent": f"{trace}/{parent}" if parent else None,
        "start": span.get("startTimeUnixNano"),
        "end": span.get("endTimeUnixNano"),
        "status": (span.get("status") or {}).get("code"),
        "attributes": attributes,
    }
    for attribute in span.get("attributes") or []:
        key, value = attribute["key"], next(iter((attribute.get("value") or {}).values()), None)
        if key in _NAMES:
            flat.setdefault(_NAMES[key], value)
        if key.startswith(_USED):
            flat[key.replace(".", "_")] = value
        else:
            attributes[key] = value  # for --map
    return flat


def _fields(record: Record) -> Fields:
    start, usage = record.time("start"), "gen_ai_usage_"
    prompt = record.count(f"{usage}input_tokens", f"{usage}prompt_tokens", "llm_token_count_prompt")
    output = record.count(f"{usage}output_tokens", f"{usage}completion_tokens", "llm_token_count_completion")
    cached = record.count(f"{usage}cache_read_input_tokens", "llm_token_count_prompt_details_cache_read")
    written = f"coalesce({record.count(f'{usage}cache_creation_input_tokens')}, 0)"
    cache = f"coalesce({cached}, 0)::BIGINT + {written}"
    operation = record.word("operation")
    return Fields(
        arrival=start,
        # Cached tokens belong inside the count. One that is smaller than they are cannot hold them.
        prompt_tokens=f"if({cache} > {prompt}, {prompt} + {cache}, {prompt})",
        output_tokens=output,
        cached_tokens=cached,
        tenant=record.text("tenant"),
        model=record.text("model"),
        session=record.text("session"),
        log_id=record.text("otel_span"),
        node=record.text("otel_span"),
        parent=record.text("parent"),
        logged_ttft_ms=f"{record.number('gen_ai_latency_time_to_first_token')} * 1e3",
        logged_e2e_ms=first_of(
            f"{record.number('gen_ai_latency_e2e')} * 1e3", elapsed_ms(start, record.time("end"))
        ),
        skip={
            FAILED: f"{record.word('status')} IN ('2', 'status_code_error')",
            NOT_GENERATION: f"regexp_matches({operation}, '{_NO_GENERATION}') OR {output} = 0 "
            f"OR ({operation} IS NULL AND {prompt} IS NULL AND {output} IS NULL)",
        },
    )


FORMAT = Format("otel", lambda record: record.has("otel_span"), _fields, _unpack, _KEEP_INNERMOST)
