"""Some traffic as arrays, with what the SLO asks of it."""

import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tracefit.analysis.metrics.attainment import Flags, RequestLimits, under_slo
from tracefit.analysis.metrics.definitions import allowed_misses, attainment
from tracefit.analysis.metrics.slo import Slo
from tracefit.analysis.whatif.demand import HOUR_S, Demand
from tracefit.replay.simulator.engine.simulation import Ints, Traffic
from tracefit.replay.workload.workload import Workload


@dataclass(frozen=True)
class Hour:
    number: int  # from the first request
    requests: int
    attainment: float


@dataclass(frozen=True)
class Window:
    """Each class must keep its attainment over the whole log, and in each hour and each window of it.

    In such a part one miss is always allowed: among a handful of requests it says nothing about a share.
    """

    traffic: Traffic
    limits: RequestLimits
    hour: Ints  # of each request; 0 unless this is the whole log
    cell: Ints  # its hour and class
    allowed: NDArray[np.float64]  # misses, by hour and class
    allowed_in_all: NDArray[np.float64]  # by class
    is_whole: bool
    is_peak: bool  # over a longer stretch, a rising TTFT is the day's curve and no backlog
    digest: str

    @classmethod
    def of(cls, workload: Workload, slo: Slo, *, is_whole: bool = False, is_peak: bool = False) -> "Window":
        traffic, limits = Traffic.of(under_slo(workload, slo)), RequestLimits.of(slo, workload.requests)
        targets = np.array([each.attainment for each in limits.classes])
        hour = (traffic.arrival_s.clip(0) // HOUR_S * is_whole).astype(np.int64)
        cell = hour * len(targets) + limits.number
        counts = np.bincount(cell[traffic.measured], minlength=(hour[-1] + 1) * len(targets))
        counts = counts.reshape(-1, len(targets))
        allowed = allowed_misses(counts, targets).clip(1)
        in_all = allowed_misses(counts.sum(axis=0), targets) if is_whole else allowed[0]
        arrays = (limits.number, traffic.measured, traffic.session, allowed, in_all)
        digest = hashlib.sha256(b"".join(each.tobytes() for each in arrays)).hexdigest()
        digest += repr((workload.digest(), workload.hash_block_size, is_peak))
        return cls(traffic, limits, hour, cell, allowed, in_all, is_whole, is_peak, digest)

    def keeps(self, missed: Flags) -> bool:
        misses = self._misses(missed)
        return bool((misses <= self.allowed).all() and (misses.sum(axis=0) <= self.allowed_in_all).all())

    def hardest_hour(self, missed: Flags) -> int | None:
        """The one that is furthest over the misses that it is allowed, if any is."""
        excess = (self._misses(missed) / self.allowed).max(axis=1)
        return int(excess.argmax()) if excess.max() > 1 else None

    def worst_hour(self, missed: Flags) -> Hour:
        """By the share of all its requests that meet the SLO."""
        counts = np.bincount(self.hour[self.traffic.measured], minlength=len(self.allowed))
        misses = self._misses(missed).sum(axis=1)
        worst = int(np.lexsort((counts, misses / counts.clip(1)))[-1])
        return Hour(worst, int(counts[worst]), attainment(int(misses[worst]), int(counts[worst])))

    def _misses(self, missed: Flags) -> Ints:
        return np.bincount(self.cell[missed], minlength=self.allowed.size).reshape(self.allowed.shape)


@dataclass(frozen=True)
class Task:
    """What every candidate is sized for. It is sent to Dask's workers."""

    windows: tuple[Window, ...]  # the peak first
    slo: Slo
    speed: float
    max_replicas: int

    @classmethod
    def of(cls, demand: Demand, slo: Slo, max_replicas: int) -> "Task":
        windows = (
            Window.of(each, slo, is_whole=each is demand.whole, is_peak=each is demand.peak)
            for each in (demand.peak, *demand.others)
        )
        return cls((*windows,), slo, demand.speed, max_replicas)

    @property
    def peak(self) -> Traffic:
        return self.windows[0].traffic
