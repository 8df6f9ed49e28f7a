"""`tracefit plan`."""

from typing import cast

from tracefit import analysis
from tracefit.analysis.document.result import Result
from tracefit.analysis.jobs.requests import ManifestsRequest
from tracefit.analysis.planning.question import PlanRequest, Question
from tracefit.flows.cli.app import PLAN, Common
from tracefit.flows.cli.options import command
from tracefit.replay.simulator.flags import Assumptions, FleetOptions

RARE = {
    *("search_speculation", "exhaustive", "max_replicas", "cold_start_s", "scale_lag_s", "reserved_discount"),
    *FleetOptions.model_fields.keys() - {"replicas", "routing"},
    *Assumptions.model_fields,
}


class PlanCommand(PlanRequest):
    dask: str | None = None
    """The address of a Dask scheduler, such as tcp://10.0.0.5:8786. Default: this machine's cores."""


@command(PlanCommand, PLAN, rare=RARE)
def plan(request: PlanCommand, common: Common) -> Result:
    """Find the cheapest deployments that meet an SLO in every hour of a trace, by simulation.

    GPUs, parallelism, max_num_seqs, the token budget and the router are searched, unless a flag pins them.
    docs/planning.md has the options that are rarely needed.

    Example: `tracefit plan prod.csv --model llama-3.3-70b --ttft-ms 2000 --tpot-ms 50 --gpu H100,H200
    --current "12xH100 --tensor-parallel-size 4"`
    """
    if request.models and request.dask:
        return _cluster_on_dask(request, request.dask, common)
    if not request.models and (request.checking.loop or request.dask):
        return _as_a_flow(request, common)
    return analysis.plan(common.store, request)


@command(ManifestsRequest, PLAN)
def manifests(request: ManifestsRequest, common: Common) -> Result:
    """Write plain Kubernetes YAML for a plan: its pools, its router and its autoscaler. Nothing is applied.

    Example: `tracefit manifests --out deploy --namespace llm`
    """
    return analysis.manifests(common.store, request)


def _cluster_on_dask(request: PlanCommand, address: str, common: Common) -> Result:
    from tracefit.analysis.cluster.plan import plan_cluster
    from tracefit.flows.prefect_server import prefect_api

    with prefect_api():
        from tracefit.flows.plan import on_dask

        return plan_cluster(common.open(), request, on_dask(address))


def _as_a_flow(request: PlanCommand, common: Common) -> Result:
    from tracefit.analysis.planning.plan import PlanResult, Written
    from tracefit.analysis.planning.record import Plan
    from tracefit.analysis.planning.space import read_problem
    from tracefit.analysis.planning.verify import read_server
    from tracefit.flows.prefect_server import prefect_api, read_secret

    store = common.open()
    problem = read_problem(store, request, read_secret)  # bad input is refused before the wait for Prefect
    read_server(request.checking.server, problem.space)
    question = Question(**{name: value for name, value in request if name in Question.model_fields})
    with prefect_api():
        from tracefit.flows.plan import plan_flow

        stored = question.model_copy(update={"trace": problem.demand.whole.trace})
        made = plan_flow(stored, store.root, request.dask, **dict(request.checking))
    written = cast(Written, {name: made[name] for name in Written.__annotations__ if name in made})
    return PlanResult(store, Plan.from_json(made), written)
