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
from tracefit.analysis.document.result import Result, printable, to_text
from tracefit.analysis.jobs.job import StoreOrPath, job
from tracefit.analysis.metrics.attainment import under_slo
from tracefit.analysis.metrics.summary import DRAIN_SHARE
from tracefit.analysis.planning import autoscaling, verify, what_ifs
from tracefit.analysis.planning.answers import answers
from tracefit.analysis.planning.curve import CostCurve, leaders
from tracefit.analysis.planning.document import brief, plan_document
from tracefit.analysis.planning.lines import changes_from, serve_lines
from tracefit.analysis.planning.long_prompts import long_prompts
from tracefit.analysis.planning.question import Checking, PlanRequest
from tracefit.analysis.planning.record import RESIZED, Choice, LatencyError, Plan
from tracefit.analysis.planning.search import FanOut, Sizer, best_so_far, on_local_cores, search
from tracefit.analysis.planning.space import Problem, Space, read_problem
from tracefit.analysis.store import Store, open_store
from tracefit.analysis.store.store import unique_name
from tracefit.analysis.whatif.demand import Task, span_s
from tracefit.analysis.whatif.runner import on_all_cores
from tracefit.analysis.whatif.sizing import Candidate, size_fleet
from tracefit.replay.core.prices import HOURS_A_MONTH, monthly
from tracefit.replay.core.progress import tracking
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

    @property
    def _next_steps(self) -> list[str]:
        steps = [
            f"Calibrated on what was measured: --calibration {file}"
            for file in self.written.get("calibrations", ())
        ] or [f"To measure a finalist: tracefit run {file}" for file in self.written["verify"]]
        return [*steps, f"The rest is on the page: tracefit report {self.plan_id}"]

    def document(self) -> Document:
        document = plan_document(self.store, self.plan)
        document.sections.append(Section("Next", self._next_steps))
        return document

    def __str__(self) -> str:
        text = to_text(brief(self.plan), whole=False)
        return "\n".join([text, "", *map(printable, self._next_steps)])


@job(PlanRequest)
def plan_one(store: StoreOrPath, request: PlanRequest) -> PlanResult:
    """Find one model's cheapest fleets that meet an SLO in every hour of a trace, by simulation."""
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
    question = problem.question
    task = Task.of(problem.demand, problem.slo, question.max_replicas, question.headroom)
    sizer = Sizer(store, question.spares, fan_out)

    def search_in(space: Space) -> list[Candidate]:
        return search(space, task, sizer, question)

    candidates = search_in(problem.space)
    made = new_plan(problem, task, candidates, measured_runs)
    with tracking("Pricing the what-ifs") as progress:
        progress.so_far = best_so_far(candidates)
        _add_what_ifs(made, problem, task, candidates, search_in)
    return store_plan(store, made, problem, candidates), candidates


def new_plan(
    problem: Problem, task: Task, candidates: Sequence[Candidate], measured_runs: Sequence[str] = ()
) -> Plan:
    """The candidates ranked and priced, and today's fleet, with no what-if yet."""
    question, space, demand = problem.question, problem.space, problem.demand
    return Plan(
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
        kept_headroom=question.headroom,
        tokens_per_month=HOURS_A_MONTH * sum(map(demand.tokens_an_hour, ("prompt_tokens", "output_tokens"))),
        current=what_ifs.today(task, space.current, problem.logged_peak) if space.current else None,
    )


def store_plan(store: Store, made: Plan, problem: Problem, candidates: Sequence[Candidate]) -> Plan:
    """Word the plan and store it. It is read back, so that it is what any later reader gets."""
    made.answers, made.warnings = answers(made, problem), [*_diagnose(made, problem)]
    made.save(store, _for_reuse(candidates))
    return Plan.load(store, made.plan_id)


def describe_best(plan: Plan, problem: Problem, task: Task, best: Candidate, curve: CostCurve) -> None:
    """Add the best fleet's figures on the whole log, its safe range, and any autoscaling."""
    plan.whole_log, plan.safe = (
        what_ifs.over_the_whole_log(task, best),
        what_ifs.safe_max_num_seqs(task, best),
    )
    peak = what_ifs.on_the_peak(task, best)
    plan.peak_itl_p50_ms, plan.peak_itl_p99_ms = peak.itl_p50_ms, peak.itl_p99_ms
    if problem.question.hourly and len(best.fleet.pools) == 1 and not best.fleet.options.long_replicas:
        plan.scaling = autoscaling.scaling(task, best, curve, problem.question)


