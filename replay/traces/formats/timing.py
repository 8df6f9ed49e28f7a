"""What guessed times mean, and their units, as far as the evidence goes."""

import re
from statistics import median

from tracefit.replay.traces.containers.envelopes import ENVELOPE
from tracefit.replay.traces.formats import mapping
from tracefit.replay.traces.formats.base import Columns
from tracefit.replay.traces.record import Record
from tracefit.replay.traces.times import MICROSECONDS, has_unit, unit_in_name
from tracefit.replay.traces.vocabulary import plain

Numbers = list[float | None]  # one for each sampled record

DURATIONS = ("duration", "ttft", "think")
_MS_A_TOKEN = (2.0, 200.0)  # less than the factor of 1,000 between two units
_EVENT_TIME = re.compile("timestamp|time|ts")
SAYS_START = re.compile("arriv|start|received|sent|submit|request")


def settle(record: Record, columns: Columns, known: Columns, output: Numbers, notes: list[str]) -> None:
    """Complete the guessed time columns, and drop those that cannot be understood."""
    if "arrival" not in known:
        _find_arrival(record, columns)
    _drop_other_clocks(record, columns, known)
    for field in DURATIONS:
        if columns.get(field, mapping.NONE) == mapping.NONE or f"{field}_unit" in columns:
            continue
        if unit := _duration_unit(record, field, columns, output):
            columns[f"{field}_unit"] = unit
        elif field not in known and (field != "duration" or "arrival" in columns or "end" not in columns):
            column = columns.pop(field)
            notes.append(
                f"{column} is left out, as its unit is unknown. Keep it with --map {field}_ms={column} or "
                f"{field}_s."
            )
    if "arrival" in columns and "arrival" not in known:
        _judge_arrival(record, columns, output)
    if "first_token" in columns and "first_token" not in known:  # by that name it may be a duration too
        firsts, starts = (record.numbers(columns.get(field, "")) for field in ("first_token", "arrival"))
        early = any(first < start for first, start in zip(firsts, starts, strict=True) if first and start)
        if "ttft" in columns or "arrival" not in columns or early or any(firsts) != any(starts):
            del columns["first_token"]


def may_be_end(columns: Columns) -> bool:
    """Whether the time that was taken for the arrival could as well be the end of the logged duration."""
    timed = {"arrival", "duration"} <= columns.keys() and not {"end", "first_token"} & columns.keys()
    return timed and not _says_start(columns["arrival"])


def _says_start(column: str) -> bool:
    return bool(SAYS_START.search(plain(column.rpartition(".")[2])))


def _drop_other_clocks(record: Record, columns: Columns, known: Columns) -> None:
    """Beside an arrival that is a date, a small number is a reading of a monotonic clock."""

    def is_small(field: str) -> bool:
        return max(filter(None, record.numbers(columns[field])), default=1e9) < 1e9

    if "arrival" in columns and not is_small("arrival"):
        for field in ("end", "first_token"):
            if field in columns and field not in known and is_small(field):
                del columns[field]


def _find_arrival(record: Record, columns: Columns) -> None:
    """The only column with dates and times, whatever its name; that of a record's first event; or a date
    with its time of day."""

    def holds(path: str, pattern: str) -> bool:
        return bool(re.match(pattern, str((record.values(path) or [""])[0])))

    if not {"arrival", "end"} & columns.keys():
        dated = [path for path in record.paths if holds(path, r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}[ T]\d\d?:\d\d")]
        if len(dated) == 1 and not dated[0].startswith(ENVELOPE):
            columns["arrival"] = dated[0]
        for path in (path for path in record.paths if not dated and re.search("event|timing|timeline", path)):
            first = next((each[0] for each in record.values(path) if isinstance(each, list) and each), None)
            if key := isinstance(first, dict) and next(filter(_EVENT_TIME.fullmatch, first), None):
                columns["arrival"] = f"{path}.0.{key}"
    apart = record.has("date") and holds("time", r"\d\d?:\d\d")
    if apart and plain(columns.get("arrival", "")) in ("date", "time"):
        columns["arrival"] = "date+time"


def _judge_arrival(record: Record, columns: Columns, output: Numbers) -> None:
    """A logger or a shipper stamps a line as it is written, and one with a duration is written at the end."""
    arrival = columns["arrival"]
    if "duration" in columns and not _says_start(arrival) and arrival.startswith((ENVELOPE, "@")):
        columns.setdefault("end", columns.pop("arrival"))
        return
    if "end" in columns and not unit_in_name(arrival):
        pairs = zip(record.numbers(arrival), record.numbers(columns["end"]), strict=True)
        taken = [end - start if start is not None and end else None for start, end in pairs]
        own_clock = max(filter(None, record.numbers(arrival)), default=1e9) < 1e9
        if own_clock and (unit := _unit_that_fits(taken, output, *_MS_A_TOKEN)):
            columns["arrival_unit"] = unit


def _duration_unit(record: Record, field: str, columns: Columns, output: Numbers) -> str | None:
    """From its text, its name, a unit beside it, or the only unit in which a model could be that fast."""
    path = columns[field]
    stated = record.values(path.removesuffix("value") + "unit") if path.endswith(".value") else []
    if any(map(has_unit, record.values(path)[:1])):
        return "ms"
    if unit := unit_in_name(str(stated[0]) if stated else path):
        return unit
    if field == "duration":
        return _unit_that_fits(record.numbers(path), output, *_MS_A_TOKEN)
    if field == "ttft" and "duration_unit" in columns:  # as a share of the duration
        scale = MICROSECONDS[columns["duration_unit"]] / 1e3
        return _unit_that_fits(record.numbers(path), record.numbers(columns["duration"]), scale / 500, scale)
    return None


def _unit_that_fits(times: Numbers, per: Numbers, low_ms: float, high_ms: float) -> str | None:
    ratios = [time / size for time, size in zip(times, per, strict=True) if time and size]
    fitting = (unit for unit, us in MICROSECONDS.items() if low_ms <= median(ratios) * us / 1e3 <= high_ms)
    return next(fitting, None) if len(ratios) >= 3 else None
