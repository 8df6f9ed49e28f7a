"""What follows from the best candidate: safe limits, today's fleet and the saving, an API's bill."""

import itertools
from collections.abc import Callable

import numpy as np

from tracefit.analysis.metrics.attainment import Flags
from tracefit.analysis.metrics.definitions import latencies_ms, tpot
from tracefit.analysis.planning.question import ApiPrices
from tracefit.analysis.planning.record import (
    ApiCost,
    ClassAttainment,
    CurrentFleet,
    LatencyError,
    Resized,
    SafeRange,
    Saving,
    Verdict,
    WholeLog,
)
from tracefit.analysis.planning.space import why_not
from tracefit.analysis.whatif.demand import Demand, Window
from tracefit.analysis.whatif.runner import missed_requests, run, run_trial
from tracefit.analysis.whatif.search import Search, Trials
from tracefit.analysis.whatif.sizing import Candidate, Goal
from tracefit.replay.core.errors import InputError
from tracefit.replay.core.prices import monthly
from tracefit.replay.simulator.engine.simulation import Traffic
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.workload.options import Load
from tracefit.replay.workload.prefixes import ideal_reuse
from tracefit.replay.workload.workload import WAS_REJECTED, Workload

_MAX_NUM_SEQS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_FEWEST_LOGGED = 20


def safe_max_num_seqs(goal: Goal, best: Candidate) -> SafeRange:
    """The unbroken range of max_num_seqs in which the best fleet meets the SLO at the slow end."""
    trials = Trials(goal.task)

    def safe(seqs: int) -> bool:
        fleet = best.fleet.with_flags(max_num_seqs=seqs)
        if why_not(fleet, goal.demand):
            return False
        search, replicas = Search(trials, fleet), best.sizing.replicas or 1
        return all(search.meets_window(replicas, "slow", window) for window in trials.windows)

    own = best.fleet.replica.scheduler.max_num_seqs
    lower = itertools.takewhile(safe, (seqs for seqs in reversed(_MAX_NUM_SEQS) if seqs < own))
    higher = itertools.takewhile(safe, (seqs for seqs in _MAX_NUM_SEQS if seqs > own))
    return SafeRange(min(lower, default=own), max(higher, default=own))


def over_the_whole_log(goal: Goal, best: Candidate) -> WholeLog:
    trial = goal.on_the_whole(best.fleet.with_flags(replicas=best.sizing.replicas))
    classes = [
        ClassAttainment(name=name, attainment=share) for name, share in trial.attained.by_class.items()
    ]
    hour = trial.worst_hour
    return WholeLog(
        trial.attained.overall,
        hour.number,
        hour.requests,
        hour.attainment,
        classes if goal.slo.classes else None,
    )


def today(goal: Goal, current: Fleet, logged_peak: Workload) -> CurrentFleet:
    """Today's fleet as simulated, and its error against the latencies that the log holds."""
    demand = goal.demand
    if why_not(current, demand):
        raise InputError(
            f"Today's fleet, as --current describes it, cannot hold the log's longest request of "
            f"{demand.longest_request:,} tokens. Check its flags, or set --max-model-len and --too-long."
        )
    peak, whole = goal.task.windows[0], goal.whole
    (in_peak, peak_meets), (in_whole, whole_meets) = (
        _as_served(goal, workload, window, current)
        for workload, window in ((demand.peak, peak), (demand.whole, whole))
    )
    return CurrentFleet(
        current_fleet=current.words,
        current_usd_per_month=monthly(current.price_per_hour),
        current_slo_attainment=peak.limits.attained(in_peak, peak.traffic.measured).overall,
        current_worst_hour_attainment=whole.worst_hour(in_whole).attainment,
        current_meets_slo=peak_meets and whole_meets,
        current_errors=_against_the_log(logged_peak.accepted, current),
    )


def _as_served(goal: Goal, workload: Workload, window: Window, current: Fleet) -> tuple[Flags, bool]:
    """Who misses the SLO on today's fleet, and whether it holds. Rejected requests miss, and add no load."""
    missed = workload.requests.select(WAS_REJECTED).to_series().to_numpy().copy()
    if (accepted := workload.accepted).measured.is_empty():
        return window.traffic.measured, False
    served, load = (
        Window.of(accepted, goal.slo, is_whole=window.is_whole, is_peak=window.is_peak),
        Load(speed=goal.demand.speed),
    )
    missed[~missed] = missed_requests(served, current, load)
    missed &= window.traffic.measured
    # A trial also tells whether a backlog grows in the peak.
    return missed, window.keeps(missed) and (not window.is_peak or run_trial(served, current, load).meets)


