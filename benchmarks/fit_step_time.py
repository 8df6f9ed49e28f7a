"""The fit of the built-in step-time coefficients to ../shared/gpu, and its errors on what it had not seen.

Each whole GPU is left out in turn, then each whole model, and each rare kind of layer.
`python -m benchmarks.accuracy` runs it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.public_points import HEADLINE, set_of, source_of, weights_of
from benchmarks.sketch import Sketch
from tracefit.analysis.calibration.calibrate import tested_in
from tracefit.analysis.calibration.cases import Observation
from tracefit.analysis.calibration.fit import Fit, Problem, solve
from tracefit.analysis.calibration.points import PointCase
from tracefit.replay.simulator.calibration import Calibration, Coefficients, KnownMiss, Ranges
from tracefit.replay.simulator.prediction import distance_of
from tracefit.replay.simulator.replica import Replica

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
    "front_end_ms": (5, 0.1),
    "prompt_token_us": (4, 0.15),
    "host_layer_us": (250, 0.1),
    "piecewise_share": (0.8, 0.1),
    "scheduling_us": (1000, 1),
    "few_experts_power": (1, 0.3),
    "host_blackwell_factor": (1.2, 0),  # read off the B200's points, since no other GPU's tell it
    "piecewise_decode_share": (0.2, 0.3),
    "host_parallel_factor": (2, 0.2),
    "scheduling_request_us": (20, 0.5),
    "draft_pass_us": (500, 1),
    "rocm_slowdown": (1, 0.5),
    "power_limit_slowdown": (1, 0.5),
}
NOISE, TTFT_NOISE, ANCHORS = 0.07, 2.5, 2
RARE_KINDS = ("sliding attention", "latent attention", "recurrent state")
# By distance from the evidence. The farther, the fewer sets tell where the tail lies, so the more is covered.
COVERAGE = (0.88, 0.9, 0.92)
QUEUED_MS = 1500  # in an open loop, a longer TTFT is a queue, which magnifies any error in step time
MISS_MARGIN = 1.1
FEWEST_POINTS = 5  # that make a GPU a seen one
UNEXPLAINED = 0.5  # a set with a larger median error vouches for nothing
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
    def _weights(self) -> np.ndarray:
        """The weight of each observation."""
        tells = [tells_step_time(point, each) for point in self.points for each in point.case.observed]
        return weights_of(self.points)[self._rows] * tells

    @cached_property
    def fit(self) -> Fit:
        prior = Coefficients(**{name: value for name, (value, _) in PRIOR_AND_SPREAD.items()})
        spreads = {name: spread for name, (_, spread) in PRIOR_AND_SPREAD.items() if spread}
        sketch = Sketch([point.case for point in self.points], prior)
        problem = Problem([sketch], self._weights, prior, NOISE, TTFT_NOISE, spreads)
        shift = np.zeros(len(PRIOR_AND_SPREAD))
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
            and np.median(errors[(names[self._rows] == name) & (self._weights > 0)]) <= UNEXPLAINED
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
                distance = distance_of(point.case.fleet, evidence)
                rows += [
                    row | {"fold": fold, "distance": distance, "weight": weights[i] * row["tells"]}
                    for row in errors_of(point, coefficients)
                ]
        return pl.DataFrame(rows)

    @cached_property
    def fitted(self) -> pl.DataFrame:
        """A row for each observation, under the fit to them all."""
        return pl.DataFrame([row for point in self.points for row in errors_of(point, self.fit.coefficients)])

    def _known_misses(self, narrowest: Ranges) -> list[KnownMiss]:
        """Each set whose median lies outside the narrowest range, or near its end."""
        replicas, weights = defaultdict[str, list[Replica]](list), defaultdict[str, float](float)
        for point, weight in zip(self.points, weights_of(self.points), strict=True):
            replicas[set_of(point)].append(point.case.fleet.replica)
            weights[set_of(point)] += weight
        medians = self.fitted.filter("tells").group_by("set", "metric").agg(1 / (1 + c("error").median()))
        needed = {name: _holding(dict(medians.filter(set=name).drop("set").rows())) for name in replicas}
        pairs = {name: (first.model.shape, first.gpu.name) for name, (first, *_) in replicas.items()}
        found = []
        for name in sorted(name for name in needed if Ranges.around(narrowest, needed[name]) != narrowest):
            # A slow miss costs GPUs in every plan, so it is not carried over where more points contradict it.
            is_contradicted = any(
                pairs[other] == pairs[name]
                and weights[other] > weights[name]
                and needed[other].tpot[1] <= narrowest.tpot[1] < needed[name].tpot[1]
                for other in needed
            )
            versions = sorted({each.vllm_version for each in replicas[name]}) if is_contradicted else ()
            model = Path(replicas[name][0].model.name).name.removesuffix("_config.json")
            shape, gpu = pairs[name]
            found.append(KnownMiss(model=model, shape=shape, gpu=gpu, ranges=needed[name], only_in=versions))
        return found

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
            known_misses=self._known_misses(near),
            tested=tuple(  # a model that was read from a file is named without its folder
                each.model_copy(update={"model": Path(each.model).name.removesuffix("_config.json")})
                for each in tested_in(
                    [case for cases in self._tested.values() for case in cases], self.fit.coefficients
                )
            ),
            held_out=dict(headline.group_by("metric").agg(MEDIAN.round(1)).sort("metric").rows()),
        )


def _holding(ratios: dict[str, float]) -> Ranges:
    """The ranges that hold these medians of measured ÷ predicted, with a margin."""
    both = (ratios.get(metric, ratios.get("e2e", 1)) for metric in ("tpot", "ttft"))
    tpot, ttft = (
        (round(min(1, each / MISS_MARGIN), 2), round(max(1, each * MISS_MARGIN), 2)) for each in both
    )
    return Ranges(tpot=tpot, ttft=ttft)


def tells_step_time(point: PointCase, observed: Observation) -> bool:
    """Whether the observation is fitted. Tails and queues are only scored."""
    is_open = "open_loop" in point.row and not point.case.load.concurrency
    # Requests that all arrive before most are served are one burst, whose TTFT only follows the step time.
    arrivals_ms = 1000 * float(point.row.get("requests", "inf")) / float(point.row.get("rate", 1))
    slow = observed.metric != "tpot" and any(
        each.metric == "ttft"
        and not each.percentile
        and each.fold == observed.fold
        and QUEUED_MS < each.measured_ms < arrivals_ms
        for each in point.case.observed
    )
    own_pool = observed.metric == "ttft" and not point.case.fleet.is_uniform
    return observed.percentile != 99 and not (is_open and (slow or own_pool))


def errors_of(point: PointCase, coefficients: Coefficients) -> list[dict]:
    about = {
        "set": set_of(point),
        "source": source_of(point),
        "open_loop": "open_loop" in point.row and not point.case.load.concurrency,
        "experts": bool(point.case.fleet.replica.model.experts),
    }
    errors = zip(point.case.observed, np.expm1(point.case.errors(coefficients)), strict=True)
    return [
        about
        | {"metric": each.metric + ("_p99" if each.percentile == 99 else ""), "run": each.fold}
        | {"measured_ms": each.measured_ms, "error": error, "tells": tells_step_time(point, each)}
        for each, error in errors
    ]


def range_at(scores: pl.DataFrame, metric: str, distance: int) -> tuple[float, float]:
    """Measured ÷ predicted, from all sources by their weights. Neither end comes closer with distance."""
    low = high = 1.0
    for nearer in range(distance + 1):
        rows, share = scores.filter(metric=metric, distance=nearer), COVERAGE[distance]
        tails = [(1 - share) / 2, (1 + share) / 2]
        ends = np.quantile(1 / (1 + rows["error"]), tails, weights=rows["weight"], method="inverted_cdf")
        low, high = min(low, ends[0]), max(high, ends[1])
    return round(float(low), 3), round(float(high), 3)


def coverage(scores: pl.DataFrame) -> pl.DataFrame:
    """Each set is held to ranges that were made from the other sets alone, with no known miss."""
    parts, fitted = [], scores.filter("tells", c("metric") != "e2e")
    for (name, metric, distance), rows in fitted.group_by("set", "metric", "distance"):
        low, high = range_at(fitted.filter(c("set") != name), metric, distance)
        parts.append(rows.with_columns(covered=(1 / (1 + c("error"))).is_between(low, high)))
    weighted = 100 * (c("covered") * c("weight")).sum() / c("weight").sum()
    return (
        pl.concat(parts)
        .group_by("metric", "distance")
        .agg(points=pl.len(), covered_pct=100 * c("covered").mean(), weighted_pct=weighted)
        .sort("metric", "distance")
    )


def headline(scores: pl.DataFrame) -> pl.DataFrame:
    rows = scores.filter(c("source") == HEADLINE, c("fold").is_in(["GPU", "model"]))
    by = "fold", "metric", "experts"
    return rows.group_by(by).agg(points=pl.len(), median_pct=MEDIAN, mean_pct=MEAN).sort(by)
