"""The staged requests against physics, and against the clock that timed them."""

import math
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tracefit.replay.core.diagnostic import Diagnostic
from tracefit.replay.core.errors import InputError
from tracefit.replay.traces import diagnostics
from tracefit.replay.traces.formats.mapping import map_line
from tracefit.replay.traces.staging import IMPOSSIBLE_COUNT, NEW, STRAY_TIME, Staging
from tracefit.replay.traces.trace import CLOCK_SAMPLE_ROWS, tick_us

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


def impossible_values(staging: Staging, locate: Locate) -> list[Diagnostic]:
    """Warn of latencies and counts that no model can have produced, and take the latencies out."""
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
    """Refuse totals well above their parts: the load would lack those tokens, often of reasoning."""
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


# Whether a time beside a duration is the request's arrival or the reply's end

Floats = NDArray[np.float64]
Verdict = Literal["start", "end", "unclear"]

_FEWEST_REQUESTS, _EDGE_REQUESTS, _SHUFFLES = 50, 20, 12
_STANDARD_ERRORS = 6  # by which a reading must stand out from chance
_CHANGES_LOAD, _DECIDES = 1.2, 1.5  # ratios between the two readings' burstiness
_INDEPENDENT = 0.8  # the mixing from which waits hardly depend on the time
_READINGS: tuple[Verdict, Verdict] = ("start", "end")


def settle_start_or_end(staging: Staging, files: list[int], column: str, warnings: list[str]) -> str:
    """Move the times of these files back by their durations if they are ends. Returns a note on it.

    `jitter_us` keeps the shift, so that a row is still known by its logged time when it comes again.
    """
    chosen = f"file IN ({', '.join(map(str, files))})"
    session = "session" if "session" in staging.columns else "NULL::VARCHAR"
    ttft = "logged_ttft_ms" if "logged_ttft_ms" in staging.columns else "NULL::DOUBLE"
    sample = staging.db.sql(
        f"SELECT file, t_us, logged_e2e_ms / 1e3 AS duration_s, {ttft} / 1e3 AS ttft_s, output_tokens, "
        f"{session} AS session FROM staged WHERE {chosen} AND {NEW} AND logged_e2e_ms < 1e9 "
        f"LIMIT {CLOCK_SAMPLE_ROWS}"
    ).pl()
    sample = sample.unique(["t_us", "duration_s", "output_tokens"], keep="first", maintain_order=True)
    verdict = "end" if diagnostics.TIMES_ARE_ENDS.among(warnings) else _start_or_end(sample)
    as_start, as_end = map_line({"arrival": column}), map_line({"end": column})
    if verdict == "unclear":
        raise InputError(
            f"{column} may be the time at which a request arrived or at which its reply ended. The two "
            f"give different bursts, and the log does not show which is meant. Add {as_start} or {as_end}."
        )
    if verdict == "start":
        return f"{column} is taken as the arrival. If it marks the reply's end, add {as_end}."
    staging.require("jitter_us")
    shift = "-round(logged_e2e_ms * 1e3)::BIGINT"
    staging.run(
        f"UPDATE staged SET t_us = t_us + {shift}, jitter_us = {shift} WHERE {chosen} AND logged_e2e_ms < 1e9"
    )
    warnings.append(diagnostics.TIMES_ARE_ENDS(column=column, flag=as_start))
    return f"{column} is taken as the end of the reply."


def _start_or_end(sample: pl.DataFrame) -> Verdict:
    if sample.height < _FEWEST_REQUESTS:
        return "start"
    times_us = sample["t_us"].to_numpy()
    tick_s = tick_us(times_us) / 1e6
    sample = sample.with_columns(time_s=(times_us - times_us.min()) / 1e6)
    evidence = {_by_order(sample, tick_s), _by_turns(sample, tick_s)} - {None}
    if len(evidence) == 1:
        return "end" if "end" in evidence else "start"
    return _by_shape(sample, tick_s)


def _by_order(sample: pl.DataFrame, tick_s: float) -> Verdict | None:
    """Judge by file order: rows that are not sorted by time may be sorted by the request's other end."""

    def share_out_of_order(time: pl.Expr) -> float:
        return float(sample.select((time.diff().over("file") < -max(tick_s, 0.01)).mean()).item() or 0)

    time, duration = pl.col("time_s"), pl.col("duration_s")
    if (disorder := share_out_of_order(time)) < 0.1:
        return None
    if share_out_of_order(time + duration) < disorder / 20:
        return "start"
    return "end" if share_out_of_order(time - duration) < disorder / 20 else None


def _by_turns(sample: pl.DataFrame, tick_s: float) -> Verdict | None:
    """Judge by sessions: a turn does not start until the previous reply has ended."""
    gap, duration = pl.col("time_s").diff().over("session") + tick_s, pl.col("duration_s")
    overlaps = sample.drop_nulls("session").sort("time_s")
    as_starts, as_ends = overlaps.select(
        starts=(gap < duration.shift().over("session")).sum(), ends=(gap < duration).sum()
    ).row(0)
    if max(as_starts, as_ends) < 10 or 20 * min(as_starts, as_ends) > max(as_starts, as_ends):
        return None
    return "start" if as_starts < as_ends else "end"


