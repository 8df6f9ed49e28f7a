"""A run's figures at both ends of the prediction's range.

Near saturation a small error in step time is a large one in the tail, so each end is simulated, not scaled.
"""

from dataclasses import dataclass

import numpy as np

from tracefit.analysis.metrics.attainment import RequestLimits
from tracefit.analysis.metrics.definitions import attainment, latencies_ms, with_ttft_scaled
from tracefit.analysis.metrics.slo import Slo
from tracefit.replay.simulator.calibration import RangeEnd
from tracefit.replay.simulator.engine.simulation import Simulation, Traffic
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.simulator.prediction import ranges_of
from tracefit.replay.workload.options import Load
from tracefit.replay.workload.workload import Workload

LATENCIES, PERCENTILES = ("ttft", "tpot", "e2e"), (50, 95, 99)


@dataclass(frozen=True)
class EndFigures:
    latencies_ms: dict[str, float | None]  # under the names of `run_summary`, such as ttft_p99_ms
    slo_attainment: float | None = None
    itl_attainment: float | None = None


def figures_at(end: RangeEnd, workload: Workload, load: Load, fleet: Fleet, slo: Slo | None) -> EndFigures:
    """Simulate a workload that was prepared for this fleet, at one end of the range."""
    step_factor, ttft_factor = ranges_of(fleet).factors(end)
    traffic = Traffic.of(workload, turns=load.wait_for_turns)
    simulation = Simulation(
        traffic, load, fleet, costs=fleet.step_costs(step_factor), slow_gap_ms=slo.itl_ms if slo else None
    )
    simulation.advance()
    latencies, figures = with_ttft_scaled(latencies_ms(simulation), ttft_factor), dict[str, float | None]()
    for name in LATENCIES:
        known = latencies[name][traffic.measured & ~np.isnan(latencies[name])]
        figures |= {
            f"{name}_p{rank}_ms": float(np.percentile(known, rank)) if len(known) else None
            for rank in PERCENTILES
        }
    if not slo:
        return EndFigures(figures)
    limits = RequestLimits.of(slo, workload.requests)
    missed = np.any([np.isnan(latencies["ttft"]), *limits.exceeded(latencies).values()], axis=0)
    slow_gaps, gaps = (int(simulation.times[name][traffic.measured].sum()) for name in ("slow_gaps", "gaps"))
    within_itl = attainment(slow_gaps, gaps) if slo.itl_ms and gaps else None
    return EndFigures(figures, limits.attained(missed, traffic.measured).overall, within_itl)
