"""The order in which candidates are tried, and which need not be."""

import hashlib
import json
import logging
import math
import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from tracefit.analysis import metrics, whatif
from tracefit.analysis.document.model import counted
from tracefit.analysis.planning.question import Question
from tracefit.analysis.planning.space import (
    BUDGETS,
    MACHINE_GPUS,
    MAX_NUM_SEQS,
    SEARCHED,
    Space,
    layouts,
    replica_sizes,
    why_not,
)
from tracefit.analysis.store import Store
from tracefit.analysis.whatif.demand import Demand, Task
from tracefit.analysis.whatif.sizing import Batch, Candidate, Sizing, size_batch
from tracefit.replay import simulator
from tracefit.replay.core.progress import tracking
from tracefit.replay.deployment import models
from tracefit.replay.deployment.gpus import Gpu
from tracefit.replay.deployment.serve_line import to_words
from tracefit.replay.simulator.fleet import Fleet, Pool
from tracefit.replay.simulator.prediction import ranges_of
from tracefit.replay.simulator.replica import Replica
from tracefit.replay.simulator.speculation import with_fewer_tokens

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
    engines = [(each.given, each.replica.scheduler, each.step_costs()) for each in batch.fleets]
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


log = logging.getLogger(__name__)

_LARGE_PEAK = 50_000
_VARIED_SETUPS = 3
_PREFILL_SHARES = (1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4)  # of the replicas that do both today


def search(space: Space, demand: Demand, task: Task, sizer: Sizer, question: Question) -> list[Candidate]:
    """The best config of each setup that could be the cheapest on its GPU, best first; then the others."""
    found: list[Candidate] = []
    if (count := demand.peak.requests.height) > _LARGE_PEAK:
        log.info(
            "The peak has %s requests, so this takes long. --gpu, --window or --dask shorten it.",
            f"{count:,}",
        )

    def size(batches: Iterable[Batch]) -> list[Candidate]:
        if question.exhaustive:
            batches = [Batch([each]) for batch in batches for each in batch.fleets]
        return sizer.size(task, [batch for batch in batches if batch.fleets])

    for gpus in replica_sizes(space.base):
        batches, unsized = _with_replicas_of(gpus, space, demand, sizer.spares, found)
        if count := sum(len(each.fleets) for each in batches):
            log.info("Trying %s with %s a replica.", counted(count, "candidate"), counted(gpus, "GPU"))
        found += [*unsized, *size(batches)]
    if question.search_speculation:
        found += size(each for leader in _leaders(space, found) for each in _drafting_less(space, leader))
    if question.disaggregate:
        leaders = _leaders(space, found)
        found += size(each for leader in leaders for each in _disaggregated(space, leader, leaders))
    ranked = _ranked(space, found)
    again = size(_other_routers(ranked))
    resized = [each.fleet for each in again]
    return _ranked(space, [*(each for each in ranked if each.fleet not in resized), *again])


def _with_replicas_of(
    gpus: int, space: Space, demand: Demand, spares: int, found: list[Candidate]
) -> tuple[list[Batch], list[Candidate]]:
    """What is to be simulated; and a candidate for each setup that cannot start, or costs too much."""
    batches, unsized = [], []
    for gpu in space.gpus:
        if gpus > MACHINE_GPUS and any(each.key for each in found if each.gpu == gpu):
            continue  # only what no machine holds goes over several
        affordable = _affordable(gpu, gpus, spares, found)
        for configs in (
            each for layout in layouts(space.base, gpus) for each in space.setups(gpu, layout, demand)
        ):
            if affordable is not None and affordable < space.base.replicas:
                reason = "Its smallest fleet costs more than another setup on this GPU."
                unsized.append(Candidate(configs[0], Sizing(dropped=True, reason=reason), spares))
            elif fit := [each for each in configs if not why_not(each, demand)]:
                batches.append(Batch(fit, affordable))
            else:
                refused = Sizing(limited_by="start-up", reason=why_not(configs[0], demand))
                unsized.append(Candidate(configs[0], refused, spares))
    return batches, unsized


