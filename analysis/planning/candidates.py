"""Sizing many candidates: reusing stored results, fanning out, and ranking."""

import hashlib
import json
import logging
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path

from tracefit.analysis.planning.demand import Demand
from tracefit.analysis.planning.sizing import Sizing, Task, families, size_family
from tracefit.analysis.store import Store
from tracefit.replay import simulator
from tracefit.replay.simulator.deployment import Deployment
from tracefit.replay.simulator.gpus import Gpu
from tracefit.replay.simulator.prediction import ranges_of

log = logging.getLogger(__name__)

_MIDDLE_MAX_NUM_SEQS = 128
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()

FanOut = Callable[[Task, Sequence[Deployment]], list[Sizing]]


def on_local_cores(task: Task, deployments: Sequence[Deployment]) -> list[Sizing]:
    """The compiled loop frees the GIL, so threads are enough."""
    pool = ThreadPoolExecutor(CORES)
    try:
        return [each for some in pool.map(partial(size_family, task), families(deployments)) for each in some]
    finally:
        pool.shutdown(cancel_futures=True)


@dataclass(frozen=True)
class Candidate:
    deployment: Deployment
    sizing: Sizing
    spares: int
    key: str | None = None  # stands for all that the sizing depends on; None if it was not simulated
    held_back: bool = False  # see `Space.holds_back`

    @property
    def gpu(self) -> Gpu:
        assert self.deployment.gpu
        return self.deployment.gpu

    @property
    def setup(self) -> tuple[object, ...]:
        """What is rented and loaded. Candidates of one setup differ only in the scheduler's limits."""
        deployment = self.deployment
        layout = replace(
            deployment.parallel, replicas=1, prefill_replicas=deployment.parallel.prefill_replicas > 0
        )
        return (
            self.gpu.name,
            layout,
            deployment.weights.bits,
            deployment.kv_value_bytes,
            deployment.speculation,
        )

    def gpu_count(self, replicas: int) -> int:
        """Of that many replicas, the spares, and any pool for prefill."""
        return replace(self.deployment.parallel, replicas=replicas + self.spares).total_gpus

    def usd_per_hour(self, replicas: int | None) -> float | None:
        """Of that many replicas and the spares."""
        if replicas is None:
            return None
        return round(self.gpu_count(replicas) * (self.gpu.price_per_hour or 0), 6)

    @cached_property
    def order(self) -> tuple[float, ...]:
        """Cheapest at the slow end first, then safest. Those that miss the SLO follow, closest first."""
        sizing, never = self.sizing, float("inf")
        return (
            self.held_back,
            self.usd_per_hour(sizing.replicas) or never,
            (0 if sizing.replicas else self.usd_per_hour(sizing.replicas_expected) or never),
            -self.deployment.weights.bits - self.deployment.kv_value_bytes,
            len(self.deployment.features),
            -(sizing.headroom or 0),
            -round(sizing.slo_attainment_slow or 0, 2),
            abs(
                math.log2(self.deployment.scheduler.max_num_seqs / _MIDDLE_MAX_NUM_SEQS)
            ),  # far from either edge
            -(sizing.slo_attainment_slow or 0),
            -(sizing.slo_attainment or 0),
            sizing.tpot_p95_ms or never,
            sizing.ttft_p95_ms or never,
        )


@dataclass
class Sizer:
    """Sizes candidates for one demand. One that the store has for the same work is not simulated again."""

    store: Store
    demand: Demand
    task: Task
    spares: int
    fan_out: FanOut = on_local_cores
    simulated: int = field(default=0, init=False)
    reused: int = field(default=0, init=False)

    def size(self, deployments: Sequence[Deployment]) -> list[Candidate]:
        keys = [sizing_key(self.task, deployment) for deployment in deployments]
        stored = self.store.query(
            "SELECT reuse_key, sizing FROM parts.plan_candidates WHERE list_contains(?, reuse_key)",
            [keys or [""]],
        )
        sizings = {key: Sizing(**json.loads(text)) for key, text in stored.iter_rows()}
        new = {key: each for key, each in zip(keys, deployments, strict=True) if key not in sizings}
        sizings |= zip(new, self.fan_out(self.task, [*new.values()]) if new else (), strict=True)
        self.simulated, self.reused = self.simulated + len(new), self.reused + len(keys) - len(new)
        return [
            Candidate(each, sizings[key], self.spares, key)
            for key, each in zip(keys, deployments, strict=True)
        ]


def sizing_key(task: Task, deployment: Deployment) -> str:
    """Stands for all that a sizing depends on."""
    assert deployment.gpu
    engine = (deployment.model.shape, deployment.gpu.name, deployment.flags, asdict(deployment.scheduler))
    timing = (deployment.step_cost, ranges_of(deployment), deployment.fit.tested)
    work = (_code_digest(), task.traffic_digest, task.slo, task.growth, task.max_replicas)
    return hashlib.sha256(repr((work, engine, timing)).encode()).hexdigest()[:32]


@cache
def _code_digest() -> str:
    """The code may change while the version's number does not."""
    folders = (Path(__file__).parent, Path(simulator.__file__).parent)
    return hashlib.sha256(
        b"".join(p.read_bytes() for f in folders for p in sorted(f.rglob("*.py")))
    ).hexdigest()


def finalists(candidates: Sequence[Candidate], count: int) -> list[Candidate]:
    """The best of each of the leading setups, among those that meet the SLO at the expected step time.

    Two pools are no one server, so a disaggregated candidate cannot be measured as a finalist.
    """
    best: dict[object, Candidate] = {}
    for candidate in candidates:
        if candidate.sizing.replicas_expected and not candidate.deployment.parallel.prefill_replicas:
            best.setdefault(candidate.setup, candidate)
    return [*best.values()][:count]
