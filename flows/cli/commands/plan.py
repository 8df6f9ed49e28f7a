"""`tracefit plan`."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, validators

from tracefit.analysis.metrics.slo import Slo
from tracefit.analysis.planning.question import PlanOptions, Question
from tracefit.flows.cli.app import COMMON, EVERY_REQUEST, PLAN, Common, SelectionOptions, app
from tracefit.flows.cli.engine import VLLM_DEFAULTS, EngineOptions
from tracefit.flows.cli.output import log_diagnostics, print_json, print_table, say
from tracefit.replay.core.errors import InputError

log = logging.getLogger(__name__)

_SHOWN = 10


@Parameter(name="*", group="Checking the plan")
@dataclass(frozen=True)
class Checking:
    verify: bool = False
    """Write an experiment file for each finalist, with the requests of its busiest replica."""
    loop: bool = False
    """Run those files too, calibrate on them and plan again, as one Prefect flow. Needs --server."""
    server: Path | None = None
    """A TOML file whose [server], [protocol] and [budget] say where finalists run. Default: on RunPod."""
    finalists: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=100))] = 3
    """How many of the leading setups are verified."""
    out: Path | None = None
    """The folder for experiment and calibration files. Default: plans/ in the store."""


_UNCHECKED = Checking()


@app.command(group=PLAN)
def plan(
    trace: str,
    /,
    *,
    options: Annotated[
        PlanOptions | None, Parameter(name="*", group="The SLO, the search and what-ifs")
    ] = None,
    checking: Checking = _UNCHECKED,
    dask: str | None = None,
    engine: EngineOptions = VLLM_DEFAULTS,
    selection: SelectionOptions = EVERY_REQUEST,
    common: Common = COMMON,
) -> None:
    """Find the cheapest deployments that meet an SLO in every hour of a trace, by simulation.

    A vLLM flag pins its value; GPUs, parallelism, max_num_seqs, the token budget and the router are searched.

    Example: `tracefit plan prod.csv --model llama-3.3-70b --ttft-ms 2000 --tpot-ms 50 --gpu H100,H200
    --current "12xH100 --tensor-parallel-size 4"`

    Parameters
    ----------
    trace
        A stored trace or a log file.
    dask
        The address of a Dask scheduler, such as tcp://10.0.0.5:8786. Default: this machine's cores.
    """
    if (checking.server or checking.out) and not (checking.verify or checking.loop):
        raise InputError("--server and --out belong to --verify or --loop. Add one, or drop them.")
    if checking.loop and not checking.server:
        raise InputError("The loop starts servers and may spend money. Say where, with --server FILE.toml.")

    from tracefit.analysis.planning.plan import make_plan, read_problem, stored_plan
    from tracefit.analysis.planning.verify import read_server, write_verifications
    from tracefit.flows.secrets import read_secret

    store = common.open()
    question = Question(**dict(options or {}), trace=trace, selection=selection, flags=engine.given)
    problem = read_problem(store, question, read_secret)  # bad input is refused before the wait for Prefect
    tables = read_server(checking.server, problem.space)
    if dask or checking.loop:
        from tracefit.flows.prefect_server import prefect_api

        with prefect_api():
            from tracefit.flows.plan import plan_flow

            stored = question.model_copy(update={"trace": problem.demand.whole.trace})
            result = plan_flow(stored, store.root, dask, **vars(checking))
    else:
        planned, folder = make_plan(store, problem), checking.out or store.root / "plans"
        files = (
            write_verifications(store, planned, folder, tables, checking.finalists) if checking.verify else []
        )
        result = stored_plan(store, planned.plan_id) | {"verify": [str(each.file) for each in files]}
    log_diagnostics(result["warnings"])
    if checking.verify and not result["verify"]:
        log.warning("No candidate comes near the SLO, so there is nothing to verify.")
    if common.json:
        print_json(result)
    else:
        _show(result, problem.slo)


def _show(plan: dict[str, Any], slo: Slo) -> None:
    from tracefit.analysis.planning import wording

    say(
        f"SIMULATED: {plan['model']} on {plan['requests']:,} requests of {plan['trace']} ({plan['workload']})"
    )
    say(f"SLO: {slo.words}\n")
    if plan["current_errors"]:
        say("Today's fleet, simulated, against the log:")
        print_table(
            ("metric", "logged", "predicted", "error %"),
            (tuple(row.values()) for row in plan["current_errors"]),
        )
        say()
    for answer in plan["answers"]:
        say(answer)
    if rows := plan["candidates"]:
        say()
        print_table(wording.TABLE_COLUMNS, wording.table(rows, _SHOWN))
        say(f"{wording.TABLE_KEY}\n")
        for row in wording.best_of_each_setup(rows)[:3]:
            basis = (
                "calibrated"
                if row["calibrated"]
                else "given step time"
                if row["slow_factor"] == 1
                else "not calibrated"
            )
            say(f"{wording.setup_of(row)} ({basis}; {row['price_source']}):\n  {row['serve_command']}")
            say(f"  Changed: {', '.join(row['changed_flags']) or 'nothing'}")
    elif out := wording.ruled_out(plan)[1:_SHOWN]:
        say()
        print_table(("next closest", "why not"), out)
    say()
    for file in plan.get("calibrations", ()):
        say(f"Calibrated on what was measured: --calibration {file}")
    for file in () if "calibrations" in plan else plan["verify"]:
        say(f"To measure a finalist: tracefit run {file}")
    dropped = sum(row["dropped"] for row in plan["rejected"])
    say(
        f"All {len(rows) + len(plan['rejected']):,} candidates are in the plan_candidates view; {dropped:,} "
        f"could not win, and `reason` says why. For the page: tracefit report {plan['plan_id']}"
    )
