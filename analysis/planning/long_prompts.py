"""Whether a few huge prompts force the fleet, and what it would cost to treat them apart."""

import math
from dataclasses import dataclass, replace

import numpy as np

from tracefit.analysis.metrics.simulated import latencies_ms
from tracefit.analysis.planning.candidates import Candidate
from tracefit.analysis.planning.fleet import Goal
from tracefit.analysis.planning.replicas import Search, Trials
from tracefit.analysis.slo import Slo, SloClass
from tracefit.replay.config.serve_line import to_words
from tracefit.replay.simulator.deployment import Deployment
from tracefit.replay.simulator.engine.simulation import Simulation, Traffic
from tracefit.replay.workload.options import Load

_TIMES_THE_MEDIAN, _LARGEST_SHARE = 4, 0.2
_ROOM = 3  # their own limit on TTFT, over their p95 on an idle server
_WORTH_SAYING = 0.2  # of the cost
_POOL_SHARES = (1 / 4, 3 / 8, 1 / 2)


@dataclass(frozen=True)
class Alternative:
    name: str
    flags: list[str]  # what it adds to the best candidate's
    replicas: int | None
    usd_per_month: float | None


@dataclass(frozen=True)
class LongPrompts:
    """Columns of `plans`."""

    long_prompt_tokens: int
    long_prompt_share: float
    long_prompt_ttft_ms: float
    long_prompt_alternatives: list[Alternative]


def long_prompts(goal: Goal, best: Candidate) -> LongPrompts | None:
    """None unless `best`, with another limit for them, costs much less or at last meets the SLO."""
    slo, deployment, now = goal.slo, best.deployment, best.sizing.replicas
    prompts = goal.demand.whole.measured["prompt_tokens"].to_numpy()
    tokens = _round_down(
        max(_TIMES_THE_MEDIAN * np.median(prompts), np.quantile(prompts, 1 - _LARGEST_SHARE), 1)
    )
    flags, share = deployment.flags, float((prompts >= tokens).mean())
    by_length = any(each.min_prompt_tokens or each.max_prompt_tokens for each in slo.classes)
    fixed = now == 1 or flags.replicas or flags.long_replicas or flags.prefill_replicas
    if by_length or fixed or not (best.key and slo.ttft_ms and share):
        return None
    limit_ms = 1000 * math.ceil(max(2 * slo.ttft_ms, _ROOM * _idle_ttft_ms(goal, deployment, tokens)) / 1000)

    def goal_with(priority: int | None) -> Goal:
        own = SloClass(
            name=f"prompts from {tokens:,} tokens",
            min_prompt_tokens=tokens,
            ttft_ms=limit_ms,
            priority=priority,
        )
        return Goal(
            goal.demand, Slo.model_validate(dict(slo) | {"classes": (own, *slo.classes)}), goal.max_replicas
        )

    def priced(name: str, aim: Goal, **changes: int | str) -> Alternative:
        changed = deployment.with_flags(**changes)

        def sized() -> list[Candidate]:
            replicas = Search(Trials(aim.task), changed).fewest("slow")
            return [replace(best, deployment=changed, sizing=replace(best.sizing, replicas=replicas))]

        (found,) = aim.settle(sized)
        count = found.sizing.replicas
        return Alternative(name, to_words(changes), count and count + best.spares, found.usd_per_month)

    relaxed, last = goal_with(None), 1 + max((each.priority or 0 for each in slo.classes), default=0)
    limit = priced("a limit of their own", relaxed)
    if not limit.replicas:
        return None
    pools = [
        priced("that, and a pool of their own", relaxed, long_replicas=count, long_prompt_tokens=tokens)
        for count in sorted({math.ceil(each * (limit.replicas - best.spares)) for each in _POOL_SHARES})
    ]
    found = [
        limit,
        priced("that, and a lower priority", goal_with(last), scheduling_policy="priority"),
        min(pools, key=lambda each: each.replicas or math.inf),
    ]
    cheapest = min(each.usd_per_month or math.inf for each in found)
    if cheapest > (1 - _WORTH_SAYING) * (best.usd_per_month or math.inf):
        return None
    return LongPrompts(tokens, share, limit_ms, found)


def _round_down(tokens: float) -> int:
    """To two digits."""
    unit = 10 ** max(0, len(str(int(tokens))) - 2)
    return int(tokens // unit * unit)


def _idle_ttft_ms(goal: Goal, deployment: Deployment, tokens: int) -> float:
    """Of prompts of at least that length, none of them cached."""
    whole = goal.demand.whole
    rows = whole.measured.filter(whole.measured["prompt_tokens"] >= tokens).with_columns(output_tokens=1)
    traffic = Traffic.of(replace(whole, requests=rows, hash_block_size=None))
    simulation = Simulation(traffic, Load(concurrency=1), deployment.with_flags(replicas=1))
    simulation.advance()
    return float(np.percentile(latencies_ms(simulation)["ttft"], 95))
