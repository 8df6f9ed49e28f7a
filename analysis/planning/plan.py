"""Making a plan, and storing it."""

import datetime
import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import polars as pl

from tracefit.analysis.metrics.slo import Slo
from tracefit.analysis.planning import autoscaling, what_ifs
from tracefit.analysis.planning.answers import answers
from tracefit.analysis.planning.candidates import Candidate, FanOut, Sizer, on_local_cores
from tracefit.analysis.planning.diagnose import diagnose
from tracefit.analysis.planning.fleet import Goal
from tracefit.analysis.planning.long_prompts import long_prompts
from tracefit.analysis.planning.question import Question
from tracefit.analysis.planning.search import search
from tracefit.analysis.planning.space import Space, space_of
from tracefit.analysis.planning.what_ifs import Row
from tracefit.analysis.store import Store, diagnostics
from tracefit.analysis.store.store import unique_name
from tracefit.analysis.store.traces import resolve_workload
from tracefit.analysis.whatif.demand import Demand, demand_of
from tracefit.replay.core.errors import InputError
from tracefit.replay.core.prices import monthly
from tracefit.replay.deployment.gpus import Gpu, known_gpus
from tracefit.replay.deployment.serve_line import to_words
from tracefit.replay.simulator.prediction import evidence_of, ranges_of
from tracefit.replay.workload.spans import parse_period
from tracefit.replay.workload.workload import Workload

log = logging.getLogger(__name__)

_PLAN = "SELECT plans.*, p.diagnostics FROM plans JOIN parts.plans AS p USING (plan_id) WHERE plan_id = ?"


@dataclass(frozen=True)
class Problem:
    """A question with its files read and its names looked up."""

    question: Question
    catalogue: Mapping[str, Gpu] | None
    space: Space
    demand: Demand
    slo: Slo
    logged_peak: Workload  # without growth, as today's fleet served it
    period: tuple[datetime.datetime | None, datetime.datetime | None] = None, None  # since and until

    def with_calibrations(self, paths: Sequence[Path]) -> "Problem":
        """The same traffic and prices. The new calibrations go before any that it had."""
        question = self.question.model_copy(update={"calibration": (*paths, *self.question.calibration)})
        return replace(self, question=question, space=space_of(question, self.slo, self.catalogue))


@dataclass(frozen=True)
class Plan:
    plan_id: str
    problem: Problem
    candidates: list[Candidate]  # best first; those that miss the SLO come last


def read_problem(
    store: Store, question: Question, read_secret: Callable[[str], str], now: datetime.datetime | None = None
) -> Problem:
    """Refuse whatever can be refused before the search. Ages count back from `now`."""
    now = now or datetime.datetime.now(datetime.UTC)
    catalogue = _catalogue(question.prices, read_secret) if question.prices else None
    slo = question.slo
    space = space_of(question, slo, catalogue)
    served = space.base.replica.log_names

    def demand_with(users: float, speed: float) -> Demand:
        selection = question.selection.model_copy(update={"growth": None if users == 1 else users})
        whole, is_peak = (
            resolve_workload(store, question.trace, selection, now=now, served=served),
            bool(selection.window),
        )
        return demand_of(whole, space.max_model_len, speed=speed, too_long=question.too_long, is_peak=is_peak)

    demand = demand_with(question.users, question.speed)
    if question.hourly:
        autoscaling.check_length(demand)
    logged = demand_with(1, 1) if space.current and question.users != 1 else demand
    period = parse_period(question.selection.since, question.selection.until, now)
    return Problem(question, catalogue, space, demand, slo, logged.peak, period)


def _catalogue(name: str, read_secret: Callable[[str], str]) -> dict[str, Gpu]:
    """The built-in GPUs that a provider rents, at today's prices."""
    from tracefit.replay.backends import backends

    backend, known = backends()[name], known_gpus()
    source = f"{name} catalogue, {datetime.datetime.now(datetime.UTC):%Y-%m-%d}"
    return {
        offer.name: known[offer.name].model_copy(
            update={
                "price_per_hour": offer.price_per_hour,
                "price_source": source + (", out of stock" if not offer.in_stock else ""),
            }
        )
        for offer in backend.catalogue(read_secret(str(backend.key_variable)))
        if offer.name in known
    }


