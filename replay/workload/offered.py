"""From a log to the load that was offered: every request, each with lengths and a time of its own."""

from dataclasses import replace

import numpy as np
import polars as pl

from tracefit.replay.core.diagnostic import as_diagnostic
from tracefit.replay.traces.diagnostics import COARSE_CLOCK
from tracefit.replay.traces.trace import (
    CANCELLED,
    FEWEST_TICKS,
    NO_USAGE,
    REJECTED,
    Trace,
    is_coarse,
    tick_us,
)
from tracefit.replay.workload import diagnostics
from tracefit.replay.workload.arrays import Ints

# What `offered` reads and changes, beyond times and lengths, in a trace that has unserved requests.
LIKENESS = ("tenant", "model", "cached_tokens", "logged_ttft_ms", "logged_e2e_ms", "outcome")
_NEIGHBOURS = 10  # on each side, among which a donor is drawn
_FEWEST_TIES = 5
_SECOND_US = 1_000_000
_PROMPT, _OUTPUT, _OUTCOME = pl.col("prompt_tokens"), pl.col("output_tokens"), pl.col("outcome")


def offered(trace: Trace, seed: int = 0) -> Trace:
    """The trace with its unserved requests among the others, and a coarse clock's arrivals spread out.

    A trace without times has no rate for unserved requests to add to, so it stays as it is.
    """
    requests, unserved = trace.requests, trace.unserved
    if not trace.timed or requests.is_empty():
        return replace(trace, unserved=None)
    rng = np.random.default_rng([seed, 2])  # not the draws of a fraction or of growth
    if unserved is not None and unserved.height:
        requests = pl.concat([requests, _with_lengths(unserved, requests, rng)])
        requests = requests.sort("arrival_s", maintain_order=True)
    warnings = tuple(each for each in trace.warnings if as_diagnostic(each).code != COARSE_CLOCK.code)
    if found := _coarse_rows(requests):
        requests = _spread(requests, *found, rng)
        warnings += (COARSE_CLOCK(tick_s=found[1] / 1e6),)
    return replace(trace, requests=requests, unserved=None, warnings=warnings)


def unserved_notes(requests: pl.DataFrame) -> list[str]:
    """What a result says of the unserved requests among these."""
    counts = dict(requests["outcome"].drop_nulls().value_counts().rows())
    rules = {
        CANCELLED: diagnostics.CANCELLED_COUNT,
        REJECTED: diagnostics.REJECTED_COUNT,
        NO_USAGE: diagnostics.NO_USAGE_COUNTS,
    }
    return [
        rule(count=counts[name], requests=requests.height) for name, rule in rules.items() if name in counts
    ]


def _with_lengths(unserved: pl.DataFrame, served: pl.DataFrame, rng: np.random.Generator) -> pl.DataFrame:
    """What a request's record lacks is taken from a request like it.

    That is one of its model and tenant, with about its prompt, else its duration, else its time. A cancelled
    request takes after other cancelled ones, where the log has their counts.
    """
    rows = unserved.with_columns(
        logged_e2e_ms=pl.when(_OUTCOME != REJECTED).then("logged_e2e_ms"),
        logged_ttft_ms=pl.when(_OUTCOME != REJECTED).then("logged_ttft_ms"),
    )
    donors = pl.concat([served, rows.filter(_PROMPT.is_not_null(), _OUTPUT.is_not_null())]).select(
        "model", "tenant", "prompt_tokens", "output_tokens", "cached_tokens", "logged_e2e_ms", "arrival_s",
        cancelled=_OUTCOME.is_not_null(),
    )  # fmt: skip
    asking = rows.with_columns(cancelled=_OUTCOME == CANCELLED)
    donor = np.full(rows.height, -1)
    for keys in (["model", "tenant", "cancelled"], ["model", "tenant"], ["model"], ["tenant"], []):
        pool = donors.with_row_index("donor").filter(~pl.col("cancelled") | ("cancelled" in keys))
        for column in ("prompt_tokens", "logged_e2e_ms", "arrival_s"):
            if len(open_rows := np.flatnonzero((donor < 0) & asking[column].is_not_null().to_numpy())):
                donor[open_rows] = _near(asking[open_rows], pool.drop_nulls(column), keys, column, rng)
    like = donors[donor]
    prompt = _PROMPT.fill_null(like["prompt_tokens"])
    cached = (prompt * (like["cached_tokens"] / like["prompt_tokens"])).cast(pl.Int32)
    return rows.with_columns(
        prompt_tokens=prompt,
        output_tokens=_OUTPUT.fill_null(like["output_tokens"]).clip(1),  # a prefill ends in a token
        cached_tokens=pl.when(_OUTPUT.is_null() | _PROMPT.is_null()).then(cached).otherwise("cached_tokens"),
        model=pl.col("model").fill_null(like["model"]),
        hash_ids=pl.when(_PROMPT.is_not_null()).then("hash_ids"),
        logged_ttft_ms=pl.when(_PROMPT.is_not_null()).then("logged_ttft_ms"),
        logged_e2e_ms=pl.when(_OUTPUT > 0).then("logged_e2e_ms"),
    )


