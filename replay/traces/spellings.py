"""Numbers and times as people and logs spell them, and the SQL that reads them."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tracefit.replay.core.errors import InputError
from tracefit.replay.core.sql import literal

_SPACES = " '’\xa0\u202f\u2009"
_OTHER = {".": ",", ",": "."}
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")


def _pattern(mark: str) -> str:
    group = f"[{_OTHER[mark]}{_SPACES}]"
    return rf"[-+]?([1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}}|\d+)([{mark}]\d+)?([eE][-+]?\d+)?"


_SPELLED_WITH = {mark: re.compile(_pattern(mark)) for mark in _OTHER}


def is_number(value: Any) -> bool:
    """Whether a sampled value is a number in any spelling."""
    if isinstance(value, str):
        return any(pattern.fullmatch(value.strip()) for pattern in _SPELLED_WITH.values())
    return type(value) in (int, float)


def to_float(value: Any, mark: str | None) -> float:
    """A sampled value for which `is_number` holds. With no known mark, one before three digits groups."""
    if not isinstance(value, str):
        return float(value) if abs(value) < 1e300 else math.inf
    mark = mark or (_OTHER[match[1]] if (match := _EITHER_WAY.fullmatch(value.strip())) else ".")
    return float(re.sub(f"[{_OTHER[mark]}{_SPACES}]", "", str(value)).replace(mark, "."))


def proven_mark(values: Iterable[Any]) -> str | None:
    """The decimal mark, if most values that can be read only one way agree on it."""
    votes = dict.fromkeys(_OTHER, 0)
    for value in values:
        if isinstance(value, float):
            votes["."] += 1
        elif isinstance(value, str) and len(value) < 40 and ("." in value or "," in value):
            fitting = [mark for mark, pattern in _SPELLED_WITH.items() if pattern.fullmatch(value.strip())]
            if len(fitting) == 1:
                votes[fitting[0]] += 1
    return None if votes["."] == votes[","] else max(votes, key=votes.__getitem__)


def column_mark(where: str, values: Sequence[Any], file_mark: str | None, *, whole: bool) -> str | None:
    """The column's decimal mark, or None if nothing shows it. `whole` numbers have no fraction."""
    if mark := proven_mark(values):
        return mark
    texts = [value.strip() for value in values if isinstance(value, str)]
    ambiguous = [match for text in texts if (match := _EITHER_WAY.fullmatch(text))]
    if not ambiguous:
        return file_mark
    if whole and (len(ambiguous) < len(texts) or any(not match[0].endswith("000") for match in ambiguous)):
        return _OTHER[ambiguous[0][1]]
    if file_mark is None:
        raise InputError(
            f"{where} holds {ambiguous[0][0]}, where the mark may be a decimal one or group thousands. "
            "Say which is the decimal mark with --decimal point or --decimal comma."
        )
    return file_mark


def number_sql(text: str, mark: str | None) -> str:
    """A DOUBLE, or NULL for text that is no number. With no known mark, one before three digits groups."""
    if mark is None:
        grouped = f"regexp_full_match(trim({text}), {literal(_EITHER_WAY.pattern)})"
        return f"if({grouped}, try_cast(translate({text}, '.,', '') AS DOUBLE), {number_sql(text, '.')})"
    digits = f"translate({text}, '０１２３４５６７８９', '0123456789')"
    plain = f"replace(translate({digits}, {literal(_OTHER[mark] + _SPACES)}, ''), '{mark}', '.')"
    valid = f"regexp_full_match(trim({digits}), {literal(_pattern(mark))})"
    spelled = f"if({valid}, try_cast({plain} AS DOUBLE), NULL)"
    return f"coalesce(try_cast({text} AS DOUBLE), {spelled})" if mark == "." else spelled


# Times, as whole microseconds

