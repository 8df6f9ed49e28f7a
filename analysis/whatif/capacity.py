"""Capacity at an SLO: the highest speed-up of a workload that still keeps the attainment."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import polars as pl

from tracefit.analysis.metrics.slo import Slo
from tracefit.analysis.metrics.summary import Summary
from tracefit.replay.core.errors import InputError
from tracefit.replay.workload.workload import Workload

_LEAD_IN_SHARE = 0.1
_FEWEST_REQUESTS = 20
# If the server needs this many times the arrivals' span to finish, the probe was a burst and not a load.
_LONGEST_DURATION = 2.0


@dataclass(frozen=True)
class Capacity:
    """The true capacity lies between `speed` and `failed_speed`."""

    speed: float | None  # None if even the slowest probe missed the SLO
    failed_speed: float | None
    offered_s: float | None  # the time over which the requests arrived at `speed`
    note: str | None = None


def with_lead_in(workload: Workload) -> Workload:
    """A workload fit for the search. Without a lead-in of its own, its first tenth becomes one."""
    requests = workload.requests
    if (
        requests["arrival_s"].null_count()
        or requests.height < _FEWEST_REQUESTS
        or requests["arrival_s"].n_unique() < 3
    ):
        raise InputError(
            f"A capacity search needs at least {_FEWEST_REQUESTS} requests whose arrivals are spread "
            "over time. "
            "Choose a longer window, or give shapes a rate."
        )
    if requests["lead_in"].any():
        return workload
    start_s = requests["arrival_s"][int(requests.height * _LEAD_IN_SHARE)]
    lead_in = pl.col("arrival_s") < start_s
    return replace(
        workload, requests=requests.with_columns(lead_in=lead_in, arrival_s=pl.col("arrival_s") - start_s)
    )


def find_capacity(
    probe: Callable[[float], Summary],
    slo: Slo,
    *,
    start: float = 1.0,
    first_step: float = 2.0,
    tolerance: float = 0.05,
    slowest: float = 0.125,
) -> Capacity:
    """Step away from `start` until the SLO's edge is passed, then halve the bracket down to `tolerance`.

    `probe` runs the workload at a speed-up and gives its figures, judged by `slo`; live or simulated.
    """
    best: tuple[float, Summary] | None = None
    failed: tuple[float, Summary] | None = None
    speed, step = start, first_step
    while True:
        summary = probe(speed)
        if summary.meets(slo) and _is_sustained(summary):
            best = speed, summary
        else:
            failed = speed, summary
        if best and failed:
            if failed[0] / best[0] <= 1 + tolerance:
                break
            speed = math.sqrt(best[0] * failed[0])
        elif best:
            speed *= step  # ends, because a fast enough replay is not sustained
        elif speed > slowest:
            speed = max(speed / step, slowest)
        else:
            remedy = "Use a longer window" if summary.meets(slo) else "Loosen it, or replay a --fraction"
            return Capacity(
                None, speed, None, f"The SLO is not shown to hold even at speed {speed:g}. {remedy}."
            )
        step = min(step * step, 2.0)
    note = None
    if failed[1].meets(slo):
        note = (
            f"Above speed {best[0]:.3g} the last requests take longer to finish than the window lasts, so "
            "the search could not go on and the true capacity is higher. Use a longer window."
        )
    # n arrivals have n − 1 gaps between them, and take n gaps when the traffic goes on.
    count = best[1].requests
    return Capacity(best[0], failed[0], (best[1].span_s or 0) * count / (count - 1), note)


def _is_sustained(summary: Summary) -> bool:
    return bool(summary.span_s and (summary.duration_s or 0) <= _LONGEST_DURATION * summary.span_s)
