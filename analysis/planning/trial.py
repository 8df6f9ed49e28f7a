"""One simulation of a fleet, judged by the SLO. It stops as soon as the SLO is out of reach."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tracefit.analysis.metrics.definitions import FULL_CACHE, attainment, cache_full, exceeds
from tracefit.analysis.metrics.simulated import latencies_ms
from tracefit.analysis.metrics.summary import Summary, backlog_grows
from tracefit.analysis.slo import Slo
from tracefit.replay.simulator.deployment import Deployment
from tracefit.replay.simulator.engine.simulation import Simulation, Traffic
from tracefit.replay.simulator.prediction import ranges_of
from tracefit.replay.simulator.scheduler_config import SchedulerConfig
from tracefit.replay.workload.options import Load

Pace = Literal["slow", "expected", "fast"]  # the ends and the middle of the prediction's range
Flags = NDArray[np.bool_]

_CHECKPOINTS = (0.1, 0.2, 0.35, 0.5, 0.75, 1.0)  # shares of the arrivals' span


@dataclass(frozen=True)
class Trial:
    """After an early stop the figures cover only the part that ran, and the attainment is an upper bound."""

    summary: Summary
    limited_by: str  # what the misses, if there are any, come from
    largest_batch: int
    config: SchedulerConfig
    blocks_needed: (
        float  # a cache of at least this many blocks never runs short; infinite if that is not known
    )

    def under(self, config: SchedulerConfig) -> "Trial | None":
        """The same for a config with another max_num_seqs or cache size, if neither limit was felt."""
        ours, theirs = self.config.num_gpu_blocks, config.num_gpu_blocks
        if self.largest_batch >= min(self.config.max_num_seqs, config.max_num_seqs):
            return None
        if ours != theirs and self.blocks_needed > (FULL_CACHE - config.watermark) * (min(ours, theirs) - 1):
            return None
        used = round((self.summary.peak_kv_usage or 0) * (ours - 1))
        return replace(self, summary=replace(self.summary, peak_kv_usage=used / (theirs - 1)), config=config)


def run_trial(
    traffic: Traffic,
    fleet: Deployment,
    slo: Slo,
    load: Load,
    pace: Pace = "expected",
    *,
    to_the_end: bool = False,
) -> Trial:
    """At an end of the range every step is scaled as TPOT is, and TTFT by what is left of its own range."""
    ranges, end = ranges_of(fleet), 1 if pace == "slow" else 0
    step_factor = 1.0 if pace == "expected" else ranges.tpot[end]
    ttft_factor = 1.0 if pace == "expected" else ranges.ttft[end] / step_factor
    limits = (slo.ttft_ms or np.inf) / ttft_factor, slo.tpot_ms or np.inf
    allowed = (1 - slo.attainment) * traffic.measured.sum() + 1e-6
    stops = [] if to_the_end else [share * traffic.arrival_s[-1] / load.speed for share in _CHECKPOINTS]
    cost = fleet.step_cost.scaled(step_factor)

    def run(deployment: Deployment, until_preemption: bool) -> tuple[Simulation, Flags, Flags] | None:
        simulation = Simulation(traffic, load, deployment, cost=cost)
        for stop_s in (*stops, None):
            simulation.advance(stop_s)
            if until_preemption and simulation.requests["preemptions"].any():
                return None
            late, slow = _misses(simulation, limits, stop_s)
            if simulation.finished or np.count_nonzero(late | slow) > allowed:
                break
        return simulation, late, slow

    # Where no prompts are alike, only a preempted request can use the prefix cache. Until one is, blocks
    # need only be counted, which is faster.
    outcome = None
    stateless = all(group.kind != "state" for group in fleet.scheduler.cache_groups)  # or the layout changes
    if fleet.scheduler.enable_prefix_caching and stateless and not len(traffic.hashes):
        outcome = run(fleet.with_flags(enable_prefix_caching=False), until_preemption=True)
    outcome = outcome or run(fleet, until_preemption=False)
    assert outcome
    return _judged(*outcome, fleet, slo, timed=not load.concurrency, ttft_factor=ttft_factor)


def _misses(simulation: Simulation, limits: tuple[float, float], now_s: float | None) -> tuple[Flags, Flags]:
    """The measured requests that are sure to miss the limit on TTFT, and that on TPOT."""
    latencies, times = latencies_ms(simulation), simulation.times
    unanswered = np.isnan(latencies["ttft"])
    if now_s is not None and not simulation.finished:
        unanswered &= now_s * 1e3 - times["arrival_ns"] / 1e6 > limits[0]
    late = exceeds(latencies["ttft"], limits[0]) | unanswered
    return late & times["measured"], exceeds(latencies["tpot"], limits[1]) & times["measured"]


def _judged(
    simulation: Simulation,
    late: Flags,
    slow: Flags,
    fleet: Deployment,
    slo: Slo,
    *,
    timed: bool,
    ttft_factor: float,
) -> Trial:
    config, fullest, measured = fleet.scheduler, simulation.fullest, simulation.times["measured"]
    count = int(measured.sum())
    summary = Summary(
        requests=count,
        failed=0,
        prompt_tokens=int(simulation.requests["prompt"][measured].sum()),
        output_tokens=int(simulation.requests["delivered"][measured].sum()),
        slo_attainment=attainment(int(np.count_nonzero(late | slow)), count),
        preemptions=len(simulation.preemptions),
        peak_kv_usage=float(fullest["used_blocks"].max() / (config.num_gpu_blocks - 1)),
    )
    if simulation.finished:
        arrival, first, last = (
            simulation.times[name][measured] for name in ("arrival_ns", "first_ns", "last_ns")
        )
        latencies = latencies_ms(simulation)
        tpot = latencies["tpot"][measured & ~np.isnan(latencies["tpot"])]
        rows = pl.DataFrame(
            {"request_id": np.arange(count), "arrival_us": arrival // 1000, "first_us": first // 1000}
        )
        summary = replace(
            summary,
            overloaded=timed and summary.meets(slo) and backlog_grows(rows),
            span_s=float(arrival.max() - arrival.min()) / 1e9,
            duration_s=float(last.max() - arrival.min()) / 1e9,
            ttft_p95_ms=float(np.percentile(latencies["ttft"][measured], 95)) * ttft_factor,
            tpot_p95_ms=float(np.percentile(tpot, 95)) if len(tpot) else None,
        )
    engines, requests = simulation.state.engines, simulation.requests
    largest_batch = int(engines["most_running"].max())
    # Admission asks for room for a whole request. With shared prefixes, any change of size changes the hits.
    longest = int((requests["prompt"] + requests["output"]).max())
    needed: float = engines["most_blocks"].max() + config.blocks_held(longest, decoding=False) + 1
    if requests["shared_blocks"].any() or requests["preemptions"].any():
        needed = np.inf
    if np.count_nonzero(slow) > np.count_nonzero(late):
        limited_by = "decode speed"
    elif cache_full(summary.peak_kv_usage, summary.preemptions):
        limited_by = "KV cache"
    else:
        limited_by = "max_num_seqs" if largest_batch >= config.max_num_seqs and timed else "prefill speed"
    return Trial(summary, limited_by, largest_batch, config, float(needed))
