"""The `plan` job with a models file: search for each model, choose among them all, and store their plans."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import polars as pl

from tracefit.analysis.cluster.choice import Option, choose, stock_of
from tracefit.analysis.cluster.models_file import about, read_models
from tracefit.analysis.cluster.result import ClusterResult
from tracefit.analysis.jobs.job import StoreOrPath, job
from tracefit.analysis.planning import autoscaling
from tracefit.analysis.planning.curve import CostCurve, api_bill
from tracefit.analysis.planning.plan import PlanResult, describe_best, new_plan, plan_one, store_plan
from tracefit.analysis.planning.question import PlanRequest
from tracefit.analysis.planning.record import ClusterShare, Plan
from tracefit.analysis.planning.search import FanOut, Sizer, on_local_cores, search
from tracefit.analysis.planning.space import Problem, read_problem
from tracefit.analysis.store import Store, open_store
from tracefit.analysis.store.loading import load_workload
from tracefit.analysis.store.store import unique_name
from tracefit.analysis.store.traces import resolve_version
from tracefit.analysis.whatif.bill import gpus_taken, host_memory_usd_per_hour
from tracefit.analysis.whatif.demand import HOUR_S, Task, busiest, token_work
from tracefit.analysis.whatif.sizing import Candidate
from tracefit.replay.core.errors import InputError
from tracefit.replay.core.prices import HOURS_A_MONTH
from tracefit.replay.deployment.gpus import Gpu
from tracefit.replay.servers.endpoint import read_variable

log = logging.getLogger(__name__)

_HOURS_SIZED = 3  # for what sharing saves: those in which all models together have the most work
_NOT_CHOSEN = "It meets the SLO, but the cluster as a whole costs less without it, or lacks the GPUs for it."


@dataclass
class _Model:
    name: str
    log_names: Sequence[str]
    problem: Problem  # as if it rented its GPUs alone
    task: Task
    candidates: list[Candidate]
    chosen: Candidate | None = None

    @property
    def fleets(self) -> list[Candidate]:
        """The candidates that meet the SLO. A shorter context is taken only if no other does."""
        shortens = self.candidates[0].shortens_context
        return [
            each for each in self.candidates if each.sizing.replicas and each.shortens_context == shortens
        ]

    @property
    def api_usd_per_month(self) -> float | None:
        prices = self.problem.question.api_prices
        return HOURS_A_MONTH * api_bill(self.problem.demand, prices) if prices else None

    @property
    def options(self) -> list[Option]:
        """One for each of `fleets`, and then one for the API if it has a price."""
        api = self.api_usd_per_month
        return [*map(_option, self.fleets), *([] if api is None else [Option({}, api)])]


@job(PlanRequest)
def plan(store: StoreOrPath, request: PlanRequest) -> PlanResult | ClusterResult:
    """Find the cheapest fleets that meet an SLO in every hour of a trace: for one model, or for `models`."""
    return plan_cluster(open_store(store), request) if request.models else plan_one(store, request)


def plan_cluster(store: Store, request: PlanRequest, fan_out: FanOut = on_local_cores) -> ClusterResult:
    """The plan for a request that has `models`. A flow passes its own way to size candidates."""
    if request.checking.verify or request.checking.loop:
        raise InputError(
            "A plan is verified one model at a time. Plan that model with --serve and --log-model."
        )
    file = request.models
    assert file
    questions, now = read_models(file, request), datetime.now(UTC)
    trace, version = resolve_version(store, request.trace)
    everything = request.selection.model_copy(update={"log_model": "*", "growth": None})
    logged = load_workload(store, trace, version, everything, now=now).measured
    problems = {}
    for name, question in questions.items():
        with about(file, name):
            problems[name] = read_problem(
                store, question.model_copy(update={"trace": trace}), read_variable, now
            )
    gpus = {gpu.name: gpu for problem in problems.values() for gpu in problem.space.base.gpus.values()}
    models = [
        _searched(store, name, questions[name].log_names, each, fan_out) for name, each in problems.items()
    ]

    if served := [model for model in models if model.options]:
        places = choose([model.options for model in served], [*gpus.values()])
        for model, place in zip(served, places, strict=True):
            model.chosen = next(iter(model.fleets[place:]), None)
    hosted = {model.name: _option(model.chosen) for model in models if model.chosen}
    used = sum((Counter(option.gpus) for option in hosted.values()), Counter[str]())
    stock = {name: stock_of(gpus[name], count) for name, count in used.items()}
    names = [name for model in models for name in model.log_names]
    whole = ClusterShare(
        cluster_id=f"cluster-{unique_name()}",
        cluster_models=len(models),
        cluster_stock=[*stock.values()],
        cluster_left_out=logged.filter(~pl.col("model").is_in(names).fill_null(False)).height,
        cluster_sharing_saves=None
        if request.selection.window
        else _sharing_saves(models, gpus, used, logged),
    )
    for model in models:
        usd = model.api_usd_per_month
        if option := hosted.get(model.name):
            usd = option.other_usd_per_month
            usd += sum(
                stock[name]["usd_per_month"] * count / used[name] for name, count in option.gpus.items()
            )
        share = replace(
            whole,
            cluster_model=model.name,
            cluster_log_names=[*model.log_names],
            cluster_hosted=bool(option),
            cluster_usd_per_month=usd,
            cluster_api_usd_per_month=model.api_usd_per_month,
        )
        _store(store, model, share)
    return ClusterResult.load(store, whole.cluster_id)


def _searched(store: Store, name: str, log_names: Sequence[str], problem: Problem, fan_out: FanOut) -> _Model:
    """The stock is the whole cluster's, so the search for one model knows none of it."""
    log.info("Planning %s.", name)
    given, added = problem.space.given, problem.question.flags.keys() & {"served_model_name"}
    rented = {
        each: gpu.model_copy(update={"owned": 0, "available": None})
        for each, gpu in problem.space.base.gpus.items()
    }
    space = replace(
        problem.space,
        gpus=[rented[gpu.name] for gpu in problem.space.gpus],
        base=replace(problem.space.base, gpus=rented),
        given=replace(given, flags={name: value for name, value in given.flags.items() if name not in added}),
    )
    question = problem.question
    task = Task.of(problem.demand, problem.slo, question.max_replicas, question.headroom)
    candidates = search(space, task, Sizer(store, question.spares, fan_out), question)
    return _Model(name, log_names, replace(problem, space=space), task, candidates)