def make_plan(
    store: Store, problem: Problem, fan_out: FanOut = on_local_cores, *, measured_runs: Sequence[str] = ()
) -> Plan:
    """Search, answer the what-ifs, and store it all. `measured_runs` are those behind its calibrations."""
    question, space, demand = problem.question, problem.space, problem.demand
    goal, sizer = Goal(demand, problem.slo, question.max_replicas), Sizer(store, question.spares, fan_out)

    def search_in(space: Space) -> list[Candidate]:
        return goal.settle(lambda: search(space, demand, goal.task, sizer, question))

    record: Row = what_ifs.today(goal, space.current, problem.logged_peak) if space.current else {}
    candidates = search_in(space)
    record |= _what_ifs(problem, goal, candidates, search_in)

    plan_id, rows = f"plan-{unique_name()}", [*_rows(candidates, problem)]
    record |= {
        "plan_id": plan_id,
        "made_at": datetime.datetime.now(datetime.UTC),
        "trace": demand.whole.trace,
        "trace_version": demand.whole.trace_version,
        "workload": demand.peak.label,
        "period_since": problem.period[0],
        "period_until": problem.period[1],
        "requests": demand.peak.measured.height,
        "model": space.model.name,
        **problem.slo.as_columns(),
        "growth": question.users,
        "speed": question.speed,
        "hours": demand.hours,
        "longest_request": demand.longest_request,
        "simulated": sum(bool(each.key) and not each.reused for each in candidates),
        "reused": sum(each.reused for each in candidates),
        "current_fleet": space.current.words if space.current else None,
        "measured_runs": list(measured_runs),
    }
    asked = {
        "asked_gpus": [gpu.name for gpu in space.gpus if gpu.name in space.asked_for],
        "asked_hourly": question.hourly,
        "usual_max_model_len": 0 if space.pinned.max_model_len else space.usual_max_model_len,
    }
    record |= {
        "answers": answers(record | asked, rows),
        **diagnostics.as_columns(diagnose(record, rows, question, space, demand, problem.slo)),
    }
    # The plan's own row comes last, so that no reader finds a plan without its candidates.
    store.append(
        "plan_candidates", pl.DataFrame(rows, infer_schema_length=None).with_columns(plan_id=pl.lit(plan_id))
    )
    errors = record.get("current_errors")
    store.append_row("plans", record | {"current_errors": json.dumps(errors) if errors else None})
    return Plan(plan_id, problem, candidates)


def _what_ifs(
    problem: Problem, goal: Goal, candidates: list[Candidate], search_in: Callable[[Space], list[Candidate]]
) -> Row:
    question, space, current = problem.question, problem.space, problem.space.current
    best, record = candidates[0] if candidates[0].sizing.replicas else None, Row()
    log.info("Checking the answer on the whole log, and pricing the what-ifs.")
    if best:
        record |= what_ifs.over_the_whole_log(goal, best) | what_ifs.safe_max_num_seqs(goal, best)
    if alternatives := long_prompts(goal, candidates):
        record |= asdict(alternatives)
    if (
        best
        and question.hourly
        and not (best.fleet.options.prefill_replicas or best.fleet.options.long_replicas)
    ):
        record |= asdict(autoscaling.scaling(goal, best, question))
    if best and current and (gpu := current.replica.gpu):

        def retune() -> Candidate:
            own = [each for each in candidates if each.gpu == gpu]
            if own and goal.demand.tries_the_whole:
                return own[0]
            log.info("Searching today's GPU by itself, to tell retuning from moving.")
            return search_in(replace(space, gpus=[gpu]))[0]

        resized = goal.size(current.with_flags(replicas=None), question.spares)
        record |= what_ifs.saving(best, current, resized, retune)
    if prices := question.api_prices:
        record |= what_ifs.against_an_api(problem.demand, prices, best)
    return record