def _near(
    rows: pl.DataFrame, pool: pl.DataFrame, keys: list[str], column: str, rng: np.random.Generator
) -> Ints:
    """A donor for each row, with its keys and about its value in `column`; -1 if none has its keys."""
    group = pl.struct(keys).hash() if keys else pl.lit(0)
    value = pl.col(column).cast(pl.Float64)
    pool = pool.select("donor", group=group, value=value).sort("group", "value", maintain_order=True)
    place = pl.col("place").cast(pl.Int64)
    places = pool.with_row_index("place").with_columns(
        low=(place - _NEIGHBOURS).clip(place.min().over("group")),
        high=(place + _NEIGHBOURS).clip(upper_bound=place.max().over("group")),
    )
    asked = rows.select(group=group, value=value, draw=pl.Series(rng.random(rows.height))).with_row_index(
        "row"
    )
    found = asked.sort("value").join_asof(
        places, on="value", by="group", strategy="nearest", check_sortedness=False
    )
    drawn = pl.col("low") + (pl.col("draw") * (pl.col("high") - pl.col("low") + 1)).cast(pl.Int64)
    chosen = found.sort("row").select(drawn).to_series()
    return pool["donor"].cast(pl.Int64).gather(chosen).fill_null(-1).to_numpy()


def _coarse_rows(requests: pl.DataFrame) -> tuple[Ints, int] | None:
    """The rows whose times come from a coarse clock, and its tick in microseconds.

    Where hardly any requests share a time, the clock has made no bursts. Bursts of one size, seconds apart
    and without dates, are a load test's own.
    """
    times_us = np.rint(requests["arrival_s"].to_numpy() * 1e6).astype(np.int64)
    ties = np.count_nonzero(np.diff(times_us) == 0)
    if ties < _FEWEST_TIES or (distinct := len(times_us) - ties) == 1:
        return None
    tick, dates_us = tick_us(times_us), requests["arrived_at"].dt.epoch("us")
    on_the_minute = tick == 60 * _SECOND_US and (dates_us % tick).max() == 0
    if (distinct >= FEWEST_TICKS or on_the_minute) and is_coarse(times_us, tick):
        sizes = np.unique(times_us, return_counts=True)[1]
        by_design = tick > _SECOND_US and sizes.min() == sizes.max() and not requests["arrived_at"].count()
        return None if by_design else (np.arange(len(times_us)), tick)
    # Some of a trace's logs may have whole seconds, and the others fractions.
    whole = np.flatnonzero((requests["arrived_at"].dt.microsecond() == 0).fill_null(False).to_numpy())
    if np.count_nonzero(np.diff(times_us[whole]) == 0) >= _FEWEST_TIES and len(whole) > 0.02 * len(times_us):
        return whole, _SECOND_US
    return None


def _spread(requests: pl.DataFrame, rows: Ints, tick_us: int, rng: np.random.Generator) -> pl.DataFrame:
    """Spread rows uniformly over their tick. Served requests keep their logged order."""
    draws = rng.integers(tick_us, size=len(rows))
    served = np.flatnonzero(requests["outcome"].is_null().to_numpy()[rows])
    draws[served] = draws[served][np.lexsort((draws[served], requests["arrival_s"].to_numpy()[rows[served]]))]
    later_us = np.zeros(requests.height, np.int64)
    later_us[rows] = draws
    return requests.with_columns(
        arrival_s=pl.col("arrival_s") + pl.Series(later_us) / 1e6,
        arrived_at=pl.col("arrived_at") + pl.Series(later_us).cast(pl.Duration("us")),
    ).sort("arrival_s", maintain_order=True)
