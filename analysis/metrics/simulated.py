"""The latencies of a simulation, which may still be under way, without making a Run of it."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tracefit.analysis.metrics.definitions import latency, tpot

if TYPE_CHECKING:
    from tracefit.replay.simulator.engine.simulation import Simulation


def latencies_ms(simulation: "Simulation") -> dict[str, NDArray[np.float64]]:
    """Each request's ttft, tpot, e2e and worst_gap so far; NaN where it has none."""
    times, tokens = simulation.times, simulation.requests["delivered"]
    first = np.where(tokens > 0, times["first_ns"], np.nan)
    last = np.where(tokens == simulation.requests["output"], times["last_ns"], np.nan)
    return {
        "ttft": latency(times["arrival_ns"], first) / 1e6,
        "tpot": tpot(first, last, tokens) / 1e6,
        "e2e": latency(times["arrival_ns"], last) / 1e6,
        "worst_gap": np.where(tokens > 1, times["worst_gap_ns"], np.nan) / 1e6,
    }
