"""Kong's log plugins, with the AI proxy's `log_statistics` on."""

from tracefit.replay.traces.formats.base import FAILED, NOT_GENERATION, Fields, Format, http_error
from tracefit.replay.traces.record import Record

_PLUGINS = ("proxy", "ai-proxy", "ai-proxy-advanced")  # the key under `ai`, now and in older versions


def _under_plugins(*paths: str) -> list[str]:
    return [f"ai.{plugin}.{path}" for plugin in _PLUGINS for path in paths]


def _fields(record: Record) -> Fields:
    prompt = record.count(*_under_plugins("usage.prompt_tokens", "usage.prompt_token"))
    return Fields(
        arrival=record.time("started_at"),
        prompt_tokens=prompt,
        output_tokens=record.count(*_under_plugins("usage.completion_tokens", "usage.completion_token")),
        tenant=record.text("consumer.username", "consumer.id"),
        model=record.text(*_under_plugins("meta.request_model")),
        log_id=record.text("request.id"),
        logged_e2e_ms=record.number("latencies.request"),
        skip={
            NOT_GENERATION: f"{record.raw('ai')} IS NULL AND {prompt} IS NULL",
            FAILED: http_error(record, "response.status"),
        },
        notes=[
            "Where a stream carried no usage, Kong estimated its output from the text, and does not say so."
        ],
    )


FORMAT = Format("kong", lambda record: record.has("started_at", "latencies.kong"), _fields)
