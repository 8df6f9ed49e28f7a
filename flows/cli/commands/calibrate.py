"""`tracefit calibrate`."""

import logging
from dataclasses import asdict, astuple
from pathlib import Path

from tracefit.flows.cli.app import COMMON, EVERY_REQUEST, PLAN, Common, SelectionOptions, app
from tracefit.flows.cli.engine import VLLM_DEFAULTS, EngineOptions
from tracefit.flows.cli.output import log_diagnostics, print_json, print_table, say
from tracefit.replay.core.errors import InputError

log = logging.getLogger(__name__)


@app.command(group=PLAN)
def calibrate(
    *sources: str,
    out: Path,
    points: Path | None = None,
    model: str | None = None,
    gpu: str | None = None,
    gpu_file: Path | None = None,
    engine: EngineOptions = VLLM_DEFAULTS,
    selection: SelectionOptions = EVERY_REQUEST,
    common: Common = COMMON,
) -> None:
    """Fit the simulator's step time to your own measurements.

    Example: `tracefit calibrate prod.csv --model llama-3.3-70b --gpu H100 --tensor-parallel-size 4
    --replicas 12 --window busiest:10m --out h100.json`

    Parameters
    ----------
    sources
        Run ids, experiments, logs or stored traces that have latencies, or folders of per-request records.
    out
        The calibration file to write, for --calibration of simulate, emulate, kv and plan.
    points
        A CSV file of summary points.
    model
        The model, where a source does not say. So too the GPU and vLLM's flags.
    gpu
        The kind of GPU.
    gpu_file
        A TOML file with your own GPUs.
    """
    if not sources and not points:
        raise InputError("Name what to calibrate on: a run, an experiment, a log, or --points FILE.csv.")
    if not sources and (model or gpu or engine.given or selection != EVERY_REQUEST):
        raise InputError("Points take their model, GPU and flags from their own columns. Drop those options.")
    if (
        out.is_dir()
        or not out.parent.is_dir()
        or any(out.resolve() == Path(s).resolve() for s in (*sources, points) if s)
    ):
        raise InputError(f"Cannot write {out}. Name a file that is no input, in a folder that exists.")

    from tracefit.analysis.calibration import calibrate as fitting
    from tracefit.analysis.calibration.points import read_points
    from tracefit.analysis.calibration.predictions import save_predictions
    from tracefit.analysis.calibration.records import Described, cases_of

    described = Described(model, gpu, engine.given, gpu_file)
    cases = [point.case for point in read_points(points, gpu_file)] if points else []
    for source in dict.fromkeys(sources):
        cases += cases_of(common.open(), source, described, selection)
    log.info("Fitting to %d observations.", sum(len(case.observed) for case in cases))
    result = fitting.calibrate(cases)
    result.calibration.write(out)
    if any(case.run_id for case in cases):
        save_predictions(common.open(), cases, result.calibration)
    log_diagnostics(result.warnings)
    if common.json:
        errors = [asdict(row) for row in result.errors]
        print_json(
            {
                "out": str(out),
                **result.calibration.model_dump(),
                "errors": errors,
                "warnings": result.warnings,
            }
        )
        return
    say("Median error in %:\n")
    print_table(("metric", "observations", "built in", "fitted", "held out"), map(astuple, result.errors))
    covered = ", ".join(f"{tested.model} on {tested.gpu}" for tested in result.calibration.tested)
    say(f"\nWrote {out}, which applies to {covered}. Use it with --calibration {out}.")
