"""Whether a few huge prompts force the fleet, and what it would cost to treat them apart."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tracefit.analysis.metrics.definitions import latencies_ms
from tracefit.analysis.metrics.slo import SloClass
from tracefit.analysis.planning.record import Alternative, LongPrompts
from tracefit.analysis.whatif.demand import Task
from tracefit.analysis.whatif.runner import on_all_cores, run
from tracefit.analysis.whatif.search import Search, Trials
from tracefit.analysis.whatif.sizing import Candidate, Sizing
from tracefit.replay.deployment.serve_line import to_words
from tracefit.replay.simulator.engine.simulation import Traffic
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.workload.options import Load

_TIMES_THE_MEDIAN, _LARGEST_SHARE = 4, 0.2
_ROOM = 3  # their own limit on TTFT, over their p95 on an idle server
_WORTH_SAYING = 0.1  # of the cost
_POOL_SHARES = (1 / 3, 1 / 2)


def long_prompts(task: Task, candidates: Sequence[Candidate]) -> LongPrompts | None:
    """None unless the best GPU, with another limit for them, costs much less or at last meets the SLO."""
    slo, best = task.slo, candidates[0]
    prompts, flags = task.demand.whole.measured["prompt_tokens"].to_numpy(), best.fleet.options
    tokens = _round_down(
        max(_TIMES_THE_MEDIAN * np.median(prompts), np.quantile(prompts, 1 - _LARGEST_SHARE), 1)
    )
    share, size = float((prompts >= tokens).mean()), best.fleet.replica.parallel.gpus
    by_length = any(each.min_prompt_tokens or each.max_prompt_tokens for each in slo.classes)
    pinned = flags.replicas or flags.long_replicas or flags.prefill_replicas
    if by_length or pinned or not (best.key and slo.ttft_ms and share) or best.sizing.replicas == size == 1:
        return None
    # A tight limit calls for large replicas, so with a looser one each smaller size gets another chance.
    setups: dict[int, Candidate] = {}
    for each in candidates:
        gpus, pooled = each.fleet.replica.parallel.gpus, each.fleet.options.prefill_replicas
        if (
            each.gpu == best.gpu
            and each.shortens_context <= best.shortens_context
            and gpus <= size
            and each.key
            and not (each.sizing.dropped or pooled)
        ):
            setups.setdefault(gpus, each)
    idle_ms = _idle_ttft_ms(task, best.fleet, tokens)
    limit_ms = 1000 * math.ceil(max(2 * slo.ttft_ms, _ROOM * idle_ms) / 1000)

    def task_with(priority: int | None) -> Task:
        own = SloClass(name="long prompts", min_prompt_tokens=tokens, ttft_ms=limit_ms, priority=priority)
        return Task.of(
            task.demand,
            slo.model_copy(update={"classes": (own, *slo.classes)}),
            task.max_replicas,
            task.headroom,
        )

    relaxed, last = task_with(None), 1 + max((each.priority or 0 for each in slo.classes), default=0)
    limit = _cheapest(relaxed, [*setups.values()])
    if not (count := limit.sizing.replicas):
        return None
    pools = [
        _with_flags(limit, long_replicas=own, long_prompt_tokens=tokens)
        for own in sorted({math.ceil(each * count) for each in _POOL_SHARES})
    ]
    found = {
        "that limit alone": limit,
        "a lower priority too": _cheapest(
            task_with(last), [_with_flags(limit, scheduling_policy="priority")]
        ),
        "a pool of their own too": _cheapest(relaxed, pools),
    }
    if min(map(_cost, found.values())) >= (1 - _WORTH_SAYING) * _cost(best):
        return None
    alternatives = [
        Alternative(
            name=name,
            flags=to_words(each.fleet.given),
            replicas=(replicas := each.sizing.replicas) and replicas + each.spares,
            gpu_count=replicas and each.gpu_count(replicas),
            usd_per_month=each.usd_per_month,
        )
        for name, each in found.items()
    ]
    return LongPrompts(tokens, share, limit_ms, alternatives)


def _with_flags(candidate: Candidate, **changes: int | str) -> Candidate:
    return replace(candidate, fleet=candidate.fleet.with_flags(**changes))


def _cost(candidate: Candidate) -> float:
    return math.inf if candidate.usd_per_month is None else candidate.usd_per_month


def _cheapest(task: Task, candidates: Sequence[Candidate]) -> Candidate:
    """Only the replicas at the slow end are sought."""

    def sized(candidate: Candidate) -> Candidate:
        replicas = Search(Trials(task), candidate.fleet).fewest("slow")
        return replace(candidate, sizing=Sizing(replicas=replicas)).within_supply()

    return min(on_all_cores("Treating long prompts apart", sized, candidates), key=_cost)


def _round_down(tokens: float) -> int:
    """To two digits."""
    unit = 10 ** max(0, len(str(int(tokens))) - 2)
    return int(tokens // unit * unit)


def _idle_ttft_ms(task: Task, fleet: Fleet, tokens: int) -> float:
    """The TTFT on an idle server of prompts of at least that length, none of them cached."""
    whole = task.demand.whole
    rows = whole.measured.filter(whole.measured["prompt_tokens"] >= tokens).with_columns(output_tokens=1)
    traffic = Traffic.of(replace(whole, requests=rows, hash_block_size=None))
    simulation = run(traffic, fleet.with_flags(replicas=1), Load(concurrency=1))
    return float(np.percentile(latencies_ms(simulation)["ttft"], 95))
