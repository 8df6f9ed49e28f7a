"""The figures that several modules need, for NumPy arrays and Polars expressions alike.

Times are in any one unit. A missing value is NaN in an array and null in an expression. Each has one twin in
the store's SQL, and tests/store/test_figures.py holds the two equal.
"""

from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

if TYPE_CHECKING:
    from tracefit.replay.simulator.engine.simulation import Simulation

Values = TypeVar("Values", pl.Expr, NDArray[Any])

FULL_CACHE = 0.95  # of its blocks: use is sampled, and a step may need more than the last sample left
_ROUNDING = 1e-9


def latency(arrival: Values, token: Values) -> Values:
    """TTFT for the first token, and the end-to-end time for the last."""
    elapsed: Values = token - arrival
    return elapsed


def tpot(first: Values, last: Values, tokens: Values) -> Values:
    """The mean time between a reply's tokens. A reply of one token has none."""
    if isinstance(tokens, pl.Expr):
        return pl.when(tokens > 1).then((last - first) / (tokens - 1))
    each: Values = (last - first) / np.where(tokens > 1, tokens - 1, np.nan)
    return each


def attainment(misses: int, requests: int) -> float:
    """The share of all requests that met the SLO. A failed request is a miss."""
    return (requests - misses) / requests


def reaches(attained: float | None, target: float) -> bool:
    """Whether an attainment keeps the SLO's target."""
    return attained is not None and attained >= target - _ROUNDING


def allowed_misses(requests: NDArray[np.int64], target: NDArray[np.float64]) -> NDArray[np.float64]:
    """The most misses with which the attainment still reaches the target."""
    return np.floor(requests * (1 - target + _ROUNDING))


def cache_full(peak_usage: float | None, preemptions: int | None) -> bool | None:
    """Whether the KV cache held a run back. None if the server does not say."""
    if preemptions or (peak_usage or 0) >= FULL_CACHE:
        return True
    return None if peak_usage is None or preemptions is None else False


def latencies_ms(simulation: "Simulation", rows: slice = slice(None)) -> dict[str, NDArray[np.float64]]:
    """Each request's ttft, tpot, e2e and worst_gap so far; NaN where it has none."""
    times, requests = simulation.times[rows], simulation.requests[rows]
    tokens, arrival = requests["delivered"].copy(), times["arrival_ns"].copy()  # each is read several times
    first = np.where(tokens > 0, times["first_ns"], np.nan)
    last = np.where(tokens == requests["output"], times["last_ns"], np.nan)
    return {
        "ttft": latency(arrival, first) / 1e6,
        "tpot": tpot(first, last, tokens) / 1e6,
        "e2e": latency(arrival, last) / 1e6,
        "worst_gap": np.where(tokens > 1, times["worst_gap_ns"], np.nan) / 1e6,
    }


def with_ttft_scaled(
    latencies: dict[str, NDArray[np.float64]], factor: float
) -> dict[str, NDArray[np.float64]]:
    """The same latencies, had each first token taken `factor` times as long."""
    more_ms = latencies["ttft"] * (factor - 1)
    return latencies | {name: latencies[name] + more_ms for name in ("ttft", "e2e")}


def percentile(values: NDArray[np.float64], rank: int) -> float | None:
    """The percentile of the values that are known, if any is."""
    known = values[~np.isnan(values)]
    return float(np.percentile(known, rank)) if len(known) else None
