"""A fleet whose size changes while the whole log is simulated: by a schedule, or by following its load."""

import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from tracefit.analysis.planning.curve import CostCurve
from tracefit.analysis.planning.question import Question
from tracefit.analysis.planning.record import Scaling
from tracefit.analysis.whatif.demand import HOUR_S, Demand, Task, Window, busiest, span_s, token_work
from tracefit.analysis.whatif.runner import Trial, Watch, run_trial
from tracefit.analysis.whatif.search import Search, Trials
from tracefit.analysis.whatif.sizing import Candidate
from tracefit.replay.core.prices import monthly
from tracefit.replay.simulator.engine.simulation import Simulation

TICK_S, HOLD_S = 15, 300  # Kubernetes' defaults: how often its autoscaler acts, and waits to scale down

Policy = Callable[[float, int], int]  # from the time and the requests in flight, to the replicas wanted


@dataclass(frozen=True)
class _Outcome:
    trial: Trial
    billed: list[int]  # replicas in each tick, starting ones included
    cold_starts: int


def scaling(task: Task, best: Candidate, curve: CostCurve, question: Question) -> Scaling:
    """Neither the schedule nor the autoscaler has more replicas than the fixed fleet. Both pay the spares."""
    demand, most = task.demand, best.sizing.replicas or 1
    counts = [replicas_in_hour(task, best, hour) for hour in range(demand.hours)]
    least = min(most, curve.replicas(best, _quietest_volume(demand)) or 1)

    def by_schedule(now_s: float, _: int) -> int:
        """Replicas are started early enough to serve when their hour begins."""
        first, last = (
            int(t * demand.speed // HOUR_S) for t in (now_s, now_s + question.cold_start_s + TICK_S - 1e-6)
        )
        return max(counts[min(first, len(counts) - 1) : last + 1])

    fixed = best.fleet.with_flags(replicas=most)
    peak = run_trial(task.windows[0], fixed, task.load, to_the_end=True).summary
    # By Little's law.
    in_flight = peak.requests * (peak.e2e_mean_ms or 0) / 1000 / max(peak.duration_s or 0, 1e-3)
    scheduled = _simulate(task, best, by_schedule, counts[0], question.cold_start_s)
    start = max(least, counts[0])
    following = _following(in_flight / most, least, most, start, question.scale_lag_s)
    reactive = _simulate(task, best, following, start, question.cold_start_s)

    gpu, on_demand = best.gpu, best.gpu.price_per_hour or 0
    reserved = gpu.reserved_price_per_hour or on_demand * (1 - question.reserved_discount)
    bill = cache(best.bill)

    def cost(outcome: _Outcome, price: float = on_demand, reserved_gpus: int = 0) -> float:
        """Dollars a month, with that many GPUs reserved and the others at `price`."""
        usd = sum(
            ticks * (bill(n).at(0) + price * max(0, bill(n).rented_gpus - reserved_gpus))
            for n, ticks in Counter(outcome.billed).items()
        )
        return monthly(usd / len(outcome.billed) + reserved * reserved_gpus) or 0.0

    reserving = {0: 0} | {n + best.spares: bill(n).rented_gpus for n in range(1, most + 1)}
    base = min(reserving, key=lambda n: (cost(scheduled, on_demand, reserving[n]), -n))
    spot = gpu.spot_price_per_hour
    return Scaling(
        hourly_replicas=[count + best.spares for count in counts],
        hourly_usd_per_month=cost(scheduled),
        hourly_slo_attainment=scheduled.trial.attained.overall,
        hourly_worst_hour_attainment=scheduled.trial.worst_hour.attainment,
        autoscaled_usd_per_month=cost(reactive),
        autoscaled_slo_attainment=reactive.trial.attained.overall,
        autoscaled_worst_hour_attainment=reactive.trial.worst_hour.attainment,
        autoscaled_meets_slo=reactive.trial.meets,
        autoscaled_target_requests=in_flight / most,
        autoscaled_cold_starts=reactive.cold_starts,
        reserved_replicas=base,
        reserved_usd_per_month=cost(scheduled, on_demand, reserving[base]),
        autoscaled_min_replicas=least + best.spares,
        autoscaled_max_replicas=most + best.spares,
        spot_usd_per_month=cost(scheduled, spot, reserving[base]) if spot else None,
        cold_start_s=question.cold_start_s,
        scale_lag_s=question.scale_lag_s,
        reserved_discount=round(1 - reserved / on_demand, 4),
    )


def _quietest_volume(demand: Demand) -> float:
    """The token work of the quietest hour's busiest window, as a share of the peak's."""
    whole_hours = range(max(1, round(span_s(demand.whole) / HOUR_S)))
    peaks = [
        token_work(busiest(demand.whole, n * HOUR_S, (n + 1) * HOUR_S, demand.speed)) for n in whole_hours
    ]
    return min(peaks) / max(peaks)


def replicas_in_hour(task: Task, best: Candidate, hour: float) -> int:
    """The replicas that meet the SLO on that hour and on its busiest window."""
    demand = task.demand
    if not (peak := busiest(demand.whole, hour * HOUR_S, (hour + 1) * HOUR_S, demand.speed)):
        return 1
    windows = (Window.of(peak, task.slo, is_peak=True), Window.of(demand.hour(hour), task.slo))
    search = Search(Trials(replace(task, windows=windows)), best.fleet.with_flags(replicas=None))
    return search.fewest("slow", best.sizing.replicas) or 1


def _following(target: float, least: int, most: int, start: int, lag_s: float) -> Policy:
    """A replica for every `target` requests in flight, averaged over `lag_s`."""
    seen = deque[int](maxlen=max(1, round(lag_s / TICK_S)))
    wanted = deque([start], maxlen=HOLD_S // TICK_S)

    def policy(_: float, in_flight: int) -> int:
        seen.append(in_flight)
        wanted.append(min(most, max(least, math.ceil(sum(seen) / len(seen) / target))))
        return max(wanted)

    return policy


def _simulate(task: Task, best: Candidate, policy: Policy, start: int, cold_start_s: float) -> _Outcome:
    """A replica is billed from when it is ordered until it has drained, and serves after its cold start."""
    fleet, load = best.fleet.with_flags(replicas=best.sizing.replicas), task.load
    simulation = Simulation(task.whole.traffic, load, fleet, slow_gap_ms=task.slo.itl_ms)
    running, waiting = (simulation.state.engines[name] for name in ("num_running", "num_waiting"))
    ready_s, billed, cold_starts = [0.0] * start, [], 0
    simulation.scale_to(start)
    for tick in range(math.ceil(span_s(task.demand.whole) / load.speed / TICK_S)):
        now_s = tick * TICK_S
        simulation.advance(now_s)
        in_flight = (running + waiting).reshape(fleet.replicas, -1).sum(axis=1)
        wanted = policy(now_s, int(in_flight.sum()))
        cold_starts += max(0, wanted - len(ready_s))
        ready_s = ready_s[:wanted] + [now_s + cold_start_s] * (wanted - len(ready_s))
        simulation.scale_to(sum(each <= now_s for each in ready_s))
        billed.append(wanted + int(np.count_nonzero(in_flight[wanted:])))
    watch = Watch(simulation, task.whole)
    watch.advance()
    return _Outcome(watch.judged(fleet, load), billed, cold_starts)