def _by_shape(sample: pl.DataFrame, tick_s: float) -> Verdict:
    """The right reading is the simpler account. Each pair of figures is of the logged and the moved times.

    Bursts alone do not decide: a queue makes durations depend on the time, and moving by those makes bursts.
    """
    rng = np.random.default_rng(0)
    durations, outputs = sample["duration_s"].to_numpy(), sample["output_tokens"].to_numpy()
    times = sample["time_s"].to_numpy() + tick_s * rng.random(sample.height)
    waits = durations - outputs * np.quantile(durations / outputs, 0.1)
    if sample["ttft_s"].count() > 0.9 * sample.height:
        waits = sample["ttft_s"].fill_null(strategy="mean").to_numpy()
    lengths_mixed, waits_mixed = (
        np.array([_mixing(values, moments, rng) for moments in (times, times - durations)])
        for values in (outputs, waits)
    )
    gains, chance = _burst_gains(times, durations, tick_s, rng), 3 / np.sqrt(sample.height)
    # Replies end in the order of their lengths, but requests do not arrive in it.
    mixed = lengths_mixed.argmax()
    needed = chance / 2 if gains[mixed] >= _DECIDES else 0.05 + chance
    if lengths_mixed[mixed] > 0.95 - chance / 4 and np.ptp(lengths_mixed) > max(0.05, needed):
        return _READINGS[mixed]
    # Requests that arrive together wait about as long.
    if waits_mixed.max() < _INDEPENDENT:
        if (closer_as_ends := waits_mixed[0] - waits_mixed[1]) > chance / 2:
            return "end"
        if closer_as_ends < -chance / 6:
            return "start"
        if gains.max() >= _DECIDES:
            return "unclear"
    if gains[1] < _CHANGES_LOAD:
        return "end" if _fades_in_and_out(times, durations) else "start"
    only_moved = gains[1] >= _DECIDES and gains[0] < _CHANGES_LOAD
    return "end" if only_moved and waits_mixed[1] >= _INDEPENDENT else "unclear"


def _mixing(values: Floats, moments: Floats, rng: np.random.Generator) -> float:
    """How unlike the values of neighbours in time are: 1 if they are independent, and 0 if sorted."""
    ranks = np.lexsort((rng.random(len(values)), values)).argsort() / len(values)
    return float(3 * np.abs(np.diff(ranks[moments.argsort()])).mean())


def _burst_gains(times: Floats, durations: Floats, tick_s: float, rng: np.random.Generator) -> Floats:
    """How many times the other reading's pattern each one has, where shuffled durations do not give it.

    Durations blur arrivals towards a Poisson process, and only each request's own undoes the blur.
    """
    low, high = np.quantile(durations, [0.1, 0.9])
    gains = np.ones(2)
    for width_s in (width for width in (high - low) / np.array([2, 4, 16]) if width >= max(tick_s, 0.05)):
        patterns = np.array([_pattern(times, width_s), _pattern(times - durations, width_s)])
        shuffled = [_pattern(times - rng.permutation(durations), width_s) for _ in range(_SHUFFLES)]
        chance = np.mean(shuffled) + _STANDARD_ERRORS * max(float(np.std(shuffled)), 0.01)
        gains = np.maximum(gains, np.where(patterns > chance, np.exp(patterns - patterns[::-1]), 1))
    return gains


def _fades_in_and_out(times: Floats, durations: Floats) -> bool:
    """Whether the times begin and stop gradually, as the ends of steady traffic do."""

    def edges(moments: Floats) -> Floats:
        ordered = np.sort(moments)
        return np.array([ordered[_EDGE_REQUESTS] - ordered[0], ordered[-1] - ordered[-1 - _EDGE_REQUESTS]])

    shrinks = float(np.ptp(times - durations) / max(np.ptp(times), 1e-6))
    if len(times) < 10 * _EDGE_REQUESTS or shrinks > 0.97:
        return False
    return bool((2 * edges(times - durations) < shrinks * edges(times)).all())


def _pattern(times: Floats, width_s: float) -> float:
    """How much burstier or more even than Poisson's the counts in windows are: |log Allan factor|."""
    windows, counts = np.unique(times // width_s, return_counts=True)
    neighbours = (counts[:-1] * counts[1:])[np.diff(windows) == 1].sum()
    return float(abs(np.log(max(((counts**2).sum() - neighbours) / len(times), 1e-3))))


def jitter_sql(tick: int, seed: int) -> str:
    """Move the new rows of each tick to sorted uniform times within it, so that their order holds."""

    def spacing(key: str) -> str:
        return f"-ln((hash({seed}::BIGINT, t_us, {key}) % 1000000007 + 1) / 1000000008)"

    return f"""
        UPDATE staged SET t_us = t_us + shift, jitter_us = shift FROM (
            SELECT position, floor({tick} * sum(gap) OVER (PARTITION BY t_us ORDER BY position)
                / (sum(gap) OVER (PARTITION BY t_us) + {spacing("-1")}))::BIGINT AS shift
            FROM (
                SELECT rowid AS position, t_us,
                    {spacing("row_number() OVER (PARTITION BY t_us ORDER BY rowid)")} AS gap
                FROM staged WHERE skip IS NULL AND file >= 0
            )
        ) WHERE staged.rowid = position"""
