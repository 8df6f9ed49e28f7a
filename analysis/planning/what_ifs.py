"""What follows from the best candidate: the saving, safe limits, hourly scaling, an API's bill."""

import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from tracefit.analysis.metrics.definitions import tpot
from tracefit.analysis.metrics.simulated import latencies_ms
from tracefit.analysis.planning.candidates import Candidate, Sizer
from tracefit.analysis.planning.demand import Demand, busiest, span_s
from tracefit.analysis.planning.sizing import Search, Seen, Task
from tracefit.analysis.planning.trial import run_trial
from tracefit.replay.errors import InputError
from tracefit.replay.prices import HOURS_A_MONTH
from tracefit.replay.simulator.deployment import Deployment
from tracefit.replay.simulator.engine.simulation import Simulation, Traffic
from tracefit.replay.workload.options import Load

Row = dict[str, Any]  # some columns of the `plans` view

_MOST_HOURS = 24 * 92
_MAX_NUM_SEQS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_FEWEST_LOGGED = 20


def monthly(usd_per_hour: float | None) -> float | None:
    return None if usd_per_hour is None else round(usd_per_hour * HOURS_A_MONTH, 2)


def safe_max_num_seqs(task: Task, best: Candidate) -> Row:
    """The unbroken range of max_num_seqs in which the best fleet meets the SLO at the slow end."""
    seen: Seen = {}

    def safe(seqs: int) -> bool:
        deployment = best.deployment.with_flags(max_num_seqs=seqs)
        return not deployment.refusal() and Search(task, deployment, seen).meets(
            best.sizing.replicas or 1, "slow"
        )

    own = best.deployment.scheduler.max_num_seqs
    lower = itertools.takewhile(safe, (seqs for seqs in reversed(_MAX_NUM_SEQS) if seqs < own))
    higher = itertools.takewhile(safe, (seqs for seqs in _MAX_NUM_SEQS if seqs > own))
    return {
        "safe_max_num_seqs_low": min(lower, default=own),
        "safe_max_num_seqs_high": max(higher, default=own),
    }


def today(sizer: Sizer, current: Deployment) -> Row:
    """Today's fleet as simulated, and its error against the latencies that the log holds."""
    demand = sizer.demand
    if demand.longest_request > min(current.scheduler.max_model_len, current.scheduler.longest_request):
        raise InputError(
            f"Today's fleet, as --current describes it, cannot hold the log's longest request of "
            f"{demand.longest_request:,} tokens. Check its flags, or set --max-model-len and --too-long."
        )
    trial = run_trial(sizer.task.peak, current, sizer.task.slo, Load(speed=demand.growth), to_the_end=True)
    return {
        "current_usd_per_month": monthly(current.price_per_hour),
        "current_slo_attainment": trial.summary.slo_attainment,
        "current_meets_slo": trial.summary.meets(sizer.task.slo),
        "current_errors": _against_the_log(demand, current),
    }


def _against_the_log(demand: Demand, current: Deployment) -> list[Row]:
    requests = demand.peak.requests
    ttft, e2e = (requests[f"logged_{name}_ms"].to_numpy() for name in ("ttft", "e2e"))
    logged = {"ttft": ttft, "tpot": tpot(ttft, e2e, requests["output_tokens"].to_numpy()), "e2e": e2e}
    simulation = Simulation(Traffic.of(demand.peak), Load(), current)
    simulation.advance()
    rows = []
    for metric, predicted in latencies_ms(simulation).items():
        known = simulation.times["measured"] & (logged[metric] > 0) & np.isfinite(logged[metric] + predicted)
        for percent in (50, 95) if known.sum() >= _FEWEST_LOGGED else ():
            real, ours = (
                float(np.percentile(values[known], percent)) for values in (logged[metric], predicted)
            )
            rows.append(
                {
                    "metric": f"{metric}_p{percent}_ms",
                    "logged": real,
                    "predicted": ours,
                    "error_pct": 100 * (ours / real - 1),
                }
            )
    return rows


def saving(best: Candidate, current: Deployment, resized: Candidate) -> Row:
    """Against today's bill; and against today's config with only the replicas that it needs."""
    bill, sizing = current.price_per_hour or 0, best.sizing
    slow, expected, fast = (
        best.usd_per_hour(n) or 0 for n in (sizing.replicas, sizing.replicas_expected, sizing.replicas_fast)
    )
    gpus = best.gpu_count(sizing.replicas or 0)
    row = {
        "saving_usd_per_month": monthly(bill - slow),
        "saving_usd_per_month_expected": monthly(bill - expected),
        "saving_usd_per_month_fast": monthly(bill - fast),
        "break_even_gpu_price": bill / gpus,
        "verdict": _verdict(bill - slow, bill - fast),
    }
    if not (stay_slow := resized.usd_per_hour(resized.sizing.replicas)):
        return row
    stay_fast = resized.usd_per_hour(resized.sizing.replicas_fast) or 0
    # One setup errs the same way for both; two may err in opposite ways.
    ends = (
        (stay_slow - slow, stay_fast - fast)
        if resized.setup == best.setup
        else (stay_fast - slow, stay_slow - fast)
    )
    return row | {
        "resized_replicas": (resized.sizing.replicas or 0) + resized.spares,
        "resized_replicas_fast": (resized.sizing.replicas_fast or 0) + resized.spares,
        "resized_usd_per_month": monthly(stay_slow),
        "resized_usd_per_month_fast": monthly(stay_fast),
        "resized_break_even_gpu_price": stay_slow / gpus,
        "resized_verdict": _verdict(min(ends), max(ends)),
    }


def _verdict(low: float, high: float) -> str:
    """A saving counts only if it is one over its whole range. These three words are public, in SQL."""
    return "cheaper" if round(low, 4) > 0 else "dearer" if round(high, 4) < 0 else "tie"


def hours_in(demand: Demand) -> int:
    hours = math.floor(demand.whole.requests["arrival_s"][-1] / 3600) + 1
    if hours > _MOST_HOURS:
        raise InputError(
            f"--hourly takes up to {_MOST_HOURS:,} hours, not {hours:,}. Choose fewer with --since."
        )
    return int(hours)


def hour_by_hour(demand: Demand, task: Task, best: Candidate) -> Row:
    """Each hour gets the replicas for its own busiest window, and at least one."""
    deployment, counts = best.deployment.with_flags(replicas=None), []
    for hour in range(hours_in(demand)):
        needed = 1
        if peak := busiest(demand.whole, hour * 3600, (hour + 1) * 3600, demand.growth):
            # An hour that no fleet can serve within the SLO, for one outsize prompt say, keeps the peak's.
            own = Search(replace(task, peak=Traffic.of(peak), around=None), deployment)
            needed = own.fewest("slow") or best.sizing.replicas or 1
        counts.append(needed)
    lengths = np.clip(span_s(demand.whole) / 3600 - np.arange(len(counts)), 1e-9, 1)
    mean = np.average([best.usd_per_hour(count) or 0 for count in counts], weights=lengths)
    return {
        "hourly_replicas": [count + best.spares for count in counts],
        "hourly_usd_per_month": monthly(float(mean)),
    }


def against_an_api(demand: Demand, prices: tuple[float, float], best: Candidate | None) -> Row:
    tokens = demand.tokens_an_hour("prompt_tokens"), demand.tokens_an_hour("output_tokens")
    bill = float(np.dot(prices, tokens)) / 1e6
    fleet = best.usd_per_hour(best.sizing.replicas) if best else None
    return {"api_usd_per_month": monthly(bill), "api_break_even": fleet / bill if fleet else None}
