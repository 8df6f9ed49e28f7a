"""The `simulate` job."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tracefit.analysis.document.model import Document, Section, Table, share
from tracefit.analysis.jobs.job import StoreOrPath, job
from tracefit.analysis.jobs.requests import SimulateRequest
from tracefit.analysis.metrics.attainment import RequestLimits, under_slo
from tracefit.analysis.metrics.definitions import attainment, latencies_ms, percentile, with_ttft_scaled
from tracefit.analysis.metrics.slo import Slo
from tracefit.analysis.runs.result import TITLES, RunResult
from tracefit.analysis.store import Store, open_store
from tracefit.analysis.store.runs import Label, save_run
from tracefit.analysis.store.traces import resolve_workload
from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment.gpus import EXAMPLE_PRICE
from tracefit.replay.runs import diagnostics
from tracefit.replay.simulator import simulate as simulator
from tracefit.replay.simulator.calibration import RangeEnd
from tracefit.replay.simulator.engine.simulation import Simulation, Traffic
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.simulator.operators import typical_steps
from tracefit.replay.simulator.prediction import ranges_of
from tracefit.replay.workload.options import Load
from tracefit.replay.workload.workload import Workload

LATENCIES, PERCENTILES = ("ttft", "tpot", "e2e"), (50, 95, 99)
_ENDS: tuple[RangeEnd, ...] = ("fast", "slow")
_TYPICAL_BATCH = """
SELECT (SELECT median(running) FROM parts.server_metrics WHERE run_id = $1 AND running > 0),
    avg(prompt_tokens), avg(output_tokens)
