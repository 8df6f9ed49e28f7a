"""LiteLLM: the standard logging payload, and exports of the LiteLLM_SpendLogs table."""

from tracefit.replay.traces.formats.base import CACHE_HIT, FAILED, NOT_GENERATION, Fields, Format, elapsed_ms
from tracefit.replay.traces.record import Record

_GENERATIONS = "completion|responses|messages|generate_?content|pass_?through"


def _fields(record: Record) -> Fields:
    start, first, end = (record.time(key) for key in ("startTime", "completionStartTime", "endTime"))
    e2e_ms, call_type = elapsed_ms(start, end), record.text("call_type")
    usage = "metadata.usage_object"
    return Fields(
        arrival=start,
        prompt_tokens=record.count("prompt_tokens"),
        output_tokens=record.count("completion_tokens"),
        cached_tokens=record.count(
            f"{usage}.prompt_tokens_details.cached_tokens", f"{usage}.cache_read_input_tokens"
        ),
        tenant=record.text("metadata.user_api_key_team_alias", "team_id", "metadata.user_api_key_team_id"),
        model=record.text("model", "model_group"),
        session=record.text("session_id"),
        log_id=record.text("request_id", "id"),
        # With no first token to time, LiteLLM writes the end time in its place.
        logged_ttft_ms=f"nullif({elapsed_ms(start, first)}, {e2e_ms})",
        logged_e2e_ms=e2e_ms,
        skip={
            FAILED: f"{record.word('status')} = 'failure'",
            CACHE_HIT: f"{record.word('cache_hit')} IN ('true', 't', '1')",
            NOT_GENERATION: (
                f"if({call_type} = 'acompletion', false, NOT regexp_matches({call_type}::VARCHAR, "
                f"'(?i){_GENERATIONS}'))"
            ),
        },
    )


FORMAT = Format("litellm", lambda record: record.has("call_type", "startTime", "prompt_tokens"), _fields)
