"""`tracefit plan`."""

from tracefit import analysis
from tracefit.analysis.document.result import Result
from tracefit.analysis.planning.question import PlanRequest, Question
from tracefit.flows.cli.app import PLAN, Common
from tracefit.flows.cli.options import command
from tracefit.replay.core.errors import InputError
from tracefit.replay.simulator.flags import Assumptions, FleetOptions

RARE = {
    *("search_speculation", "exhaustive", "max_replicas", "cold_start_s", "scale_lag_s", "reserved_discount"),
    *FleetOptions.model_fields.keys() - {"replicas", "routing"},
    *Assumptions.model_fields,
}


class PlanCommand(PlanRequest):
    loop: bool = False
    """Measure the finalists, calibrate on them and plan again, as one Prefect flow. Needs --server."""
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
    checking = request.checking
    if (checking.server or checking.out) and not (checking.verify or request.loop):
        raise InputError("--server and --out belong to --verify or --loop. Add one, or drop them.")
    if request.loop or request.dask:
        return _as_a_flow(request, common)
    return analysis.plan(common.store, request)


def _as_a_flow(request: PlanCommand, common: Common) -> Result:
    from tracefit.analysis.planning.job import PlanResult
    from tracefit.analysis.planning.plan import read_problem
    from tracefit.analysis.planning.verify import read_server
    from tracefit.flows.prefect_server import prefect_api
    from tracefit.flows.secrets import read_secret

    if request.loop and not request.checking.server:
        raise InputError("The loop starts servers and may spend money. Say where, with --server FILE.toml.")
    store = common.open()
    problem = read_problem(store, request, read_secret)  # bad input is refused before the wait for Prefect
    read_server(request.checking.server, problem.space)
    question = Question(**{name: value for name, value in request if name in Question.model_fields})
    with prefect_api():
        from tracefit.flows.plan import plan_flow

        stored = question.model_copy(update={"trace": problem.demand.whole.trace})
        return PlanResult(
            store, plan_flow(stored, store.root, request.dask, loop=request.loop, **dict(request.checking))
        )
