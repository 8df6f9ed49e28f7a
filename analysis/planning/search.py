"""The order in which candidates are tried, and which need not be."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace

from tracefit.analysis.planning.candidates import Candidate, Sizer, finalists
from tracefit.analysis.planning.layouts import MACHINE_GPUS, layouts, replica_sizes
from tracefit.analysis.planning.question import Question
from tracefit.analysis.planning.sizing import Sizing
from tracefit.analysis.planning.space import BUDGETS, MAX_NUM_SEQS, Space
from tracefit.replay.simulator.deployment import Deployment
from tracefit.replay.simulator.gpus import Gpu
from tracefit.replay.simulator.speculation import with_fewer_tokens

log = logging.getLogger(__name__)

_LARGE_PEAK = 50_000
_VARIED_SETUPS = 3
_PREFILL_SHARES = (1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4)  # of the replicas that do both today


def search(space: Space, sizer: Sizer, question: Question) -> list[Candidate]:
    """Every candidate that could be the cheapest on its GPU, best first; then the setups that cannot fit."""
    found: list[Candidate] = []
    if (count := sizer.demand.peak.requests.height) > _LARGE_PEAK:
        log.info(
            "The peak has %s requests, so this takes long. --gpu, --window or --dask shorten it.",
            f"{count:,}",
        )
    for size in replica_sizes(space.base):
        starting = []
        for gpu in (gpu for gpu in space.gpus if _could_win(space, gpu, size, sizer.spares, found)):
            for layout in layouts(space.base, size):
                tried = [*space.candidates(gpu, layout, sizer.demand.longest_request)]
                if fit := [each for each in tried if not each.refusal()]:
                    starting += fit
                else:
                    refused = Sizing(limited_by="start-up", reason=tried[0].refusal())
                    found.append(Candidate(tried[0], refused, sizer.spares))
        if starting:
            log.info("Sizing %d candidates with %d GPU%s a replica.", len(starting), size, "s" * (size > 1))
            found += sizer.size(starting)
    if question.search_speculation:
        found += sizer.size(
            [each for leader in _leaders(space, found) for each in _drafting_less(space, leader)]
        )
    if question.disaggregate:
        found += sizer.size(
            [each for leader in _leaders(space, found) for each in _disaggregated(space, leader)]
        )
    return _ranked(space, found)


def _could_win(space: Space, gpu: Gpu, size: int, spares: int, found: list[Candidate]) -> bool:
    own = [each for each in found if each.gpu == gpu]
    if size > MACHINE_GPUS and any(each.key for each in own):  # only what no machine holds goes over several
        return False
    least = (space.base.parallel.replicas + spares) * size * (gpu.price_per_hour or 0)
    return not any((each.usd_per_hour(each.sizing.replicas) or least) < least - 1e-5 for each in own)


def _ranked(space: Space, found: list[Candidate]) -> list[Candidate]:
    marked = (replace(each, held_back=space.holds_back(each.deployment)) for each in found)
    return sorted(marked, key=lambda candidate: candidate.order)


def _leaders(space: Space, found: list[Candidate]) -> list[Candidate]:
    ranked = [each for each in _ranked(space, found) if each.key]
    return finalists(ranked, _VARIED_SETUPS) or ranked[:1]


def _other_limits(space: Space, leader: Deployment, budget: int | None = None) -> Iterator[Deployment]:
    budget = space.pinned.max_num_batched_tokens or budget or leader.flags.max_num_batched_tokens
    for seqs in [space.pinned.max_num_seqs] if space.pinned.max_num_seqs else MAX_NUM_SEQS:
        if not (each := leader.with_flags(max_num_seqs=seqs, max_num_batched_tokens=budget)).refusal():
            yield each


def _drafting_less(space: Space, leader: Candidate) -> Iterator[Deployment]:
    flags, most = leader.deployment.flags, leader.deployment.scheduler.num_speculative_tokens
    for tokens in range(most):
        fewer = with_fewer_tokens(flags.speculative_config or {}, flags.acceptance_rate or 0, most, tokens)
        yield from _other_limits(space, leader.deployment.with_flags(**fewer))


def _disaggregated(space: Space, leader: Candidate) -> Iterator[Deployment]:
    """No decoding waits for a pool that only prefills, so it takes the largest budget."""
    together = leader.sizing.replicas or leader.sizing.replicas_expected or 8
    for prefill in sorted({math.ceil(share * together) for share in _PREFILL_SHARES}):
        yield from _other_limits(space, leader.deployment.with_flags(prefill_replicas=prefill), BUDGETS[-1])
