"""Fit the built-in step-time coefficients to ../shared/gpu, and judge them with each set left out in turn.

    python -m benchmarks.fit_step_time [--write]

A set is one model on one kind of GPU, from one source. With --write, the fit replaces the built-in one.
"""

import sys
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tracefit.analysis.calibration.calibrate import median_pct, range_of, tested_in
from tracefit.analysis.calibration.cases import Floats
from tracefit.analysis.calibration.fit import Fit, Problem, solve
from tracefit.analysis.calibration.points import PointCase, read_points
from tracefit.flows.cli.output import print_table
from tracefit.replay.simulator.calibration import Calibration, Ranges
from tracefit.replay.simulator.step_time import Coefficients

ROOT = Path(__file__).resolve().parents[1]
POINTS = ROOT.parent / "shared" / "gpu" / "points.csv"
# Round figures. They decide only what the data leaves open, such as the experts' slowdown when the one set
# with experts is left out.
PRIOR = Coefficients(
    bandwidth_efficiency=0.8,
    flops_efficiency=0.6,
    flops_falloff=0.1,
    expert_slowdown=2,
    layer_us=50,
    all_reduce_us=10,
    sequence_us=20,
    front_end_ms=10,
)
POINTS_THAT_COUNT = 10  # a larger set weighs as much as this many points
UNEXPLAINED_PCT = 50
TARGETS_PCT = {"tpot": 7, "ttft": 15}


def set_of(point: PointCase) -> str:
    return " ".join(point.row[column] for column in ("group", "gpu", "model_key"))


@dataclass(frozen=True)
class SetScore:
    """One metric of one set, predicted without it; its range comes from the other sets alone too."""

    name: str
    metric: str
    errors: Floats
    low: float
    high: float

    @property
    def covered(self) -> int:
        return int(((np.exp(-self.errors) >= self.low) & (np.exp(-self.errors) <= self.high)).sum())


def fit_all(points: list[PointCase]) -> Fit:
    sizes = Counter(map(set_of, points))
    cases = [
        replace(point.case, observed=[replace(each, fold=set_of(point)) for each in point.case.observed])
        for point in points
    ]
    weights = [min(1, POINTS_THAT_COUNT / sizes[each.fold]) for case in cases for each in case.observed]
    return solve(
        Problem(
            cases,
            np.array(weights),
            PRIOR,
            noise=0.1,
            ttft_noise=2,
            spreads=dict.fromkeys(PRIOR.model_fields_set, 1.5),
        )
    )


def score_sets(fit: Fit) -> list[SetScore]:
    folds, metrics = fit.problem.column("fold"), fit.problem.column("metric")
    scores = []
    for name in sorted(set(folds)):
        errors = np.zeros(len(folds))
        for other in set(folds):
            errors[folds == other] = fit.held_out_errors(other, name)
        for metric in TARGETS_PCT:
            own, others = (metrics == metric) & (folds == name), (metrics == metric) & (folds != name)
            if own.any():
                scores.append(SetScore(name, metric, errors[own], *range_of(errors[others])))
    return scores


def pooled(scores: list[SetScore], metric: str, group: str = "") -> Floats:
    return np.concatenate([s.errors for s in scores if s.metric == metric and s.name.startswith(group)])


def as_calibration(fit: Fit, scores: list[SetScore]) -> Calibration:
    # A set that the model does not explain vouches for nothing.
    unexplained = {score.name for score in scores if median_pct(score.errors) > UNEXPLAINED_PCT}
    explained = [case for case in fit.problem.cases if case.observed[0].fold not in unexplained]
    return Calibration(
        coefficients=fit.coefficients,
        ranges=Ranges(**{metric: range_of(pooled(scores, metric)) for metric in TARGETS_PCT}),
        tested=tested_in(explained, fit.coefficients),
        held_out={metric: round(median_pct(pooled(scores, metric)), 2) for metric in TARGETS_PCT},
    )


def main() -> None:
    fit = fit_all(read_points(POINTS))
    scores = score_sets(fit)
    print_table(
        ("set", "metric", "points", "median error %", "bias %", "range from", "to", "covered"),
        (
            (
                s.name,
                s.metric,
                len(s.errors),
                round(median_pct(s.errors), 1),
                round(100 * float(np.expm1(np.median(s.errors))), 1),
                s.low,
                s.high,
                s.covered,
            )
            for s in scores
        ),
    )
    for metric, target in TARGETS_PCT.items():
        print(
            f"\n{metric} on inferencemax: {median_pct(pooled(scores, metric, 'inferencemax')):.1f}% (target "
            f"{target}%)"
        )
        for group in ("inferencemax", ""):
            covered = sum(s.covered for s in scores if s.metric == metric and s.name.startswith(group))
            print(
                f"  ranges cover {covered / len(pooled(scores, metric, group)):.0%} of {group or 'all'} "
                "(aim 80%)"
            )
    calibration = as_calibration(fit, scores)
    print(f"\n{calibration.coefficients}\n{calibration.ranges}")
    if "--write" in sys.argv[1:]:
        calibration.write(ROOT / "replay" / "simulator" / "coefficients.json")


if __name__ == "__main__":
    main()
