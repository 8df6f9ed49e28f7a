"""The one search for the fewest replicas of a config that meet an SLO."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Literal, NamedTuple

from tracefit.analysis.whatif.demand import Task, Window
from tracefit.analysis.whatif.runner import Trial, on_all_cores, run_trial
from tracefit.replay.simulator.calibration import RangeEnd
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.simulator.prediction import ranges_of
from tracefit.replay.workload.options import Load

_MOST_BLOCKS = 2**25  # of a fleet whose prefix cache is followed: about a gigabyte
_BLOCKS_ALONE = 2**20
_USUAL_BATCH = 32
_MOST_SEARCHED_WHOLE = 30_000  # requests. In a longer log, the hours that a fleet misses stand in for it.
_MOST_HOURS_ADDED = 4
_CLEARLY_EASIER = 0.85  # of another check's strain


class Check(NamedTuple):
    """One simulation that a fleet must pass."""

    window: Window
    range_end: RangeEnd = "expected"
    speed: float = 1.0


@dataclass
class Trials:
    """The trials run so far on one setup, so that none is run twice.

    A search runs only the checks that some fleet has missed. What it finds is then put to all of them.
    """

    task: Task
    only_slow: bool = False  # for a fleet whose slow steps are known to be harder on it than the headroom
    done: dict[tuple[object, ...], list[Trial]] = field(default_factory=dict)
    hours: dict[int, Window] = field(default_factory=dict)
    _searched: dict[RangeEnd, list[Check]] = field(default_factory=dict)

    def checks(self, range_end: RangeEnd) -> list[Check]:
        """All that a fleet must pass. It keeps its headroom, unless the steps prove to be slow."""
        more = 1 + self.task.headroom
        cases: list[tuple[RangeEnd, float]] = [(range_end, more)]
        if range_end == "slow":  # at the edge, slower steps can happen to pass where the expected ones do not
            cases = [("slow", 1)] if self.only_slow else [("slow", 1), ("expected", more), ("expected", 1)]
        return [Check(window, *case) for window in self.task.windows for case in cases]

    def searched(self, range_end: RangeEnd) -> list[Check]:
        """The checks of a search, of which the first was missed last."""
        return self._searched.setdefault(range_end, self.checks(range_end)[:1])

    def add(self, range_end: RangeEnd, missed: Check, hour: int | None) -> None:
        searched, task = self.searched(range_end), self.task
        is_long = (
            missed.window.is_whole
            and not missed.window.is_peak
            and len(missed.window.hour) > _MOST_SEARCHED_WHOLE
        )
        if is_long and hour is not None and (hour in self.hours or len(self.hours) < _MOST_HOURS_ADDED):
            if hour not in self.hours:
                self.hours[hour] = Window.of(task.demand.hour(hour), task.slo)
            if (in_that_hour := missed._replace(window=self.hours[hour])) not in searched:
                missed = in_that_hour
        searched.insert(0, missed)


class Search:
    """The search for a config's fewest replicas. It assumes that fewer replicas never do better."""

    def __init__(self, trials: Trials, fleet: Fleet) -> None:
        self.trials, self.task, self.fleet = trials, trials.task, fleet
        config, pinned = fleet.replica.scheduler, fleet.options.replicas
        most = self.task.max_replicas
        if len(self.task.peak.hashes) and config.enable_prefix_caching:
            blocks = (config.num_gpu_blocks + config.num_cpu_blocks) * fleet.replica.parallel.data
            most = min(most, _MOST_BLOCKS // blocks)
        self.least = pinned or (fleet.options.long_replicas or 0) + 1
        self.most = pinned or max(self.least, most)

    @cached_property
    def _steps(self) -> tuple[object, ...]:
        """What decides each step's size and price. max_num_seqs is in it through the CUDA graphs' sizes."""
        config = self.fleet.replica.scheduler
        seqs = None if self.fleet.is_uniform else config.max_num_seqs
        return config.max_num_batched_tokens, config.max_model_len, seqs, *self.fleet.step_costs()

    def _earlier(self, replicas: int | Literal["alone"], check: Check) -> list[Trial]:
        router = self.fleet.routing if replicas not in (1, "alone") or self.fleet.count("prefill") else None
        if self.fleet.replica.fixed_step_time and not check.window.scrape_s:
            check = check._replace(range_end="expected")
        return self.trials.done.setdefault((self._steps, router, replicas, check), [])

    def trial(self, replicas: int, check: Check, *, to_the_end: bool = False) -> Trial:
        earlier = self._earlier(replicas, check)
        for trial in earlier:
            whole_enough = trial.summary.duration_s is not None or not to_the_end
            if whole_enough and (same := trial.under(self.fleet.replica.scheduler)):
                return same
        fleet, load = self.fleet.with_flags(replicas=replicas), Load(speed=self.task.load.speed * check.speed)
        earlier.append(run_trial(check.window, fleet, load, check.range_end, to_the_end=to_the_end))
        return earlier[-1]

    def alone(self, check: Check) -> Trial:
        """Each request on an idle server with a huge cache: no number of replicas does better."""
        if not (earlier := self._earlier("alone", check._replace(speed=1))):
            one = self.fleet.with_flags(replicas=1, long_replicas=None, kv_offloading_size=None)
            if len(self.task.peak.hashes):
                blocks = max(_BLOCKS_ALONE // one.replica.parallel.data, one.replica.scheduler.num_gpu_blocks)
                one = one.with_flags(num_gpu_blocks_override=blocks)
            earlier.append(
                run_trial(check.window, one, Load(concurrency=1), check.range_end, to_the_end=True)
            )
        return earlier[0]

    def is_hopeless(self, range_end: RangeEnd) -> bool:
        return not self.alone(self.trials.searched(range_end)[0]).meets

    def tried(self, replicas: int, range_end: RangeEnd) -> Trial:
        """Its trial on the first of the search's checks that it misses, or else on the hardest."""
        passed = []
        for check in self.trials.searched(range_end):
            if not (trial := self.trial(replicas, check)).meets:
                return trial
            passed.append(trial)
        return max(passed, key=lambda trial: trial.strain.worst)

    def holds(self, replicas: int, range_end: RangeEnd) -> bool:
        """Whether it passes every check. One that it misses becomes a check of the search."""
        for is_peak in (True, False):
            checks = [
                check
                for check in self.trials.checks(range_end)
                if check.window.is_peak == is_peak
                and not (range_end == "slow" and self._follows_from_slow(replicas, check))
            ]
            for check, trial in zip(checks, self.in_order(replicas, checks), strict=True):
                if not trial.meets:
                    if check not in self.trials.searched(range_end):
                        self.trials.add(range_end, check, trial.hardest_hour)
                    return False
        return True

    def in_order(
        self, replicas: int, checks: Sequence[Check], *, to_the_end: bool = False
    ) -> Iterator[Trial]:
        """The trial of each check. The stretches of a long log are simulated ahead, on all cores."""
        trial = partial(self.trial, replicas, to_the_end=to_the_end)
        is_long = len({check.window for check in checks if not check.window.is_peak}) > 1
        return on_all_cores("Checking every hour", trial, checks) if is_long else map(trial, checks)

    def _follows_from_slow(self, replicas: int, check: Check) -> bool:
        """Whether a check of a long log is decided by the same at the slow end, which has passed.

        Steps that are f times as slow load a fleet as traffic does that is f times as fast. Since chance can
        turn a close case, the peak must also have shown the check to be clearly the easier.
        """
        if check.window.is_peak or check.range_end == "slow" or ranges_of(self.fleet).tpot[1] < check.speed:
            return False
        peak = self.task.windows[0]
        own, slow = (
            self.trial(replicas, each) for each in (check._replace(window=peak), Check(peak, "slow"))
        )
        return own.strain.worst < _CLEARLY_EASIER * slow.strain.worst

    def fewest(self, range_end: RangeEnd, enough: int | None = None, start: int | None = None) -> int | None:
        """`enough` is a number that is known to hold, and `start` a guess. A pinned number is only judged."""
        most = enough or self.most
        count: int | None = max(self.least, min(start or enough or self.estimate(), most))
        while count:
            count = fewest(
                lambda n: n == enough or self.tried(n, range_end).meets,
                count,
                self.least - 1,
                most,
                lambda: not enough and self.is_hopeless(range_end),
            )
            if count is None or count == enough or self.holds(count, range_end):
                break
        return count

    def estimate(self) -> int:
        """The GPU time that the peak needs with usual batches, over its length: a first guess."""
        traffic, cost = self.task.peak, self.fleet.step_costs()[0]
        prompt, output = traffic.prompt[traffic.measured], traffic.output[traffic.measured]
        context = float(output @ (prompt + output / 2))
        steps = max(output.sum() / _USUAL_BATCH, context / self.fleet.replica.scheduler.longest_request)
        busy_ns = (prompt.sum() + output.sum()) * (
            cost.matrix_token + cost.expert_token + cost.dispatch_token + cost.link_token + cost.token
        ) + context * cost.context_token
        busy_ns += steps * (cost.fixed + cost.link_fixed + cost.dense_weights + cost.expert_weights)
        busy_ns /= self.fleet.replica.parallel.data
        return max(1, math.ceil(1.2 * busy_ns / 1e9 * self.task.load.speed / max(1.0, traffic.arrival_s[-1])))


def fewest(
    meets: Callable[[int], bool], start: int, fails: int, most: int, hopeless: Callable[[], bool]
) -> int | None:
    """The least count up to `most` that `meets`, given one that `fails`; None if there is none.

    It steps ever further from `start` until the edge is passed, and then bisects.
    """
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
