"""Sizing fleets for a demand, so that the answer holds in every hour of the log.

Of the configs of one setup, the best is sized in full, and the others only until they cannot beat it.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tracefit.analysis.document.model import cell, counted
from tracefit.analysis.metrics.slo import LIMITS, Slo
from tracefit.analysis.metrics.summary import Summary
from tracefit.analysis.whatif.capacity import find_capacity
from tracefit.analysis.whatif.demand import Demand, Task, Window, demand_of
from tracefit.analysis.whatif.runner import RangeEnd, Trial, run_trial
from tracefit.analysis.whatif.search import Search, Trials
from tracefit.replay.core.prices import monthly
from tracefit.replay.deployment.gpus import Gpu
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.simulator.prediction import outside_tested
from tracefit.replay.workload.options import Load
from tracefit.replay.workload.workload import Workload

_MIDDLE_MAX_NUM_SEQS = 128
_SAFER_TRIED = 2
_ROUTERS_BY_PROMISE = ("sticky", "prefix-aware", "least-loaded", "round-robin", "random")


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
            self.fleet.options.prefill_pool,
            precision,
            replica.speculation,
        )

    def gpu_count(self, replicas: int) -> int:
        """The GPUs of that many replicas, the spares, and any pool for prefill."""
        return self.fleet.with_flags(replicas=replicas + self.spares).gpu_count

    def usd_per_hour(self, replicas: int | None) -> float | None:
        """The price of that many replicas and the spares."""
        if replicas is None:
            return None
        return round(self.fleet.with_flags(replicas=replicas + self.spares).price_per_hour or 0, 6)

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
            distance_from_middle(self.fleet),
            -(sizing.slo_attainment_slow or 0),
            -(sizing.slo_attainment or 0),
            sizing.tpot_p95_ms or never,
            sizing.ttft_p95_ms or never,
        )


def distance_from_middle(fleet: Fleet) -> float:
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
    return fleet.replica.scheduler.max_num_batched_tokens, -distance_from_middle(fleet), -router


def _likeliest_first(searches: Sequence[Search]) -> list[Search]:
    """A budget near the longer prompts' length; then by rising max_num_seqs, as `Trial.rules_out` needs."""
    prompt = np.quantile(searches[0].task.peak.prompt, 0.75)

    def order(search: Search) -> tuple[float, ...]:
        config, router = search.fleet.replica.scheduler, _ROUTERS_BY_PROMISE.index(search.fleet.routing)
        return router, abs(math.log2(config.max_num_batched_tokens / prompt)), config.max_num_seqs

    first = min(searches, key=lambda each: (distance_from_middle(each.fleet), order(each)))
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
    spans = (min(distance_from_middle(each.fleet) for each in searches), distance_from_middle(best.fleet))

    def margin(search: Search) -> tuple[float, ...]:
        trial, limits = search.trial(count, range_end), search.task.slo.limits
        used = max((_p95_ms(trial.summary, name) / limit for name, limit in limits.items()), default=0)
        return (
            -round(trial.attained.overall, 2),
            distance_from_middle(search.fleet),
            round(used, 2),
            search is not best,
        )

    passing = [
        each
        for each in searches
        if each.fleet.routing == router and distance_from_middle(each.fleet) in spans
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


log = logging.getLogger(__name__)

_MOST_HOURS_ADDED = 4


@dataclass
class Goal:
    """A demand under an SLO. It gains a window whenever an answer turns out to miss the SLO elsewhere."""

    demand: Demand
    slo: Slo
    max_replicas: int

    def __post_init__(self) -> None:
        self.task = Task.of(self.demand, self.slo, self.max_replicas)

    @cached_property
    def whole(self) -> Window:
        tried = next((each for each in self.task.windows if each.is_whole), None)
        return tried or Window.of(self.demand.whole, self.slo, is_whole=True)

    def on_the_whole(self, fleet: Fleet, range_end: RangeEnd = "expected") -> Trial:
        return run_trial(self.whole, fleet, Load(speed=self.demand.speed), range_end, to_the_end=True)

    def settle(self, search: Callable[[], list[Candidate]]) -> list[Candidate]:
        """Repeat `search`, which sizes for `task` and ranks, until its best holds on the whole log."""
        while True:
            found = search()
            if self.demand.tries_the_whole or not found or not (replicas := found[0].sizing.replicas):
                return found
            fleet = found[0].fleet.with_flags(replicas=replicas)
            trial = self.on_the_whole(fleet, "slow")
            if trial.meets and (trial := self.on_the_whole(fleet)).meets:
                sizing = replace(found[0].sizing, worst_hour_attainment=trial.worst_hour.attainment)
                return [replace(found[0], sizing=sizing), *found[1:]]
            self._add(trial.hardest_hour)

    def size(self, fleet: Fleet, spares: int = 0) -> Candidate:
        batch = Batch([fleet])
        return self.settle(lambda: [Candidate(fleet, size_batch(self.task, batch)[0], spares)])[0]

    def _add(self, hour: int | None) -> None:
        demand = self.demand
        window = demand.whole if hour is None else demand.hour(hour)
        known = [each.label for each in demand.others]
        if window.label in known or len(known) == _MOST_HOURS_ADDED:
            window = demand.whole
        name = "the whole log" if window is demand.whole else f"hour {hour}"
        log.info("The fleet that carries the peak misses the SLO elsewhere. Sizing for %s too.", name)
        self.demand = replace(
            demand, others=(window,) if window is demand.whole else (*demand.others, window)
        )
        self.task = Task.of(self.demand, self.slo, self.max_replicas)


def size_fleet(
    workload: Workload, fleet: Fleet, slo: Slo, *, is_peak: bool = False, max_replicas: int = 512
) -> Candidate:
    """The fewest replicas of a deployment that meet the SLO in every hour of a workload, and their cost."""
    demand = demand_of(workload, fleet.replica.scheduler.max_model_len, is_peak=is_peak)
    return Goal(demand, slo, max_replicas).size(fleet.with_flags(replicas=None))