FROM parts.requests WHERE run_id = $1 AND status = 'ok'
"""


@dataclass(frozen=True)
class EndFigures:
    latencies_ms: dict[str, float | None]  # under the names of `run_summary`, such as ttft_p99_ms
    slo_attainment: float | None = None
    itl_attainment: float | None = None


def figures_at(end: RangeEnd, workload: Workload, load: Load, fleet: Fleet, slo: Slo | None) -> EndFigures:
    """Simulate a workload that was prepared for this fleet, at one end of the range.

    Near saturation a small error in step time is a large one in the tail, so each end is simulated, not
    scaled.
    """
    step_factor, ttft_factor = ranges_of(fleet).factors(end)
    traffic = Traffic.of(workload, turns=load.wait_for_turns)
    simulation = Simulation(
        traffic, load, fleet, costs=fleet.step_costs(step_factor), slow_gap_ms=slo.itl_ms if slo else None
    )
    simulation.advance()
    latencies = with_ttft_scaled(latencies_ms(simulation), ttft_factor)
    figures = {
        f"{name}_p{rank}_ms": percentile(latencies[name][traffic.measured], rank)
        for name in LATENCIES
        for rank in PERCENTILES
    }
    if not slo:
        return EndFigures(figures)
    limits = RequestLimits.of(slo, workload.requests)
    missed = np.any([np.isnan(latencies["ttft"]), *limits.exceeded(latencies).values()], axis=0)
    slow_gaps, gaps = (int(simulation.times[name][traffic.measured].sum()) for name in ("slow_gaps", "gaps"))
    within_itl = attainment(slow_gaps, gaps) if slo.itl_ms and gaps else None
    return EndFigures(figures, limits.attained(missed, traffic.measured).overall, within_itl)


@dataclass(frozen=True)
class SimulateResult(RunResult):
    steps: dict[str, Any] | None  # where a typical step's time goes; None if the step time was given
    prediction: dict[str, Any]  # the range within which a real server is expected
    range_ends: dict[RangeEnd, EndFigures]  # fast and slow; empty if the step time was given

    def as_json(self) -> dict[str, Any]:
        ends = {
            end: each.latencies_ms
            | {"slo_attainment": each.slo_attainment, "itl_attainment": each.itl_attainment}
            for end, each in self.range_ends.items()
        }
        return super().as_json() | {"steps": self.steps, "range": ends or None}

    def document(self) -> Document:
        document, p = super().document(), self.prediction
        if self.range_ends:
            document.sections.append(self._range_section())
        if self.steps:
            document.sections.append(Section("A typical step", tables=[_step_table(self.steps)]))
            document.trust.append(
                f"Range ({'calibrated' if p['calibrated'] else 'not calibrated'}): below saturation, expect "
                f"a real server's TPOT at {p['tpot_low']:.2f}× to {p['tpot_high']:.2f}× these figures, and "
                f"its TTFT at {p['ttft_low']:.2f}× to {p['ttft_high']:.2f}×. Evidence: {p['evidence']}."
            )
        return document

    def _range_section(self) -> Section:
        fast, slow = self.range_ends["fast"], self.range_ends["slow"]
        columns = fast.latencies_ms, self.summary, slow.latencies_ms
        rows = [
            (f"{TITLES[name]} p{rank}", *(each[f"{name}_p{rank}_ms"] for each in columns))
            for name in LATENCIES
            for rank in PERCENTILES
        ]
        shares = {
            "requests meet the SLO": (fast.slo_attainment, slow.slo_attainment),
            "gaps between tokens keep the ITL limit": (fast.itl_attainment, slow.itl_attainment),
        }
        lines = [
            f"{share(best)} of the {what} at the fast end, and {share(worst)} at the slow end."
            for what, (best, worst) in shares.items()
            if best is not None and worst is not None
        ]
        table = Table(("ms", "fast end", "expected", "slow end"), rows)
        return Section("At the ends of the range", lines, [table])


@job(SimulateRequest)
def simulate(store: StoreOrPath, request: SimulateRequest) -> SimulateResult:
    """Run a trace on a simulated vLLM, and store every token's time."""
    measured, slo = {}, request.judging.slo
    if request.acceptance_from:
        if "acceptance_rate" in request.server.flags:
            raise InputError("Give --acceptance-rate or --acceptance-from, not both.")
        measured["acceptance_rate"] = _acceptance_rate(open_store(store), request.acceptance_from)
    fleet = request.server.fleet(recorded=measured)
    store = open_store(store)
    workload = resolve_workload(store, request.trace, request.selection, served=fleet.replica.log_names)
    run = simulator.simulate(under_slo(workload, slo), request.load, fleet)
    price = request.judging.price or fleet.price_per_hour
    if not request.judging.price and fleet.replica.gpu and fleet.replica.gpu.price_source == EXAMPLE_PRICE:
        run.info.warnings.append(diagnostics.PRICE_ASSUMED(price_per_hour=price, source=EXAMPLE_PRICE))
    cache = "cold" if fleet.replica.scheduler.enable_prefix_caching else "disabled"
    run_id = save_run(store, run, Label(price_per_hour=price, slo=slo, cache=cache))
    steps = None if fleet.replica.fixed_step_time else _typical_steps(store, run_id, fleet)
    stored = RunResult.of(store, run_id)
    ends = (
        {}
        if fleet.replica.fixed_step_time
        else {end: figures_at(end, run.workload, request.load, fleet, slo) for end in _ENDS}
    )
    return SimulateResult(store, stored.summary, stored.slo_by_class, steps, run.info.prediction or {}, ends)


def _acceptance_rate(store: Store, run_id: str) -> float:
    found = store.query("SELECT status, acceptance_rate FROM parts.run_ends WHERE run_id = ?", [run_id])
    if found.is_empty():
        raise InputError(f"The store has no finished run {run_id}. `tracefit list runs` lists them.")
    status, rate = found.row(0)
    if status != "complete":
        raise InputError(f"The run {run_id} is {status}. Name a complete one, made with --prompts.")
    if rate is None:
        raise InputError(f"The run {run_id} drafted no tokens. Name one with speculative decoding.")
    return float(rate)


def _typical_steps(store: Store, run_id: str, fleet: Fleet) -> dict[str, Any] | None:
    batch, prompt, output = store.query(_TYPICAL_BATCH, [run_id]).row(0)
    return (
        typical_steps(fleet, (batch or 1) / fleet.replica.parallel.data, prompt, output) if prompt else None
    )


def _step_table(steps: dict[str, Any]) -> Table:
    titles = [
        f"{name}: {step['tokens']:,} tokens of {step['requests']:,} requests" for name, step in steps.items()
    ]
    times = [step["operator_ms"] for step in steps.values()]
    rows = [(name, *(each[name] for each in times)) for name in times[0] if any(each[name] for each in times)]
    rows.append(("total", *(sum(each.values()) for each in times)))
    return Table(("ms", *titles), [(name, *(round(ms, 2) for ms in row)) for name, *row in rows])
