"""The one way in which a job runs the simulator: to the end, or as a trial that is judged by an SLO."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
import polars as pl

from tracefit.analysis.metrics.attainment import Attained, Flags, Floats
from tracefit.analysis.metrics.definitions import (
    FULL_CACHE,
    attainment,
    cache_full,
    latencies_ms,
    with_ttft_scaled,
)
from tracefit.analysis.metrics.summary import Summary, backlog_grows
from tracefit.analysis.whatif.demand import Hour, Window
from tracefit.replay.core.progress import tracking
from tracefit.replay.simulator.calibration import RangeEnd
from tracefit.replay.simulator.engine.clock import NEVER
from tracefit.replay.simulator.engine.simulation import Simulation, Traffic
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.simulator.prediction import ranges_of
from tracefit.replay.simulator.scheduler_config import SchedulerConfig
from tracefit.replay.simulator.step_cost import StepCost
from tracefit.replay.workload.options import Load

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Searches start threads of their own, and each trial takes memory. One more runs while another is in Python.
_TRIALS_AT_ONCE = threading.Semaphore(CORES + 1)
_INTERRUPTED = threading.Event()  # Ctrl-C reaches only the main thread

_CHECKPOINTS = (0.1, 0.2, 0.3, 0.45, 0.6, 0.75, 0.9)  # shares of the arrivals' span
_ROWS_AT_A_TIME = 4096  # whose records stay in the processor's cache while their fields are read


Item = TypeVar("Item")
Found = TypeVar("Found")


def on_all_cores(
    doing: str, work: Callable[[Item], Found], items: Sequence[Item], threads: int = CORES
) -> Iterator[Found]:
    """The results in order, with progress. The compiled loop frees the GIL, so threads are enough."""
    pool = ThreadPoolExecutor(threads)
    try:
        with tracking(doing, len(items)) as progress:
            for future in [pool.submit(work, item) for item in items]:
                while not wait([future], timeout=0.2).done:  # Polars keeps Ctrl-C from ending a longer wait
                    pass
                progress.done += 1
                yield future.result()
    except KeyboardInterrupt:
        _INTERRUPTED.set()
        try:
            pool.shutdown(cancel_futures=True)
        finally:
            _INTERRUPTED.clear()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


class Strain(NamedTuple):
    """How near the requests so far are to the SLO. Each figure is above 1 where they miss it."""

    late: float  # TTFT at the percentile of the attainment, over its limit
    slow: float  # the same for the pace of the replies
    worst: float  # the same for whichever of the two is worse for each request
    misses: float  # the misses, over those that are allowed


@dataclass(frozen=True)
class Trial:
    """After an early stop the figures cover only the part that ran, and attainments are upper bounds."""

    meets: bool
    summary: Summary
    attained: Attained
    worst_hour: Hour
    hardest_hour: int | None
    limited_by: str  # what the misses, if there are any, come from
    strain: Strain
    largest_batch: int
    config: SchedulerConfig
    blocks_needed: float  # a cache of at least this many never runs short; infinite if that is not known

    def under(self, config: SchedulerConfig) -> "Trial | None":
        """The same for another max_num_seqs or cache size, if neither was felt and steps cost the same."""
        ours, theirs = self.config.num_gpu_blocks, config.num_gpu_blocks
        if config == self.config:
            return self
        if self.largest_batch >= min(self.config.max_num_seqs, config.max_num_seqs):
            return None
        if ours != theirs and self.blocks_needed > (FULL_CACHE - config.watermark) * (min(ours, theirs) - 1):
            return None
        used = round((self.summary.peak_kv_usage or 0) * (ours - 1))
        return replace(self, summary=replace(self.summary, peak_kv_usage=used / (theirs - 1)), config=config)


def run(
    traffic: Traffic,
    fleet: Fleet,
    load: Load | None = None,
    *,
    costs: Sequence[StepCost] | None = None,
    keeps_phases: bool = False,
) -> Simulation:
    """The finished simulation. By default requests arrive at their recorded times."""
    simulation = Simulation(traffic, load or Load(), fleet, costs=costs, keeps_phases=keeps_phases)
    simulation.advance()
    return simulation


def run_trial(
    window: Window,
    fleet: Fleet,
    load: Load,
    range_end: RangeEnd = "expected",
    *,
    to_the_end: bool = False,
) -> Trial:
    """A simulation that stops as soon as the SLO is out of reach."""
    traffic, (step_factor, ttft_factor) = window.traffic_at(range_end), ranges_of(fleet).factors(range_end)
    first_s, last_s = window.traffic.arrival_s[traffic.measured.argmax()], traffic.arrival_s[-1]
    stops = (
        [] if to_the_end else [(first_s + share * (last_s - first_s)) / load.speed for share in _CHECKPOINTS]
    )
    costs = fleet.step_costs(step_factor)
    with _TRIALS_AT_ONCE:
        if _INTERRUPTED.is_set():
            raise CancelledError
        simulation = Simulation(traffic, load, fleet, costs=costs, slow_gap_ms=window.itl_ms)
        watch = Watch(simulation, window, ttft_factor)
        for stop_s in (*stops, None):
            watch.advance(stop_s)
            if simulation.finished or not watch.may_hold:
                break
        return watch.judged(fleet, load)


def missed_requests(window: Window, fleet: Fleet, load: Load) -> Flags:
    """The measured requests that miss the SLO, at the expected step time."""
    watch = Watch(Simulation(window.traffic, load, fleet), window)
    watch.advance()
    return watch.missed


class Watch:
    """A simulation of a window, and how its requests have fared so far."""

    def __init__(self, simulation: Simulation, window: Window, ttft_factor: float = 1.0) -> None:
        self.simulation, self.window, self.ttft_factor = simulation, window, ttft_factor
        count = len(simulation.times)
        self.latencies = {name: np.full(count, np.nan) for name in {"ttft", *window.limits.limits_ms}}
        self.missed = np.zeros(count, np.bool_)  # the measured requests that are sure to miss the SLO
        self.late = np.zeros(count, np.bool_)  # those of them whose first token is late
        self._arrival_ns = simulation.times["arrival_ns"].copy()
        self._answered = self._arrived = 0  # all requests before these have

    def advance(self, stop_s: float | None = None) -> None:
        """Run on. A request that then still waits for its first token has the TTFT of its wait."""
        simulation, window = self.simulation, self.window
        simulation.advance(stop_s)
        stop_ns = NEVER if stop_s is None else int(stop_s * 1e9)
        self._arrived = int(np.searchsorted(self._arrival_ns, stop_ns, "right"))
        for first in range(self._answered, self._arrived, _ROWS_AT_A_TIME):
            rows = slice(first, min(first + _ROWS_AT_A_TIME, self._arrived))
            latencies, done = latencies_ms(simulation, rows), simulation.times["done"][rows]
            unanswered = np.isnan(latencies["ttft"])
            if stop_s is not None:
                latencies["ttft"][unanswered] = stop_s * 1e3 - self._arrival_ns[rows][unanswered] / 1e6
            latencies = with_ttft_scaled(latencies, self.ttft_factor)
            for name, known in self.latencies.items():
                known[rows] = latencies[name]
            over, measured = window.limits.exceeded(latencies, rows), window.traffic.measured[rows]
            self.late[rows] = ((unanswered & done) | over.get("ttft", False)) & measured
            self.missed[rows] = np.any([self.late[rows], *over.values()], axis=0) & measured
            if self._answered == first:
                self._answered += int(np.append(unanswered | ~done, True).argmax())

    @property
    def may_hold(self) -> bool:
        return self.window.keeps(self.missed) and bool(self._slow_gap_excess().max() <= 1)

    def _slow_gap_excess(self) -> Floats:
        """`Window.slow_gap_excess`, if every token that is still to come is in time."""
        if not self.window.itl_ms:
            return np.zeros(1)
        times = self.simulation.times
        to_come = np.where(times["done"], 0, self.window.traffic.output - times["streamed"])
        return self.window.slow_gap_excess(times["slow_gaps"], times["gaps"] + to_come)

    def _strain(self, hour: int | None) -> Strain:
        """That of the requests that have arrived, in `hour` if one misses, and in their hardest class."""
        window, times, limits = self.window, self.simulation.times, self.window.limits
        among = window.traffic.measured & (hour is None or window.hour == hour)
        among[self._arrived :] = False
        latencies = {name: values[among] for name, values in self.latencies.items()}
        late, slow = np.zeros((2, len(latencies["ttft"])))
        for name, limit_ms in limits.limits_ms.items():
            ratio = np.fmax(latencies[name] / limit_ms[among], 0)
            waited = 2 * latencies["ttft"] > latencies["e2e"] if name == "e2e" else name == "ttft"
            late, slow = np.maximum(late, ratio * waited), np.maximum(slow, np.where(waited, 0, ratio))
        found: list[tuple[float, ...]] = [(0, 0, 0, 0)]
        for number, each in enumerate(limits.classes):
            if count := np.count_nonzero(own := limits.number[among] == number):
                target = each.attainment or 1
                used = [late[own], slow[own], np.maximum(late, slow)[own]]
                at_target = np.quantile(used, target, axis=1, method="inverted_cdf")
                misses = np.count_nonzero(self.missed[among] & own)
                found.append((*at_target, misses / max(1, count * (1 - target))))
        if window.itl_ms:
            allowed = times["gaps"][among].sum() * (1 - window.itl_target)
            excess = times["slow_gaps"][among].sum() / max(1, allowed)
            # A share of slow gaps grows far faster than a latency.
            found.append((0, excess**0.25, excess**0.25, excess))
        return Strain(*np.max(found, axis=0).tolist())

    def judged(self, fleet: Fleet, load: Load) -> Trial:
        """Judge it as far as it has come."""
        simulation, window, missed = self.simulation, self.window, self.missed
        config, traffic, requests = fleet.replica.scheduler, window.traffic, simulation.requests
        measured, meets, slow_gaps = traffic.measured, self.may_hold, self._slow_gap_excess()
        attained = window.limits.attained(missed, measured)
        gaps = int(simulation.times["gaps"][measured].sum()) if window.itl_ms else 0
        prompt_tokens = int(traffic.prompt[measured].sum())
        summary = Summary(
            requests=int(measured.sum()),
            failed=0,
            prompt_tokens=prompt_tokens,
            output_tokens=int(requests["delivered"][measured].sum()),
            slo_attainment=attained.overall,
            itl_attainment=attainment(int(simulation.times["slow_gaps"][measured].sum()), gaps)
            if gaps
            else None,
            preemptions=len(simulation.preemptions),
            peak_kv_usage=float(simulation.kv_usage(simulation.fullest).max()),
            prefix_hit_rate=int(requests["first_hit"][measured].sum()) / prompt_tokens,
        )
        if simulation.finished:
            watches_backlog = meets and window.is_peak and not load.concurrency
            summary = _with_latencies(summary, simulation, self.ttft_factor, watches_backlog)
        engines = simulation.state.engines
        largest_batch = int(engines["most_running"].max())
        # Admission asks for room for a whole request. With shared prefixes, any other size changes the hits.
        longest = int((traffic.prompt + traffic.output).max())
        needed: float = engines["most_blocks"].max() + config.blocks_held(longest, decoding=False) + 1
        if not fleet.is_uniform or requests["shared_blocks"].any() or requests["preemptions"].any():
            needed = np.inf
        if 2 * np.count_nonzero(self.late) < np.count_nonzero(missed) or slow_gaps.max() > 1:
            limited_by = "decode speed"
        elif cache_full(summary.peak_kv_usage, summary.preemptions):
            limited_by = "KV cache"
        elif largest_batch >= config.max_num_seqs and not load.concurrency:
            limited_by = "max_num_seqs"
        else:
            limited_by = "prefill speed"
        hardest = int(slow_gaps.argmax()) if slow_gaps.max() > 1 else window.hardest_hour(missed)
        strain = self._strain(hardest)
        if summary.overloaded:
            # A backlog misses whatever the limit on TTFT, and the more so the longer it is.
            backlog = max(strain.late, 1 + (summary.ttft_p95_ms or 0) / 1000 / (summary.span_s or 1))
            strain = Strain(backlog, strain.slow, max(backlog, strain.worst), np.inf)
        return Trial(
            meets and not summary.overloaded,
            summary,
            attained,
            window.worst_hour(missed),
            hardest,
            limited_by,
            strain,
            largest_batch,
            config,
            float(needed),
        )


def _with_latencies(summary: Summary, simulation: Simulation, ttft_factor: float, backlog: bool) -> Summary:
    measured = simulation.times["measured"]
    arrival, first, last = (simulation.times[f"{name}_ns"][measured] for name in ("arrival", "first", "last"))
    columns = {"request_id": np.arange(len(first)), "arrival_us": arrival // 1000, "first_us": first // 1000}
    p95 = {
        name: float(np.percentile(known, 95))
        for name, values in latencies_ms(simulation).items()
        if len(known := values[measured & ~np.isnan(values)])
    }
    return replace(
        summary,
        overloaded=backlog and backlog_grows(pl.DataFrame(columns)),
        span_s=float(arrival.max() - arrival.min()) / 1e9,
        duration_s=float(last.max() - arrival.min()) / 1e9,
        e2e_mean_ms=float((last - arrival).mean()) / 1e6,
        ttft_p95_ms=p95["ttft"] * ttft_factor if "ttft" in p95 else None,
        tpot_p95_ms=p95.get("tpot"),
        e2e_p95_ms=p95.get("e2e"),
        worst_gap_p95_ms=p95.get("worst_gap"),
    )
