"""How well a profile fits a trace, how far traffic has drifted, and the nearest named distributions."""

import math
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload.arrays import Floats, Ints
from tracefit.replay.workload.fit import fit_lengths, lengths
from tracefit.replay.workload.synth import draw_lengths

_GRID = np.arange(1, 40) / 40
_KS_95 = 1.358  # Kolmogorov's critical value


def ks(a: Ints, b: Ints) -> float:
    """The Kolmogorov-Smirnov distance: the largest gap between two cumulative distributions.

    Token counts repeat, so only the distinct ones are looked up, where SciPy would look up millions.
    """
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


MIN_REQUESTS = 20  # fewer cannot be split and judged
_SPLITS, _DRAWS = 5, 50_000
_MAX_JUDGED, _MAX_NAMED = 400_000, 20_000


@dataclass(frozen=True)
class HeldOut:
    """KS distances to a random half of the trace: from a fit of the other half, and from that half itself."""

    error: float
    floor: float


@dataclass(frozen=True)
class Named:
    """The textbook distribution with the smallest KS distance, fitted by maximum likelihood."""

    name: str
    parameters: dict[str, float]
    ks: float

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{key}={value:.4g}' for key, value in self.parameters.items())})"


@dataclass(frozen=True)
class Quality:
    """How good a fit is. `held_out` has prompt, output and joint; `named` has prompt, output and gap_s."""

    held_out: dict[str, HeldOut]
    halves: Drift | None  # from the first half of the requests to the second
    named: dict[str, Named]


def judge(trace: Trace) -> Quality:
    """The quality of a fit to this trace. All parts are empty with fewer than `MIN_REQUESTS`."""
    requests = trace.requests
    if requests.height < MIN_REQUESTS:
        return Quality({}, None, {})
    half = requests.height // 2
    halves = drift(requests.head(half), requests.tail(-half))
    prompts, outputs = lengths(requests)
    series: dict[str, NDArray[Any]] = {"prompt": prompts, "output": outputs}
    if trace.timed:
        gaps = np.diff(requests["arrival_s"].to_numpy())
        if (gaps > 0).mean() > 0.9:  # otherwise the gaps describe the clock
            series["gap_s"] = gaps[gaps > 0]
    return Quality(
        _held_out(prompts, outputs),
        halves,
        {key: best for key, values in series.items() if (best := best_named(values))},
    )


def _held_out(prompts: Ints, outputs: Ints) -> dict[str, HeldOut]:
    rng = np.random.default_rng(0)
    scores = []
    for _ in range(_SPLITS):
        rows = rng.choice(len(prompts), min(len(prompts), _MAX_JUDGED), replace=False)
        train, test = ((prompts[half], outputs[half]) for half in map(np.sort, np.array_split(rows, 2)))
        draws = max(_DRAWS, len(rows))
        drawn = draw_lengths(fit_lengths(*train), (np.arange(draws) + 0.5) / draws, rng)[:2]
        scores.append([[ks(test[0], x[0]), ks(test[1], x[1]), ks_2d(test, x)] for x in (drawn, train)])
    errors, floors = np.mean(scores, axis=0).tolist()
    return dict(zip(("prompt", "output", "joint"), map(HeldOut, errors, floors), strict=True))


def best_named(values: NDArray[Any]) -> Named | None:
    """The textbook distribution that fits these values best, or None if they are all the same."""
    from scipy import stats  # it takes most of a second, and only `fit` needs it

    sample = np.random.default_rng(0).choice(values, min(len(values), _MAX_NAMED), replace=False)
    if np.ptp(sample) <= 1e-6 * sample.mean():
        return None
    with warnings.catch_warnings(action="ignore"):  # a poor candidate may overflow, and then loses
        mean, sd = stats.norm.fit(sample)
        sigma, _, median = stats.lognorm.fit(sample, floc=0)
        fits = [
            ("exponential", {"mean": mean}, stats.expon(scale=mean).cdf),
            ("normal", {"mean": mean, "sd": sd}, stats.norm(mean, sd).cdf),
            ("lognormal", {"mu": np.log(median), "sigma": sigma}, stats.lognorm(sigma, scale=median).cdf),
        ]
        for name, family in (("gamma", stats.gamma), ("weibull", stats.weibull_min)):
            with suppress(ValueError, stats.FitError):
                shape, _, scale = family.fit(sample, floc=0)
                fits.append((name, {"shape": shape, "scale": scale}, family(shape, scale=scale).cdf))
        distances = [float(stats.ks_1samp(sample, cdf, method="asymp").statistic) for _, _, cdf in fits]
    name, parameters, _ = fits[best := int(np.nanargmin(distances))]
    return Named(name, {key: float(value) for key, value in parameters.items()}, distances[best])
