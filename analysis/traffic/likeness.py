"""Checking a profile by what it is for: its source and its copies, simulated side by side."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tracefit.analysis.metrics.definitions import latencies_ms
from tracefit.replay.core.errors import InputError
from tracefit.replay.simulator.engine.simulation import Simulation, Traffic
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload import diagnostics
from tracefit.replay.workload.options import Load, Selection
from tracefit.replay.workload.profile import Profile
from tracefit.replay.workload.select import select
from tracefit.replay.workload.synth import synth
from tracefit.replay.workload.workload import Workload

HIT_RATE_GAP, TTFT_GAP = 0.05, 0.15
SEEDS = (0, 1, 2)


@dataclass(frozen=True)
class Behaviour:
    hit_rate: float
    ttft_p50_ms: float | None
    ttft_p95_ms: float | None
    tpot_p95_ms: float | None
    e2e_p95_ms: float | None


@dataclass(frozen=True)
class Likeness:
    """A trace beside its copies, which are `alike` if each has about its hit rate and p95 TTFT."""

    source: Behaviour
    copies: list[Behaviour]
    alike: bool
    warnings: list[str]


def behaviour(trace: Trace, fleet: Fleet, warnings: list[str] | None = None) -> Behaviour:
    """At the recorded times. Requests past max_model_len are clipped, which `warnings` is told."""
    load = Load(too_long="clip")
    whole = select(trace, Selection(log_model="*"))  # the models were chosen when it was fitted
    workload = whole.prepare(load, fleet.replica.scheduler.max_model_len)
    if warnings is not None:
        warnings += (each for each in workload.warnings if each not in trace.warnings)
    return behaviour_of(workload, fleet, load)


def behaviour_of(workload: Workload, fleet: Fleet, load: Load) -> Behaviour:
    """Simulate a workload that fits max_model_len, and give the figures of its measured requests."""
    traffic = Traffic.of(workload)
    simulation = Simulation(traffic, load, fleet)
    while not simulation.finished:
        simulation.advance()
    requests, latencies = simulation.requests[traffic.measured], latencies_ms(simulation)

    def percentile(name: str, level: int) -> float | None:
        values = latencies[name][traffic.measured & ~np.isnan(latencies[name])]
        return float(np.percentile(values, level)) if len(values) else None

    return Behaviour(
        float(requests["first_hit"].sum() / requests["prompt"].sum()),
        percentile("ttft", 50),
        percentile("ttft", 95),
        percentile("tpot", 95),
        percentile("e2e", 95),
    )


def likeness(trace: Trace, profile: Profile, fleet: Fleet, seeds: Sequence[int] = SEEDS) -> Likeness:
    """`profile` was fitted to `trace`."""
    if not trace.timed:
        raise InputError(
            f"{trace.name} has no arrival times to simulate. Its profile is stored: drop --model."
        )
    warnings: list[str] = [*fleet.warnings]
    source = behaviour(trace, fleet, warnings)
    copies = [behaviour(synth(profile, seed=seed), fleet) for seed in seeds]
    points = max(abs(copy.hit_rate - source.hit_rate) for copy in copies)
    change = max(abs((copy.ttft_p95_ms or 0) / (source.ttft_p95_ms or np.inf) - 1) for copy in copies)
    if not (alike := points <= HIT_RATE_GAP and change <= TTFT_GAP):
        warnings.append(diagnostics.COPY_DIFFERS(points=100 * points, change=change))
    return Likeness(source, copies, alike, warnings)
