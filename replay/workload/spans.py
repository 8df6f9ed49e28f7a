"""Durations, moments and shares, as people type them."""

import re
from datetime import UTC, datetime, timedelta
from fractions import Fraction

from tracefit.replay.errors import InputError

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


def is_age(text: str | None) -> bool:
    return bool(text and text.strip() and not _PART.sub("", text.strip().lower()))


def scheduled_until(since: str | None, until: str | None) -> str | None:
    """In a scheduled job, the last day ends at the scheduled time, whatever was logged after it."""
    return "0s" if until is None and is_age(since) else until


def scheduled_period(
    since: str | None, until: str | None, now: datetime
) -> tuple[datetime | None, datetime | None]:
    """The times between which a job that was scheduled for `now` chooses its requests."""
    until = scheduled_until(since, until)
    return parse_moment(since, "since", now) if since else None, parse_moment(
        until, "until", now
    ) if until else None


def parse_moment(text: str, option: str, now: datetime) -> datetime:
    """A date and time (UTC unless it has a zone), or an age counted back from `now`."""
    try:
        if is_age(text):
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