def _affordable(gpu: Gpu, gpus: int, spares: int, found: list[Candidate]) -> int | None:
    """The most replicas of that size that cost no more than the best so far on this GPU."""
    counts = [each.gpu_count(n) for each in found if each.gpu == gpu and (n := each.sizing.replicas)]
    return min(counts) // gpus - spares if counts else None


def _ranked(space: Space, found: list[Candidate]) -> list[Candidate]:
    marked = (replace(each, held_back=space.holds_back(each.fleet)) for each in found)
    return sorted(marked, key=lambda candidate: candidate.order)


def _leaders(space: Space, found: list[Candidate]) -> list[Candidate]:
    ranked = [each for each in _ranked(space, found) if each.key and not each.sizing.dropped]
    return finalists(ranked, _VARIED_SETUPS) or ranked[:1]


def _other_routers(ranked: list[Candidate]) -> Iterator[Batch]:
    """The winning setup behind each other router, so that the plan can say what its router is worth."""
    best, by_router = ranked[0], dict[str, list[Fleet]]()
    if (best.sizing.replicas or 0) > 1 and not best.fleet.count("prefill"):
        for each in ranked:
            if each.setup == best.setup and each.sizing.dropped:
                by_router.setdefault(each.fleet.routing, []).append(each.fleet)
    return (Batch(configs) for router, configs in by_router.items() if router != best.fleet.routing)


def _other_limits(space: Space, leader: Fleet, budget: int | None = None) -> Batch:
    budget = space.pinned.max_num_batched_tokens or budget or leader.replica.flags.max_num_batched_tokens
    configs = (
        leader.with_flags(max_num_seqs=seqs, max_num_batched_tokens=budget)
        for seqs in ([space.pinned.max_num_seqs] if space.pinned.max_num_seqs else MAX_NUM_SEQS)
    )
    return Batch([each for each in configs if not each.refusal() and each.has_one_layout])


def _drafting_less(space: Space, leader: Candidate) -> Iterator[Batch]:
    flags, most = leader.fleet.replica.flags, leader.fleet.replica.scheduler.num_speculative_tokens
    for tokens in range(most):
        fewer = with_fewer_tokens(
            flags.speculative_config or {},
            leader.fleet.replica.assumptions.acceptance_rate or 0,
            most,
            tokens,
        )
        yield _other_limits(space, leader.fleet.with_flags(**fewer))


def _disaggregated(space: Space, leader: Candidate, leaders: list[Candidate]) -> Iterator[Batch]:
    """`leader` decodes, behind prefill replicas like it, smaller than it, or like the best on another GPU.

    No decoding waits for a pool that only prefills, so it takes the largest budget.
    """
    own = leader.fleet.replica
    smaller = own.with_flags(tensor_parallel_size=own.smallest_tensor_parallel())
    elsewhere = [each.fleet.replica for each in leaders if each.gpu != leader.gpu][:1]
    budget_usd = (leader.sizing.replicas or leader.sizing.replicas_expected or 8) * _price(own)
    for pool, replica in {_pool_words(each, own): each for each in (smaller, *elsewhere, own)}.items():
        for count in sorted(
            {math.ceil(share * budget_usd / _price(replica) - 1e-9) for share in _PREFILL_SHARES}
        ):
            fleet = leader.fleet.with_flags(prefill_replicas=count, prefill_pool=pool)
            yield _other_limits(space, fleet, BUDGETS[-1])


def _price(replica: Replica) -> float:
    return Pool("prefill", replica, 1).price_per_hour or 0


def _pool_words(replica: Replica, main: Replica) -> str | None:
    """As --prefill-pool takes it; None if it is like the main pool's."""
    assert replica.gpu
    if (replica.gpu, replica.parallel) == (main.gpu, main.parallel):
        return None
    ours, theirs = (
        (each.tensor, each.pipeline, each.data, each.expert) for each in (replica.parallel, main.parallel)
    )
    flags = {name: value for name, value, other in zip(SEARCHED, ours, theirs, strict=True) if value != other}
    return shlex.join([replica.gpu.name, *to_words(flags)])
