"""How well `calibrate` predicts what it was not shown, on the measurements in ../shared/gpu.

python -m benchmarks.calibration
"""

import sys
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from benchmarks.fit_step_time import POINTS, set_of
from benchmarks.measuring import within
from tracefit.analysis.calibration.calibrate import calibrate, median_pct
from tracefit.analysis.calibration.cases import Floats
from tracefit.analysis.calibration.points import PointCase, read_points
from tracefit.analysis.calibration.records import Described, folder_case, observations
from tracefit.analysis.metrics.simulated import latencies_ms
from tracefit.replay.simulator.calibration import built_in

SHOWN_POINTS, SHOWN_REQUESTS = 6, 100
DRAWS = {"inferencemax": 12, "nvidia": 2}  # the points of nvidia take far longer to simulate
RUNS = ("RTX4090_Llama-3.1-8B", "RTXPRO6000_Llama-3.1-8B", "RTXPRO6000_Qwen3-32B")
TARGETS_PCT = {"tpot": 3, "ttft": 7, "e2e": 3}


def from_six_points(points: list[PointCase], group: str, draws: int) -> Iterator[tuple[str, str, Floats]]:
    """For each set and metric, the errors on its other points, over random draws of the six."""
    for name in sorted({set_of(point) for point in points if point.row["group"] == group}):
        cases, errors = [point.case for point in points if set_of(point) == name], {}
        for seed in range(draws):
            order = np.random.default_rng(seed).permutation(len(cases))
            fitted = calibrate([cases[i] for i in order[:SHOWN_POINTS]]).calibration.coefficients
            for case in (cases[i] for i in order[SHOWN_POINTS:]):
                for observed, error in zip(case.observed, case.errors(fitted), strict=True):
                    errors.setdefault(observed.metric, []).append(error)
        yield from ((name, metric, np.array(values)) for metric, values in errors.items())


def from_first_requests(run: str) -> tuple[float, float]:
    """The error in percent of the other requests' mean end-to-end time: built in, and calibrated."""
    case = folder_case(POINTS.parent / "runs" / run, Described())
    shown = replace(case, observed=observations(case.workload.requests.head(SHOWN_REQUESTS), run))
    real = case.workload.requests["logged_e2e_ms"].to_numpy()[SHOWN_REQUESTS:].mean()
    before, after = (
        100 * (latencies_ms(case.simulate(fit.coefficients))["e2e"][SHOWN_REQUESTS:].mean() / real - 1)
        for fit in (built_in(), calibrate([shown]).calibration)
    )
    return before, after


def main() -> int:
    met, points, scores = [], read_points(POINTS), []
    for group, draws in DRAWS.items():
        for name, metric, errors in from_six_points(points, group, draws):
            print(f"     {name}, {metric}: {median_pct(errors):.1f}%", flush=True)
            scores.append((group, metric, errors))
    for metric in ("tpot", "ttft"):
        pooled = np.concatenate([errors for *key, errors in scores if key == ["inferencemax", metric]])
        met.append(
            within(
                f"six points of inferencemax, median {metric} error %",
                median_pct(pooled),
                TARGETS_PCT[metric],
            )
        )
    for run in RUNS:
        before, after = from_first_requests(run)
        met.append(
            within(f"{run}, mean e2e error %", abs(after), TARGETS_PCT["e2e"], f"built in: {before:+.1f}%")
        )
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
