"""The one way in which a job runs the simulator: to the end, or as a trial that is judged by an SLO."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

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
from tracefit.replay.simulator.calibration import RangeEnd
from tracefit.replay.simulator.engine.simulation import Simulation, Traffic
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.simulator.prediction import ranges_of
from tracefit.replay.simulator.scheduler_config import SchedulerConfig
from tracefit.replay.simulator.step_cost import StepCost
from tracefit.replay.workload.options import Load

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()

_CHECKPOINTS = (0.1, 0.2, 0.3, 0.45, 0.6, 0.75, 0.9)  # shares of the arrivals' span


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
    stops = [] if to_the_end else [share * traffic.arrival_s[-1] / load.speed for share in _CHECKPOINTS]
    costs = fleet.step_costs(step_factor)

    def attempt(fleet: Fleet, until_preemption: bool) -> Simulation | None:
        simulation = Simulation(traffic, load, fleet, costs=costs, slow_gap_ms=window.itl_ms)
        for stop_s in (*stops, None):
            simulation.advance(stop_s)
            if until_preemption and simulation.requests["preemptions"].any():
                return None
            if simulation.finished or _slow_gap_excess(simulation, window).max() > 1:
                break
            if not window.keeps(_misses(simulation, window, ttft_factor, stop_s)[0]):
                break
        stopped_s.append(stop_s)
        return simulation

    # Where no prompts are alike, only a preempted request can use the prefix cache. Until one is, blocks
    # need only be counted, which is faster. With a state that would change the layout.
    simulation, stopped_s = None, list[float | None]()
    stateless = all(group.kind != "state" for group in fleet.replica.scheduler.cache_groups)
    if (
        fleet.replica.scheduler.enable_prefix_caching
        and stateless
        and fleet.is_uniform
        and not len(traffic.hashes)
        and not fleet.replica.offload_gib
    ):
        counted = fleet.with_flags(enable_prefix_caching=False)
        simulation = attempt(counted, until_preemption=True)
    simulation = simulation or attempt(fleet, until_preemption=False)
    assert simulation
    return judged(simulation, window, fleet, load, ttft_factor, stopped_s[0])


def missed_requests(window: Window, fleet: Fleet, load: Load) -> Flags:
    """The measured requests that miss the SLO, at the expected step time."""
    return _misses(run(window.traffic, fleet, load), window, 1.0, None)[0]


def _latencies(simulation: Simulation, ttft_factor: float, now_s: float | None) -> dict[str, Floats]:
    """The latencies so far. A request that still waits for its first token has the TTFT of its wait."""
    latencies = latencies_ms(simulation)
    if now_s is not None:
        unanswered = np.isnan(latencies["ttft"])
        latencies["ttft"][unanswered] = now_s * 1e3 - simulation.times["arrival_ns"][unanswered] / 1e6
    return with_ttft_scaled(latencies, ttft_factor)


def _misses(
    simulation: Simulation, window: Window, ttft_factor: float, now_s: float | None
) -> tuple[Flags, Flags]:
    """The measured requests that are sure to miss the SLO, and those of them whose first token is late."""
    times, over = simulation.times, window.limits.exceeded(_latencies(simulation, ttft_factor, now_s))
    refused = (simulation.requests["delivered"] == 0) & times["done"]
    late = (refused | over.get("ttft", False)) & times["measured"]
    return np.any([late, *over.values()], axis=0) & times["measured"], late


def _slow_gap_excess(simulation: Simulation, window: Window) -> Floats:
    """`Window.slow_gap_excess`, if every token that is still to come is in time."""
    if not window.itl_ms:
        return np.zeros(1)
    times = simulation.times
    to_come = np.where(times["done"], 0, window.traffic.output - times["streamed"])
    return window.slow_gap_excess(times["slow_gaps"], times["gaps"] + to_come)


def _strain(
    simulation: Simulation,
    window: Window,
    missed: Flags,
    hour: int | None,
    ttft_factor: float,
    now_s: float | None,
) -> Strain:
    """The strain of the requests that have arrived, in `hour` if one misses, and in their hardest class."""
    times, limits, latencies = simulation.times, window.limits, _latencies(simulation, ttft_factor, now_s)
    among = times["measured"] & (times["arrival_ns"] <= (np.inf if now_s is None else now_s * 1e9))
    if hour is not None:
        among &= window.hour == hour
    late, slow = np.zeros((2, len(among)))
    for name, limit_ms in limits.limits_ms.items():
        ratio = np.nan_to_num(latencies[name] / limit_ms)
        waited = 2 * latencies["ttft"] > latencies["e2e"] if name == "e2e" else name == "ttft"
        late, slow = np.maximum(late, ratio * waited), np.maximum(slow, np.where(waited, 0, ratio))
    found: list[tuple[float, ...]] = [(0, 0, 0, 0)]
    for number, each in enumerate(limits.classes):
        if count := np.count_nonzero(own := among & (limits.number == number)):
            target = each.attainment or 1
            used = [late[own], slow[own], np.maximum(late, slow)[own]]
            at_target = np.quantile(used, target, axis=1, method="inverted_cdf")
            found.append((*at_target, np.count_nonzero(missed & own) / max(1, count * (1 - target))))
    if window.itl_ms:
        excess = times["slow_gaps"][among].sum() / max(
            1, times["gaps"][among].sum() * (1 - window.itl_target)
        )
        found.append(
            (0, excess**0.25, excess**0.25, excess)
        )  # a share of slow gaps grows far faster than a latency
    return Strain(*np.max(found, axis=0).tolist())


def judged(
    simulation: Simulation,
    window: Window,
    fleet: Fleet,
    load: Load,
    ttft_factor: float = 1.0,
    now_s: float | None = None,
) -> Trial:
    """Judge a simulation that has finished, or has come as far as `now_s`."""
    config, measured, requests = fleet.replica.scheduler, window.traffic.measured, simulation.requests
    missed, late = _misses(simulation, window, ttft_factor, now_s)
    attained, slow_gaps = window.limits.attained(missed, measured), _slow_gap_excess(simulation, window)
    meets = window.keeps(missed) and bool(slow_gaps.max() <= 1)
    gaps = int(simulation.times["gaps"][measured].sum())
    prompt_tokens = int(requests["prompt"][measured].sum())
    summary = Summary(
        requests=int(measured.sum()),
        failed=0,
        prompt_tokens=prompt_tokens,
        output_tokens=int(requests["delivered"][measured].sum()),
        slo_attainment=attained.overall,
        itl_attainment=attainment(int(simulation.times["slow_gaps"][measured].sum()), gaps)
        if window.itl_ms and gaps
        else None,
        preemptions=len(simulation.preemptions),
        peak_kv_usage=float(simulation.kv_usage(simulation.fullest).max()),
        prefix_hit_rate=int(requests["first_hit"][measured].sum()) / prompt_tokens,
    )
    if simulation.finished:
        watches_backlog = meets and window.is_peak and not load.concurrency
        summary = _with_latencies(summary, simulation, ttft_factor, watches_backlog)
    engines = simulation.state.engines
    largest_batch = int(engines["most_running"].max())
    # Admission asks for room for a whole request. With shared prefixes, any change of size changes the hits.
    longest = int((requests["prompt"] + requests["output"]).max())
    needed: float = engines["most_blocks"].max() + config.blocks_held(longest, decoding=False) + 1
    if requests["shared_blocks"].any() or requests["preemptions"].any() or not fleet.is_uniform:
        needed = np.inf
    if 2 * np.count_nonzero(late) < np.count_nonzero(missed) or slow_gaps.max() > 1:
        limited_by = "decode speed"
    elif cache_full(summary.peak_kv_usage, summary.preemptions):
        limited_by = "KV cache"
    elif largest_batch >= config.max_num_seqs and not load.concurrency:
        limited_by = "max_num_seqs"
    else:
        limited_by = "prefill speed"
    hardest = int(slow_gaps.argmax()) if slow_gaps.max() > 1 else window.hardest_hour(missed)
    strain = _strain(simulation, window, missed, hardest, ttft_factor, now_s)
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
