"""The search for the scheduler's limits and the router with which a setup needs the fewest replicas.

It has no grid. From a few first configs it follows what each one misses: a late first token calls for a
larger token budget or more sequences, and a slow reply for a smaller budget or fewer. It halves the distance
between two configs that miss in opposite ways, and goes on beyond the last one for as long as that helps.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tracefit.analysis.metrics.definitions import cache_full
from tracefit.analysis.whatif.demand import Task
from tracefit.analysis.whatif.runner import Trial
from tracefit.analysis.whatif.search import Search, Trials, fewest
from tracefit.replay.core.progress import tracking
from tracefit.replay.simulator.calibration import RangeEnd
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.simulator.step_time import graph_tokens

SEQS, BUDGET = TUNED = ("max_num_seqs", "max_num_batched_tokens")
_USUAL_BUDGETS, _USUAL_SEQS = (2048, 8192), 256
_LEAN_BUDGETS = (192, 320)
_MOST_CONFIGS = 48  # that are tried with one number of replicas behind one router
_NEAR = 1.5  # a strain below which another config may well pass
_NEAREST = 3  # around this many of such configs, every direction is tried
_COARSE = 1.3  # configs that miss in the same way are told apart down to this ratio
_GAIN = 0.97  # a strain must fall to this share to count as better
_STEP = 1.25  # to the neighbours of a config
_CLIFF = 3  # a neighbour with this many times the allowed misses lies over a cliff


class Limits(NamedTuple):
    seqs: int  # max_num_seqs, unless the budget is smaller
    budget: int

    def with_value(self, axis: int, value: float) -> "Limits":
        """The value is rounded to its five leading bits, so that it is one that people would type."""
        unit = 1 << max(0, int(value).bit_length() - 5)
        rounded = max(1, round(value / unit) * unit)
        return Limits(self.seqs, rounded) if axis else Limits(rounded, self.budget)


def why_not(fleet: Fleet, longest_request: int) -> str | None:
    """Why vLLM would not start it, or it could not take the log's longest request."""
    if refusal := fleet.refusal():
        return refusal
    room = min(fleet.replica.scheduler.max_model_len, fleet.replica.scheduler.longest_request)
    if room < longest_request:
        return (
            f"It holds requests of up to {room:,} tokens, and the log's longest has {longest_request:,}. "
            "Give it more memory, or set --max-model-len and --too-long."
        )
    return None


