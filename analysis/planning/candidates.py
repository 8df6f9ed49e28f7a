"""Sizing many candidates: reusing stored results, fanning out, and ranking."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

from tracefit.analysis import metrics, whatif
from tracefit.analysis.planning.sizing import Batch, Sizing, off_centre, size_batch
from tracefit.analysis.store import Store
from tracefit.analysis.whatif.window import Task
from tracefit.replay import simulator
from tracefit.replay.core.prices import monthly
from tracefit.replay.core.progress import tracking
from tracefit.replay.deployment import models
from tracefit.replay.deployment.gpus import Gpu
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.simulator.prediction import ranges_of

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()

FanOut = Callable[[Task, Sequence[Batch]], list[list[Sizing]]]


def on_local_cores(task: Task, batches: Sequence[Batch]) -> list[list[Sizing]]:
    """The compiled loop frees the GIL, so threads are enough."""
    pool = ThreadPoolExecutor(CORES)
    try:
        with tracking("Sizing setups", len(batches)) as progress:
            results = []
            for sizings in pool.map(partial(size_batch, task), batches):
                results.append(sizings)
                progress.done += 1
            return results
    finally:
        pool.shutdown(cancel_futures=True)


@dataclass(frozen=True)
class Candidate:
    fleet: Fleet
    sizing: Sizing
    spares: int
    key: str | None = None  # of its batch; None if it was not simulated
    batch: Sequence[Sizing] = ()  # the results of that batch, which later plans reuse
    reused: bool = False  # an earlier plan had stored it
    held_back: bool = False  # see `Space.holds_back`

    @property
    def gpu(self) -> Gpu:
        assert self.fleet.replica.gpu
        return self.fleet.replica.gpu

    @property
    def setup(self) -> tuple[object, ...]:
        """What is rented and loaded. Candidates of one setup differ only in scheduler limits and router."""
        replica = self.fleet.replica
        precision = replica.weights.bits, replica.kv_value_bytes
        return (
            self.gpu.name,
            replica.parallel,
            self.fleet.count("prefill") > 0,
            precision,
            replica.speculation,
        )

    def gpu_count(self, replicas: int) -> int:
        """The GPUs of that many replicas, the spares, and any pool for prefill."""
        return (replicas + self.spares + self.fleet.count("prefill")) * self.fleet.replica.parallel.gpus

    def usd_per_hour(self, replicas: int | None) -> float | None:
        """The price of that many replicas and the spares."""
        if replicas is None:
            return None
        return round(self.gpu_count(replicas) * (self.gpu.price_per_hour or 0), 6)

    @property
    def usd_per_month(self) -> float | None:
        """The price of the replicas that meet the SLO at the slow end."""
        return monthly(self.usd_per_hour(self.sizing.replicas))

    @cached_property
    def order(self) -> tuple[float, ...]:
        """Cheapest at the slow end first, then safest. Those that miss the SLO follow, closest first.

        Then come those that were dropped, and those that cannot start, the largest first.
        """
        sizing, never = self.sizing, float("inf")
        return (
            self.held_back,
            self.usd_per_hour(sizing.replicas) or never,
            (0 if sizing.replicas else self.usd_per_hour(sizing.replicas_expected) or never),
            2 if sizing.limited_by == "start-up" else sizing.dropped,
            -self.fleet.replica.parallel.gpus * (sizing.limited_by == "start-up"),
            -self.fleet.replica.weights.bits - self.fleet.replica.kv_value_bytes,
            len(self.fleet.features),
            -(sizing.headroom or 0),
            -round(sizing.slo_attainment_slow or 0, 2),
            off_centre(self.fleet),
            -(sizing.slo_attainment_slow or 0),
            -(sizing.slo_attainment or 0),
            sizing.tpot_p95_ms or never,
            sizing.ttft_p95_ms or never,
        )


@dataclass(frozen=True)
class Sizer:
    """A batch that the store has for the same work is not simulated again."""

    store: Store
    spares: int
    fan_out: FanOut = on_local_cores

    def size(self, task: Task, batches: Sequence[Batch]) -> list[Candidate]:
        keys = [batch_key(task, batch) for batch in batches]
        stored = self.store.query(
            "SELECT reuse_key, sizing FROM parts.plan_candidates "
            "WHERE list_contains(?, reuse_key) AND sizing IS NOT NULL",
            [keys or [""]],
        )
        sizings = {key: [Sizing(**each) for each in json.loads(text)] for key, text in stored.iter_rows()}
        new = {key: batch for key, batch in zip(keys, batches, strict=True) if key not in sizings}
        sizings |= zip(new, self.fan_out(task, [*new.values()]) if new else (), strict=True)
        return [
            Candidate(fleet, sizing, self.spares, key, sizings[key], reused=key not in new)
            for key, batch in zip(keys, batches, strict=True)
            for fleet, sizing in zip(batch.fleets, sizings[key], strict=True)
        ]


def batch_key(task: Task, batch: Batch) -> str:
    """Stands for all that its sizings depend on."""
    first = batch.fleets[0]
    assert first.replica.gpu
    engines = [(each.given, each.replica.scheduler, each.step_cost) for each in batch.fleets]
    setup = (
        first.replica.model.shape,
        first.replica.gpu.name,
        ranges_of(first),
        first.replica.fit.tested,
        batch.affordable,
    )
    work = (_code_digest(), [each.digest for each in task.windows], task.slo, task.speed, task.max_replicas)
    return hashlib.sha256(repr((work, setup, engines)).encode()).hexdigest()[:32]


@cache
def _code_digest() -> str:
    """The code may change while the version's number does not."""
    folders = (
        Path(__file__).parent,
        *(Path(str(each.__file__)).parent for each in (models, simulator, metrics, whatif)),
    )
    return hashlib.sha256(
        b"".join(p.read_bytes() for f in folders for p in sorted(f.rglob("*.py")))
    ).hexdigest()


def finalists(candidates: Sequence[Candidate], count: int) -> list[Candidate]:
    """The best of each of the leading setups, among those that meet the SLO at the expected step time.

    Two pools are no one server, so a disaggregated candidate cannot be measured as a finalist.
    """
    best: dict[object, Candidate] = {}
    for candidate in candidates:
        if candidate.sizing.replicas_expected and not candidate.fleet.count("prefill"):
            best.setdefault(candidate.setup, candidate)
    return [*best.values()][:count]
