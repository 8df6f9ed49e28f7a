"""A case: something that was measured, in a form that can be simulated with any coefficients."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tracefit.analysis.metrics.definitions import latencies_ms
from tracefit.replay.simulator.calibration import Coefficients
from tracefit.replay.simulator.engine.simulation import Simulation, Traffic
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.workload.options import Load
from tracefit.replay.workload.workload import Workload

Floats = NDArray[np.float64]
METRICS = ("ttft", "tpot", "e2e")


@dataclass(frozen=True)
class Observation:
    """The mean of one latency over some of a case's requests. Those of one `fold` are held out together."""

    metric: str
    rows: NDArray[np.int64]
    mean_ms: float
    fold: str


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

    def simulate(self, coefficients: Coefficients) -> Simulation:
        """The finished simulation, with the real cache size."""
        cost = self.fleet.cost_with(coefficients)
        simulation = Simulation(
            self.traffic,
            self.load,
            self.fleet.with_cache(self.kv_tokens),
            cost=cost if self.front_end else cost._replace(front_end=0, front_end_token=0),
        )
        simulation.advance()
        return simulation

    def errors(self, coefficients: Coefficients) -> Floats:
        """log(predicted ÷ measured) of each observation."""
        predicted = latencies_ms(self.simulate(coefficients))
        return np.log([predicted[each.metric][each.rows].mean() / each.mean_ms for each in self.observed])
