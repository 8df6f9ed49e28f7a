"""The order in which candidates are tried, and which need not be."""

import hashlib
import itertools
import json
import logging
import math
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from tracefit.analysis import metrics, whatif
from tracefit.analysis.document.model import dollars
from tracefit.analysis.planning.question import Question
from tracefit.analysis.planning.space import (
    MACHINE_GPUS,
    SEARCHED,
    Space,
    layouts,
    replica_sizes,
)
from tracefit.analysis.store import Store
from tracefit.analysis.whatif.demand import Demand, Task
from tracefit.analysis.whatif.runner import on_all_cores
from tracefit.analysis.whatif.sizing import Batch, Candidate, Sizing, size_batch
from tracefit.analysis.whatif.tuning import BUDGET, SEQS, why_not
from tracefit.replay import simulator
from tracefit.replay.core.progress import tracking
from tracefit.replay.deployment import models
from tracefit.replay.deployment.gpus import Gpu
from tracefit.replay.deployment.serve_line import to_words
from tracefit.replay.simulator.fleet import Fleet, Pool
from tracefit.replay.simulator.prediction import ranges_of
from tracefit.replay.simulator.replica import Replica
from tracefit.replay.simulator.speculation import with_fewer_tokens

FanOut = Callable[[Task, Sequence[Batch]], Iterable[list[Sizing]]]


def on_local_cores(task: Task, batches: Sequence[Batch]) -> Iterator[list[Sizing]]:
    return on_all_cores("Sizing setups", partial(size_batch, task), batches)


@dataclass(frozen=True)
class Sizer:
    """A batch that the store has for the same work is not simulated again."""

    store: Store
    spares: int
    fan_out: FanOut = on_local_cores

    def size(self, task: Task, batches: Sequence[Batch]) -> Iterator[Candidate]:
        keys = [batch_key(task, batch) for batch in batches]
        stored = self.store.query(
            "SELECT reuse_key, sizing FROM parts.plan_candidates "
            "WHERE list_contains(?, reuse_key) AND sizing IS NOT NULL",
            [keys or [""]],
        )
        sizings = {key: [Sizing(**each) for each in json.loads(text)] for key, text in stored.iter_rows()}
        new = {key: batch for key, batch in zip(keys, batches, strict=True) if key not in sizings}
        sized = iter(self.fan_out(task, [*new.values()]) if new else ())
        for key, batch in zip(keys, batches, strict=True):
            found = sizings[key] = sizings.get(key) or next(sized)
            for fleet, sizing in zip(batch.fleets, found, strict=True):
                yield Candidate(
                    _as_tuned(fleet, sizing), sizing, self.spares, key, found, reused=key not in new
                )
        next(sized, None)  # which ends its progress


def _as_tuned(fleet: Fleet, sizing: Sizing) -> Fleet:
    if sizing.dropped:
        return fleet
    return fleet.with_flags(
        max_num_seqs=sizing.max_num_seqs, max_num_batched_tokens=sizing.max_num_batched_tokens
    )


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
        batch.tuned,
        batch.affordable,
    )
    work = (
        _code_digest(),
        [each.digest for each in task.windows],
        task.slo,
        task.load.speed,
        task.max_replicas,
        task.headroom,
    )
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
_GRID = {
    SEQS: (16, 32, 64, 128, 256, 512),
    BUDGET: (256, 512, 1024, 2048, 4096, 8192, 16_384),
}  # of --exhaustive
_PREFILL_SHARES = (1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4)  # of the replicas that do both today


def search(space: Space, task: Task, sizer: Sizer, question: Question) -> list[Candidate]:
    """The best config of each setup that could be the cheapest on its GPU, best first; then the others."""
    demand, so_far = task.demand, list[Candidate]()
    if (count := demand.peak.requests.height) > _LARGE_PEAK:
        log.info(
            "The peak has %s requests, so this takes long. --gpu, --window or --dask shorten it.",
            f"{count:,}",
        )

    def size(batches: Iterable[Batch]) -> Iterator[Candidate]:
        if question.exhaustive:
            batches = [each for batch in batches for each in _in_full(batch, demand)]
        for each in sizer.size(task, [batch for batch in batches if batch.fleets]):
            each = replace(each, shortens_context=space.shortens_context(each.fleet)).within_supply()
            so_far.append(each)
            progress.so_far = best_so_far(so_far)
            yield each

    def on(gpus: list[Gpu]) -> list[Candidate]:
        """From the smallest replicas up, since what they cost limits the larger ones on their GPU."""
        found: list[Candidate] = []
        for count in replica_sizes(space.base):
            batches, unsized = _with_replicas_of(
                count, replace(space, gpus=gpus), demand, sizer.spares, found
            )
            found += [*unsized, *size(batches)]
        return found

    with tracking("Searching") as progress:
        # On this machine, no kind of GPU waits for another. A flow submits its tasks from its own thread.
        if sizer.fan_out is on_local_cores:
            by_gpu = [
                *on_all_cores("Trying GPUs", on, [[gpu] for gpu in space.gpus], threads=len(space.gpus))
            ]
        else:
            by_gpu = [on(space.gpus)]
        found = [each for own in by_gpu for each in own]
        found.sort(
            key=lambda each: (each.fleet.replica.parallel.gpus, bool(each.key))
        )  # the same order for both
        if question.search_speculation:
            found += [*size(each for leader in _leaders(found) for each in _drafting_less(space, leader))]
        if question.disaggregate:
            leaders = _leaders(found)
            found += [*size(each for leader in leaders for each in _disaggregated(space, leader, leaders))]
        ranked = _ranked(found)
        others = _other_routers(ranked)
        again = size(Batch([each.fleet], space.tuned) for each in others)
        return _ranked([*(each for each in ranked if all(each is not other for other in others)), *again])


