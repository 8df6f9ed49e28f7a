"""The fewest replicas of one candidate that meet the SLO, at each end of the prediction's range."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache

from tracefit.analysis.capacity import find_capacity
from tracefit.analysis.display import cell
from tracefit.analysis.metrics.definitions import reaches
from tracefit.analysis.planning.demand import Demand
from tracefit.analysis.planning.trial import Pace, Trial, run_trial
from tracefit.analysis.slo import Slo
from tracefit.replay.simulator.deployment import Deployment
from tracefit.replay.simulator.engine.simulation import Traffic
from tracefit.replay.simulator.prediction import outside_tested
from tracefit.replay.workload.options import Load

_MOST_BLOCKS = 2**25  # of a fleet whose prefix cache is followed: about a gigabyte
_BLOCKS_ALONE = 2**20
_USUAL_BATCH = 32

Seen = dict[tuple[object, ...], list[Trial]]


@dataclass(frozen=True)
class Task:
    """What every candidate is sized for. It is sent to Dask's workers."""

    peak: Traffic
    around: Traffic | None
    slo: Slo
    growth: float
    max_replicas: int
    traffic_digest: str = ""

    @classmethod
    def of(cls, demand: Demand, slo: Slo, max_replicas: int) -> "Task":
        around = Traffic.of(demand.around) if demand.around else None
        digest = repr(
            [(each.digest(), each.hash_block_size) for each in (demand.peak, demand.around) if each]
        )
        return cls(Traffic.of(demand.peak), around, slo, demand.growth, max_replicas, digest)


@dataclass(frozen=True)
class Sizing:
    """The figures are those of `replicas`, else of `replicas_expected`, else the best that it can do."""

    replicas: int | None = None
    replicas_expected: int | None = None
    replicas_fast: int | None = None
    slo_attainment: float | None = None
    slo_attainment_slow: float | None = None
    headroom: float | None = None
    ttft_p95_ms: float | None = None
    tpot_p95_ms: float | None = None
    peak_kv_usage: float | None = None
    preemptions: int | None = None
    limited_by: str | None = None
    reason: str | None = None  # why it does not meet the SLO
    outside_tested: list[str] = field(default_factory=list)


class Search:
    """The trials of one candidate. None is run twice, even for another max_num_seqs that shares `seen`."""

    def __init__(self, task: Task, deployment: Deployment, seen: Seen | None = None) -> None:
        self.task, self.deployment, self._seen = task, deployment, {} if seen is None else seen
        self.alone = cache(self._alone)
        self.most = task.max_replicas
        if len(task.peak.hashes) and deployment.scheduler.enable_prefix_caching:
            self.most = max(
                1,
                min(
                    self.most, _MOST_BLOCKS // deployment.parallel.data // deployment.scheduler.num_gpu_blocks
                ),
            )

    def trial(
        self, replicas: int, pace: Pace, speed: float = 1.0, *, around: bool = False, to_the_end: bool = False
    ) -> Trial:
        config = self.deployment.scheduler
        earlier = self._seen.setdefault((replicas, pace, speed, around, to_the_end), [])
        for trial in earlier:
            if same := trial if trial.config == config else trial.under(config):
                return same
        traffic = self.task.around if around and self.task.around else self.task.peak
        fleet, load = self.deployment.with_flags(replicas=replicas), Load(speed=self.task.growth * speed)
        earlier.append(run_trial(traffic, fleet, self.task.slo, load, pace, to_the_end=to_the_end))
        return earlier[-1]

    def _alone(self, pace: Pace) -> Trial:
        """Each request on an idle server that forgets no prefix: no number of replicas does better."""
        one = self.deployment.with_flags(replicas=1)
        if len(self.task.peak.hashes):
            one = one.with_flags(num_gpu_blocks_override=max(_BLOCKS_ALONE, one.scheduler.num_gpu_blocks))
        return run_trial(self.task.peak, one, self.task.slo, Load(concurrency=1), pace, to_the_end=True)

    def meets_peak(self, replicas: int, pace: Pace) -> bool:
        return self.trial(replicas, pace).summary.meets(self.task.slo)

    def meets(self, replicas: int, pace: Pace) -> bool:
        if not self.meets_peak(replicas, pace):
            return False
        # Over a long stretch a rising TTFT is the day's curve and no backlog, so only the attainment counts.
        around = self.trial(replicas, pace, around=True).summary if self.task.around else None
        return around is None or reaches(around.slo_attainment, self.task.slo.attainment)

    def fewest(self, pace: Pace, enough: int | None = None) -> int | None:
        """`enough` is a number that meets the SLO at a slower pace. A pinned number is only judged."""
        if pinned := self.deployment.flags.replicas:
            return pinned if enough or self.meets(pinned, pace) else None

        def hopeless() -> bool:
            return not self.alone(pace).summary.meets(self.task.slo)

        def search(test: Callable[[int, Pace], bool], start: int, fails: int) -> int | None:
            return _fewest(
                lambda n: n == enough or test(n, pace), start, fails, enough or self.most, hopeless
            )

        at_peak = search(self.meets_peak, enough or min(self._estimate(), self.most), 0)
        return search(self.meets, at_peak, at_peak - 1) if at_peak else None

    def _estimate(self) -> int:
        """The GPU time that the peak needs with usual batches, over its length: a first guess."""
        traffic, cost = self.task.peak, self.deployment.step_cost
        prompt, output = traffic.prompt[traffic.measured], traffic.output[traffic.measured]
        context = float(output @ (prompt + output / 2))
        steps = max(output.sum() / _USUAL_BATCH, context / self.deployment.scheduler.longest_request)
        busy_ns = (prompt.sum() + output.sum()) * (
            cost.matrix_token + cost.expert_token + cost.dispatch_token + cost.link_token + cost.token
        ) + context * cost.context_token
        busy_ns += steps * (cost.fixed + cost.link_fixed + cost.dense_weights + cost.expert_weights)
        return max(1, math.ceil(1.2 * busy_ns / 1e9 * self.task.growth / max(1.0, traffic.arrival_s[-1])))


