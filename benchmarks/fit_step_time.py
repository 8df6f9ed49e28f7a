"""Fit the built-in step-time coefficients to ../shared/gpu, and judge them on what the fit had not seen.

    python -m benchmarks.fit_step_time [--write]

Each whole GPU is left out in turn, and then each whole model.
With --write, the fit replaces the built-in one.
"""

import logging
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.measuring import within
from benchmarks.public_points import HEADLINE, all_points, set_of, source_of, weights_of
from benchmarks.sketch import Sketch
from tracefit.analysis.calibration.calibrate import tested_in
from tracefit.analysis.calibration.fit import Fit, Problem, solve
from tracefit.analysis.calibration.points import PointCase
from tracefit.flows.cli.output import print_table
from tracefit.replay.simulator.calibration import Calibration, Coefficients, Ranges
from tracefit.replay.simulator.prediction import unseen

ROOT = Path(__file__).resolve().parents[1]
# Round figures, and how far in logs each may move. What the operator timings settle may move little.
PRIOR_AND_SPREAD = {
    "bandwidth_efficiency": (1, 0.03),
    "flops_efficiency": (1, 0.05),
    "flops_falloff": (0.05, 0.3),
    "kv_read_factor": (1, 0.1),
    "launch_factor": (0.7, 0.15),
    "token_factor": (1, 0.2),
    "expert_slowdown": (1, 0.3),
    "expert_evenness": (1, 1),
    "layer_us": (10, 1),
    "all_reduce_us": (10, 1),
    "sequence_us": (10, 1),
    "front_end_ms": (10, 1),
    "prompt_token_us": (2, 1),
    "host_layer_us": (400, 1),
    "piecewise_share": (0.3, 1),
    "scheduling_us": (1000, 1),
}
NOISE, TTFT_NOISE, ANCHORS = 0.07, 2.5, 2
RARE_KINDS = ("sliding attention", "latent attention", "recurrent state")
COVERAGE = 0.8
FEWEST_POINTS = 3  # that make a GPU a seen one
UNEXPLAINED = 0.5  # a set with a larger median error vouches for nothing
TARGETS_PCT = {("tpot", False): 6, ("tpot", True): 10, ("ttft", False): 15, ("ttft", True): 20}
c = pl.col
MEDIAN, MEAN = c("error").abs().median() * 100, c("error").abs().mean() * 100


@dataclass
class Study:
    points: list[PointCase]

    @cached_property
    def _rows(self) -> np.ndarray:
        """The point of each observation."""
        return np.repeat(np.arange(len(self.points)), [len(point.case.observed) for point in self.points])

    @cached_property
    def fit(self) -> Fit:
        prior = Coefficients(**{name: value for name, (value, _) in PRIOR_AND_SPREAD.items()})
        spreads = {name: spread for name, (_, spread) in PRIOR_AND_SPREAD.items()}
        sketch = Sketch([point.case for point in self.points])
        problem = Problem([sketch], weights_of(self.points)[self._rows], prior, NOISE, TTFT_NOISE, spreads)
        shift = np.zeros(len(spreads))
        for _ in range(ANCHORS):
            sketch.anchor(problem.coefficients(shift))
            fit = solve(problem, shift)
            shift = fit.shift
        return fit

    def without(self, left_out: np.ndarray) -> Coefficients:
        weights = self.fit.problem.weights * ~left_out[self._rows]
        return self.fit.problem.coefficients(self.fit.best_within(1.0, weights, NOISE))

    @cached_property
    def _tested(self) -> dict:
        """Of each set that vouches for its conditions."""
        errors = np.abs(np.expm1(self.fit.errors))
        names, gpus = (
            np.array([*map(set_of, self.points)]),
            Counter(p.case.fleet.replica.gpu for p in self.points),
        )
        return {
            name: [point.case for point in self.points if set_of(point) == name]
            for name, point in zip(names, self.points, strict=True)
            if gpus[point.case.fleet.replica.gpu] >= FEWEST_POINTS
            and np.median(errors[names[self._rows] == name]) <= UNEXPLAINED
        }

    def _folds(self) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """What is left out, which points that takes from the fit, and which of them are judged."""
        fleets = [point.case.fleet for point in self.points]
        gpus, models = np.array([(each.replica.gpu.name, each.replica.model.shape) for each in fleets]).T
        for name, column in (("GPU", gpus), ("model", models)):
            yield from ((name, column == each, column == each) for each in np.unique(column))
        for kind in RARE_KINDS:
            has = np.array([kind in each.replica.model.kinds for each in fleets])
            yield "layer kind", has, has
            yield from (("both", has | (gpus == gpu), has & (gpus == gpu)) for gpu in np.unique(gpus[has]))

    @cached_property
    def scores(self) -> pl.DataFrame:
        """A row for each left-out observation, simulated in full."""
        rows, weights = [], weights_of(self.points)
        tested = {name: tested_in(cases, None) for name, cases in self._tested.items()}
        for fold, left_out, judged in self._folds():
            coefficients = self.without(left_out)
            kept = {set_of(self.points[i]) for i in np.flatnonzero(~left_out)}
            evidence = [each for name in kept for each in tested.get(name, ())]
            for i in np.flatnonzero(judged):
                point = self.points[i]
                distance = sum(map(bool, unseen(point.case.fleet, evidence)))
                rows += [
                    row | {"fold": fold, "distance": distance, "weight": weights[i]}
                    for row in errors_of(point, coefficients)
                ]
        return pl.DataFrame(rows)

    def calibration(self) -> Calibration:
        near, *farther = (
            Ranges(**{metric: range_at(self.scores, metric, distance) for metric in ("tpot", "ttft")})
            for distance in range(3)
        )
        headline = self.scores.filter(c("source") == HEADLINE, c("fold").is_in(["GPU", "model"]))
        return Calibration(
            coefficients=self.fit.coefficients,
            ranges=near,
            farther_ranges=farther,
            tested=tested_in(
                [case for cases in self._tested.values() for case in cases], self.fit.coefficients
            ),
            held_out=dict(headline.group_by("metric").agg(MEDIAN.round(1)).sort("metric").rows()),
        )


