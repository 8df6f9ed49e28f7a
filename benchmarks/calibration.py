"""How well `calibrate` predicts what it was not shown, on the measurements in ../shared/gpu.

python -m benchmarks.calibration
"""

import logging
import sys
from dataclasses import replace

import numpy as np

from benchmarks.fit_step_time import Study
from benchmarks.measuring import within
from benchmarks.public_points import GPU, HEADLINE, all_points, set_of, source_of
from tracefit.analysis.calibration.calibrate import fit_cases, median_pct
from tracefit.analysis.calibration.records import folder_case, observations
from tracefit.analysis.jobs.requests import ServerDescription
from tracefit.analysis.metrics.definitions import latencies_ms
from tracefit.replay.simulator.calibration import built_in

SHOWN_POINTS, SHOWN_REQUESTS, DRAWS = 6, 100, 3
RUNS = ("RTX4090_Llama-3.1-8B", "RTXPRO6000_Llama-3.1-8B", "RTXPRO6000_Qwen3-32B")
TARGETS_PCT = {"median set": 3, "worst set": 6, "e2e": 3}


def from_six_points(study: Study, name: str, draws: int) -> dict[str, float]:
    """The median errors on a set's other points, over draws of the six. The prior has not seen the set."""
    own = np.array([set_of(point) == name for point in study.points])
    cases, prior, errors = [study.points[i].case for i in np.flatnonzero(own)], study.without(own), {}
    for seed in range(draws):
        order = np.random.default_rng(seed).permutation(len(cases))
        fitted = fit_cases([cases[i] for i in order[:SHOWN_POINTS]], prior).calibration.coefficients
        for case in (cases[i] for i in order[SHOWN_POINTS:]):
            for observed, error in zip(case.observed, case.errors(fitted), strict=True):
                errors.setdefault(observed.metric, []).append(error)
    return {metric: median_pct(np.array(values)) for metric, values in errors.items()}


def from_first_requests(run: str) -> tuple[float, float]:
    """The error in percent of the other requests' mean end-to-end time: built in, and calibrated."""
    case = folder_case(GPU / "runs" / run, ServerDescription())
    shown = replace(case, observed=observations(case.workload.requests.head(SHOWN_REQUESTS), run))
    real = case.workload.requests["logged_e2e_ms"].to_numpy()[SHOWN_REQUESTS:].mean()
    before, after = (
        100 * (latencies_ms(case.simulate(fit.coefficients))["e2e"][SHOWN_REQUESTS:].mean() / real - 1)
        for fit in (built_in(), fit_cases([shown]).calibration)
    )
    return before, after


def main() -> int:
    logging.disable(logging.WARNING)
    study, tpot = Study([point for point in all_points() if not point.row.get("doubt")]), []
    for name in sorted({set_of(point) for point in study.points if source_of(point) == HEADLINE}):
        errors = from_six_points(study, name, DRAWS)
        print(f"     {name}: TPOT {errors['tpot']:.1f}%, TTFT {errors['ttft']:.1f}%", flush=True)
        tpot.append(errors["tpot"])
    met = [
        within(f"six points, TPOT error % in the {which}", float(value), TARGETS_PCT[which])
        for which, value in (("median set", np.median(tpot)), ("worst set", max(tpot)))
    ]
    for run in RUNS:
        before, after = from_first_requests(run)
        met.append(
            within(f"{run}, mean e2e error %", abs(after), TARGETS_PCT["e2e"], f"built in: {before:+.1f}%")
        )
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
