"""What follows from the best candidate: safe limits, today's fleet and the saving."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tracefit.analysis.metrics.attainment import Flags, RequestLimits, under_slo
from tracefit.analysis.metrics.definitions import latencies_ms, tpot
from tracefit.analysis.metrics.summary import Summary, summarize
from tracefit.analysis.planning.lines import serve_lines
from tracefit.analysis.planning.record import (
    Advice,
    ClassAttainment,
    CurrentFleet,
    LatencyError,
    Resized,
    SafeRange,
    Saving,
    Verdict,
    WholeLog,
)
from tracefit.analysis.whatif.bill import bill_of
from tracefit.analysis.whatif.demand import Task, Window, worst_of
from tracefit.analysis.whatif.runner import missed_requests, on_all_cores, run, run_trial
from tracefit.analysis.whatif.search import Search, Trials
from tracefit.analysis.whatif.sizing import Candidate
from tracefit.analysis.whatif.tuning import why_not
from tracefit.replay.core.errors import InputError
from tracefit.replay.core.prices import HOURS_A_MONTH, monthly
from tracefit.replay.simulator.engine.simulation import Traffic
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.simulator.simulate import simulate
from tracefit.replay.workload.rebuilt import scrape_interval_s
from tracefit.replay.workload.workload import WAS_REJECTED, Workload

_MAX_NUM_SEQS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_FEWEST_LOGGED = 20
WORTH_A_CHANGE = 0.05  # of the bill. A smaller saving is a tie.


def safe_max_num_seqs(task: Task, best: Candidate) -> SafeRange:
    """The unbroken range of max_num_seqs in which the best fleet holds, by every check that it passed."""
    trials = Trials(task)

    def safe(seqs: int) -> bool:
        fleet = best.fleet.with_flags(max_num_seqs=seqs)
        if why_not(fleet, task.demand.longest_request):
            return False
        return Search(trials, fleet).holds(best.sizing.replicas or 1, "slow")

    own = best.fleet.replica.scheduler.max_num_seqs
    lower = itertools.takewhile(safe, (seqs for seqs in reversed(_MAX_NUM_SEQS) if seqs < own))
    higher = itertools.takewhile(safe, (seqs for seqs in _MAX_NUM_SEQS if seqs > own))
    return SafeRange(min(lower, default=own), max(higher, default=own))


def over_the_whole_log(task: Task, best: Candidate) -> WholeLog:
    fleet = best.fleet.with_flags(replicas=best.sizing.replicas)

    def with_its_misses(window: Window) -> tuple[Window, Flags]:
        return window, missed_requests(window, fleet, task.load)

    stretches = [*on_all_cores("Simulating the whole log", with_its_misses, task.stretches)]
    hour = worst_of(window.worst_hour(missed) for window, missed in stretches)
    numbers = np.concatenate([window.limits.number[window.traffic.measured] for window, _ in stretches])
    misses = np.concatenate([missed[window.traffic.measured] for window, missed in stretches])
    attained = RequestLimits(task.slo.resolved, numbers, {}).attained(misses)
    classes = [ClassAttainment(name=name, attainment=share) for name, share in attained.by_class.items()]
    return WholeLog(
        attained.overall, hour.number, hour.requests, hour.attainment, classes if task.slo.classes else None
    )


def on_the_peak(task: Task, best: Candidate) -> Summary:
    """The figures that need the time of each token, which a trial does not keep."""
    fleet = best.fleet.with_flags(replicas=best.sizing.replicas)
    return summarize(simulate(under_slo(task.demand.peak, task.slo), task.load, fleet))


def today(task: Task, current: Fleet, logged_peak: Workload) -> CurrentFleet:
    """Today's fleet as simulated, and its error against the latencies that the log holds."""
    demand, bill = task.demand, bill_of(current)
    if why_not(current, demand.longest_request):
        raise InputError(
            f"Today's fleet, as --current describes it, cannot hold the log's longest request of "
            f"{demand.longest_request:,} tokens. Check its flags, or set --max-model-len and --too-long."
        )
    peak, workloads = task.windows[0], demand.stretches if task.windows[1:] else [demand.whole]
    in_peak, peak_meets = _as_served(task, demand.peak, peak, current)
    served = [_as_served(task, *pair, current) for pair in zip(workloads, task.stretches, strict=True)]
    hour = worst_of(
        window.worst_hour(missed) for window, (missed, _) in zip(task.stretches, served, strict=True)
    )
    return CurrentFleet(
        current_fleet=current.words,
        current_usd_per_month=monthly(bill.usd_per_hour),
        current_slo_attainment=peak.limits.attained(in_peak, peak.traffic.measured).overall,
        current_worst_hour_attainment=hour.attainment,
        current_meets_slo=peak_meets and all(meets for _, meets in served),
        current_errors=_against_the_log(logged_peak.accepted, current),
        current_gpu=current.replica.gpu.name if current.replica.gpu else None,
        current_replicas=current.replicas,
        current_gpu_count=current.gpu_count,
        current_rented_gpus=bill.rented_gpus,
        current_gpu_price=bill.gpu_price,
        current_serve_command=str(serve_lines(current)["main"]),
    )