def _option(candidate: Candidate, replicas: int | None = None) -> Option:
    """With the planned replicas, unless others are given."""
    fleet = candidate.fleet.with_flags(
        replicas=(replicas or candidate.sizing.replicas or 0) + candidate.spares
    )
    taken = Counter[str]()
    for pool in fleet.pools:
        assert pool.replica.gpu
        each, node = pool.replica.parallel.gpus, pool.replica.gpu.gpus_per_node or 1
        # Replicas of 1, 2, 4 or 8 GPUs fill nodes together with no gap. Any others get nodes of their own.
        packs = node % each == 0 and each.bit_count() == 1
        unit = 1 if packs else node
        taken[pool.replica.gpu.name] += math.ceil(gpus_taken(pool.size, each, node) / unit) * unit
    return Option(taken, HOURS_A_MONTH * host_memory_usd_per_hour(fleet))


def _sharing_saves(
    models: Sequence[_Model], gpus: Mapping[str, Gpu], used: Mapping[str, int], logged: pl.DataFrame
) -> float | None:
    """Dollars a month, if GPUs moved between the models by the hour. None for one hour, or one fleet."""
    first_s = dict(logged.group_by("model").agg(pl.col("arrival_s").min()).rows())
    hours = range(int(logged["arrival_s"][-1] // HOUR_S) + 1)
    hosted = [
        (model, model.chosen, min(first_s.get(name, math.inf) for name in model.log_names))
        for model in models
        if model.chosen
    ]
    if len(hosted) < 2 or len(hours) < 2 or any(math.isinf(start_s) for *_, start_s in hosted):
        return None
    most = Counter[str]()
    for kind in used:
        own = [each for each in hosted if kind in _option(each[1]).gpus]
        loads = [
            [_option(best).gpus[kind] * share for share in _shares_of_the_peak(model, start_s, hours)]
            for model, best, start_s in own
        ]
        for hour in sorted(hours, key=lambda hour: -sum(each[hour] for each in loads))[:_HOURS_SIZED]:
            if len(own) > 1 and most[kind] < used[kind]:
                needed = (
                    _option(best, autoscaling.replicas_in_hour(model.task, best, hour - start_s / HOUR_S))
                    for model, best, start_s in own
                )
                most[kind] = max(most[kind], sum(each.gpus[kind] for each in needed))
    costs = [
        [stock_of(gpus[kind], count)["usd_per_month"] for count in (used[kind], min(used[kind], need))]
        for kind, need in most.items()
    ]
    return sum(fixed - shared for fixed, shared in costs)


def _shares_of_the_peak(model: _Model, start_s: float, hours: range) -> list[float]:
    """The token work of each hour's busiest window, over that of the model's peak."""
    demand = model.problem.demand
    starts_s = (hour * HOUR_S - start_s for hour in hours)
    return [
        token_work(busiest(demand.whole, s, s + HOUR_S, demand.speed)) / token_work(demand.peak)
        for s in starts_s
    ]


def _store(store: Store, model: _Model, share: ClusterShare) -> Plan:
    """The model's own plan. The cluster's choice leads it, and what ranked above that is set aside."""
    candidates, best, problem, task = model.candidates, model.chosen, model.problem, model.task
    if best:
        place = next(place for place, each in enumerate(candidates) if each is best)
        candidates = [*candidates[place:], *(each.set_aside(_NOT_CHOSEN) for each in candidates[:place])]
    made = new_plan(problem, task, candidates)
    made.cluster = share
    if candidates[0].sizing.replicas:
        describe_best(made, problem, task, candidates[0], CostCurve(problem, task))
    return store_plan(store, made, problem, candidates)
