"""Distances between two sets of requests, and whether they are more than sampling noise."""

import math
from dataclasses import dataclass

import numpy as np
import polars as pl

from tracefit.replay.workload.fit import lengths
from tracefit.replay.workload.hashes import Ints
from tracefit.replay.workload.quantiles import Floats

_GRID = np.arange(1, 40) / 40
_KS_95 = 1.358  # Kolmogorov's critical value


def ks(a: Ints, b: Ints) -> float:
    """The Kolmogorov-Smirnov distance: the largest gap between two cumulative distributions."""
    a, b = np.sort(a), np.sort(b)
    at = np.concatenate([each[np.append(each[1:] != each[:-1], True)] for each in (a, b)])
    return float(
        np.abs(np.searchsorted(a, at, "right") / len(a) - np.searchsorted(b, at, "right") / len(b)).max()
    )


def ks_2d(reference: tuple[Ints, Ints], other: tuple[Ints, Ints]) -> float:
    """The largest gap between joint cumulative distributions, on 39 × 39 quantiles of the reference."""
    across, down = (np.quantile(values, _GRID) for values in reference)
    side = len(_GRID) + 1

    def cumulative(x: Ints, y: Ints) -> Floats:
        cells = np.bincount(np.searchsorted(across, x) * side + np.searchsorted(down, y), minlength=side**2)
        shares: Floats = cells.reshape(side, side).cumsum(0).cumsum(1) / len(x)
        return shares[:-1, :-1]

    return float(np.abs(cumulative(*reference) - cumulative(*other)).max())


@dataclass(frozen=True)
class Drift:
    """How traffic moved. Changes are percentages of the earlier figure."""

    prompt_ks: float
    output_ks: float
    noise_ks: float  # two samples of these sizes from the same traffic stay under this 95% of the time
    prompt_mean_change_pct: float
    output_mean_change_pct: float
    rate_change_pct: float | None  # None without times
    moved: bool  # whether either length differs by more than the noise


def drift(before: pl.DataFrame, after: pl.DataFrame) -> Drift:
    """Compare two sets of a trace's rows, neither empty."""
    (prompts, outputs), (later_prompts, later_outputs) = lengths(before), lengths(after)
    prompt_ks, output_ks = ks(prompts, later_prompts), ks(outputs, later_outputs)
    noise = min(1.0, _KS_95 * math.sqrt(1 / before.height + 1 / after.height))
    rate, later_rate = mean_rate(before), mean_rate(after)
    return Drift(
        prompt_ks,
        output_ks,
        noise,
        float(100 * (later_prompts.mean() / prompts.mean() - 1)),
        float(100 * (later_outputs.mean() / outputs.mean() - 1)),
        100 * (later_rate / rate - 1) if rate and later_rate else None,
        max(prompt_ks, output_ks) > noise,
    )


def mean_rate(requests: pl.DataFrame) -> float | None:
    """Requests a second from the first arrival to the last, if any time passes between them."""
    times = requests["arrival_s"].drop_nulls()
    return requests.height / (times[-1] - times[0]) if len(times) and times[-1] > times[0] else None