def _fewest(
    meets: Callable[[int], bool], start: int, fails: int, most: int, hopeless: Callable[[], bool]
) -> int | None:
    """Step ever further from `start` until the edge is passed, then bisect. `fails` is known to fail."""
    step = 1
    if meets(start):
        good = start
        while good - step > fails and meets(good - step):
            good, step = good - step, 2 * step
        fails = max(fails, good - step)
    else:
        fails, step = start, max(1, start // 8)
        while not meets(good := min(fails + step, most)):
            if good == most or hopeless():
                return None
            fails, step = good, 2 * step
    while good - fails > 1:
        middle = (good + fails) // 2
        good, fails = (middle, fails) if meets(middle) else (good, middle)
    return good


def families(deployments: Sequence[Deployment]) -> list[list[Deployment]]:
    """The same in order, in runs that differ only in max_num_seqs."""
    runs = itertools.groupby(deployments, lambda each: each.with_flags(max_num_seqs=None))
    return [[*run] for _, run in runs]


def size_family(task: Task, family: Sequence[Deployment]) -> list[Sizing]:
    """Search one of `families`, all of which vLLM would start."""
    seen: Seen = {}
    return [_size(Search(task, deployment, seen)) for deployment in family]


def _size(search: Search) -> Sizing:
    task, deployment = search.task, search.deployment
    slow = search.fewest("slow")
    expected = search.fewest("expected", slow)
    fast = search.fewest("fast", expected) if expected else None
    headroom = reason = None
    if replicas := slow or expected:
        trial, at_slow = search.trial(replicas, "expected"), search.trial(replicas, "slow")
        if trial.summary.duration_s is None:  # it stopped early, where slower steps happened to pass
            trial = search.trial(replicas, "expected", to_the_end=True)
        headroom, limited_by = _headroom(search, replicas)
        if not slow:
            at_slow = search.trial(replicas, "slow", to_the_end=True)
            reason = (
                "It meets the SLO at the expected step time, but not at the slow end of the range. Measure "
                "it with --verify."
            )
    elif not deployment.flags.replicas and not search.alone("expected").summary.meets(task.slo):
        trial, at_slow = search.alone("expected"), search.alone("slow")
        limited_by = trial.limited_by
        reason = (
            f"No number of replicas helps: even with a server to each request, {_shortfall(trial, task.slo)}."
        )
    else:
        tried = deployment.flags.replicas or search.most
        trial, at_slow = (search.trial(tried, pace, to_the_end=True) for pace in ("expected", "slow"))
        if trial.summary.meets(task.slo):
            trial = search.trial(tried, "expected", around=True, to_the_end=True)
        limited_by = trial.limited_by
        reason = f"With {tried:,} replica{'s' * (tried > 1)}, {_shortfall(trial, task.slo)}."
    return Sizing(
        replicas=slow,
        replicas_expected=expected,
        replicas_fast=fast,
        slo_attainment=trial.summary.slo_attainment,
        slo_attainment_slow=at_slow.summary.slo_attainment,
        headroom=headroom,
        ttft_p95_ms=trial.summary.ttft_p95_ms,
        tpot_p95_ms=trial.summary.tpot_p95_ms,
        peak_kv_usage=trial.summary.peak_kv_usage,
        preemptions=trial.summary.preemptions,
        limited_by=limited_by,
        reason=reason,
        outside_tested=outside_tested(deployment, int(task.peak.prompt.max()), trial.largest_batch),
    )


def _headroom(search: Search, replicas: int) -> tuple[float | None, str]:
    """How many times the peak the fleet can carry, and what gives way beyond that."""

    def at(speed: float) -> Trial:
        return search.trial(replicas, "expected", speed)

    capacity = find_capacity(lambda speed: at(speed).summary, search.task.slo, first_step=1.4, slowest=1)
    beyond = at(capacity.failed_speed or 1)
    return capacity.speed, "nothing in this window" if beyond.summary.meets(
        search.task.slo
    ) else beyond.limited_by


def _shortfall(trial: Trial, slo: Slo) -> str:
    summary = trial.summary
    if reaches(summary.slo_attainment, slo.attainment):
        return "the backlog keeps growing"
    over = [
        f"p95 {name} is {cell(value)} ms against {cell(limit)}"
        for name, value, limit in (
            ("TTFT", summary.ttft_p95_ms, slo.ttft_ms),
            ("TPOT", summary.tpot_p95_ms, slo.tpot_ms),
        )
        if value and limit and value > limit
    ]
    return f"{summary.slo_attainment:.1%} meet the SLO" + (f" ({', '.join(over)})" if over else "")
