"""BurstGPT, with six columns or eight."""

from tracefit.replay.traces.formats.base import FAILED, Fields, Format
from tracefit.replay.traces.record import Record


def _fields(record: Record) -> Fields:
    output = record.count("Response tokens")
    return Fields(
        arrival=record.time("Timestamp", unit="s"),
        prompt_tokens=record.count("Request tokens"),
        output_tokens=output,
        tenant=record.text("Log Type"),
        model=record.text("Model"),
        session=record.text("Session ID"),
        logged_e2e_ms=f"{record.number('Elapsed time')} * 1e3",
        skip={FAILED: f"{output} = 0"},
    )


FORMAT = Format(
    "burstgpt", lambda record: record.has("Timestamp", "Request tokens", "Response tokens"), _fields
)
