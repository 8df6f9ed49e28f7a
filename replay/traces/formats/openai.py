"""OpenAI chat, completion and Responses objects, bare or as the lines of a batch's output."""

from tracefit.replay.traces.formats.base import FAILED, NOT_GENERATION, Fields, Format, http_error
from tracefit.replay.traces.record import Record

_BATCH_NOTE = (
    "A batch's times say when its worker ran each line, which is not user traffic. "
    "Use the lengths only, with --concurrency."
)


def _is_batch(record: Record) -> bool:
    return record.has("custom_id", "response.body")


def _fields(record: Record) -> Fields:
    body = "response.body." if _is_batch(record) else ""
    usage = f"{body}usage."
    return Fields(
        arrival=record.time(f"{body}created", f"{body}created_at"),
        prompt_tokens=record.count(f"{usage}prompt_tokens", f"{usage}input_tokens"),
        output_tokens=record.count(f"{usage}completion_tokens", f"{usage}output_tokens"),
        cached_tokens=record.count(
            f"{usage}prompt_tokens_details.cached_tokens", f"{usage}input_tokens_details.cached_tokens"
        ),
        model=record.text(f"{body}model"),
        session=record.text(f"{body}conversation.id"),
        log_id=record.text(f"{body}id"),
        skip={
            FAILED: f"{record.text('error', f'{body}error')} IS NOT NULL "
            f"OR {http_error(record, 'response.status_code')}",
            NOT_GENERATION: f"{record.word(f'{body}object')} IN ('list', 'embedding')",
        },
        notes=[_BATCH_NOTE] if body else [],
    )


def _detect(record: Record) -> bool:
    kinds = ("chat.completion", "chat.completion.chunk", "text_completion", "response")
    return _is_batch(record) or any(kind in kinds for kind in record.values("object"))


FORMAT = Format("openai", _detect, _fields)