def _as_served(task: Task, workload: Workload, window: Window, current: Fleet) -> tuple[Flags, bool]:
    """Who misses the SLO on today's fleet, and whether it holds. Rejected requests miss, and add no load."""
    missed = workload.requests.select(WAS_REJECTED).to_series().to_numpy().copy()
    if (accepted := workload.accepted).measured.is_empty():
        return window.traffic.measured, False
    served = Window.of(accepted, task.slo, is_whole=window.is_whole, is_peak=window.is_peak)
    missed[~missed] = missed_requests(served, current, task.load)
    missed &= window.traffic.measured
    needs_trial = window.is_peak or window.itl_ms  # which also sees a growing backlog and slow gaps
    return missed, window.keeps(missed) and (not needs_trial or run_trial(served, current, task.load).meets)


def _against_the_log(peak: Workload, current: Fleet) -> list[LatencyError]:
    if peak.measured.is_empty():
        return []
    ttft, e2e = (peak.requests[f"logged_{name}_ms"].to_numpy() for name in ("ttft", "e2e"))
    logged = {"ttft": ttft, "tpot": tpot(ttft, e2e, peak.requests["output_tokens"].to_numpy()), "e2e": e2e}
    simulation = run(Traffic.of(peak), current)
    rows, predicted = list[LatencyError](), latencies_ms(simulation)
    for metric, values in logged.items():
        known = simulation.times["measured"] & (values > 0) & np.isfinite(values + predicted[metric])
        figures: dict[str, Callable[[Any], Any]] = {"p50": np.median, "p95": partial(np.percentile, q=95)}
        if scrape_interval_s(peak):  # of metrics, only means are exact, and that of TPOT is over tokens
            gaps = peak.requests["output_tokens"].to_numpy()[known] - 1
            figures = {"mean": partial(np.average, weights=gaps if metric == "tpot" else None)}
        for name, figure in figures.items() if known.sum() >= _FEWEST_LOGGED else ():
            real, ours = (float(figure(each[known])) for each in (values, predicted[metric]))
            rows.append(
                {
                    "metric": f"{metric}_{name}_ms",
                    "logged": real,
                    "predicted": ours,
                    "error_pct": 100 * (ours / real - 1),
                }
            )
    return rows


def saving(
    best: Candidate, today: CurrentFleet, resized: Candidate, retuned: Candidate, *, may_retune: bool
) -> tuple[Saving, Resized | None]:
    """Against today's bill, and against today's config resized. `retuned` is the best on today's GPU."""
    bill = (today.current_usd_per_month or 0,) * 3
    cheapest, after_resizing, after_retuning = _costs(best), _costs(resized), _costs(retuned)
    assert cheapest
    verdict, fleet = verdict_on(bill, cheapest), best.bill(best.sizing.replicas or 0)
    choices: dict[Advice, _Costs | None] = {
        "stay": bill if today.current_meets_slo and verdict == "tie" else None,
        "resize": after_resizing,
        "retune": after_retuning if may_retune else None,
    }
    unbeaten = (name for name, costs in choices.items() if costs and verdict_on(costs, cheapest) != "cheaper")
    # Each step starts where the last ended. One that cannot meet the SLO saves nothing.
    first = (after_resizing or bill)[0]
    second = min((costs[0] for costs in (after_resizing, after_retuning) if costs), default=bill[0])
    second = cheapest[0] if best.gpu == resized.gpu else second
    slow, expected, fast = (round(bill[0] - usd, 2) for usd in cheapest)
    found = Saving(
        saving_usd_per_month=slow,
        saving_usd_per_month_expected=expected,
        saving_usd_per_month_fast=fast,
        saving_by_resizing=round(bill[0] - first, 2),
        saving_by_retuning=round(first - second, 2),
        saving_by_moving=round(second - cheapest[0], 2),
        break_even_gpu_price=fleet.break_even_price(bill[0] / HOURS_A_MONTH),
        verdict=verdict,
        resized_reason=resized.sizing.reason,
        advice=next(unbeaten, "move"),
    )
    if not after_resizing:
        return found, None
    return found, Resized(
        resized_replicas=(resized.sizing.replicas or 0) + resized.spares,
        resized_replicas_fast=(resized.sizing.replicas_fast or 0) + resized.spares,
        resized_usd_per_month=after_resizing[0],
        resized_usd_per_month_fast=after_resizing[2],
        resized_gpu_count=resized.gpu_count(resized.sizing.replicas or 0),
        resized_break_even_gpu_price=fleet.break_even_price(after_resizing[0] / HOURS_A_MONTH),
        resized_verdict=verdict_on(after_resizing, cheapest),
    )


_Costs = tuple[float, ...]  # $ a month at the slow end of the range, its middle and its fast end


def _costs(candidate: Candidate) -> _Costs | None:
    sizing = candidate.sizing
    counts = (sizing.replicas, sizing.replicas_expected, sizing.replicas_fast)
    return tuple(monthly(candidate.usd_per_hour(n)) or 0.0 for n in counts) if sizing.replicas else None


def verdict_on(before: _Costs, after: _Costs) -> Verdict:
    """A saving must be worth the change, and no loss anywhere in the range. The words are public in SQL."""
    savings = [old - new for old, new in zip(before, after, strict=True)]
    if savings[0] > WORTH_A_CHANGE * before[0] and min(savings) >= 0:
        return "cheaper"
    return "dearer" if max(savings) < 0 else "tie"
