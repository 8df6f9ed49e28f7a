"""Values as people read them, in the terminal, in artifacts and in reports."""

import datetime
import re
from typing import Any


def cell(value: Any) -> str:
    """A value as a person reads it: four significant digits, and no exponent for ordinary sizes."""
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    if isinstance(value, datetime.datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}"
    if isinstance(value, list | tuple):
        return "; ".join(map(cell, value))
    return str(value)


def counted(count: int, noun: str) -> str:
    """Such as `1 replica` and `1,200 replicas`."""
    return f"{count:,} {noun}{'s' if count != 1 else ''}"


_LABEL_WORDS = {
    "all": "all requests",
    "capacity": "at capacity",
    "speed=1": "at recorded timing",
    "speed=": "at {}× speed",
    "concurrency=": "with {} in flight",
    "window=busiest:": "the busiest {}",
    "window=": "the window {}",
    "since=": "the log from {}",
    "until=": "up to {}",
    "lead_in=": "after a lead-in of {}",
    "fraction=": "a share of {} of the sessions",
    "prefix_reuse=": "assuming a prefix reuse of {}",
    "limit=": "the first {} requests",
    "tenant=": "tenant {}",
    "growth=": "{}× the users",
}


def label_words(label: str) -> str:
    """A `workload` or a `load` of the store: `window=busiest:10m` as "the busiest 10m"."""

    def words(part: str) -> str:
        for start, text in _LABEL_WORDS.items():
            if part == start or ("{}" in text and part.startswith(start)):
                return text.format(part.removeprefix(start))
        return part

    text = ", ".join(map(words, re.split(r" (?=[a-z_]+=)", label))).replace(", up to ", " up to ")
    return re.sub(r"^up to", "the log up to", re.sub(r"(\d{4}-\d\d-\d\d)T(?=\d\d:)", r"\1 ", text))


def cell_words(workload: str, load: str) -> str:
    """Such as `the busiest 10m, at recorded timing`."""
    return f"{label_words(workload)}, {label_words(load)}"


def dollars(amount: float) -> str:
    return f"{'-' if amount < 0 else ''}${abs(amount):,.{0 if abs(amount) >= 100 or not amount else 2}f}"


def small_dollars(amount: float) -> str:
    """A price such as that of a million tokens."""
    return f"${amount:,.3f}" if amount >= 0.01 else f"${amount:.2g}"
