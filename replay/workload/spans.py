"""Durations, moments and shares, as people type them."""

import re
from datetime import UTC, datetime, timedelta
from fractions import Fraction

from tracefit.replay.core.errors import InputError

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_PART = re.compile(r"(\d{1,12}(?:\.\d+)?|\.\d+)\s*(ms|min|[smhdw])\s*")


def parse_duration(text: str, option: str) -> float:
    """Seconds in `90s`, `10m` or `1h30m`. A bare number is seconds."""
    plain = text.strip().lower()
    if re.fullmatch(r"\d{1,12}(\.\d+)?", plain):
        return float(plain)
    if not plain or _PART.sub("", plain):
        raise InputError(f"{option}: {text!r} is not a duration. Write one such as 90s, 10m, 1h30m or 7d.")
    return sum(float(number) * _SECONDS[unit] for number, unit in _PART.findall(plain))


def _is_age(text: str) -> bool:
    return bool(text.strip()) and not _PART.sub("", text.strip().lower())


def parse_period(
    since: str | None, until: str | None, now: datetime
) -> tuple[datetime | None, datetime | None]:
    """The two ends of a period. A period such as the last day ends at `now`, as a backfill needs."""
    end = parse_moment(until, "until", now) if until else now if since and _is_age(since) else None
    return parse_moment(since, "since", now) if since else None, end


def parse_moment(text: str, option: str, now: datetime) -> datetime:
    """A date and time (UTC unless it has a zone), or an age counted back from `now`."""
    try:
        if _is_age(text):
            moment = now - timedelta(seconds=parse_duration(text, option))
        else:
            moment = datetime.fromisoformat(text.strip())
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise InputError(
            f"{option}: {text!r} is not a time. Write one such as 2026-03-02T10:00, or an age such as 1d."
        ) from None


def parse_share(value: str | float, option: str) -> float:
    """A share above 0 and at most 1, written `1/12`, `0.25` or `25%`."""
    text = str(value).strip()
    try:
        number = text.removesuffix("%")
        share = float(Fraction(number) if "/" in number else number) / (100 if text.endswith("%") else 1)
    except (ValueError, ArithmeticError):
        share = 0
    if not 0 < share <= 1:
        raise InputError(f"{option}: {text!r} is not a share above 0 and at most 1, such as 1/12 or 0.25.")
    return share


def duration_text(seconds: float) -> str:
    """A duration in the unit that a person would choose."""
    for unit in "dhm":
        if seconds >= 2 * _SECONDS[unit]:
            return f"{seconds / _SECONDS[unit]:.3g}{unit}"
    return f"{seconds:.3g}s"
