"""Whether a time such as `timestamp`, beside a duration, marks the request's arrival or the reply's end."""

from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tracefit.replay.core.errors import InputError
from tracefit.replay.traces import diagnostics
from tracefit.replay.traces.formats.mapping import map_line
from tracefit.replay.traces.staging import NEW, Staging
from tracefit.replay.traces.trace import CLOCK_SAMPLE_ROWS, tick_us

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
    """Replies to a short stretch of steady traffic begin and stop gradually, and over a longer time."""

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
