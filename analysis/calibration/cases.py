"""A case: something that was measured, in a form that can be simulated with any coefficients."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tracefit.analysis.metrics.definitions import latencies_ms
from tracefit.analysis.store import Store
from tracefit.analysis.store.runs import Label, save_run
from tracefit.analysis.whatif.runner import run
from tracefit.replay.simulator.calibration import Calibration, Coefficients
from tracefit.replay.simulator.engine.simulation import Simulation, Traffic
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.simulator.simulate import simulate
from tracefit.replay.workload.options import Load
from tracefit.replay.workload.workload import Workload

Floats = NDArray[np.float64]
METRICS = ("ttft", "tpot", "e2e")


@dataclass(frozen=True)
class Observation:
    """One latency over some of a case's requests. The observations of one `fold` are held out together."""

    metric: str
    rows: NDArray[np.int64]
    measured_ms: float
    fold: str
    percentile: float | None = None  # None for the mean

    def of(self, latencies: Floats) -> float:
        """The same figure, from the latency of every request."""
        chosen = latencies[self.rows]
        return float(chosen.mean() if self.percentile is None else np.percentile(chosen, self.percentile))


@dataclass(frozen=True)
class Case:
    """All of `workload` is simulated, whichever of its requests were observed."""

    name: str
    fleet: Fleet
    workload: Workload
    load: Load
    observed: list[Observation]
    kv_tokens: int | None = None  # the cache size that the server chose, where it is known
    front_end: bool = True  # false for times that were taken inside the engine
    source: str = "measured"
    run_id: str | None = None  # of a stored run

    @cached_property
    def traffic(self) -> Traffic:
        return Traffic.of(self.workload)

    def simulate(self, coefficients: Coefficients, slowdown: float = 1.0) -> Simulation:
        """The finished simulation, with the real cache size."""
        costs = self.fleet.step_costs(slowdown, coefficients)
        costs = costs if self.front_end else [each._replace(front_end=0, front_end_token=0) for each in costs]
        return run(self.traffic, self.fleet.with_cache(self.kv_tokens), self.load, costs=costs)

    def errors(self, coefficients: Coefficients) -> Floats:
        """log(predicted ÷ measured) of each observation."""
        predicted = latencies_ms(self.simulate(coefficients))
        return np.log([each.of(predicted[each.metric]) / each.measured_ms for each in self.observed])


def save_predictions(
    store: Store, cases: Sequence[Case], fitted: Calibration, before: Calibration | None = None
) -> None:
    """Each run among `cases` as it was predicted `before` (by default, built in), and as it is now."""
    for case in (case for case in cases if case.run_id):
        for calibration in (before, fitted):
            predicted = simulate(case.workload, case.load, case.fleet.on(case.fleet.replica.gpu, calibration))
            predicted.info.prediction = (predicted.info.prediction or {}) | {
                "of_run": case.run_id,
                "fitted_to_it": calibration is fitted,
            }
            save_run(store, predicted, Label(role="prediction"))