def _against_the_log(peak: Workload, current: Fleet) -> list[LatencyError]:
    if peak.measured.is_empty():
        return []
    ttft, e2e = (peak.requests[f"logged_{name}_ms"].to_numpy() for name in ("ttft", "e2e"))
    logged = {"ttft": ttft, "tpot": tpot(ttft, e2e, peak.requests["output_tokens"].to_numpy()), "e2e": e2e}
    simulation = run(Traffic.of(peak), current)
    rows, predicted = list[LatencyError](), latencies_ms(simulation)
    for metric, values in logged.items():
        known = simulation.times["measured"] & (values > 0) & np.isfinite(values + predicted[metric])
        for percent in (50, 95) if known.sum() >= _FEWEST_LOGGED else ():
            real, ours = (float(np.percentile(each[known], percent)) for each in (values, predicted[metric]))
            rows.append(
                {
                    "metric": f"{metric}_p{percent}_ms",
                    "logged": real,
                    "predicted": ours,
                    "error_pct": 100 * (ours / real - 1),
                }
            )
    return rows


def saving(
    best: Candidate, current: Fleet, resized: Candidate, retune: Callable[[], Candidate]
) -> tuple[Saving, Resized | None]:
    """Against today's bill, and against today's config resized. `retune` finds the best on today's GPU."""
    bill, sizing = current.price_per_hour or 0, best.sizing
    slow, expected, fast = (
        best.usd_per_hour(n) or 0 for n in (sizing.replicas, sizing.replicas_expected, sizing.replicas_fast)
    )
    gpus, stay_slow = best.gpu_count(sizing.replicas or 0), resized.usd_per_hour(resized.sizing.replicas)
    # Each step starts where the last ended. One that cannot meet the SLO saves nothing.
    after_resizing, after_retuning = stay_slow or bill, slow
    if best.gpu != current.replica.gpu:
        retuned = retune()
        costs = (retuned.usd_per_hour(retuned.sizing.replicas), stay_slow)
        after_retuning = min(filter(None, costs), default=bill)
    found = Saving(
        saving_usd_per_month=monthly(bill - slow) or 0.0,
        saving_usd_per_month_expected=monthly(bill - expected) or 0.0,
        saving_usd_per_month_fast=monthly(bill - fast) or 0.0,
        saving_by_resizing=monthly(bill - after_resizing) or 0.0,
        saving_by_retuning=monthly(after_resizing - after_retuning) or 0.0,
        saving_by_moving=monthly(after_retuning - slow) or 0.0,
        break_even_gpu_price=bill / gpus,
        verdict=_verdict(bill - slow, bill - fast),
        resized_reason=resized.sizing.reason,
    )
    if not stay_slow:
        return found, None
    stay_fast = resized.usd_per_hour(resized.sizing.replicas_fast) or 0
    # One setup errs the same way for both; two may err in opposite ways.
    ends = (
        (stay_slow - slow, stay_fast - fast)
        if resized.setup == best.setup
        else (stay_fast - slow, stay_slow - fast)
    )
    return found, Resized(
        resized_replicas=(resized.sizing.replicas or 0) + resized.spares,
        resized_replicas_fast=(resized.sizing.replicas_fast or 0) + resized.spares,
        resized_usd_per_month=monthly(stay_slow) or 0.0,
        resized_usd_per_month_fast=monthly(stay_fast) or 0.0,
        resized_break_even_gpu_price=stay_slow / gpus,
        resized_verdict=_verdict(min(ends), max(ends)),
    )


def _verdict(low: float, high: float) -> Verdict:
    """A saving counts only if it is one over its whole range. These three words are public, in SQL."""
    return "cheaper" if round(low, 4) > 0 else "dearer" if round(high, 4) < 0 else "tie"


def against_an_api(demand: Demand, prices: ApiPrices, best: Candidate | None) -> ApiCost:
    """The API is taken to cache every repeated prefix, so its bill is the lowest that it could be."""
    reuse = ideal_reuse(demand.whole.measured, demand.whole.hash_block_size)
    cached = 0.0 if prices.cached is None else reuse
    prompt_price = cached * (prices.cached or 0) + (1 - cached) * prices.input
    bill = prompt_price * demand.tokens_an_hour("prompt_tokens") / 1e6
    bill += prices.output * demand.tokens_an_hour("output_tokens") / 1e6
    fleet = best.usd_per_hour(best.sizing.replicas) if best else None
    return ApiCost(
        api_usd_per_month=monthly(bill) or 0.0,
        api_break_even=fleet / bill if fleet else None,
        api_cached_share=None if prices.cached is None else cached,
        repeated_prefix_share=reuse,
    )
