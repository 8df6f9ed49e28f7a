"""Answers that hold in every hour of the log, though the search tries only windows of a long one."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from tracefit.analysis.metrics.slo import Slo
from tracefit.analysis.planning.candidates import Candidate
from tracefit.analysis.planning.sizing import Batch, size_batch
from tracefit.analysis.whatif.demand import Demand, demand_of
from tracefit.analysis.whatif.trial import RangeEnd, Trial, run_trial
from tracefit.analysis.whatif.window import Task, Window
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.workload.options import Load
from tracefit.replay.workload.workload import Workload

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