def _rows(candidates: Sequence[Candidate], problem: Problem) -> Iterator[Row]:
    costs = sorted(
        {(each.held_back, usd) for each in candidates if (usd := each.usd_per_hour(each.sizing.replicas))}
    )
    millions_an_hour = problem.demand.tokens_an_hour("output_tokens") / 1e6
    stored: set[str | None] = {None}
    for position, candidate in enumerate(candidates, 1):
        fleet, sizing, spares = candidate.fleet, candidate.sizing, candidate.spares
        usd, usd_fast = candidate.usd_per_hour(sizing.replicas), candidate.usd_per_hour(sizing.replicas_fast)
        counts = {
            name: count and count + spares
            for name, count in vars(sizing).items()
            if name.startswith("replicas")
        }
        ranges, is_first = ranges_of(fleet), candidate.key not in stored
        stored.add(candidate.key)
        yield (
            asdict(sizing)
            | counts
            | {
                "position": position,
                "rank": costs.index((candidate.held_back, usd)) + 1 if usd else None,
                "could_be_cheapest": bool(
                    usd and usd_fast and (usd <= costs[0][1] or usd_fast < costs[0][1])
                ),
                "gpu": candidate.gpu.name,
                "tensor_parallel_size": fleet.replica.parallel.tensor,
                "pipeline_parallel_size": fleet.replica.parallel.pipeline,
                "data_parallel_size": fleet.replica.parallel.data,
                "expert_parallel": fleet.replica.parallel.expert,
                "gpus_per_replica": fleet.replica.parallel.gpus,
                "prefill_replicas": fleet.count("prefill"),
                "speculative_tokens": fleet.replica.scheduler.num_speculative_tokens,
                "evidence": evidence_of(fleet),
                "held_back": candidate.held_back,
                "max_num_seqs": fleet.replica.flags.max_num_seqs,
                "max_num_batched_tokens": fleet.replica.flags.max_num_batched_tokens,
                "max_model_len": fleet.replica.scheduler.max_model_len,
                "routing": fleet.routing,
                "quantization": fleet.replica.weights.name,
                "kv_cache_dtype": fleet.replica.kv_cache_dtype,
                "quality_untested": problem.space.lowers_precision(fleet),
                "flags": to_words(fleet.with_flags(replicas=None).given),
                "serve_command": str(fleet.replica.serve_line),
                "changed_flags": problem.space.changed_flags(fleet),
                "spares": spares,
                "gpu_count": sizing.replicas and candidate.gpu_count(sizing.replicas),
                "gpu_price_per_hour": candidate.gpu.price_per_hour,
                "price_source": candidate.gpu.price_source,
                "usd_per_hour": usd,
                "usd_per_month": monthly(usd),
                "usd_per_month_expected": monthly(candidate.usd_per_hour(sizing.replicas_expected)),
                "usd_per_month_fast": monthly(usd_fast),
                "usd_per_m_output": usd and usd / millions_an_hour,
                "calibrated": fleet.replica.calibrated and not fleet.replica.fixed_step_time,
                "slow_factor": ranges.tpot[1],
                "sizing": json.dumps([*map(asdict, candidate.batch)]) if is_first else None,
                "reuse_key": candidate.key,
            }
        )


def stored_plan(store: Store, plan_id: str) -> dict[str, Any]:
    """What `tracefit plan --json` prints: its row of `plans`, with its `candidates` and those `rejected`."""
    plans = store.query(_PLAN, [plan_id])
    if plans.is_empty():
        raise InputError(f"The store has no plan {plan_id}. The `plans` view lists them.")
    record = plans.row(0, named=True)
    rows = store.query(
        "SELECT * FROM plan_candidates WHERE plan_id = ? ORDER BY position", [plan_id]
    ).to_dicts()
    warnings = diagnostics.from_columns(record)
    del record["diagnostics"]
    return record | {
        "warnings": warnings,
        "current_errors": json.loads(record["current_errors"] or "[]"),
        "candidates": [row for row in rows if row["rank"]],
        "rejected": [row for row in rows if not row["rank"]],
    }
