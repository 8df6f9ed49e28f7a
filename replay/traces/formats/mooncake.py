"""Mooncake's times are whole milliseconds. Other programs write its layout with seconds."""

from tracefit.replay.core.errors import InputError
from tracefit.replay.traces import diagnostics
from tracefit.replay.traces.formats.base import Fields
from tracefit.replay.traces.record import Record

_SHORT_GAP = 20  # 50 requests a second as milliseconds, and 3 a minute as seconds: both are common
_UNIT_NOTE = "Times that are not dates are taken as milliseconds, as in Mooncake. If not, give --time-unit."


def adjust(record: Record, fields: Fields) -> None:
    """Ask, or warn, where the times look like seconds."""
    told = record.options.time_unit or any(
        pair.startswith(("arriv", "time", "end")) for pair in record.options.map
    )
    times = [time for time in record.numbers("timestamp") if time is not None]
    if told or not fields.arrival or fields.arrival.dated or len(set(times)) < 2:
        return
    gap = (max(times) - min(times)) / (len(times) - 1)
    fractions = 2 * sum(time % 1 > 0 for time in times) > len(times)
    if gap < _SHORT_GAP and fractions:
        raise InputError(
            f"{record.table.name} has times with fractions, where Mooncake has whole milliseconds. They "
            f"give {1 / gap:.3g} requests a second as seconds, and {1e3 / gap:,.0f} as milliseconds. Say "
            "which with --time-unit s or --time-unit ms."
        )
    if gap < _SHORT_GAP and len(times) >= 8:
        fields.warnings.append(diagnostics.TIME_UNIT_ASSUMED(rate=1e3 / gap))
    elif fractions or not record.has("hash_ids"):
        fields.notes.append(_UNIT_NOTE)
