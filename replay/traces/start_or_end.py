"""Whether a time such as `timestamp`, beside a duration, marks the request's arrival or the reply's end."""

from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tracefit.replay.errors import InputError
from tracefit.replay.traces import clock, diagnostics
from tracefit.replay.traces.formats.mapping import map_line
from tracefit.replay.traces.staging import NEW, Staging

Floats = NDArray[np.float64]
Verdict = Literal["start", "end", "unclear"]

_FEWEST_REQUESTS, _EDGE_REQUESTS, _SHUFFLES = 50, 20, 12
_STANDARD_ERRORS = 6  # by which a reading must stand out from chance
_CHANGES_LOAD, _DECIDES = 1.2, 1.5  # ratios between the two readings' burstiness


def settle(staging: Staging, files: list[int], column: str, warnings: list[str]) -> str:
    """Move the times of these files back by their durations if they are ends. Returns a note on it.

    `jitter_us` keeps the shift, so that a row is still known by its logged time when it comes again.
    """
    chosen = f"file IN ({', '.join(map(str, files))})"
    session = "session" if "session" in staging.columns else "NULL::VARCHAR"
    sample = staging.db.sql(
        f"SELECT file, t_us, logged_e2e_ms / 1e3 AS duration_s, {session} AS session FROM staged "
        f"WHERE {chosen} AND {NEW} AND logged_e2e_ms < 1e9 LIMIT {clock.SAMPLE_ROWS}"
    ).pl()
    verdict = "end" if diagnostics.TIMES_ARE_ENDS.among(warnings) else _judge(sample)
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


def _judge(sample: pl.DataFrame) -> Verdict:
    if sample.height < _FEWEST_REQUESTS:
        return "start"
    times_us = sample["t_us"].to_numpy()
    tick_s = clock.tick_us(times_us) / 1e6
    times, durations = (times_us - times_us.min()) / 1e6, sample["duration_s"].to_numpy()
    sample = sample.with_columns(time_s=times)
    evidence = {_by_order(sample, tick_s), _by_turns(sample, tick_s)} - {None}
    if len(evidence) == 1:
        return "end" if "end" in evidence else "start"
    return _by_bursts(times, durations, tick_s)


def _by_order(sample: pl.DataFrame, tick_s: float) -> Verdict | None:
    """A file that is not in the order of its times may be in that of the other end of each request."""

    def share_out_of_order(time: pl.Expr) -> float:
        return float(sample.select((time.diff().over("file") < -max(tick_s, 0.01)).mean()).item() or 0)

    time, duration = pl.col("time_s"), pl.col("duration_s")
    if (disorder := share_out_of_order(time)) < 0.1:
        return None
    if share_out_of_order(time + duration) < disorder / 20:
        return "start"
    return "end" if share_out_of_order(time - duration) < disorder / 20 else None


def _by_turns(sample: pl.DataFrame, tick_s: float) -> Verdict | None:
    """A session's next turn does not start until the previous reply has ended."""
    gap, duration = pl.col("time_s").diff().over("session") + tick_s, pl.col("duration_s")
    overlaps = sample.drop_nulls("session").sort("time_s")
    as_starts, as_ends = overlaps.select(
        starts=(gap < duration.shift().over("session")).sum(), ends=(gap < duration).sum()
    ).row(0)
    if max(as_starts, as_ends) < 10 or 20 * min(as_starts, as_ends) > max(as_starts, as_ends):
        return None
    return "start" if as_starts < as_ends else "end"


def _by_bursts(times: Floats, durations: Floats, tick_s: float) -> Verdict:
    """Durations blur arrivals towards a Poisson process, and only each request's own undoes the blur.

    So the times are ends if subtracting the durations gives a pattern that neither the times themselves
    have, nor the times less shuffled durations. If no reading has a pattern, both give the same load.
    """
    rng = np.random.default_rng(0)
    times = times + tick_s * rng.random(len(times))
    low, high = np.quantile(durations, [0.1, 0.9])
    for_ends, for_starts = [1.0], [1.0]
    for width_s in (width for width in (high - low) / np.array([2, 4, 16]) if width >= max(tick_s, 0.05)):
        logged, moved = _pattern(times, width_s), _pattern(times - durations, width_s)
        shuffled = [_pattern(times - rng.permutation(durations), width_s) for _ in range(_SHUFFLES)]
        chance = np.mean(shuffled) + _STANDARD_ERRORS * max(float(np.std(shuffled)), 0.01)
        for_ends += [np.exp(moved - logged)] if moved > chance else []
        for_starts += [np.exp(logged - moved)] if logged > chance else []
    if max(for_ends) < _CHANGES_LOAD:
        return "end" if _fades_in_and_out(times, durations) else "start"
    return "end" if max(for_ends) >= _DECIDES and max(for_starts) < _CHANGES_LOAD else "unclear"


def _fades_in_and_out(times: Floats, durations: Floats) -> bool:
    """Replies to a short stretch of steady traffic begin and stop gradually, and over a longer time."""

    def edges(moments: Floats) -> Floats:
        ordered = np.sort(moments)
        return np.array([ordered[_EDGE_REQUESTS] - ordered[0], ordered[-1] - ordered[-1 - _EDGE_REQUESTS]])

    shrinks = np.ptp(times - durations) / np.ptp(times)
    return bool(shrinks < 0.97 and (2 * edges(times - durations) < shrinks * edges(times)).all())


def _pattern(times: Floats, width_s: float) -> float:
    """How much burstier or more even than Poisson's the counts in windows are: |log Allan factor|."""
    windows, counts = np.unique(times // width_s, return_counts=True)
    neighbours = (counts[:-1] * counts[1:])[np.diff(windows) == 1].sum()
    return float(abs(np.log(max(((counts**2).sum() - neighbours) / len(times), 1e-3))))
