"""Arrival times from a profile's recorded counts, for any duration and rate."""

import numpy as np

from tracefit.replay.workload.profile import Arrivals
from tracefit.replay.workload.quantiles import Floats
from tracefit.replay.workload.shapes import check_size

_SHIFT_S, _SHIFT_GAPS = 60, 30  # a copy moves by up to a minute, or 30 mean gaps if that is longer


def draw_arrivals(arrivals: Arrivals, count: int, duration_s: float, rng: np.random.Generator) -> Floats:
    """`count` ascending times within `duration_s`.

    Less traffic is a random share of the recorded. More is further copies of it, each moved a little in
    time: more users follow the same slow curve, but do not burst in the very same second.
    """
    recorded = _recorded(arrivals, duration_s, count, rng)
    copies, rest = divmod(count, len(recorded))
    picks = np.concatenate(
        [np.tile(np.arange(len(recorded)), copies), rng.choice(len(recorded), rest, replace=False)]
    )
    copy = np.arange(count) // len(recorded)
    reach_s = max(_SHIFT_S, _SHIFT_GAPS / arrivals.rate)
    shifts = np.concatenate([[0], rng.uniform(-reach_s, reach_s, copies)])
    return np.sort((recorded[picks] + shifts[copy]) % duration_s)


def _recorded(arrivals: Arrivals, duration_s: float, wanted: int, rng: np.random.Generator) -> Floats:
    """The recorded traffic, repeated to fill the duration; of a shorter one, the stretch nearest the mean
    rate.
    """
    starts_s = np.cumsum(arrivals.steps) * arrivals.window_s
    counts = np.array(arrivals.counts)
    if duration_s < arrivals.span_s:
        total = np.concatenate([[0], np.cumsum(counts)])
        ends = np.searchsorted(starts_s, starts_s + duration_s)
        miss = np.abs(total[ends] - total[:-1] - arrivals.rate * duration_s)
        first = int(np.where(starts_s + duration_s <= arrivals.span_s + starts_s[0], miss, np.inf).argmin())
        last = max(first + 1, ends[first])
        starts_s, counts = starts_s[first:last] - starts_s[first], counts[first:last]
    cycles = int(np.ceil(duration_s / arrivals.span_s))
    if cycles * int(counts.sum()) > max(
        4 * wanted, 1_000_000
    ):  # thin first, so that memory follows the result
        check_size(cycles)
        share = max(2 * wanted, 500_000) / (cycles * int(counts.sum()))
        counts = rng.multinomial(max(1, round(share * counts.sum())), counts / counts.sum())
    times = (np.repeat(starts_s, counts) + arrivals.span_s * np.arange(cycles)[:, None]).ravel()
    if not arrivals.on_ticks:
        times += rng.random(len(times)) * min(arrivals.window_s, duration_s)
    within: Floats = times[times < duration_s]
    return within if len(within) else times % duration_s
