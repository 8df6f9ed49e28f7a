"""Numbers as people spell them: which mark is the decimal one, and the SQL that reads them."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.table import literal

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