def _add_what_ifs(
    plan: Plan,
    problem: Problem,
    task: Task,
    candidates: list[Candidate],
    search_in: Callable[[Space], list[Candidate]],
) -> None:
    question, current = problem.question, problem.space.current
    best = candidates[0] if candidates[0].sizing.replicas else None
    curve, rivals = CostCurve(problem, task), leaders(candidates, plan.choices)

    def of_the_best() -> None:
        if best:
            describe_best(plan, problem, task, best, CostCurve(problem, task))

    def of_long_prompts() -> None:
        plan.long_prompts = long_prompts(task, candidates)

    def of_other_volumes() -> None:
        curve.points(rivals)  # the curve keeps what it has sized

    parts = of_the_best, of_long_prompts, of_other_volumes
    threads = 1 if task.stretches[1:] else len(parts)  # on a long log each takes all cores, and much memory
    for _ in on_all_cores("Simulating", lambda part: part(), parts, threads):
        pass
    if prices := question.api_prices:
        plan.api = curve.against_an_api([*rivals.values()], prices)
    if current and plan.current and (gpu := current.replica.gpu):
        resized = size_fleet(task, current, question.spares, with_range=True)
        runs_out_at = curve.runs_out_at(current, plan.current.current_meets_slo, resized)
        plan.current = replace(plan.current, current_runs_out_at=runs_out_at)
        if best:
            if not (own := [each for each in candidates if each.gpu == gpu]):
                log.info("Searching today's GPU by itself, to tell retuning from moving.")
            retuned = (own or search_in(replace(problem.space, gpus=[gpu])))[0]
            if retuned.shortens_context > best.shortens_context:
                retuned = resized
            plan.saving, plan.resized = what_ifs.saving(
                best, plan.current, resized.within_supply(), retuned, may_retune=bool(own)
            )
            rivals |= {RESIZED: resized} if plan.saving.advice in ("stay", "resize") and plan.resized else {}
    plan.cost_curve = curve.points(rivals) or None


def _choices(candidates: Sequence[Candidate], problem: Problem) -> Iterator[Choice]:
    def place(each: Candidate) -> tuple[bool, float] | None:
        held_back = each.shortens_context and not candidates[0].shortens_context
        return (held_back, each.bill(each.sizing.replicas).usd_per_hour) if each.sizing.replicas else None

    costs = sorted(set(filter(None, map(place, candidates))))
    millions_an_hour = problem.demand.tokens_an_hour("output_tokens") / 1e6
    for position, candidate in enumerate(candidates, 1):
        fleet, sizing, spares = candidate.fleet, candidate.sizing, candidate.spares
        replica, prefill = fleet.replica, next((each for each in fleet.pools if each.role == "prefill"), None)
        bill = candidate.bill(sizing.replicas) if sizing.replicas else None
        usd, usd_fast = map(candidate.usd_per_hour, (sizing.replicas, sizing.replicas_fast))
        ranked, lines, spot = place(candidate), serve_lines(fleet), candidate.gpu.spot_price_per_hour
        counts = {
            name: count and count + spares
            for name, count in vars(sizing).items()
            if name.startswith("replicas")
        }
        yield Choice(
            **vars(sizing) | counts,
            position=position,
            rank=costs.index(ranked) + 1 if ranked else None,
            could_be_cheapest=bool(ranked and (ranked[1] <= costs[0][1] or (usd_fast or 0) < costs[0][1])),
            gpu=candidate.gpu.name,
            tensor_parallel_size=replica.parallel.tensor,
            pipeline_parallel_size=replica.parallel.pipeline,
            data_parallel_size=replica.parallel.data,
            expert_parallel=replica.parallel.expert,
            gpus_per_replica=replica.parallel.gpus,
            prefill_replicas=fleet.count("prefill"),
            prefill_pool=fleet.options.prefill_pool,
            prefill_gpu_count=prefill.gpu_count if prefill else None,
            prefill_serve_command=str(lines["prefill"]) if prefill else None,
            speculative_tokens=replica.scheduler.num_speculative_tokens,
            evidence=evidence_of(fleet),
            held_back=bool(ranked and ranked[0]),
            shortens_context=candidate.shortens_context,
            max_model_len=replica.scheduler.max_model_len,
            routing=fleet.routing,
            quantization=replica.weights.name,
            kv_cache_dtype=replica.kv_cache_dtype,
            quality_untested=problem.space.lowers_precision(fleet),
            flags=to_words(fleet.with_flags(replicas=None).given),
            serve_command=str(lines["main"]),
            changed_flags=changes_from(problem.space.given, lines["main"]),
            spares=spares,
            gpu_count=sizing.replicas and candidate.gpu_count(sizing.replicas),
            rented_gpus=bill.rented_gpus if bill else None,
            gpu_price_per_hour=candidate.gpu.steady_price,
            price_source=candidate.gpu.price_source or "",
            usd_per_hour=usd,
            usd_per_month=monthly(usd),
            usd_per_month_expected=monthly(candidate.usd_per_hour(sizing.replicas_expected)),
            usd_per_month_fast=monthly(usd_fast),
            usd_per_month_spot=monthly(bill.at(spot)) if bill and spot else None,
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
    for row in (row for row in errors if "p95" not in row["metric"]):
        low, high = ranges.ttft if row["metric"].startswith("ttft") else ranges.tpot
        if not min(low, 0.95) <= row["logged"] / row["predicted"] <= max(high, 1.05):
            yield diagnostics.OFF_ON_TODAY(error_pct=row["error_pct"], metric=row["metric"])
            return
