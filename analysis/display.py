"""Values as people read them, in the terminal, in artifacts and in reports."""

import datetime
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
    return f"{count:,} {noun}{'s' * (count != 1)}"
