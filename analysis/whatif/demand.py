"""The traffic that a fleet must carry, and the windows of it on which fleets are tried."""

import hashlib
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tracefit.analysis.jobs.requests import HEADROOM
from tracefit.analysis.metrics.attainment import Flags, RequestLimits, under_slo
from tracefit.analysis.metrics.definitions import allowed_misses, attainment
from tracefit.analysis.metrics.slo import Slo
from tracefit.replay.core.errors import InputError
from tracefit.replay.simulator.engine.simulation import Ints, Traffic
from tracefit.replay.workload.options import Load, duration_text
from tracefit.replay.workload.rebuilt import bunched, evened, scrape_interval_s
from tracefit.replay.workload.select import OUTPUT_WEIGHT
from tracefit.replay.workload.workload import Workload

HOUR_S, PEAK_S = 3600, 600
_LEAD_IN_S = 120
_LEAD_IN_WITH_REUSE_S = 600  # a cache takes longer to fill than a batch does
_SHORTEST_PEAK_S = 120  # after a speed-up has compressed it
_MOST_AT_ONCE = 500_000  # requests, each of which takes 0.4 kB in a simulation
_ARRIVAL = pl.col("arrival_s")


@dataclass(frozen=True)
class Demand:
    """Fleets are tried on `peak`, and each that passes is checked on `whole`."""

    whole: Workload
    peak: Workload
    speed: float

    @cached_property
    def longest_request(self) -> int:
        lengths = pl.col("prompt_tokens").cast(pl.Int64) + pl.col("output_tokens")
        return int(self.whole.requests.select(lengths.max()).item())

    @property
    def hours(self) -> int:
        """Counted from the first request; the last may be a part of one."""
        return int(self.whole.requests["arrival_s"][-1] // HOUR_S) + 1

    def tokens_an_hour(self, column: str) -> float:
        """The mean rate over the whole selection, at its speed."""
        return (
            int(self.whole.measured[column].cast(pl.Int64).sum()) / span_s(self.whole) * HOUR_S * self.speed
        )

    @cached_property
    def stretches(self) -> list[Workload]:
        """The whole log, cut at full hours if it is too long to simulate at once.

        Around each stretch, unmeasured, is the traffic that fills the servers before it and that follows it.
        """
        whole, size = self.whole, _MOST_AT_ONCE // 4
        if whole.requests.height <= _MOST_AT_ONCE:
            return [whole]
        times, margin_s = whole.requests["arrival_s"].to_numpy(), warm_up_s(whole) * max(1, self.speed)
        hours = np.unique(times[size::size] // HOUR_S)
        cuts = np.unique(np.searchsorted(times, [0, *HOUR_S * hours[hours > 0], np.inf]))
        stretches = []
        for first, end in itertools.pairwise(cuts.tolist()):
            before, after = np.searchsorted(times, [times[first] - margin_s, times[end - 1] + margin_s])
            before = max(0, min(before, first - size // 5))  # a large cache remembers more than minutes
            is_own = pl.int_range(before, after).is_between(first, end, closed="left")
            rows = whole.requests[int(before) : int(after)].with_columns(lead_in=~is_own)
            stretches.append(replace(whole, requests=rows))
        return stretches

    def hour(self, number: float) -> Workload:
        """With its lead-in. Some request must arrive in it."""
        return _part(self.whole, number * HOUR_S, HOUR_S, self.speed, f"hour {number}")


def span_s(workload: Workload) -> float:
    """n arrivals have n − 1 gaps between them, and take n gaps when the traffic goes on."""
    times = workload.measured["arrival_s"].to_numpy()
    return float(times[-1] - times[0]) * len(times) / max(1, len(times) - 1)


def demand_of(
    whole: Workload,
    max_model_len: int,
    *,
    speed: float = 1.0,
    too_long: Literal["refuse", "skip", "clip"] = "refuse",
    is_peak: bool = False,
) -> Demand:
    """A window that the user chose `is_peak`, and so is a trace that is hardly longer than one."""
    if whole.requests["arrival_s"].null_count() or not span_s(whole):
        raise InputError(
            f"A plan needs requests that arrive over time, and those chosen from {whole.trace} do not. "
            "Choose more of it, or give it a rate with `tracefit synth`."
        )
    whole = whole.prepare(Load(too_long=too_long), max_model_len)
    if not span_s(whole):
        raise InputError("Too few requests fit max_model_len. Raise it, or choose --too-long clip.")
    if is_peak or span_s(whole) <= 1.5 * _peak_s(speed):
        return Demand(whole, whole, speed)
    peak = busiest(whole, 0, np.inf, speed)
    assert peak, "the selection is not empty"
    return Demand(whole, peak, speed)


def _peak_s(speed: float) -> float:
    return max(PEAK_S, _SHORTEST_PEAK_S * speed)


def busiest(
    whole: Workload, since_s: float, until_s: float, speed: float, length_s: float = 0
) -> Workload | None:
    """The window with the most token work between two times, with its lead-in. None if nothing arrives."""
    times = whole.requests["arrival_s"].to_numpy()
    first, last = np.searchsorted(times, [since_s, until_s])
    if first == last:
        return None
    part, times, length_s = (
        whole.requests[int(first) : int(last)],
        times[first:last],
        max(length_s, _peak_s(speed)),
    )
    total = np.zeros(len(times) + 1, np.int64)
    total[1:] = part["output_tokens"].to_numpy()
    total *= OUTPUT_WEIGHT
    total[1:] += part["prompt_tokens"].to_numpy()
    np.cumsum(total, out=total)
    most, start_s = -1, 0.0
    for row in range(0, len(times), _MOST_AT_ONCE):  # in place and in pieces, for a long log
        starts_s = times[row : row + _MOST_AT_ONCE]
        work = total[np.searchsorted(times, starts_s + length_s)] - total[row : row + len(starts_s)]
        if work.max() > most:
            most, start_s = work.max(), float(starts_s[work.argmax()])
    label = f"window=busiest:{duration_text(length_s)}"
    return _part(whole, start_s, min(length_s, until_s - start_s), speed, label)


def token_work(window: Workload | None) -> int:
    """The work by which the busiest window is found."""
    tokens = pl.col("prompt_tokens").cast(pl.Int64) + OUTPUT_WEIGHT * pl.col("output_tokens").cast(pl.Int64)
    return int(window.measured.select(tokens.sum()).item()) if window else 0


def warm_up_s(workload: Workload) -> float:
    """How much earlier traffic is run, unmeasured, to fill the server before a stretch of this workload."""
    return _LEAD_IN_WITH_REUSE_S if workload.hash_block_size else _LEAD_IN_S


def _part(whole: Workload, start_s: float, length_s: float, speed: float, label: str) -> Workload:
    lead_in_s = warm_up_s(whole) * max(1, speed)
    begin, end = np.searchsorted(
        whole.requests["arrival_s"].to_numpy(), [start_s - lead_in_s, start_s + length_s]
    )
    rows = whole.requests[int(begin) : int(end)].with_columns(_ARRIVAL - start_s, lead_in=start_s > _ARRIVAL)
    return replace(whole, requests=rows, label=label if whole.label == "all" else f"{whole.label} {label}")


@dataclass(frozen=True)
class Hour:
    number: int  # from the first request
    requests: int
    attainment: float


def worst_of(hours: Iterable[Hour]) -> Hour:
    return min(hours, key=lambda hour: (hour.attainment, -hour.requests, -hour.number))


@dataclass(frozen=True, eq=False)
class Window:
    """Each class must keep its attainment over the whole log, and in each hour and each window of it.

    In such a part one miss is always allowed: among a handful of requests it says nothing about a share.
    """

    traffic: Traffic
    limits: RequestLimits
    hour: NDArray[np.int32]  # of each request; 0 unless this is the whole log, or a stretch of it
    cell: NDArray[np.int32]  # its hour and class
    allowed: NDArray[np.float64]  # misses, by hour and class
    allowed_in_all: NDArray[np.float64]  # by class
    itl_ms: float | None
    itl_target: float
    is_whole: bool
    is_peak: bool  # over a longer stretch, a rising TTFT is the day's curve and no backlog
    digest: str
    scrape_s: float | None  # of traffic that was rebuilt from metrics

    @classmethod
    def of(cls, workload: Workload, slo: Slo, *, is_whole: bool = False, is_peak: bool = False) -> "Window":
        traffic, limits = Traffic.of(under_slo(workload, slo)), RequestLimits.of(slo, workload.requests)
        targets = np.array([each.attainment for each in limits.classes])
        hour = (traffic.arrival_s.clip(0) // HOUR_S * is_whole).astype(np.int32)
        cell = hour * len(targets) + limits.number
        counts = np.bincount(cell[traffic.measured], minlength=(hour[-1] + 1) * len(targets))
        counts = counts.reshape(-1, len(targets))
        allowed = allowed_misses(counts, targets).clip(1)
        in_all = allowed_misses(counts.sum(axis=0), targets) if is_whole else allowed[0]
        arrays = (limits.number, traffic.measured, traffic.session, allowed, in_all)
        digest = hashlib.sha256(b"".join(each.tobytes() for each in arrays)).hexdigest()
        scrape_s = scrape_interval_s(workload)
        digest += repr((workload.digest(), workload.hash_block_size, is_peak, scrape_s))
        return cls(
            traffic,
            limits,
            hour,
            cell,
            allowed,
            in_all,
            slo.itl_ms,
            slo.attainment,
            is_whole,
            is_peak,
            digest,
            scrape_s,
        )

    def traffic_at(self, range_end: str) -> Traffic:
        """Metrics do not show the bursts within a scrape, so those differ between the ends of the range."""
        if not self.scrape_s or range_end == "expected":
            return self.traffic
        move = bunched if range_end == "slow" else evened
        return replace(self.traffic, arrival_s=move(self.traffic.arrival_s, self.scrape_s))

    def keeps(self, missed: Flags) -> bool:
        misses = self._misses(missed)
        return bool((misses <= self.allowed).all() and (misses.sum(axis=0) <= self.allowed_in_all).all())

    def slow_gap_excess(self, slow_gaps: Ints, gaps: Ints) -> NDArray[np.float64]:
        """For each hour, its gaps over the ITL limit as a multiple of those allowed. Above 1, it misses."""
        slow, every = (np.bincount(self.hour, each * self.traffic.measured) for each in (slow_gaps, gaps))
        return np.asarray(slow / allowed_misses(every.astype(np.int64), np.array(self.itl_target)).clip(1))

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

    demand: Demand
    windows: tuple[Window, ...]  # the peak, and then the whole log's stretches if that is longer
    slo: Slo
    max_replicas: int
    headroom: float  # at the expected step time, a fleet must also carry this share more

    @classmethod
    def of(cls, demand: Demand, slo: Slo, max_replicas: int = 512, headroom: float = HEADROOM) -> "Task":
        is_short = demand.peak is demand.whole
        peak = Window.of(demand.peak, slo, is_whole=is_short, is_peak=True)
        stretches = (Window.of(each, slo, is_whole=True) for each in ([] if is_short else demand.stretches))
        return cls(demand, (peak, *stretches), slo, max_replicas, headroom)

    @property
    def peak(self) -> Traffic:
        return self.windows[0].traffic

    @property
    def stretches(self) -> tuple[Window, ...]:
        """Together they measure each request of the log once."""
        return self.windows[1:] or self.windows

    @cached_property
    def whole(self) -> Window:
        """For what cannot be simulated a stretch at a time."""
        first, *others = self.stretches
        return Window.of(self.demand.whole, self.slo, is_whole=True) if others else first

    @property
    def load(self) -> Load:
        return Load(speed=self.demand.speed)
