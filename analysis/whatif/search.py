"""The one search for the fewest replicas that meet an SLO."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from tracefit.analysis.whatif.demand import Task
from tracefit.analysis.whatif.runner import RangeEnd, Trial, run_trial
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.workload.options import Load

_MOST_BLOCKS = 2**25  # of a fleet whose prefix cache is followed: about a gigabyte
_BLOCKS_ALONE = 2**20
_USUAL_BATCH = 32


@dataclass
class Trials:
    """The trials run so far on one setup, so that none is run twice, even for another max_num_seqs."""

    task: Task
    done: dict[tuple[object, ...], list[Trial]] = field(default_factory=dict)
    alone: dict[tuple[int, RangeEnd, int], Trial] = field(default_factory=dict)
    hardest: int = 0  # the window that a fleet missed last, and that the next one meets first

    @property
    def windows(self) -> list[int]:
        return sorted(range(len(self.task.windows)), key=lambda number: number != self.hardest)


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

    def trial(
        self,
        replicas: int,
        range_end: RangeEnd,
        window: int = 0,
        speed: float = 1.0,
        *,
        to_the_end: bool = False,
    ) -> Trial:
        earlier = self._earlier(replicas, range_end, window, speed)
        for trial in earlier:
            whole_enough = trial.summary.duration_s is not None or not to_the_end
            if whole_enough and (same := trial.under(self.fleet.replica.scheduler)):
                return same
        fleet, load = self.fleet.with_flags(replicas=replicas), Load(speed=self.task.speed * speed)
        earlier.append(run_trial(self.task.windows[window], fleet, load, range_end, to_the_end=to_the_end))
        return earlier[-1]

    def _earlier(self, replicas: int, range_end: RangeEnd, window: int, speed: float) -> list[Trial]:
        flags = self.fleet.replica.flags
        router = self.fleet.routing if replicas > 1 or self.fleet.count("prefill") else None
        key = (flags.max_num_batched_tokens, flags.max_model_len, router, replicas, range_end, window, speed)
        return self.trials.done.setdefault(key, [])

    def alone(self, range_end: RangeEnd, window: int) -> Trial:
        """Each request on an idle server with a huge cache: no number of replicas does better."""
        key = (self.fleet.replica.scheduler.max_num_batched_tokens, range_end, window)
        if key not in self.trials.alone:
            one = self.fleet.with_flags(replicas=1, long_replicas=None, kv_offloading_size=None)
            if len(self.task.peak.hashes):
                blocks = max(_BLOCKS_ALONE // one.replica.parallel.data, one.replica.scheduler.num_gpu_blocks)
                one = one.with_flags(num_gpu_blocks_override=blocks)
            load = Load(concurrency=1)
            self.trials.alone[key] = run_trial(
                self.task.windows[window], one, load, range_end, to_the_end=True
            )
        return self.trials.alone[key]

    def is_hopeless(self, range_end: RangeEnd) -> bool:
        """Alone, a request is no faster in smaller chunks, unless they fill a pipeline."""
        own, piped = (
            self.fleet.replica.scheduler.max_num_batched_tokens,
            self.fleet.replica.parallel.pipeline > 1,
        )
        known = (
            trial
            for (budget, its_end, _), trial in self.trials.alone.items()
            if its_end == range_end and (budget == own or (budget > own and not piped))
        )
        return any(not each.meets for each in known) or not self.alone(range_end, self.trials.hardest).meets

    def meets_window(self, replicas: int, range_end: RangeEnd, window: int) -> bool:
        earlier = self._earlier(replicas, range_end, window, 1.0)
        ruled_out = any(each.rules_out(self.fleet.replica.scheduler) for each in earlier)
        if ruled_out or not self.trial(replicas, range_end, window).meets:
            self.trials.hardest = window
            return False
        return True

    def meets(self, replicas: int, range_end: RangeEnd) -> bool:
        return all(self.meets_window(replicas, range_end, window) for window in self.trials.windows)

    def fewest(self, range_end: RangeEnd, enough: int | None = None) -> int | None:
        """`enough` is a number that is known to meet the SLO. A pinned number is only judged."""

        def search(test: Callable[[int], bool], start: int, fails: int) -> int | None:
            most = enough or self.most
            return fewest(
                lambda n: n == enough or test(n), start, fails, most, lambda: self.is_hopeless(range_end)
            )

        if enough:
            return search(lambda n: self.meets(n, range_end), enough, self.least - 1)
        start = max(self.least, min(self._estimate(), self.most))
        at_peak = search(lambda n: self.meets_window(n, range_end, 0), start, self.least - 1)
        return search(lambda n: self.meets(n, range_end), at_peak, at_peak - 1) if at_peak else None

    def _estimate(self) -> int:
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
        return max(1, math.ceil(1.2 * busy_ns / 1e9 * self.task.speed / max(1.0, traffic.arrival_s[-1])))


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
