"""The staged requests against physics, and against the clock that timed them."""

import math
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial

import numpy as np

from tracefit.replay.core.diagnostic import Diagnostic
from tracefit.replay.core.errors import InputError
from tracefit.replay.traces import diagnostics
from tracefit.replay.traces.staging import IMPOSSIBLE_COUNT, NEW, STRAY_TIME, Staging

Locate = Callable[[int], str]  # from a staged row to its file and line

MIN_TTFT_MS = 2
MAX_TOKENS_A_SECOND = 1500  # in one stream
MAX_PROMPT_TOKENS, MAX_OUTPUT_TOKENS = 12_000_000, 2_000_000  # the longest context is 10 million
_MOST_SET_ASIDE = 0.05  # of the requests; a single one always may be
_FEWEST_WRONG_TOTALS, _SPECIAL_TOKENS = 5, 8  # a total may count a few tokens that the parts leave out
_BEFORE_LLMS_US = 1_420_070_400 * 10**6  # 2015
_HOUR_US = 3_600_000_000
_YEAR_US = 365 * 24 * _HOUR_US
_SAMPLE_ROWS = 20_000

_TOO_SHORT = f"logged_ttft_ms < {MIN_TTFT_MS}"
_WHOLE = "output_tokens > 4 AND logged_ttft_ms > logged_e2e_ms - 1 OR logged_ttft_ms > logged_e2e_ms + 1"
# A few tokens may come in one chunk.
_TOO_FAST = f"output_tokens >= 20 AND output_tokens > {MAX_TOKENS_A_SECOND / 1000} * ({{ms}})"
_FAST_DECODE = _TOO_FAST.format(ms="logged_e2e_ms - logged_ttft_ms")
_FAST_REPLY = _TOO_FAST.format(ms="logged_e2e_ms")
_NO_TTFT = f"{_TOO_SHORT} OR {_WHOLE} OR {_FAST_DECODE}"
# Each logged latency as far as it is possible. Polars reads these too.
POSSIBLE = {
    "logged_ttft_ms": f"CASE WHEN {_NO_TTFT} THEN NULL ELSE logged_ttft_ms END",
    "logged_e2e_ms": f"CASE WHEN {_FAST_REPLY} THEN NULL ELSE logged_e2e_ms END",
}
_REPAIRS = POSSIBLE | {"cached_tokens": "if(cached_tokens > prompt_tokens, prompt_tokens, cached_tokens)"}
_OPTIONAL = {*_REPAIRS, "unexplained", "unread_latency"}
_CHECKS: dict[str, Callable[..., Diagnostic]] = {
    "unexplained <> 0": diagnostics.TOTAL_DIFFERS,
    "unread_latency": diagnostics.LATENCY_UNREADABLE,
    "cached_tokens > prompt_tokens": diagnostics.CACHED_OVER_PROMPT,
    _TOO_SHORT: partial(diagnostics.TTFT_TOO_SHORT, limit_ms=MIN_TTFT_MS),
    _WHOLE: diagnostics.TTFT_IS_DURATION,
    f"{_FAST_REPLY} OR {_FAST_DECODE} AND NOT ({_WHOLE})": partial(
        diagnostics.OUTPUT_TOO_FAST, limit=MAX_TOKENS_A_SECOND
    ),
}


def impossible(staging: Staging, locate: Locate) -> list[Diagnostic]:
    """What no model can have done, found in one pass. Such latencies are then taken out."""
    if _OPTIONAL.isdisjoint(staging.columns):
        return []
    absent = "".join(f", NULL::INTEGER AS {name}" for name in _OPTIONAL - {*staging.columns})
    rows = f"(SELECT rowid AS position, *{absent} FROM staged WHERE {NEW})"
    any_holds = " OR ".join(f"({condition})" for condition in _CHECKS)
    each = ", ".join(f"count(*) FILTER ({test}), min(position) FILTER ({test})" for test in _CHECKS)
    result = staging.one(f"SELECT {each} FROM {rows} WHERE {any_holds}")
    found = [
        rule(count=count, where=locate(first))
        for rule, count, first in zip(_CHECKS.values(), result[::2], result[1::2], strict=True)
        if count
    ]
    if result[0] >= _FEWEST_WRONG_TOTALS:
        _refuse_missing_tokens(staging, result[0], locate(result[1]))
    if any(result[4::2]):
        names = [name for name in _REPAIRS if name in staging.columns]
        staging.require(*POSSIBLE if "logged_ttft_ms" in names else ())
        staging.repairs = {name: f"if(file < 0, {name}, {_REPAIRS[name]})" for name in names}
    return found


def _refuse_missing_tokens(staging: Staging, count: int, where: str) -> None:
    """Totals that are well above their parts show tokens, often of reasoning, that the load would lack."""
    missing, outputs = staging.one(
        f"SELECT sum(unexplained) FILTER (unexplained > {_SPECIAL_TOKENS}), sum(output_tokens) FROM staged "
        f"WHERE {NEW}"
    )
    if (missing or 0) > _MOST_SET_ASIDE * outputs:
        raise InputError(
            f"{count:,} requests state a total that their prompt and output do not add up to (first: "
            f"{where}), and {missing:,} tokens are in neither. If those are output, such as reasoning, add "
            "--map output_tokens=none, which takes the total less the prompt. If they have a column, add it "
            "with --map prompt_tokens=A+B. To ignore the total, add --map total_tokens=none."
        )


