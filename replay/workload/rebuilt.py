"""What a workload that was rebuilt from vLLM's metrics says of its fleet, and what it leaves open."""

from typing import NamedTuple

import numpy as np

from tracefit.replay.core.diagnostic import as_diagnostic
from tracefit.replay.traces.diagnostics import REBUILT
from tracefit.replay.workload.arrays import Floats
from tracefit.replay.workload.workload import Workload

# At the slow end of a range, requests arrive this many times as fast within a scrape: at least, and further
# for each unit of the counts' own unevenness. Both are set by hand, on the Azure and Mooncake traces.
_LEAST_BUNCHING, _BUNCHING_BY_UNEVENNESS = 1.05, 0.4
_STEADY_SHARE = 0.9  # of the requests that must have met one number of replicas


def scrape_interval_s(workload: Workload) -> float | None:
    """None for a workload from a request log."""
    found = (each for each in map(as_diagnostic, workload.warnings) if each.code == REBUILT.code)
    return next((float(each.values["scrape_s"]) for each in found), None)


def bunched(arrival_s: Floats, scrape_s: float) -> Floats:
    """Arrivals with the same count in each scrape, which come closer together: more so in bursty traffic."""
    counts = np.bincount((arrival_s // scrape_s - arrival_s[0] // scrape_s).astype(np.int64))
    pairs = counts[1:] + counts[:-1]
    unevenness = np.sqrt(max(0, (np.diff(counts) ** 2 - pairs).sum()) / max(1, (pairs**2).sum()))
    bunching = _LEAST_BUNCHING + _BUNCHING_BY_UNEVENNESS * float(unevenness)
    return arrival_s - (1 - 1 / bunching) * (arrival_s % scrape_s)


def evened(arrival_s: Floats, scrape_s: float) -> Floats:
    """Arrivals with the same count in each scrape, which are moved halfway to equal gaps."""
    scrapes, firsts, inverse, counts = np.unique(
        arrival_s // scrape_s, return_index=True, return_inverse=True, return_counts=True
    )
    shares = (np.arange(len(arrival_s)) - firsts[inverse]) / counts[inverse]
    return np.asarray(((scrapes[inverse] + shares) * scrape_s + arrival_s) / 2)


class LoggedFleet(NamedTuple):
    replicas: int  # that most requests met
    is_steady: bool  # whether nearly all of them did
    kv_tokens: int | None  # of one replica


def logged_fleet(workload: Workload) -> LoggedFleet | None:
    """The fleet that served the measured requests, if the trace has it."""
    replicas, sizes = (
        workload.measured[name].drop_nulls() for name in ("logged_replicas", "logged_kv_tokens")
    )
    if replicas.is_empty():
        return None
    usual = replicas.mode().sort()[0]
    kv_tokens = sizes.mode().sort()[0] if len(sizes) else None
    return LoggedFleet(usual, (replicas == usual).sum() >= _STEADY_SHARE * len(replicas), kv_tokens)
