"""Sizing fleets for a demand, so that each holds in every hour of the log."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from tracefit.analysis.document.model import cell, counted
from tracefit.analysis.metrics.definitions import reaches
from tracefit.analysis.metrics.slo import LIMITS
from tracefit.analysis.metrics.summary import Summary
from tracefit.analysis.whatif.bill import Bill, bill_of
from tracefit.analysis.whatif.capacity import find_capacity
from tracefit.analysis.whatif.demand import Task, Window, worst_of
from tracefit.analysis.whatif.runner import Trial
from tracefit.analysis.whatif.search import Check, Search
from tracefit.analysis.whatif.tuning import Tuner
from tracefit.replay.core.prices import monthly
from tracefit.replay.deployment.gpus import Gpu
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.simulator.prediction import outside_tested


@dataclass(frozen=True)
class Sizing:
    """The figures are those of `replicas`, else of `replicas_expected`, else the best that it can do."""

    replicas: int | None = None
    replicas_expected: int | None = None
    replicas_fast: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    beside_a_cliff: bool = False  # a small change of one of these two breaks the SLO by far
    slo_attainment: float | None = None
    slo_attainment_slow: float | None = None
    worst_hour_attainment: float | None = None
    itl_attainment: float | None = None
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
    """One setup behind each router that may be chosen, the most promising first."""

    fleets: Sequence[Fleet]
    tuned: tuple[str, ...] = ()  # those of max_num_seqs and max_num_batched_tokens that are searched
    affordable: int | None = None  # with more replicas, they cost more than another setup on their GPU


@dataclass(frozen=True)
class Candidate:
    fleet: Fleet
    sizing: Sizing
    spares: int
    key: str | None = None  # of its batch; None if it was not simulated
    batch: Sequence[Sizing] = ()  # the results of that batch, which later plans reuse
    reused: bool = False  # an earlier plan had stored it
    shortens_context: bool = False  # so it is only an alternative, unless no other meets the SLO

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
            self.shortens_context,
        )

    def gpu_count(self, replicas: int) -> int:
        """The GPUs of that many replicas, the spares, and any pool for prefill."""
        return self.fleet.with_flags(replicas=replicas + self.spares).gpu_count

    def bill(self, replicas: int) -> Bill:
        """The bill for that many replicas and the spares."""
        return bill_of(self.fleet.with_flags(replicas=replicas + self.spares))

    def usd_per_hour(self, replicas: int | None) -> float | None:
        return None if replicas is None else self.bill(replicas).usd_per_hour

    @property
    def usd_per_month(self) -> float | None:
        """The price of the replicas that meet the SLO at the slow end."""
        return monthly(self.usd_per_hour(self.sizing.replicas))

    def within_supply(self) -> "Candidate":
        """The same, but without replicas if it needs more GPUs than are available."""
        count = self.sizing.replicas or self.sizing.replicas_expected
        if not count or not (shortage := self.bill(count).shortage):
            return self
        return self.set_aside(shortage)

    def set_aside(self, reason: str) -> "Candidate":
        """The same without replicas, because its GPUs cannot be had."""
        unsized = replace(self.sizing, replicas=None, replicas_expected=None, replicas_fast=None)
        return replace(self, sizing=replace(unsized, limited_by="supply", reason=reason))

    @cached_property
    def order(self) -> tuple[float, ...]:
        """Cheapest at the slow end first, then safest. Those that miss the SLO follow, closest first.

        Then come those that were dropped, and those that cannot start, the largest first.
        """
        sizing, never = self.sizing, float("inf")
        count = sizing.replicas or sizing.replicas_expected
        return (
            not sizing.replicas,
            bool(sizing.replicas) and self.shortens_context,
            self.bill(count).usd_per_hour if count else never,
            2 if sizing.limited_by == "start-up" else sizing.dropped,
            -self.fleet.replica.parallel.gpus * (sizing.limited_by == "start-up"),
            -self.fleet.replica.weights.bits - self.fleet.replica.kv_value_bytes,
            sizing.beside_a_cliff,
            len(self.fleet.features),
            self.gpu_count(count) if count and self.gpu.owned else 0,  # the rest is free for other work
            -(sizing.headroom or 0),
            -(sizing.slo_attainment_slow or 0),
            -(sizing.slo_attainment or 0),
            sizing.tpot_p95_ms or never,
            sizing.ttft_p95_ms or never,
        )


def size_batch(task: Task, batch: Batch) -> list[Sizing]:
    """The best config's sizing in the place of its router, and why each other router was dropped."""
    tuner = Tuner(task, batch.fleets, batch.tuned)
    if (most := batch.affordable) and not tuner.passes(most, "fast"):
        reason = (
            f"Even at the fast end it misses the SLO with {counted(most, 'replica')}, and more would cost "
            "more than another setup on this GPU."
        )
        return [Sizing(dropped=True, reason=reason)] * len(batch.fleets)
    if count := tuner.fewest("slow"):
        best, beside_a_cliff = tuner.safest(count)
        sizing = replace(_sized(best, count, best.fewest("expected", count)), beside_a_cliff=beside_a_cliff)
    else:
        count = tuner.fewest("expected")
        sizing = _sized(best := tuner.best, None, count) if count else _unsized(best := tuner.closest())
    reason = "It misses the SLO, as every config of its setup does."
    if count:
        reason = f"It needs at least {counted(count, 'replica')}, so it cannot beat its setup's best config."
    dropped = Sizing(dropped=True, reason=reason)
    return [sizing if each.routing == best.fleet.routing else dropped for each in batch.fleets]