MICROSECONDS = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}
_FIRST_EPOCH_S, _LAST_EPOCH_S = 1e9, 4.2e9  # the years 2001 to 2103; the units' ranges do not overlap
_EXCEL_1970 = 25569
_UNIT_WORDS = {
    "s": "s|sec|secs|seconds?",
    "ms": "ms|msec|millis|milliseconds?",
    "us": "us|µs|micros|microseconds?",
    "ns": "ns|nanos?|nanoseconds?",
}
_WRITTEN_MS = {"m": 6e4, "s": 1e3, "ms": 1.0, "[µu]s": 1e-3, "ns": 1e-6}
_WRITTEN = "".join(rf"(?:([\d.]+) ?{unit})?" for unit in _WRITTEN_MS)
NUMERIC_DATE = r"^\W*(?:[A-Za-z]+,? )?(\d{1,2})([./-])(\d{1,2})[./-](\d{4}|\d\d)(?:\D|$)"
COMPACT_TIME = r"^(20\d\d)([01]\d)([0-3]\d)[T_ -]?([0-2]\d)([0-5]\d)([0-5]\d)"
_PARTS = (
    r"(?i)^\W*(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+)?(.*?\d)(?:[ T:,_@]+(?:at )?(\d{1,2})[:.](\d\d)"
    r"([:.]\d\d(?:[.,]\d+)?)?[\s\x{202f}]*(?:([ap])\.?m\.?)?"
    r"\s*(?:GMT|UTC)?([-+][\d:]+|[a-z_/]*)(?: UTC| \(.*\))?)?\]?$"
)
_NUMERIC_DATES = {"dmy": ["%d-%m-%y", "%d-%m-%Y"], "mdy": ["%m-%d-%y", "%m-%d-%Y"], "ymd": ["%y-%m-%d"]}
_PLAIN_DATES = ["%d-%b-%y", "%d-%b-%Y", "%d-%B-%Y", "%b-%d-%Y", "%B-%d-%Y", "%Y-%m-%d", "%Y-%b-%d"]


@dataclass(frozen=True)
class Time:
    """SQL for microseconds: since 1970 if `dated`, else on a clock of the log's own."""

    sql: str
    dated: bool = True


