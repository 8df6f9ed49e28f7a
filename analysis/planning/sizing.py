"""Sizing the configs of one setup: the best in full, and the others only until they cannot beat it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tracefit.analysis.document.model import cell, counted
from tracefit.analysis.metrics.slo import LIMITS
from tracefit.analysis.metrics.summary import Summary
from tracefit.analysis.whatif.capacity import find_capacity
from tracefit.analysis.whatif.replicas import Search, Trials
from tracefit.analysis.whatif.trial import RangeEnd, Trial
from tracefit.analysis.whatif.window import Task
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.simulator.prediction import outside_tested

_MIDDLE_MAX_NUM_SEQS = 128
_SAFER_TRIED = 2
_ROUTERS_BY_PROMISE = ("sticky", "prefix-aware", "least-loaded", "round-robin")


@dataclass(frozen=True)
class Sizing:
    """The figures are those of `replicas`, else of `replicas_expected`, else the best that it can do."""

    replicas: int | None = None
    replicas_expected: int | None = None
    replicas_fast: int | None = None
    slo_attainment: float | None = None
    slo_attainment_slow: float | None = None
    worst_hour_attainment: float | None = None
    headroom: float | None = None
    ttft_p95_ms: float | None = None
    tpot_p95_ms: float | None = None
    prefix_hit_rate: float | None = None
    peak_kv_usage: float | None = None
    preemptions: int | None = None
    limited_by: str | None = None
    dropped: bool = False  # it could not win, so it has no figures
    reason: str | None = None  # why it was dropped, or does not meet the SLO
    outside_tested: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Batch:
    """Configs that vLLM would start, and that differ only in the scheduler's limits and the router."""

    fleets: Sequence[Fleet]
    affordable: int | None = None  # with more replicas, they cost more than another setup on their GPU


def off_centre(fleet: Fleet) -> float:
    """Where nothing else decides, a max_num_seqs far from either edge is the safer."""
    return abs(math.log2(fleet.replica.scheduler.max_num_seqs / _MIDDLE_MAX_NUM_SEQS))


def size_batch(task: Task, batch: Batch) -> list[Sizing]:
    trials = Trials(task)
    searches = [Search(trials, each) for each in batch.fleets]
    first, *rest = _likeliest_first(searches)
    most = batch.affordable
    if most and not any(each.meets(min(most, each.most), "fast") for each in (first, *rest)):
        reason = (
            f"Even at the fast end it misses the SLO with {counted(most, 'replica')}, and more would cost "
            "more than another setup on this GPU."
        )
        return [Sizing(dropped=True, reason=reason)] * len(searches)
    best, count, slow = max(searches, key=_largest_budget), None, None
    if found := _cheapest([first, *rest], "slow"):
        best, count = found
        # At the edge, slower steps can happen to pass where the expected ones do not.
        counts = range(count, best.most + 1)
        slow = next((n for n in counts if best.meets(n, "slow") and best.meets(n, "expected")), None)
    elif found := _cheapest([first, *rest], "expected"):
        best, count = found
    reason = "It misses the SLO, as every config of its setup does."
    if count:
        reason = f"It needs at least {counted(count, 'replica')}, so it cannot beat its setup's best config."
    sizing = _sized(best, slow, best.fewest("expected", slow) if count else None)
    return [sizing if each is best else Sizing(dropped=True, reason=reason) for each in searches]


def _largest_budget(search: Search) -> tuple[float, ...]:
    """Where no config meets the SLO, this one is shown: it is the fastest on an idle server."""
    fleet = search.fleet
    router = _ROUTERS_BY_PROMISE.index(fleet.routing)
    return fleet.replica.scheduler.max_num_batched_tokens, -off_centre(fleet), -router


def _likeliest_first(searches: Sequence[Search]) -> list[Search]:
    """A budget near the longer prompts' length; then by rising max_num_seqs, as `Trial.rules_out` needs."""
    prompt = np.quantile(searches[0].task.peak.prompt, 0.75)

    def order(search: Search) -> tuple[float, ...]:
        config, router = search.fleet.replica.scheduler, _ROUTERS_BY_PROMISE.index(search.fleet.routing)
        return router, abs(math.log2(config.max_num_batched_tokens / prompt)), config.max_num_seqs

    first = min(searches, key=lambda each: (off_centre(each.fleet), order(each)))
    return [first, *sorted((each for each in searches if each is not first), key=order)]


def _cheapest(searches: Sequence[Search], range_end: RangeEnd) -> tuple[Search, int] | None:
    """Once a config has a count, each other gets one short run with a replica fewer."""
    best, count = searches[0], searches[0].fewest(range_end)
    for each in searches[1:]:
        fewer = min(count - 1, each.most) if count else each.most
        if (
            fewer >= each.least
            and (count or not each.is_hopeless(range_end))
            and each.meets(fewer, range_end)
        ):
            best, count = each, each.fewest(range_end, fewer)
    return (_safest(searches, best, count, range_end), count) if count else None


