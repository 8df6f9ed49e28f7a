"""Robust least squares on the logs of the coefficients, with a simulation behind every error.

Both the errors and the distance from the prior have Cauchy tails. So a few bad measurements do not drag the
fit, a coefficient that the data does not pin stays put, and one that the data contradicts can go far.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from tracefit.analysis.calibration.cases import Case, Floats
from tracefit.replay.simulator.calibration import Coefficients

_NAMES = tuple(Coefficients.model_fields)
_PROBE = 0.05  # wide enough to step over the jumps that whole steps and blocks make
_MOST_ROUNDS = 25
_FAR = 0.3  # in logs, between the measured latencies and the prior's
# Ways to be slower, as the power of that gap by which each coefficient moves.
_EXPLANATIONS = (
    {"bandwidth_efficiency": -1.0, "flops_efficiency": -1.0, "layer_us": 1.0, "sequence_us": 1.0},
    {"layer_us": 1.7, "flops_efficiency": -1.2},
    {"layer_us": 1.7, "token_factor": 1.7},
)
_REACH = 3000  # no coefficient goes further than this factor from its prior


@dataclass(frozen=True)
class Problem:
    """What is fitted. `weights` has one for each observation of `cases`, in order."""

    cases: Sequence[Case]
    weights: Floats
    prior: Coefficients
    noise: float  # the relative error that a good fit still has
    ttft_noise: float  # TTFT has this many times as much
    spreads: Mapping[
        str, float
    ]  # how far, in logs, each may be from the prior; those left out keep its value

    @property
    def spread(self) -> Floats:
        return np.array([self.spreads.get(name, 1.0) for name in _NAMES])

    def coefficients(self, shift: Floats) -> Coefficients:
        """The prior, moved by the logs in `shift`, within what a calibration file allows."""
        values = {}
        for name, factor in zip(_NAMES, np.exp(shift), strict=True):
            rules = Coefficients.model_fields[name].metadata
            low = max(getattr(rule, "ge", 0) for rule in rules)
            high = min(getattr(rule, "le", np.inf) for rule in rules)
            values[name] = float(f"{np.clip(getattr(self.prior, name) * factor, low, high):.4g}")
        return Coefficients(**values)

    def errors(self, shift: Floats) -> Floats:
        coefficients = self.coefficients(shift)
        return np.concatenate([case.errors(coefficients) for case in self.cases])

    @cached_property
    def _noise_factors(self) -> Floats:
        return np.where(self.column("metric") == "ttft", self.ttft_noise, 1.0)

    def residuals(self, shift: Floats, errors: Floats, weights: Floats, noise: float) -> Floats:
        both = np.concatenate([errors / (noise * self._noise_factors), shift / self.spread])
        cauchy = np.sign(both) * np.sqrt(np.log1p(both**2))
        return np.asarray(cauchy * np.sqrt(np.concatenate([weights, np.ones(len(shift))])))

    def loss(self, shift: Floats, errors: Floats, weights: Floats, noise: float) -> float:
        return float(np.square(self.residuals(shift, errors, weights, noise)).sum())

    def column(self, field: str) -> NDArray[np.str_]:
        """The metric or the fold of each observation."""
        return np.array([getattr(each, field) for case in self.cases for each in case.observed])


@dataclass(frozen=True)
class Fit:
    """The problem near one point, where the errors are taken to be linear in the logs of the coefficients."""

    problem: Problem
    shift: Floats
    errors: Floats
    slopes: Floats

    @classmethod
    def at(cls, problem: Problem, shift: Floats, errors: Floats) -> "Fit":
        slopes = np.zeros((len(errors), len(_NAMES)))
        for i, probe in enumerate(_PROBE * np.eye(len(_NAMES))):
            if _NAMES[i] in problem.spreads:
                slopes[:, i] = (problem.errors(shift + probe) - errors) / _PROBE
        return cls(problem, shift, errors, slopes)

    @property
    def coefficients(self) -> Coefficients:
        return self.problem.coefficients(self.shift)

    def without(self, *folds: str) -> Coefficients:
        """The fit to the other folds alone."""
        weights = self.problem.weights * ~np.isin(self.problem.column("fold"), folds)
        return self.problem.coefficients(self.best_within(1.0, weights, self.problem.noise))

    def held_out_errors(self, fold: str, *also_without: str) -> Floats:
        """The simulated errors of one fold's observations, under coefficients that were fitted without it."""
        coefficients = self.without(fold, *also_without)
        errors = []
        for case in self.problem.cases:
            if any(chosen := [each.fold == fold for each in case.observed]):
                errors.append(case.errors(coefficients)[chosen])
        return np.concatenate(errors)

    def best_within(self, radius: float, weights: Floats, noise: float) -> Floats:
        """The best shift that is no further than `radius` from this one."""

        def residuals(shift: Floats) -> Floats:
            errors = self.errors + self.slopes @ (shift - self.shift)
            return self.problem.residuals(shift, errors, weights, noise)

        limit = np.log(_REACH)
        bounds = np.maximum(self.shift - radius, -limit), np.minimum(self.shift + radius, limit)
        return np.asarray(least_squares(residuals, self.shift, bounds=bounds).x)


def solve_from_several_starts(problem: Problem) -> Fit:
    """Far from the prior a slope can hide: arithmetic costs nothing while reading the weights takes longer.

    So a server that is much slower or faster is also explained in a few other ways, and the best fit is kept.
    """
    fits = [solve(problem)]
    gap = -float(np.median(problem.errors(np.zeros(len(_NAMES)))))
    if abs(gap) > _FAR:
        limit = np.log(_REACH) - 1
        for powers in _EXPLANATIONS:
            start = np.array([powers.get(name, 0.0) * (name in problem.spreads) for name in _NAMES]) * gap
            fits.append(solve(problem, start.clip(-limit, limit)))
    return min(fits, key=lambda fit: problem.loss(fit.shift, fit.errors, problem.weights, problem.noise))


def solve(problem: Problem, start: Floats | None = None) -> Fit:
    """Linearize, step within a trusted radius, and repeat until the steps are small."""
    start = np.zeros(len(_NAMES)) if start is None else start
    fit, radius = Fit.at(problem, start, problem.errors(start)), 1.0
    for _ in range(_MOST_ROUNDS):
        # Far from the data everything looks like an outlier, so the tolerance starts wide and narrows. The
        # weights grow with it, to keep the pull of the prior the same.
        noise = max(problem.noise, float(np.median(np.abs(fit.errors))))
        weights = problem.weights * noise / problem.noise
        shift = fit.best_within(radius, weights, noise)
        if (step := np.abs(shift - fit.shift).max()) < _PROBE / 3:
            break
        errors = problem.errors(shift)
        if problem.loss(shift, errors, weights, noise) < problem.loss(fit.shift, fit.errors, weights, noise):
            fit, radius = Fit.at(problem, shift, errors), min(1.0, 2 * radius)
        else:
            radius = step / 3
    return fit
