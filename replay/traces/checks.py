"""The staged requests against physics, and against the clock that timed them."""

import math
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial

from tracefit.replay.diagnostic import Diagnostic
from tracefit.replay.traces import diagnostics
from tracefit.replay.traces.staging import NEW, Staging

Locate = Callable[[int], str]  # from a staged row to its file and line

MIN_TTFT_MS = 2
MAX_TOKENS_A_SECOND = 1500  # in one stream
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
_OPTIONAL = {*_REPAIRS, "total_differs"}
_CHECKS: dict[str, Callable[..., Diagnostic]] = {
    "total_differs": diagnostics.TOTAL_DIFFERS,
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
    if any(result[2::2]):
        names = [name for name in _REPAIRS if name in staging.columns]
        staging.require(*POSSIBLE if "logged_ttft_ms" in names else ())
        staging.repairs = {name: f"if(file < 0, {name}, {_REPAIRS[name]})" for name in names}
    return found


def stray_arrivals(
    staging: Staging, locate: Locate, stored_us: tuple[int, int] | None, *, dated: bool
) -> list[Diagnostic]:
    """Arrivals far outside the time of the stored trace and of nine tenths of the new requests."""
    stride = staging.rows // _SAMPLE_ROWS + 1
    sample = f"SELECT t_us FROM staged WHERE rowid % {stride} = 0 AND {NEW} ORDER BY 1"
    times = staging.db.execute(sample).fetchnumpy()["t_us"].tolist()
    trimmed = math.ceil(len(times) / 20)
    usual = [times[trimmed], times[-1 - trimmed]] if len(times) >= 5 else []
    least = 6 * _HOUR_US
    if stored_us:  # appends may be weeks apart, but not years
        if not usual or max(usual[0] - stored_us[1], stored_us[0] - usual[1]) > _YEAR_US:
            usual, least = [], _YEAR_US
        usual += stored_us
    if not usual:
        return []
    low, high = min(usual), max(usual)
    reach = max(min(10 * (high - low), max(high - low, _YEAR_US)), least)
    far, gap = f"(t_us < {low - reach} OR t_us > {high + reach})", f"greatest({low} - t_us, t_us - {high})"
    count, gap_us, row, time_us, earliest, latest = staging.one(
        f"SELECT count(*), max({gap}), arg_max(rowid, {gap}), arg_max(t_us, {gap}), min(t_us), max(t_us) "
        f"FROM staged WHERE {far} AND {NEW}"
    )
    if not count:
        return []
    time, flags = f"{time_us / 1e6:,.0f} s", ["--window"]
    if dated:
        first, last = staging.one(
            f"SELECT least(min(t_us), {low}), greatest(max(t_us), {high}) FROM staged "
            f"WHERE {NEW} AND NOT {far}"
        )
        time, flags = _moment(time_us), [f"--since {_moment(first)}"] * (earliest < low)
        flags += [f"--until {_moment(last + 1_000_000)}"] * (latest > high)
    size, unit = (_YEAR_US, "years") if gap_us >= _YEAR_US else (24 * _HOUR_US, "days")
    return [
        diagnostics.STRAY_ARRIVAL(
            count=count,
            gap=f"{gap_us / size:.1f} {unit}",
            where=locate(row),
            time=time,
            flags=" ".join(flags),
        )
    ]


def _moment(time_us: int) -> str:
    try:
        return (datetime.fromtimestamp(0, UTC) + timedelta(microseconds=time_us)).strftime(
            "%Y-%m-%dT%H:%M:%SZ"
        )
    except OverflowError:
        return "a time past the year 9999"