class Tuner:
    """`fleets` are one config that starts, behind each router. Its flags that are `tuned` may change."""

    def __init__(self, task: Task, fleets: Sequence[Fleet], tuned: Sequence[str]) -> None:
        self.trials, self.fleets, self.tuned = Trials(task), fleets, tuned
        self._searches: dict[tuple[int, Limits], Search | None] = {}
        self._router = 0
        self._first = self._first_limits()
        self._limits = self._first[0]

    @property
    def best(self) -> Search:
        """The config that passed last, or that came nearest to passing."""
        search = self._search(self._limits)
        assert search
        return search

    def _search(self, limits: Limits, router: int | None = None) -> Search | None:
        """None if vLLM would not start it."""
        key = (self._router if router is None else router, limits)
        if key not in self._searches:
            values = {SEQS: min(limits), BUDGET: limits.budget}
            fleet = self.fleets[key[0]].with_flags(**{name: values[name] for name in self.tuned})
            refused = self.tuned and (
                why_not(fleet, self.trials.task.demand.longest_request) or not fleet.has_one_layout
            )
            self._searches[key] = None if refused else Search(self.trials, fleet)
        return self._searches[key]

    def _first_limits(self) -> list[Limits]:
        """The usual budgets, and the largest whose every step runs in CUDA graphs."""
        replica = self.fleets[0].replica
        given = Limits(replica.scheduler.max_num_seqs, replica.scheduler.max_num_batched_tokens)
        graphed = int(graph_tokens(replica.with_flags(max_num_seqs=4096) if SEQS in self.tuned else replica))
        budgets = (_USUAL_BUDGETS[0], max(graphed, 512), *_USUAL_BUDGETS[1:])
        most_seqs = max(_USUAL_SEQS, graphed // 2)
        found = []
        for budget in budgets if BUDGET in self.tuned else [given.budget]:
            seqs = [most_seqs >> halved for halved in range(4)] if SEQS in self.tuned else [given.seqs]
            found += [next((Limits(n, budget) for n in seqs if self._search(Limits(n, budget))), given)]
        return [*dict.fromkeys(found)]

    def fewest(self, range_end: RangeEnd) -> int | None:
        """The fewest replicas with which some config holds. That config is then `best`."""
        count: int | None = max(self.best.least, min(self.best.estimate(), self.best.most))
        while count and (count := self._enough(count, range_end)):
            with tracking("Tuning") as progress:
                fleet = self.best.fleet.with_flags(replicas=count)
                if range_end == "slow" and fleet.replica.gpu:
                    gpus = f"{fleet.gpu_count} × {fleet.replica.gpu.name}"
                    progress.so_far = f"{gpus} carry the peak within the SLO, and fewer may do."
                count = self._tuned_down(count, range_end)
            if self.best.holds(count, range_end):
                break
        return count

    def _tuned_down(self, enough: int, range_end: RangeEnd) -> int:
        """Take replicas away for as long as some config passes the search's checks."""
        while True:
            count = self._fewest_of_best(range_end, enough, enough)
            assert count
            passed, enough = (self._router, self._limits), count - max(1, count // 50)
            if enough < self.best.least or not self.passes(enough, range_end):
                self._router, self._limits = passed
                return count

    def _fewest_of_best(self, range_end: RangeEnd, start: int, most: int) -> int | None:
        best = self.best
        most = min(most, best.most)
        return fewest(
            lambda n: best.tried(n, range_end).meets, min(start, most), best.least - 1, most, lambda: False
        )

    def _enough(self, count: int, range_end: RangeEnd) -> int | None:
        """A number of replicas, from `count` on, with which `best` passes."""
        if self.best.tried(count, range_end).meets:
            return count
        if not self.best.fleet.options.replicas and self._is_hopeless(range_end):
            return None
        while not (enough := self._fewest_of_best(range_end, count, 2 * count)):
            count = min(2 * count, self.best.most)
            if self.passes(count, range_end):
                return count
            if count >= self.best.most:
                return None
        return enough

    def _is_hopeless(self, range_end: RangeEnd) -> bool:
        """Whether requests miss the SLO on an idle server. Only a late first token depends on the limits."""
        alone = self.best.alone(self.trials.searched(range_end)[0])
        others = filter(None, map(self._search, [*self._first, self._widest()]))
        return not alone.meets and (
            (alone.strain.slow > 1 and not self.trials.task.slo.e2e_ms)
            or all(each.is_hopeless(range_end) for each in others)
        )

    def _widest(self) -> Limits:
        """The limits under which the longest prompt takes one step, or the nearest to them that start."""
        limits, longest = max(self._first, key=lambda each: each.budget), self.trials.task.peak.prompt.max()
        while BUDGET in self.tuned and limits.budget < longest:
            if not self._search(wider := limits.with_value(1, 2 * limits.budget)):
                break
            limits = wider
        return limits

    def closest(self) -> Search:
        """The config to show where none meets the SLO."""
        if not self.best.fleet.options.replicas and self._is_hopeless("expected"):
            self._limits = self._widest()
        return self.best

    def passes(self, replicas: int, range_end: RangeEnd) -> bool:
        """Whether some config passes the search's checks with that many replicas."""
        trial = self._follow(replicas, range_end)
        for router in range(len(self.fleets)):
            if not trial.meets and router != self._router and (other := self._search(self._limits, router)):
                theirs = other.tried(min(replicas, other.most), range_end)
                if theirs.meets or theirs.strain.worst < _GAIN * trial.strain.worst:
                    self._router = router
                    trial = self._follow(replicas, range_end)
        return trial.meets

    def _follow(self, replicas: int, range_end: RangeEnd) -> Trial:
        """Make the first config that passes `best`, or else the nearest, and return its trial."""
        tried: dict[Limits, Trial] = {}
        first = [self._limits, *self._first]
        while len(tried) < _MOST_CONFIGS:
            untried = (each for each in itertools.chain(first, self._moves(tried)) if each not in tried)
            if not (limits := next(filter(self._search, untried), None)):
                break
            search = self._search(limits)
            assert search
            tried[limits] = search.tried(min(replicas, search.most), range_end)
            if tried[limits].meets:
                break
        self._limits = min(tried, key=lambda each: (not tried[each].meets, _distance(tried[each])))
        return tried[self._limits]

    def _moves(self, tried: dict[Limits, Trial]) -> Iterator[Limits]:
        """The configs that may pass where these do not, from the nearest miss on."""
        ranked = sorted(tried, key=lambda each: _distance(tried[each]))
        for limits in ranked if BUDGET in self.tuned else ():
            if way := _way(tried[limits]):
                yield from _along(tried, limits, 1, way, False)
        for place, limits in enumerate(ranked):
            trial = tried[limits]
            way, is_near = _way(trial), place < _NEAREST and _distance(trial) < _NEAR
            batch, summary = trial.largest_batch, trial.summary
            if SEQS in self.tuned:
                if batch >= trial.config.max_num_seqs:
                    yield from _along(tried, limits, 0, 1, is_near) if way > 0 or is_near or not place else ()
                elif place < _NEAREST and cache_full(summary.peak_kv_usage, summary.preemptions):
                    # Sequences that never run still take memory from the cache.
                    yield from [limits.with_value(0, _STEP * batch)] if limits.seqs > 2 * batch else ()
                if (
                    BUDGET in self.tuned
                    and is_near
                    and cache_full(summary.peak_kv_usage, summary.preemptions)
                ):
                    # Small steps leave the cache the most memory. These are all within CUDA graphs.
                    yield from (Limits(budget // 2, budget) for budget in _LEAN_BUDGETS)
            if BUDGET in self.tuned and is_near:
                for direction in (1, -1):
                    yield from _along(tried, limits, 1, direction, is_near)
            if SEQS in self.tuned and (way < 0 or is_near):
                yield from _along(tried, limits, 0, -1, is_near, batch)

    def safest(self, replicas: int) -> tuple[Search, bool]:
        """Of the configs that hold with as few replicas as `best`, one that is not beside a cliff.

        If all are, it is `best`, and the second result is true.
        """
        if replicas == 1 and not self.best.fleet.count("prefill"):
            routers = [each.routing for each in self.fleets]
            self._router = routers.index("least-loaded") if "least-loaded" in routers else self._router

        def trial(limits: Limits) -> Trial | None:
            search = self._search(limits)
            return search.tried(replicas, "slow") if search and replicas <= search.most else None

        strains = {
            limits: round(found.strain.worst, 1)
            for limits in (*self._first, self._limits)
            if (found := trial(limits)) and found.meets
        }
        queue = sorted(strains, key=strains.__getitem__)
        for limits in queue:  # it grows by a step away from each cliff
            search, own = self._search(limits), trial(limits)
            if not (search and own and own.meets):
                continue
            actual = Limits(search.fleet.replica.scheduler.max_num_seqs, limits.budget)
            cliffs = (
                actual.with_value(axis, actual[axis] / factor)
                for axis, name in enumerate(TUNED)
                for factor in (_STEP, 1 / _STEP)
                if name in self.tuned and (beside := trial(actual.with_value(axis, actual[axis] * factor)))
                if not beside.meets and beside.strain.misses >= _CLIFF
            )
            if away := next(cliffs, None):
                queue += [away] if away not in queue and len(queue) < 2 * len(strains) + 1 else []
            elif search.holds(replicas, "slow"):
                return search, False
        return self.best, bool(self.tuned)


def _distance(trial: Trial) -> float:
    """How far it is from passing. Many slight misses count too, but they grow far faster than a strain."""
    return max(trial.strain.worst, 0 if trial.summary.overloaded else math.pow(trial.strain.misses, 0.2))


def _way(trial: Trial) -> int:
    """1 if only first tokens are late, so larger limits may help; -1 if only replies are slow; else 0."""
    late, slow = trial.strain.late, trial.strain.slow
    return 0 if min(late, slow) > 1 else 1 if late >= slow else -1


def _along(
    tried: dict[Limits, Trial],
    limits: Limits,
    axis: int,
    direction: int,
    is_near: bool,
    used: float = math.inf,
) -> Iterator[Limits]:
    """The next config from `limits` in one direction, if there is a reason to try it.

    `used` is as much of the limit as was ever reached.
    """
    line = sorted((each for each in tried if each[1 - axis] == limits[1 - axis]), reverse=direction < 0)
    place, trial, value = line.index(limits), tried[limits], min(limits[axis], used)
    if place + 1 < len(line):
        beyond = line[place + 1]
        opposed = _way(trial) == direction == -_way(tried[beyond])
        if opposed or (is_near and max(value / beyond[axis], beyond[axis] / value) > _COARSE):
            yield limits.with_value(axis, math.sqrt(value * beyond[axis]))
        return
    # Going down ends by itself, when first tokens come late. Going up ends when it no longer helps.
    before = tried[line[place - 1]].strain if place else None
    helped = (
        not before or trial.strain.late < _GAIN * before.late or trial.strain.worst < _GAIN * before.worst
    )
    if direction < 0 or helped:
        yield limits.with_value(axis, value * (2 if axis or direction > 0 else 1.4) ** direction)
