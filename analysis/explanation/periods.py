"""The periods that missed the SLO.

Each request adds to a score: the log of how much likelier its verdict is in trouble than at the SLO's own
rate of misses. A period is a stretch of one class's requests whose score passes a threshold, so it needs
no fixed interval, and a few scattered misses make none.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tracefit.analysis.explanation.outcomes import ARRIVAL, attained
from tracefit.analysis.metrics.slo import Slo

_FEWEST_ALLOWED, _TROUBLE = 0.005, 0.3  # rates of misses; in trouble, that share of the rest misses too
_THRESHOLD = 20  # about 11 misses in a row at 95%. It is high because misses come together.
_JOINED_WITHIN_S = 15


class Period(NamedTuple):
    """From the first to the last arrival that missed."""

    start_s: float
    end_s: float

    @property
    def arrivals(self) -> pl.Expr:
        return ARRIVAL.is_between(self.start_s, self.end_s)


def find_periods(outcomes: pl.DataFrame, slo: Slo) -> list[Period]:
    """The periods that miss the SLO, in order. A class that is short of its target has at least one."""
    found, short = [], attained(outcomes, slo).short
    for number, each in enumerate(slo.resolved):
        rows = outcomes.filter(slo_class=number)
        times, misses = rows["arrival_s"].to_numpy(), np.flatnonzero(rows["missed"].to_numpy())
        stretches = list(_stretches(misses, max(1 - (each.attainment or 1), _FEWEST_ALLOWED)))
        if not stretches and each.name in short:
            stretches = [(misses[0], misses[-1])]
        found += [Period(float(times[first]), float(times[last])) for first, last in stretches]
    joined: list[Period] = []
    for period in sorted(found):
        if joined and period.start_s - joined[-1].end_s <= _JOINED_WITHIN_S:
            period = Period(joined[-1].start_s, max(joined.pop().end_s, period.end_s))
        joined.append(period)
    return joined


def _stretches(misses: NDArray[np.int64], allowed: float) -> Iterator[tuple[int, int]]:
    """The first and the last miss of each. A stretch ends at its peak, once it has lost the threshold."""
    gain, loss = math.log(1 + _TROUBLE * (1 - allowed) / allowed), -math.log(1 - _TROUBLE)
    score = peak = 0.0
    first = last = before = 0
    for miss in misses.tolist():
        score -= loss * (miss - before - 1)
        if score <= max(0, peak - _THRESHOLD):
            if peak >= _THRESHOLD:
                yield first, last
            score = peak = 0
        first = first if peak else miss
        score, before = score + gain, miss
        if score > peak:
            peak, last = score, miss
    if peak >= _THRESHOLD:
        yield first, last
