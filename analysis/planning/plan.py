"""The `plan` job: search, price the what-ifs, store the plan, and check it on real servers if asked."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypedDict

import polars as pl

from tracefit.analysis.document.model import Document, Section
from tracefit.analysis.document.result import Result
from tracefit.analysis.jobs.job import StoreOrPath, job
from tracefit.analysis.metrics.attainment import under_slo
from tracefit.analysis.metrics.summary import DRAIN_SHARE
from tracefit.analysis.planning import autoscaling, verify, what_ifs
from tracefit.analysis.planning.document import answers, plan_document
from tracefit.analysis.planning.long_prompts import long_prompts
from tracefit.analysis.planning.question import Checking, PlanRequest
from tracefit.analysis.planning.record import Choice, LatencyError, Plan
from tracefit.analysis.planning.search import FanOut, Sizer, on_local_cores, search
from tracefit.analysis.planning.space import Problem, Space, read_problem
from tracefit.analysis.store import Store, open_store
from tracefit.analysis.store.store import unique_name
from tracefit.analysis.whatif.demand import span_s
from tracefit.analysis.whatif.sizing import Candidate, Goal
from tracefit.replay.core.prices import monthly
from tracefit.replay.deployment.gpus import EXAMPLE_PRICE
from tracefit.replay.deployment.serve_line import to_words
from tracefit.replay.runs import diagnostics
from tracefit.replay.servers.endpoint import read_variable
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.simulator.prediction import evidence_of, ranges_of

log = logging.getLogger(__name__)

_FEWEST_REQUESTS = 200
_OF_EVERY_CANDIDATE = (diagnostics.QUANTIZATION_ASSUMED.code, diagnostics.KERNEL_TUNING.code)


class Written(TypedDict, total=False):
    """What was made beside the plan."""

    verify: list[str]  # the finalists' experiment files
    first_plan_id: str  # the plan before they were measured
    calibrations: list[str]
    report: str


@dataclass(frozen=True)
class PlanResult(Result):
    store: Store = field(repr=False)
    plan: Plan
    written: Written

    @property
    def plan_id(self) -> str:
        return self.plan.plan_id

    @property
    def warnings(self) -> list[str]:
        return self.plan.warnings

    def as_json(self) -> dict[str, Any]:
        return {**self.plan.as_json(), **self.written}

    def document(self) -> Document:
        steps = [
            f"Calibrated on what was measured: --calibration {file}"
            for file in self.written.get("calibrations", ())
        ] or [f"To measure a finalist: tracefit run {file}" for file in self.written["verify"]]
        steps += [
            f"For the page: tracefit report {self.plan_id}",
            f"All {len(self.plan.choices):,} candidates are in the plan_candidates view, where `reason` says "
            "why one lost.",
        ]
        document = plan_document(self.store, self.plan)
        document.sections.append(Section("Next", steps))
        return document


@job(PlanRequest)
def plan(store: StoreOrPath, request: PlanRequest) -> PlanResult:
    """Find the cheapest fleets that meet an SLO in every hour of a trace, by simulation."""
    store = open_store(store)
    return plan_and_check(store, read_problem(store, request, read_variable), request.checking)


def plan_and_check(
    store: Store,
    problem: Problem,
    checking: Checking,
    fan_out: FanOut = on_local_cores,
    run_experiment: Callable[[Store, Path], None] = verify.run_experiment,
) -> PlanResult:
    """A flow passes its own ways to size candidates and to run an experiment, which make tasks of them."""
    tables, folder = verify.read_server(checking.server, problem.space), checking.out or store.root / "plans"
    first, candidates = _make_plan(store, problem, fan_out)
    if not (checking.verify or checking.loop):
        return PlanResult(store, first, Written(verify=[]))
    files = verify.write_experiments(
        store, first.plan_id, problem, candidates, folder, tables, checking.finalists
    )
    written = Written(verify=[str(each.file) for each in files])
    if not checking.loop:
        if not files:
            log.warning("No candidate comes near the SLO, so there is nothing to verify.")
        return PlanResult(store, first, written)

    log.info("Before measuring: %s", first.answers[0])
    measured = verify.measure(store, first.plan_id, problem, files, run_experiment)
    fits = [verify.calibrate_on(store, first.plan_id, problem, cases, folder) for cases in measured]
    run_ids = [case.run_id or "" for cases in measured for case in cases]
    second, _ = _make_plan(store, problem.with_calibrations(fits), fan_out, run_ids)
    written["first_plan_id"], written["calibrations"] = first.plan_id, [*map(str, fits)]
    return PlanResult(store, second, written)


def _make_plan(
    store: Store, problem: Problem, fan_out: FanOut, measured_runs: Sequence[str] = ()
) -> tuple[Plan, list[Candidate]]:
    """The stored plan, and the fleets behind its choices. `measured_runs` are behind its calibrations."""
    question, space, demand = problem.question, problem.space, problem.demand
    goal, sizer = Goal(demand, problem.slo, question.max_replicas), Sizer(store, question.spares, fan_out)

    def search_in(space: Space) -> list[Candidate]:
        return goal.settle(lambda: search(space, demand, goal.task, sizer, question))

    current = what_ifs.today(goal, space.current, problem.logged_peak) if space.current else None
    candidates = search_in(space)
    made = Plan(
        plan_id=f"plan-{unique_name()}",
        made_at=datetime.now(UTC),
        trace=demand.whole.trace,
        trace_version=demand.whole.trace_version,
        workload=demand.peak.label,
        period_since=problem.period[0],
        period_until=problem.period[1],
        requests=demand.peak.measured.height,
        model=space.model.name,
        growth=question.users,
        speed=question.speed,
        hours=demand.hours,
        longest_request=demand.longest_request,
        simulated=sum(bool(each.key) and not each.reused for each in candidates),
        reused=sum(each.reused for each in candidates),
        measured_runs=list(measured_runs),
        slo=problem.slo,
        choices=[*_choices(candidates, problem)],
        current=current,
    )
    _add_what_ifs(made, problem, goal, candidates, search_in)
    made.answers, made.warnings = answers(made, problem), [*_diagnose(made, problem)]
    made.save(store, _for_reuse(candidates))
    return Plan.load(store, made.plan_id), candidates


def _add_what_ifs(
    plan: Plan,
    problem: Problem,
    goal: Goal,
    candidates: list[Candidate],
    search_in: Callable[[Space], list[Candidate]],
) -> None:
    question, current = problem.question, problem.space.current
    best = candidates[0] if candidates[0].sizing.replicas else None
    log.info("Checking the answer on the whole log, and pricing the what-ifs.")
    if best:
        plan.whole_log, plan.safe = (
            what_ifs.over_the_whole_log(goal, best),
            what_ifs.safe_max_num_seqs(goal, best),
        )
    plan.long_prompts = long_prompts(goal, candidates)
    if best and question.hourly and not (best.fleet.count("prefill") or best.fleet.count("long prompts")):
        plan.scaling = autoscaling.scaling(goal, best, question)
    if best and current and (gpu := current.replica.gpu):

        def retune() -> Candidate:
            own = [each for each in candidates if each.gpu == gpu]
            if own and goal.demand.tries_the_whole:
                return own[0]
            log.info("Searching today's GPU by itself, to tell retuning from moving.")
            return search_in(replace(problem.space, gpus=[gpu]))[0]

        resized = goal.size(current.with_flags(replicas=None), question.spares)
        plan.saving, plan.resized = what_ifs.saving(best, current, resized, retune)
    if prices := question.api_prices:
        plan.api = what_ifs.against_an_api(problem.demand, prices, best)


def _choices(candidates: Sequence[Candidate], problem: Problem) -> Iterator[Choice]:
    costs = sorted(
        {(each.held_back, usd) for each in candidates if (usd := each.usd_per_hour(each.sizing.replicas))}
    )
    millions_an_hour = problem.demand.tokens_an_hour("output_tokens") / 1e6
    for position, candidate in enumerate(candidates, 1):
        fleet, sizing, spares = candidate.fleet, candidate.sizing, candidate.spares
        replica, prefill = fleet.replica, next((each for each in fleet.pools if each.role == "prefill"), None)
        usd, usd_fast = candidate.usd_per_hour(sizing.replicas), candidate.usd_per_hour(sizing.replicas_fast)
        counts = {
            name: count and count + spares
            for name, count in vars(sizing).items()
            if name.startswith("replicas")
        }
        yield Choice(
            **vars(sizing) | counts,
            position=position,
            rank=costs.index((candidate.held_back, usd)) + 1 if usd else None,
            could_be_cheapest=bool(usd and usd_fast and (usd <= costs[0][1] or usd_fast < costs[0][1])),
            gpu=candidate.gpu.name,
            tensor_parallel_size=replica.parallel.tensor,
            pipeline_parallel_size=replica.parallel.pipeline,
            data_parallel_size=replica.parallel.data,
            expert_parallel=replica.parallel.expert,
            gpus_per_replica=replica.parallel.gpus,
            prefill_replicas=fleet.count("prefill"),
            prefill_pool=fleet.options.prefill_pool,
            prefill_gpu_count=prefill.gpu_count if prefill else None,
            prefill_serve_command=str(prefill.replica.serve_line) if prefill else None,
            speculative_tokens=replica.scheduler.num_speculative_tokens,
            evidence=evidence_of(fleet),
            held_back=candidate.held_back,
            max_num_seqs=replica.flags.max_num_seqs,
            max_num_batched_tokens=replica.flags.max_num_batched_tokens,
            max_model_len=replica.scheduler.max_model_len,
            routing=fleet.routing,
            quantization=replica.weights.name,
            kv_cache_dtype=replica.kv_cache_dtype,
            quality_untested=problem.space.lowers_precision(fleet),
            flags=to_words(fleet.with_flags(replicas=None).given),
            serve_command=str(replica.serve_line),
            changed_flags=problem.space.changed_flags(fleet),
            spares=spares,
            gpu_count=sizing.replicas and candidate.gpu_count(sizing.replicas),
            gpu_price_per_hour=candidate.gpu.price_per_hour,
            price_source=candidate.gpu.price_source or "",
            usd_per_hour=usd,
            usd_per_month=monthly(usd),
            usd_per_month_expected=monthly(candidate.usd_per_hour(sizing.replicas_expected)),
            usd_per_month_fast=monthly(usd_fast),
            usd_per_m_output=usd and usd / millions_an_hour,
            calibrated=replica.calibrated and not replica.fixed_step_time,
            slow_factor=ranges_of(fleet).tpot[1],
        )


def _for_reuse(candidates: Sequence[Candidate]) -> pl.DataFrame:
    """The first candidate of each batch keeps the results of them all."""
    first = {each.key: each for each in reversed(candidates) if each.key}
    rows = [
        (each.key, json.dumps([*map(asdict, each.batch)]) if first.get(each.key or "") is each else None)
        for each in candidates
    ]
    return pl.DataFrame(rows, {"reuse_key": pl.String, "sizing": pl.String}, orient="row")


def _diagnose(plan: Plan, problem: Problem) -> Iterator[str]:
    """What a reader must know before spending money on a plan."""
    question, space, demand, slo, rows = (
        problem.question,
        problem.space,
        problem.demand,
        problem.slo,
        plan.choices,
    )
    yield from under_slo(demand.whole, slo).warnings
    best, gpus = (
        rows[0],
        [*space.gpus, *([space.current.replica.gpu] if space.current and space.current.replica.gpu else [])],
    )
    if examples := [*dict.fromkeys(gpu.name for gpu in gpus if gpu.price_source == EXAMPLE_PRICE)]:
        which = "every GPU" if len(examples) == len({gpu.name for gpu in gpus}) else ", ".join(examples)
        yield diagnostics.EXAMPLE_PRICES(gpus=which, source=EXAMPLE_PRICE)
    if best.outside_tested:
        yield diagnostics.PLAN_OUTSIDE_TESTED(conditions=", ".join(best.outside_tested), setup=best.setup)
    if best.price_source.endswith("out of stock"):
        yield diagnostics.OUT_OF_STOCK(gpu=best.gpu)
    if not best.calibrated and any(row.calibrated for row in rows):
        yield diagnostics.LEADER_NOT_CALIBRATED(gpu=best.gpu)
    if any(row.quality_untested for row in rows):
        yield diagnostics.QUALITY_UNTESTED()
    yield from (each for each in space.fleet(space.gpus[0]).warnings if each.code in _OF_EVERY_CANDIDATE)
    for path, calibration in zip(question.calibration, space.calibrations, strict=True):
        if not any(calibration.covers(space.model, gpu.name) for gpu in gpus):
            yield diagnostics.CALIBRATION_UNUSED(path=str(path))
        elif not calibration.measured:
            yield diagnostics.CALIBRATION_NOT_MEASURED(calibration=str(path))
    if question.selection.fraction is not None:
        yield diagnostics.SIZED_FOR_A_FRACTION(fraction=question.selection.fraction)
    if plan.requests < _FEWEST_REQUESTS:
        yield diagnostics.FEW_REQUESTS(requests=plan.requests)
    drain_s = (best.tpot_p95_ms or 0) / 1000 * (demand.peak.measured["output_tokens"].quantile(0.95) or 0)
    window_s = span_s(demand.peak) / demand.speed
    if not demand.peak.requests["lead_in"].any() and drain_s > DRAIN_SHARE * window_s:
        yield diagnostics.SHORT_PEAK(drain_s=drain_s, window_s=window_s)
    if space.current and plan.current:
        yield from _against_the_log(plan.current.current_errors, space.current)


def _against_the_log(errors: Sequence[LatencyError], current: Fleet) -> Iterator[str]:
    if not errors:
        yield diagnostics.NO_LOGGED_LATENCIES()
    ranges = ranges_of(current)
    for row in (row for row in errors if "p50" in row["metric"]):
        low, high = ranges.ttft if row["metric"].startswith("ttft") else ranges.tpot
        if not min(low, 0.95) <= row["logged"] / row["predicted"] <= max(high, 1.05):
            yield diagnostics.OFF_ON_TODAY(error_pct=row["error_pct"], metric=row["metric"])
            return
