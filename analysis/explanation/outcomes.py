"""How each request fared, in one frame for runs, logs and simulations.

It has `arrival_s`, `tenant`, the lengths and `cached_tokens`, `failed`, a column for each limit of an SLO,
and `client_ms` and one such for each phase. What is not known is null. `judged` adds the verdict.
"""

import numpy as np
import polars as pl

from tracefit.analysis.metrics.attainment import Attained, RequestLimits
from tracefit.analysis.metrics.definitions import latencies_ms
from tracefit.analysis.metrics.slo import LIMITS, Slo
from tracefit.replay.runs.run import PHASES
from tracefit.replay.simulator.engine.simulation import Simulation, Traffic
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.workload.options import Load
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
        cost = fleet.step_cost.scaled(slowdown)
        simulation = Simulation(traffic, Load(), fleet, cost=cost, keeps_phases=True)
        simulation.advance()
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
