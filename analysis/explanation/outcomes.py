"""How each request fared, in one frame for runs, logs and simulations; and the periods that missed the SLO.

The frame has `arrival_s`, `tenant`, the lengths and `cached_tokens`, `failed`, a column for each limit of an
SLO, and one for each phase. What is not known is null. `judged` adds the verdict.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tracefit.analysis.metrics.attainment import Attained, RequestLimits
from tracefit.analysis.metrics.definitions import latencies_ms
from tracefit.analysis.metrics.slo import LIMITS, Slo
from tracefit.analysis.whatif.runner import run
from tracefit.replay.runs.run import PHASES
from tracefit.replay.simulator.engine.simulation import Traffic
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.workload.workload import Workload

ASKED = ("arrival_s", "tenant", "prompt_tokens", "output_tokens")
PHASE_COLUMNS = tuple(f"{name}_ms" for name in ("client", *PHASES))
ARRIVAL = pl.col("arrival_s")
END = ARRIVAL + pl.coalesce("e2e_ms", "ttft_ms", 0) / 1000


def simulated(workload: Workload, fleet: Fleet, slowdown: float = 1.0) -> pl.DataFrame:
    """At recorded times, with every step `slowdown` times as long. A request over max_model_len fails."""
    fits = pl.col("prompt_tokens") + pl.col("output_tokens") <= fleet.replica.scheduler.max_model_len
    asked = workload.requests.with_row_index("row")
    sent = asked.filter(fits)
    served = pl.DataFrame(schema={"row": pl.UInt32, "cached_tokens": pl.Int32})
    served = served.with_columns(pl.lit(None, pl.Float64).alias(name) for name in (*LIMITS, *PHASE_COLUMNS))
    if sent.height:
        traffic = Traffic.of(Workload("", "", sent, workload.hash_block_size))
        costs = fleet.step_costs(slowdown)
        simulation = run(traffic, fleet, costs=costs, keeps_phases=True)
        spent = {name: ns / 1e6 for name, ns in simulation.phases_ns(np.arange(sent.height)).items()}
        spent["prefill"] += simulation.times["delay_ns"] / 1e6
        times = latencies_ms(simulation) | spent | {"client": np.zeros(sent.height)}
        served = pl.DataFrame(
            {"row": sent["row"], "cached_tokens": simulation.requests["first_hit"]}
            | {f"{name}_ms": ms for name, ms in times.items()},
            nan_to_null=True,
        )
    rows = asked.filter(~pl.col("lead_in")).select("row", *ASKED)
    rows = rows.join(served, "row", "left", maintain_order="left").drop("row")
    return rows.with_columns(failed=pl.col("e2e_ms").is_null())


def judged(outcomes: pl.DataFrame, slo: Slo) -> pl.DataFrame:
    """With `missed`, `slo_class`, and a flag such as `over_ttft_ms` for each limit."""
    limits = RequestLimits.of(slo, outcomes)
    names = [name.removesuffix("_ms") for name in LIMITS]
    over = limits.exceeded({name: outcomes[f"{name}_ms"].cast(pl.Float64).to_numpy() for name in names})
    flags = {f"over_{name}_ms": over.get(name, False) for name in names}
    return outcomes.with_columns(**flags, slo_class=limits.number).with_columns(
        missed=pl.any_horizontal("failed", *flags)
    )


def attained(outcomes: pl.DataFrame, slo: Slo) -> Attained:
    """The SLO attainment of judged outcomes, of which there must be some."""
    return RequestLimits.of(slo, outcomes).attained(outcomes["missed"].to_numpy())


_FEWEST_ALLOWED, _TROUBLE = 0.005, 0.3  # rates of misses; in trouble, that share of the rest misses too
_THRESHOLD = 20  # about 11 misses in a row at 95%. It is high because misses come together.
_JOINED_WITHIN_S = 15


class Period(NamedTuple):
    """From the first to the last arrival that missed."""

    start_s: float
    end_s: float

    @property
    def arrivals(self) -> pl.Expr:
        return ARRIVAL.is_between(self.start_s, self.end_s)


def find_periods(outcomes: pl.DataFrame, slo: Slo) -> list[Period]:
    """The periods that miss the SLO, in order. A class that is short of its target has at least one.

    Each request adds to a score: the log of how much likelier its verdict is in trouble than at the SLO's own
    rate of misses. A period is a stretch of one class's requests whose score passes a threshold, so it needs
    no fixed interval, and a few scattered misses make none.
    """
    found, short = [], attained(outcomes, slo).short
    for number, each in enumerate(slo.resolved):
        rows = outcomes.filter(slo_class=number)
        times, misses = rows["arrival_s"].to_numpy(), np.flatnonzero(rows["missed"].to_numpy())
        stretches = list(_stretches(misses, max(1 - (each.attainment or 1), _FEWEST_ALLOWED)))
        if not stretches and each.name in short:
            stretches = [(misses[0], misses[-1])]
        found += [Period(float(times[first]), float(times[last])) for first, last in stretches]
    joined: list[Period] = []
    for period in sorted(found):
        if joined and period.start_s - joined[-1].end_s <= _JOINED_WITHIN_S:
            period = Period(joined[-1].start_s, max(joined.pop().end_s, period.end_s))
        joined.append(period)
    return joined


def _stretches(misses: NDArray[np.int64], allowed: float) -> Iterator[tuple[int, int]]:
    """The first and the last miss of each. A stretch ends at its peak, once it has lost the threshold."""
    gain, loss = math.log(1 + _TROUBLE * (1 - allowed) / allowed), -math.log(1 - _TROUBLE)
    score = peak = 0.0
    first = last = before = 0
    for miss in misses.tolist():
        score -= loss * (miss - before - 1)
        if score <= max(0, peak - _THRESHOLD):
            if peak >= _THRESHOLD:
                yield first, last
            score = peak = 0
        first = first if peak else miss
        score, before = score + gain, miss
        if score > peak:
            peak, last = score, miss
    if peak >= _THRESHOLD:
        yield first, last
