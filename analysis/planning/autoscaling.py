"""A fleet whose size changes while the whole log is simulated: by a schedule, or by following its load."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tracefit.analysis.planning.question import Question
from tracefit.analysis.planning.record import Scaling
from tracefit.analysis.whatif.demand import HOUR_S, Window, busiest, span_s
from tracefit.analysis.whatif.runner import Trial, judged, run_trial
from tracefit.analysis.whatif.search import Search, Trials
from tracefit.analysis.whatif.sizing import Candidate, Goal
from tracefit.replay.core.prices import monthly
from tracefit.replay.simulator.engine.simulation import Simulation
from tracefit.replay.workload.options import Load

_TICK_S, _HOLD_S = 15, 300  # Kubernetes' defaults: how often its autoscaler acts, and waits to scale down

Policy = Callable[[float, int], int]  # from the time and the requests in flight, to the replicas wanted


@dataclass(frozen=True)
class _Outcome:
    trial: Trial
    billed: list[int]  # replicas in each tick, starting ones included
    cold_starts: int


def scaling(goal: Goal, best: Candidate, question: Question) -> Scaling:
    """Neither the schedule nor the autoscaler has more replicas than the fixed fleet, or fewer than one.

    Spares are always paid for.
    """
    demand, most = goal.demand, best.sizing.replicas or 1
    counts = [_for_hour(goal, best, hour) for hour in range(demand.hours)]

    def by_schedule(now_s: float, _: int) -> int:
        """Replicas are started early enough to serve when their hour begins."""
        first, last = (
            int(t * demand.speed // HOUR_S) for t in (now_s, now_s + question.cold_start_s + _TICK_S - 1e-6)
        )
        return max(counts[min(first, len(counts) - 1) : last + 1])

    fixed = best.fleet.with_flags(replicas=most)
    peak = run_trial(goal.task.windows[0], fixed, Load(speed=demand.speed), to_the_end=True).summary
    in_flight = (
        peak.requests * (peak.e2e_mean_ms or 0) / 1000 / max(peak.duration_s or 0, 1e-3)
    )  # Little's law
    scheduled = _simulate(goal, best, by_schedule, counts[0], question.cold_start_s)
    following = _following(in_flight / most, most, counts[0], question.scale_lag_s)
    reactive = _simulate(goal, best, following, counts[0], question.cold_start_s)

    each_usd = best.fleet.replica.parallel.gpus * (best.gpu.price_per_hour or 0)
    billed = np.array(scheduled.billed) + best.spares
    # Reserving a replica pays if it is needed for a larger share of the time than it costs of the price.
    share = 1 - question.reserved_discount
    base = sum(bool((billed >= n).mean() >= share) for n in range(1, billed.max() + 1))
    return Scaling(
        hourly_replicas=[count + best.spares for count in counts],
        hourly_usd_per_month=monthly(each_usd * float(billed.mean())),
        hourly_slo_attainment=scheduled.trial.attained.overall,
        hourly_worst_hour_attainment=scheduled.trial.worst_hour.attainment,
        autoscaled_usd_per_month=monthly(each_usd * (float(np.mean(reactive.billed)) + best.spares)),
        autoscaled_slo_attainment=reactive.trial.attained.overall,
        autoscaled_worst_hour_attainment=reactive.trial.worst_hour.attainment,
        autoscaled_meets_slo=reactive.trial.meets,
        autoscaled_target_requests=in_flight / most,
        autoscaled_cold_starts=reactive.cold_starts,
        reserved_replicas=base,
        reserved_usd_per_month=monthly(each_usd * (share * base + float((billed - base).clip(0).mean()))),
        cold_start_s=question.cold_start_s,
        scale_lag_s=question.scale_lag_s,
        reserved_discount=question.reserved_discount,
    )


def _for_hour(goal: Goal, best: Candidate, hour: int) -> int:
    """The replicas that meet the SLO on that hour and on its busiest window."""
    demand = goal.demand
    if not (peak := busiest(demand.whole, hour * HOUR_S, (hour + 1) * HOUR_S, demand.speed)):
        return 1
    windows = (Window.of(peak, goal.slo, is_peak=True), Window.of(demand.hour(hour), goal.slo))
    search = Search(Trials(replace(goal.task, windows=windows)), best.fleet.with_flags(replicas=None))
    return search.fewest("slow", best.sizing.replicas) or 1


def _following(target: float, most: int, start: int, lag_s: float) -> Policy:
    """A replica for every `target` requests in flight, averaged over `lag_s`."""
    seen = deque[int](maxlen=max(1, round(lag_s / _TICK_S)))
    wanted = deque([start], maxlen=_HOLD_S // _TICK_S)

    def policy(_: float, in_flight: int) -> int:
        seen.append(in_flight)
        wanted.append(min(most, max(1, math.ceil(sum(seen) / len(seen) / target))))
        return max(wanted)

    return policy


def _simulate(goal: Goal, best: Candidate, policy: Policy, start: int, cold_start_s: float) -> _Outcome:
    """A replica is billed from when it is ordered until it has drained, and serves after its cold start."""
    fleet, load = best.fleet.with_flags(replicas=best.sizing.replicas), Load(speed=goal.demand.speed)
    simulation = Simulation(goal.whole.traffic, load, fleet)
    running, waiting = (simulation.state.engines[name] for name in ("num_running", "num_waiting"))
    ready_s, billed, cold_starts = [0.0] * start, [], 0
    simulation.scale_to(start)
    for tick in range(math.ceil(span_s(goal.demand.whole) / load.speed / _TICK_S)):
        now_s = tick * _TICK_S
        simulation.advance(now_s)
        in_flight = (running + waiting).reshape(fleet.replicas, -1).sum(axis=1)
        wanted = policy(now_s, int(in_flight.sum()))
        cold_starts += max(0, wanted - len(ready_s))
        ready_s = ready_s[:wanted] + [now_s + cold_start_s] * (wanted - len(ready_s))
        simulation.scale_to(sum(each <= now_s for each in ready_s))
        billed.append(wanted + int(np.count_nonzero(in_flight[wanted:])))
    simulation.advance()
    return _Outcome(judged(simulation, goal.whole, fleet, load), billed, cold_starts)