def best_so_far(candidates: Sequence[Candidate]) -> str:
    best = min(candidates, key=lambda each: each.order, default=None)
    if not (best and best.sizing.replicas):
        return ""
    gpus = best.gpu_count(best.sizing.replicas)
    return f"The cheapest so far is {gpus} × {best.gpu.name}, at {dollars(best.usd_per_month)} a month."


def _in_full(batch: Batch, demand: Demand) -> Iterator[Batch]:
    """For each router, the search without a limit on its cost, and each config of a grid that starts."""
    for fleet in batch.fleets:
        yield Batch([fleet], batch.tuned)
        for values in itertools.product(*(_GRID[name] for name in batch.tuned)) if batch.tuned else ():
            config = fleet.with_flags(**dict(zip(batch.tuned, values, strict=True)))
            if not why_not(config, demand.longest_request) and config.has_one_layout:
                yield Batch([config])


def _with_replicas_of(
    gpus: int, space: Space, demand: Demand, spares: int, found: list[Candidate]
) -> tuple[list[Batch], list[Candidate]]:
    """What is to be simulated; and a candidate for each setup that cannot start, or costs too much."""
    batches, unsized = [], []
    for gpu in space.gpus:
        if gpus > MACHINE_GPUS and any(each.key for each in found if each.gpu == gpu):
            continue  # only what no machine holds goes over several
        for configs in (
            each for layout in layouts(space.base, gpus) for each in space.setups(gpu, layout, demand)
        ):
            first = Candidate(
                configs[0], Sizing(), spares, shortens_context=space.shortens_context(configs[0])
            )
            affordable = _affordable(first, found)
            if refusal := _outgrows_a_node(first) or why_not(first.fleet, demand.longest_request):
                unsized.append(replace(first, sizing=Sizing(limited_by="start-up", reason=refusal)))
            elif affordable is not None and affordable < space.base.replicas:
                reason = "Its smallest fleet costs more than another setup on this GPU."
                unsized.append(replace(first, sizing=Sizing(dropped=True, reason=reason)))
            else:
                batches.append(Batch(configs, space.tuned, affordable))
    return batches, unsized


def _outgrows_a_node(candidate: Candidate) -> str | None:
    tensor, node = candidate.fleet.replica.parallel.tensor, candidate.gpu.gpus_per_node
    if node and tensor > node:
        return f"Tensor parallelism over {tensor} GPUs needs them in one node, and gpus_per_node is {node}."
    return None


def _affordable(candidate: Candidate, found: list[Candidate]) -> int | None:
    """The most replicas of it that take no more GPUs than the best so far on its GPU."""
    rivals = (
        each
        for each in found
        if each.gpu == candidate.gpu and each.shortens_context <= candidate.shortens_context
    )
    counts = [each.gpu_count(n) for each in rivals if (n := each.sizing.replicas)]
    return min(counts) // candidate.fleet.replica.parallel.gpus - candidate.spares if counts else None


def _ranked(found: list[Candidate]) -> list[Candidate]:
    return sorted(found, key=lambda candidate: candidate.order)


def _leaders(found: list[Candidate]) -> list[Candidate]:
    ranked = [each for each in _ranked(found) if each.key and not each.sizing.dropped]
    return finalists(ranked, _VARIED_SETUPS) or ranked[:1]


def _other_routers(ranked: list[Candidate]) -> list[Candidate]:
    """The winning setup behind each other router, so that the plan can say what its router is worth."""
    best = ranked[0]
    if (best.sizing.replicas or 0) < 2 or best.fleet.count("prefill"):
        return []
    return [each for each in ranked if each.key == best.key and each.sizing.dropped]


def _variant(space: Space, fleet: Fleet) -> Batch:
    """A leader with something changed, whose limits are tuned again."""
    return Batch([fleet] if not fleet.refusal() and fleet.has_one_layout else [], space.tuned)


def _drafting_less(space: Space, leader: Candidate) -> Iterator[Batch]:
    flags, most = leader.fleet.replica.flags, leader.fleet.replica.scheduler.num_speculative_tokens
    for tokens in range(most):
        fewer = with_fewer_tokens(
            flags.speculative_config or {},
            leader.fleet.replica.assumptions.acceptance_rate or 0,
            most,
            tokens,
        )
        yield _variant(space, leader.fleet.with_flags(**fewer))


def _disaggregated(space: Space, leader: Candidate, leaders: list[Candidate]) -> Iterator[Batch]:
    """`leader` decodes, behind prefill replicas like it, smaller than it, or like the best on another GPU."""
    own = leader.fleet.replica
    smaller = own.with_flags(tensor_parallel_size=own.smallest_tensor_parallel())
    elsewhere = [each.fleet.replica for each in leaders if each.gpu != leader.gpu][:1]
    budget_usd = (leader.sizing.replicas or leader.sizing.replicas_expected or 8) * _price(own)
    for pool, replica in {_pool_words(each, own): each for each in (smaller, *elsewhere, own)}.items():
        for count in sorted(
            {math.ceil(share * budget_usd / _price(replica) - 1e-9) for share in _PREFILL_SHARES}
        ):
            fleet = leader.fleet.with_flags(prefill_replicas=count, prefill_pool=pool)
            yield _variant(space, fleet)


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
