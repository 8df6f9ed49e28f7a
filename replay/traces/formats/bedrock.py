"""Amazon Bedrock model invocation logs."""

from tracefit.replay.traces.formats.base import FAILED, NOT_GENERATION, Fields, Format
from tracefit.replay.traces.record import Record, first_of, plus

_BODY = "output.outputBodyJson"
_ANTHROPIC = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
# Where the uncached, read and written parts of the prompt may stand. The body is the surer source.
_PROMPT_PARTS = (
    (f"{_BODY}.usage", ("inputTokens", "cacheReadInputTokens", "cacheWriteInputTokens")),
    (f"{_BODY}.usage", _ANTHROPIC),
    (f"{_BODY}.0.message.usage", _ANTHROPIC),
    ("input", ("inputTokenCount", "cacheReadInputTokenCount", "cacheWriteInputTokenCount")),
)


def _fields(record: Record) -> Fields:
    parts = [[record.count(f"{parent}.{key}") for key in keys] for parent, keys in _PROMPT_PARTS]
    output = record.count(f"{_BODY}.usage.outputTokens", "output.outputTokenCount")
    return Fields(
        arrival=record.time("timestamp"),
        prompt_tokens=first_of(*(plus(*counts) for counts in parts)),
        output_tokens=output,
        cached_tokens=first_of(*(counts[1] for counts in parts)),
        tenant=record.text("identity.arn"),
        model=record.text("modelId"),
        log_id=record.text("requestId"),
        logged_e2e_ms=record.number(f"{_BODY}.metrics.latencyMs"),
        skip={FAILED: f"{record.text('errorCode')} IS NOT NULL", NOT_GENERATION: f"{output} IS NULL"},
        notes=["Bedrock's timestamp is taken as the arrival, though it may mark the end of the request."],
    )


FORMAT = Format("bedrock", lambda record: "ModelInvocationLog" in record.values("schemaType"), _fields)