def errors_of(point: PointCase, coefficients: Coefficients) -> list[dict]:
    about = {
        "set": set_of(point),
        "source": source_of(point),
        "experts": bool(point.case.fleet.replica.model.experts),
    }
    errors = zip(point.case.observed, np.expm1(point.case.errors(coefficients)), strict=True)
    return [about | {"metric": each.metric, "error": error} for each, error in errors]


def range_at(scores: pl.DataFrame, metric: str, distance: int) -> tuple[float, float]:
    """Of measured ÷ predicted, from all sources by their weights. It never narrows with distance."""
    widest = 1.0
    for nearer in range(distance + 1):
        rows = scores.filter(metric=metric, distance=nearer)
        gap = np.quantile(
            rows["error"].log1p().abs(), COVERAGE, weights=rows["weight"], method="inverted_cdf"
        )
        widest = max(widest, float(np.exp(gap)))
    return round(1 / widest, 3), round(widest, 3)


def coverage(scores: pl.DataFrame) -> pl.DataFrame:
    """Each set is held to ranges that were made from the other sets alone."""
    parts = []
    for (name, metric, distance), rows in scores.filter(c("metric") != "e2e").group_by(
        "set", "metric", "distance"
    ):
        low, high = range_at(scores.filter(c("set") != name), metric, distance)
        parts.append(rows.with_columns(covered=(1 / (1 + c("error"))).is_between(low, high)))
    by = "metric", "distance", (c("source") == HEADLINE).alias(HEADLINE)
    return (
        pl.concat(parts)
        .group_by(by)
        .agg(points=pl.len(), covered_pct=100 * c("covered").mean())
        .sort(HEADLINE, "metric", "distance")
    )


def headline(scores: pl.DataFrame) -> pl.DataFrame:
    rows = scores.filter(c("source") == HEADLINE, c("fold").is_in(["GPU", "model"]))
    by = "fold", "metric", "experts"
    return rows.group_by(by).agg(points=pl.len(), median_pct=MEDIAN, mean_pct=MEAN).sort(by)


def _show(title: str, table: pl.DataFrame) -> None:
    print(f"\n{title}")
    print_table(table.columns, table.with_columns(pl.selectors.float().round(1)).rows())


def _medians(scores: pl.DataFrame, by: str) -> pl.DataFrame:
    columns = {
        f"{metric}, {fold} out": c("error").filter(metric=metric, fold=fold).abs().median() * 100
        for metric in ("tpot", "ttft")
        for fold in ("GPU", "model")
    }
    return (
        scores.group_by(by).agg(points=c("error").filter(metric="tpot", fold="GPU").len(), **columns).sort(by)
    )


def main() -> int:
    logging.disable(logging.WARNING)
    points = all_points()
    study = Study([point for point in points if not point.row.get("doubt")])
    doubted = [row for p in points if p.row.get("doubt") for row in errors_of(p, study.fit.coefficients)]
    _show(
        "In doubt, median error %",
        pl.DataFrame(doubted).group_by("set", "metric").agg(pl.len(), MEDIAN).sort("set"),
    )
    _show("Median error % by set", _medians(study.scores, "set"))
    _show("Median error % by source", _medians(study.scores, "source"))
    _show("Ranges (target 75 to 90% on inferencemax)", coverage(study.scores))
    _show(HEADLINE, headline(study.scores))
    calibration = study.calibration()
    print(f"\n{calibration.coefficients}\n{calibration.ranges}\n{calibration.farther_ranges}\n")
    if "--write" in sys.argv[1:]:
        calibration.write(ROOT / "replay" / "simulator" / "coefficients.json")
    met = [
        within(
            f"{fold} left out, {'experts' if experts else 'dense'}, median {metric} error %",
            median,
            TARGETS_PCT[metric, experts],
        )
        for fold, metric, experts, _, median, _ in headline(study.scores).rows()
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
