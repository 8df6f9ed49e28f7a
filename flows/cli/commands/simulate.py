"""`tracefit simulate`."""

from typing import TYPE_CHECKING, Any

from tracefit.flows.cli.app import (
    COMMON,
    EVERY_REQUEST,
    PLAN,
    RECORDED_TIMING,
    Common,
    LoadOptions,
    SelectionOptions,
    app,
)
from tracefit.flows.cli.engine import NO_HARDWARE, VLLM_DEFAULTS, EngineOptions, Hardware
from tracefit.flows.cli.live import UNJUDGED, JudgingParameters
from tracefit.flows.cli.output import print_table, say
from tracefit.replay.core.errors import InputError

if TYPE_CHECKING:
    from tracefit.analysis.store.store import Store
    from tracefit.replay.runs.run import RunInfo
    from tracefit.replay.simulator.deployment import Deployment


@app.command(group=PLAN)
def simulate(
    trace: str,
    /,
    *,
    hardware: Hardware = NO_HARDWARE,
    engine: EngineOptions = VLLM_DEFAULTS,
    acceptance_from: str | None = None,
    selection: SelectionOptions = EVERY_REQUEST,
    load: LoadOptions = RECORDED_TIMING,
    judging: JudgingParameters = UNJUDGED,
    common: Common = COMMON,
) -> int:
    """Run a trace on a simulated vLLM, and store every token's time.

    Example: `tracefit simulate prod.csv --model llama-3.1-8b --gpu H100-SXM --max-num-seqs 128 --speed 2`

    Parameters
    ----------
    trace
        A stored trace or a log file.
    acceptance_from
        A stored run with speculative decoding, whose acceptance rate is taken.
    """
    from tracefit.analysis.metrics.attainment import under_slo
    from tracefit.analysis.store.runs import Label, save_run
    from tracefit.analysis.store.traces import resolve_workload
    from tracefit.flows.cli.results import show_run
    from tracefit.replay.deployment.gpus import EXAMPLE_PRICE
    from tracefit.replay.runs import diagnostics
    from tracefit.replay.simulator import simulate as simulator

    flags = engine.given
    if acceptance_from:
        if "acceptance_rate" in flags:
            raise InputError("Give --acceptance-rate or --acceptance-from, not both.")
        flags = flags | {"acceptance_rate": _acceptance_rate(common.open(), acceptance_from)}
    deployment = hardware.deployment(flags)
    store = common.open()
    workload = resolve_workload(store, trace, selection, served=deployment.log_names)
    run = simulator.simulate(under_slo(workload, judging.slo), load, deployment)
    price = judging.price or deployment.price_per_hour
    if not judging.price and deployment.gpu and deployment.gpu.price_source == EXAMPLE_PRICE:
        run.info.warnings.append(diagnostics.PRICE_ASSUMED(price_per_hour=price, source=EXAMPLE_PRICE))
    cache = "cold" if deployment.scheduler.enable_prefix_caching else "disabled"
    run_id = save_run(store, run, Label(price_per_hour=price, slo=judging.slo, cache=cache))
    steps = None if deployment.fixed_step_time else _typical_steps(store, run_id, deployment)
    status = show_run(store, run_id, common.json, steps=steps)
    if not common.json and steps:
        _show_steps(steps)
        _show_range(run.info)
    return status


def _acceptance_rate(store: "Store", run_id: str) -> float:
    rates = store.query("SELECT acceptance_rate FROM parts.run_ends WHERE run_id = ?", [run_id])[
        "acceptance_rate"
    ]
    if rates.is_empty():
        raise InputError(f"The store has no finished run {run_id}. `tracefit runs` lists them.")
    if rates[0] is None:
        raise InputError(f"The run {run_id} drafted no tokens. Name one with speculative decoding.")
    return float(rates[0])


def _typical_steps(store: "Store", run_id: str, deployment: "Deployment") -> dict[str, Any] | None:
    from tracefit.replay.simulator.operators import typical_steps

    batch, prompt, output = store.query(
        """SELECT (SELECT median(running) FROM parts.server_metrics WHERE run_id = $1 AND running > 0),
                  avg(prompt_tokens), avg(output_tokens)
           FROM parts.requests WHERE run_id = $1 AND status = 'ok'""",
        [run_id],
    ).row(0)
    return (
        typical_steps(deployment, (batch or 1) / deployment.parallel.data, prompt, output) if prompt else None
    )


def _show_steps(steps: dict[str, Any]) -> None:
    titles = [
        f"{name}: {step['tokens']:,} tokens of {step['requests']:,} requests" for name, step in steps.items()
    ]
    times = [step["operator_ms"] for step in steps.values()]
    rows = [(name, *(each[name] for each in times)) for name in times[0] if any(each[name] for each in times)]
    rows.append(("total", *(sum(each.values()) for each in times)))
    say()
    print_table(
        ("a typical step, ms", *titles), ((name, *(round(ms, 2) for ms in row)) for name, *row in rows)
    )
    say()


def _show_range(info: "RunInfo") -> None:
    p = info.prediction or {}
    say(
        f"Range ({'calibrated' if p['calibrated'] else 'not calibrated'}): below saturation, expect a real "
        f"server's TPOT at {p['tpot_low']:.2f}× to {p['tpot_high']:.2f}× these figures, and its TTFT at "
        f"{p['ttft_low']:.2f}× to {p['ttft_high']:.2f}×. Evidence: {p['evidence']}."
    )