def _safest(searches: Sequence[Search], best: Search, count: int, range_end: RangeEnd) -> Search:
    """Among token budgets that need as few replicas, the one with the widest margin on the peak."""
    routers = {each.fleet.routing for each in searches}
    needs_none = count == 1 and "least-loaded" in routers
    router = "least-loaded" if needs_none else best.fleet.routing
    spans = (min(off_centre(each.fleet) for each in searches), off_centre(best.fleet))

    def margin(search: Search) -> tuple[float, ...]:
        trial, limits = search.trial(count, range_end), search.task.slo.limits
        used = max((_p95_ms(trial.summary, name) / limit for name, limit in limits.items()), default=0)
        return (
            -round(trial.attained.overall, 2),
            off_centre(search.fleet),
            round(used, 2),
            search is not best,
        )

    passing = [
        each
        for each in searches
        if each.fleet.routing == router and off_centre(each.fleet) in spans
        if count <= each.most and each.meets_window(count, range_end, 0)
    ]
    return next(
        (each for each in sorted(passing, key=margin)[:_SAFER_TRIED] if each.meets(count, range_end)), best
    )


def _p95_ms(summary: Summary, limit: str) -> float:
    return getattr(summary, limit.replace("_ms", "_p95_ms")) or 0.0


def _sized(search: Search, slow: int | None, expected: int | None) -> Sizing:
    task, fleet, window = search.task, search.fleet, search.trials.hardest
    fast = headroom = reason = None
    if replicas := slow or expected:
        fast = search.fewest("fast", expected)
        trial, at_slow = (
            search.trial(replicas, range_end, to_the_end=True) for range_end in ("expected", "slow")
        )
        headroom, limited_by = _headroom(search, replicas)
        if not slow:
            reason = (
                "It meets the SLO at the expected step time, but not at the slow end of the range. Measure "
                "it with --verify."
            )
    elif not fleet.options.replicas and search.is_hopeless("expected"):
        trial, at_slow = search.alone("expected", window), search.alone("slow", window)
        limited_by, shortfall = trial.limited_by, _shortfall(trial, task)
        reason = f"No number of replicas helps: even with a server to each request, {shortfall}."
    else:
        search.meets(search.most, "expected")
        window = search.trials.hardest
        trial, at_slow = (search.trial(search.most, p, window, to_the_end=True) for p in ("expected", "slow"))
        limited_by = trial.limited_by
        reason = f"With {counted(search.most, 'replica')}, {_shortfall(trial, task)}."
    whole = next((number for number, each in enumerate(task.windows) if each.is_whole), None)
    overall = (
        search.trial(replicas, "expected", whole, to_the_end=True) if replicas and whole is not None else None
    )
    return Sizing(
        replicas=slow,
        replicas_expected=expected,
        replicas_fast=fast,
        slo_attainment=trial.attained.overall,
        slo_attainment_slow=at_slow.attained.overall,
        worst_hour_attainment=overall.worst_hour.attainment if overall else None,
        headroom=headroom,
        ttft_p95_ms=trial.summary.ttft_p95_ms,
        tpot_p95_ms=trial.summary.tpot_p95_ms,
        prefix_hit_rate=trial.summary.prefix_hit_rate,
        peak_kv_usage=trial.summary.peak_kv_usage,
        preemptions=trial.summary.preemptions,
        limited_by=limited_by,
        reason=reason,
        outside_tested=outside_tested(fleet, int(task.peak.prompt.max()), trial.largest_batch),
    )


def _headroom(search: Search, replicas: int) -> tuple[float | None, str]:
    """How many times as fast the traffic can come, and what gives way beyond that."""
    speed, limited_by = None, ""
    for window in range(len(search.task.windows)):

        def probe(speed: float, window: int = window) -> Summary:
            trial = search.trial(replicas, "expected", window, speed)
            kept = {"slo_attainment": float(trial.meets), "slo_classes_short": int(not trial.meets)}
            return replace(trial.summary, **kept)  # type: ignore[arg-type]  # by the window's rule

        if speed and search.trial(replicas, "expected", window, speed).meets:
            continue
        found = find_capacity(probe, search.task.slo, start=speed or 1, first_step=1.4, slowest=1)
        beyond = search.trial(replicas, "expected", window, found.failed_speed or 1)
        speed, limited_by = found.speed, "nothing in this window" if beyond.meets else beyond.limited_by
    return speed, limited_by


def _shortfall(trial: Trial, task: Task) -> str:
    summary, attained, hour = trial.summary, trial.attained, trial.worst_hour
    if summary.overloaded:
        return "the backlog keeps growing"
    if not attained.short:
        which = f"hour {trial.hardest_hour} misses the SLO"
        return f"{hour.attainment:.1%} meet the SLO in hour {hour.number}" if not task.slo.classes else which
    if task.slo.classes:
        return " and ".join(f"{attained.by_class[n]:.1%} of class {n} meet the SLO" for n in attained.short)
    over = [
        f"p95 {LIMITS[name]} is {cell(_p95_ms(summary, name))} ms against {cell(limit)}"
        for name, limit in task.slo.limits.items()
        if _p95_ms(summary, name) > limit
    ]
    return f"{attained.overall:.1%} meet the SLO" + (f" ({', '.join(over)})" if over else "")