def impossible_counts(staging: Staging, locate: Locate) -> list[Diagnostic]:
    """Set aside the rows that no context window holds."""
    too_long = f"(prompt_tokens > {MAX_PROMPT_TOKENS} OR output_tokens > {MAX_OUTPUT_TOKENS})"
    count, first = staging.one(f"SELECT count(*), min(rowid) FROM staged WHERE {too_long} AND file >= 0")
    if not count:
        return []
    (count,) = staging.one(f"SELECT count(*) FROM staged WHERE {too_long} AND {NEW}")
    found = diagnostics.IMPOSSIBLE_COUNT(
        count=count, prompt=MAX_PROMPT_TOKENS, output=MAX_OUTPUT_TOKENS, where=locate(first)
    )
    _set_aside(
        staging, too_long, IMPOSSIBLE_COUNT, count, 0, "more tokens than any context window holds", found
    )
    return [found] if count else []


def stray_arrivals(
    staging: Staging, locate: Locate, stored_us: tuple[int, int] | None, stored: int, *, dated: bool
) -> list[Diagnostic]:
    """Set aside arrivals far outside the time of the `stored` requests and of nearly all of the new ones."""
    if not (usual := _usual_period(staging, stored_us, dated=dated)):
        return []
    low, high = usual
    far, gap = f"(t_us < {low} OR t_us > {high})", f"greatest({low} - t_us, t_us - {high})"
    count, row, time_us = staging.one(
        f"SELECT count(*), arg_max(rowid, {gap}), arg_max(t_us, {gap}) FROM staged WHERE {far} AND {NEW}"
    )
    time = _moment(time_us or 0) if dated else f"{(time_us or 0) / 1e6:,.0f} s"
    found = diagnostics.STRAYS_SET_ASIDE(count=count, where=count and locate(row), time=time)
    _set_aside(staging, far, STRAY_TIME, count, stored, "a stray time, far from the other arrivals", found)
    return [found] if count else []


def _usual_period(
    staging: Staging, stored_us: tuple[int, int] | None, *, dated: bool
) -> tuple[int, int] | None:
    """The times between which an arrival is not stray."""
    stride = staging.rows // _SAMPLE_ROWS + 1
    sample = f"SELECT t_us FROM staged WHERE rowid % {stride} = 0 AND {NEW} ORDER BY 1"
    times = staging.db.execute(sample).fetchnumpy()["t_us"]
    if dated and len(times) and times[-1] > _BEFORE_LLMS_US:  # a missing time is often written as 1970
        times = times[times > _BEFORE_LLMS_US]
    trimmed = math.ceil(len(times) * _MOST_SET_ASIDE)
    usual = [times[trimmed], times[-1 - trimmed]] if len(times) >= 5 else []
    if stored_us and (not usual or max(usual[0] - stored_us[1], stored_us[0] - usual[1]) > _YEAR_US):
        return stored_us[0] - _YEAR_US, stored_us[1] + _YEAR_US  # appends may be weeks apart, but not years
    if not usual:
        return (_BEFORE_LLMS_US, 2**62) if dated and len(times) and times[0] > _BEFORE_LLMS_US else None
    low, high = min([*usual, *(stored_us or ())]), max([*usual, *(stored_us or ())])
    reach = max(min(10 * (high - low), max(high - low, _YEAR_US)), 6 * _HOUR_US)
    first, last = low - reach, high + reach
    # The outermost hundredth is also stray beyond a silence that is longer than the rest of the log.
    silence, few = max(2 * (high - low), _HOUR_US // 4), len(times) // 100
    for index in np.flatnonzero(np.diff(times) > silence):
        if index < few and times[index] < low:
            first = max(first, min(times[index + 1], low) - silence)
        elif index >= len(times) - 1 - few and times[index + 1] > high:
            last = min(last, max(times[index], high) + silence)
    return int(first), int(last)


def _set_aside(
    staging: Staging, condition: str, reason: str, count: int, stored: int, fault: str, found: Diagnostic
) -> None:
    """Skip the `count` usable rows that meet the condition, unless the rest would understate the load."""
    if count > 1:
        (rows,) = staging.one(f"SELECT count(*) FROM staged WHERE {NEW}")
        if count > _MOST_SET_ASIDE * (rows + stored):
            raise InputError(
                f"{count:,} of {rows:,} requests have {fault} (see {found.values['where']}). That is too "
                "many to leave out, so nothing was stored. Correct them, or ingest them under another name."
            )
    if count:
        staging.run(f"UPDATE staged SET skip = '{reason}' WHERE {NEW} AND {condition}")
    if "outcome" in staging.columns:
        staging.run(
            f"UPDATE staged SET outcome = NULL WHERE file >= 0 AND outcome IS NOT NULL AND {condition}"
        )


def _moment(time_us: int) -> str:
    try:
        return (datetime.fromtimestamp(0, UTC) + timedelta(microseconds=time_us)).strftime(
            "%Y-%m-%dT%H:%M:%SZ"
        )
    except OverflowError:
        return "a time past the year 9999"