def size_fleet(task: Task, fleet: Fleet, spares: int = 0, *, with_range: bool = False) -> Candidate:
    """The fewest replicas of one config, by the rule of a plan. Its range and headroom take longer."""
    fleet = fleet.with_flags(replicas=None)
    if not with_range and (count := (tuner := Tuner(task, [fleet], ())).fewest("slow")):
        peak = tuner.best.trial(count, Check(task.windows[0]), to_the_end=True)
        return Candidate(fleet, replace(_figures(tuner.best, peak), replicas=count), spares)
    return Candidate(fleet, size_batch(task, Batch([fleet]))[0], spares)


def _figures(search: Search, trial: Trial, at_slow: Trial | None = None) -> Sizing:
    flags, summary = search.fleet.replica.flags, trial.summary
    return Sizing(
        max_num_seqs=flags.max_num_seqs,
        max_num_batched_tokens=flags.max_num_batched_tokens,
        slo_attainment=trial.attained.overall,
        slo_attainment_slow=at_slow.attained.overall if at_slow else None,
        itl_attainment=summary.itl_attainment,
        ttft_p95_ms=summary.ttft_p95_ms,
        tpot_p95_ms=summary.tpot_p95_ms,
        prefix_hit_rate=summary.prefix_hit_rate,
        peak_kv_usage=summary.peak_kv_usage,
        preemptions=summary.preemptions,
        limited_by=trial.limited_by,
        outside_tested=outside_tested(search.fleet, int(search.task.peak.prompt.max()), trial.largest_batch),
    )


def _sized(search: Search, slow: int | None, expected: int | None) -> Sizing:
    task, replicas = search.task, slow or expected
    assert replicas
    checks = Check(task.windows[0]), Check(task.windows[0], "slow"), *map(Check, task.stretches)
    peak, at_slow, *whole = search.in_order(replicas, checks, to_the_end=True)
    headroom, limited_by = _headroom(search, replicas)
    unsure = (
        "It meets the SLO at the expected step time, but not at the slow end of the range. Measure it with "
        "--verify."
    )
    return replace(
        _figures(search, peak, at_slow),
        replicas=slow,
        replicas_expected=expected,
        replicas_fast=search.fewest("fast", expected),
        worst_hour_attainment=worst_of(each.worst_hour for each in whole).attainment,
        headroom=headroom,
        limited_by=limited_by,
        reason=None if slow else unsure,
    )


def _unsized(search: Search) -> Sizing:
    """The best that a config can do which misses the SLO at any size."""
    task, searched = search.task, search.trials.searched("expected")
    if not search.fleet.options.replicas and search.is_hopeless("expected"):
        trial, at_slow = search.alone(searched[0]), search.alone(searched[0]._replace(range_end="slow"))
        reason = (
            f"No number of replicas helps: even with a server to each request, {_shortfall(trial, task)}."
        )
        return replace(_figures(search, trial, at_slow), reason=reason)
    checks = [*map(Check, task.windows), *search.trials.checks("expected"), *searched]
    check = next((each for each in checks if not search.trial(search.most, each).meets), checks[0])
    trial, at_slow = (
        search.trial(search.most, each, to_the_end=True) for each in (check, Check(check.window, "slow"))
    )
    more = f" and {task.headroom:.0%} more traffic (--headroom)" if check.speed != 1 else ""
    reason = f"With {counted(search.most, 'replica')}{more}, {_shortfall(trial, task)}."
    return replace(_figures(search, trial, at_slow), reason=reason)


def _headroom(search: Search, replicas: int) -> tuple[float | None, str]:
    """How many times as fast the traffic can come, and what gives way beyond that."""
    speed, limited_by, kept = None, "", 1 + search.task.headroom
    for window in search.task.windows:

        def at(speed: float, window: Window = window) -> Trial:
            return search.trial(replicas, Check(window, "expected", speed))

        def probe(speed: float) -> Summary:
            trial = at(speed)
            verdict = {"slo_attainment": float(trial.meets), "slo_classes_short": int(not trial.meets)}
            return replace(trial.summary, **verdict)  # type: ignore[arg-type]  # by the window's rule

        if speed and at(speed).meets:
            continue
        first_step = 1.1 if speed else 1.3
        found = find_capacity(
            probe, search.task.slo, start=speed or kept, first_step=first_step, slowest=kept
        )
        beyond = at(found.failed_speed or kept)
        speed, limited_by = found.speed, "nothing in this window" if beyond.meets else beyond.limited_by
    return speed, limited_by


def _p95_ms(summary: Summary, limit: str) -> float:
    return getattr(summary, limit.replace("_ms", "_p95_ms")) or 0.0


def _shortfall(trial: Trial, task: Task) -> str:
    summary, attained, hour = trial.summary, trial.attained, trial.worst_hour
    if summary.overloaded:
        return "the backlog keeps growing"
    if summary.itl_attainment is not None and not reaches(summary.itl_attainment, task.slo.attainment):
        return f"{summary.itl_attainment:.1%} of the gaps between tokens are within the ITL limit"
    if not attained.short:
        if task.slo.classes or task.slo.itl_ms:
            return f"hour {trial.hardest_hour} misses the SLO"
        return f"{hour.attainment:.1%} meet the SLO in hour {hour.number}"
    if task.slo.classes:
        return " and ".join(f"{attained.by_class[n]:.1%} of class {n} meet the SLO" for n in attained.short)
    over = [
        f"p95 {LIMITS[name]} is {cell(_p95_ms(summary, name))} ms against {cell(limit)}"
        for name, limit in task.slo.limits.items()
        if _p95_ms(summary, name) > limit
    ]
    return f"{attained.overall:.1%} meet the SLO" + (f" ({', '.join(over)})" if over else "")