def unit_in_name(column: str) -> str | None:
    """The unit that a name such as `latency_ms`, `durationMs` or `Time (s)` states."""
    words = re.findall(r"[a-zµ]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).lower())
    last = words[-1] if words else ""
    return next((unit for unit, pattern in _UNIT_WORDS.items() if re.fullmatch(pattern, last)), None)


def has_unit(value: object) -> bool:
    """Whether a duration is written with its unit, as in `250ms` or `1m4.5s`."""
    return isinstance(value, str) and bool(value and re.fullmatch(_WRITTEN, value))


def written_ms(text: str) -> str:
    """SQL for the milliseconds of such a duration."""
    parts = (
        f"coalesce(try_cast(regexp_extract({text}, '^{_WRITTEN}$', {group}) AS DOUBLE) * {scale:e}, 0)"
        for group, scale in enumerate(_WRITTEN_MS.values(), 1)
    )
    return f"nullif({' + '.join(parts)}, 0)"


def _is_epoch(value: float, unit: str) -> bool:
    return _FIRST_EPOCH_S <= value * MICROSECONDS[unit] / 1e6 <= _LAST_EPOCH_S


def epoch_sql(number: str) -> str:
    """Seconds to nanoseconds since 1970, told apart by size. Anything else, such as 0, is NULL."""
    cases = " ".join(
        f"WHEN {number} BETWEEN {_FIRST_EPOCH_S * 1e6 / scale:e} AND {_LAST_EPOCH_S * 1e6 / scale:e} "
        f"THEN {number} * {scale:e}"
        for scale in MICROSECONDS.values()
    )
    return f"(CASE {cases} END)::BIGINT"


def numeric_time(
    where: str, number: str, sample: Sequence[float], told: str | None, usual: str | None
) -> Time:
    """Times that are numbers. `told` is the user's unit; `usual` is the format's, or the column name's."""
    typical = sorted(sample)[len(sample) // 2]
    if told == "excel":  # a count of days holds no more than milliseconds
        local = f"try(epoch_ms((({number} - {_EXCEL_1970}) * 864e5)::BIGINT))"
        return Time(f"epoch_us({local}::TIMESTAMPTZ)")
    epoch_unit = next((unit for unit in MICROSECONDS if _is_epoch(typical, unit)), None)
    unit = told or usual
    if epoch_unit and unit and not told and typical * MICROSECONDS[unit] / 1e6 < _FIRST_EPOCH_S:
        # Either a date in a larger unit, or a long trace in the usual one, which would start near zero.
        if min(sample) > 0.9 * typical:
            unit = None
            epoch_unit = None
    elif epoch_unit and (not told or told == epoch_unit):
        return Time(epoch_sql(number))
    if unit is None:
        raise InputError(
            f"{where} holds times such as {typical:.15g}, which may be seconds or milliseconds. "
            "Say which with --time-unit s, ms, us or ns (excel for a spreadsheet's days)."
        )
    scaled = f"{number} * {MICROSECONDS[unit]:e}"
    return Time(f"if(abs({scaled}) < 9e15, try_cast({scaled} AS BIGINT), NULL)", dated=False)


def date_order(where: str, first: int, second: int, example: str) -> str:
    """The order of day and month, from the largest first and second numbers of a column's dates."""
    match = re.match(NUMERIC_DATE, example)
    year_may_lead = match is not None and match[2] == "-" and len(match[4]) == 2
    if (first > 12) == (second > 12) or year_may_lead:
        raise InputError(
            f"{where} holds dates such as {example[:30]}, which do not show whether day or month "
            "comes first. "
            "Say which with --date-order dmy, mdy or ymd."
        )
    return "dmy" if first > 12 else "mdy"


def iso_time(text: str, timezone: str) -> str:
    """ISO 8601. A date whose year is not first may come out before 1970, and must then be `respelled`."""
    zoned = f"epoch_us(try_cast({text} AS TIMESTAMPTZ))"
    if timezone != "UTC":
        return zoned
    # The cast without zones is three times as fast, but would silently drop one.
    no_zone = f"NOT contains({text}, '+') AND {text} NOT LIKE '%:%-%' AND {text} NOT LIKE '%:% %'"
    return f"if(({no_zone}) OR suffix({text}, '+00:00'), epoch_us(try_cast({text} AS TIMESTAMP)), {zoned})"


def respelled(text: str, order: str | None) -> str:
    """Any other spelling of a date and time, by rewriting it as ISO 8601."""
    formats = _NUMERIC_DATES.get(order or "", []) + _PLAIN_DATES
    spaced = rf"regexp_replace(trim({text}), {literal(COMPACT_TIME)}, '\1-\2-\3 \4:\5:\6')"
    parts = f"regexp_extract({spaced}, {literal(_PARTS)}, ['date', 'h', 'm', 's', 'half', 'zone'])"
    date = f"try_strptime(regexp_replace(p.date, '[^[:alnum:]]+', '-', 'g'), {formats})::DATE"
    hour = "if(p.half = '', try_cast(p.h AS INT), try_cast(p.h AS INT) % 12 + if(lower(p.half) = 'p', 12, 0))"
    seconds = "if(p.s = '', '00', replace(p.s[2:], ',', '.'))"
    zone = "if(p.zone[1] IN ('+', '-', '') OR p.zone = 'Z', p.zone, ' ' || p.zone)"
    clock = f"if(p.h = '', '', ' ' || {hour} || ':' || p.m || ':' || {seconds} || {zone})"
    stated_utc = f"if(p.zone = '' AND regexp_matches({text}, '(GMT|UTC)\\W*$'), 'Z', '')"
    rewritten = f"list_transform([{parts}], lambda p: {date} || {clock} || {stated_utc})[1]"
    return f"nullif(greatest(epoch_us(try_cast({rewritten} AS TIMESTAMPTZ)), -1), -1)"
