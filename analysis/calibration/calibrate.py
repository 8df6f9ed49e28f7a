"""The `calibrate` job: the fit, its held-out error, its range and what it covers."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tracefit.analysis.calibration.cases import METRICS, Case, Floats, save_predictions
from tracefit.analysis.calibration.fit import Problem, solve_from_several_starts
from tracefit.analysis.calibration.points import read_points
from tracefit.analysis.calibration.records import cases_of
from tracefit.analysis.document.model import Document, Table
from tracefit.analysis.document.result import Result
from tracefit.analysis.jobs.job import StoreOrPath, job
from tracefit.analysis.jobs.requests import CalibrateRequest
from tracefit.analysis.store import open_store
from tracefit.replay.core.errors import InputError
from tracefit.replay.runs import diagnostics
from tracefit.replay.simulator.calibration import (
    CacheSize,
    Calibration,
    Coefficients,
    Ranges,
    Tested,
    built_in,
)
from tracefit.replay.simulator.prediction import distance_of, usual_ranges
from tracefit.replay.workload.options import Selection

log = logging.getLogger(__name__)

_NOISE, _TTFT_NOISE = 0.03, 4
# How far, in logs, each may move. These are round figures and not tuned: efficiencies differ little between
# servers, and overheads, which depend on kernels, links and hosts, differ more.
_SPREADS = {
    **dict.fromkeys(("bandwidth_efficiency", "flops_efficiency", "kv_read_factor"), 0.15),
    **dict.fromkeys(("expert_slowdown", "token_factor", "layer_us", "host_layer_us", "scheduling_us"), 0.5),
    **dict.fromkeys(
        ("all_reduce_us", "sequence_us", "front_end_ms", "prompt_token_us", "expert_evenness"), 1.0
    ),
}
_FEWEST_FOR_A_RANGE = 5
_NARROWEST = {"tpot": 1.03, "ttft": 1.06}  # two identical real runs differ by about this much
_POOR_FIT_PCT = {"ttft": 25, "tpot": 10, "e2e": 10}


@dataclass(frozen=True)
class ErrorRow:
    """Median absolute errors of one latency, in percent."""

    metric: str
    observations: int
    built_in_pct: float
    fitted_pct: float
    held_out_pct: float | None  # None when there was nothing to hold out


@dataclass(frozen=True)
class Calibrated:
    calibration: Calibration
    errors: list[ErrorRow]
    warnings: list[str]


def median_pct(errors: Floats) -> float:
    """The median of |predicted ÷ measured − 1|, given their logs."""
    return float(100 * np.median(np.abs(np.expm1(errors))))


def range_of(errors: Floats) -> tuple[float, float]:
    """Factors on a prediction that hold 90% of these errors, both ways: a new case may err either way."""
    factor = float(np.exp(np.quantile(np.abs(errors), 0.9, method="weibull")))
    return round(1 / factor, 3), round(factor, 3)


def fit_cases(cases: Sequence[Case], prior: Coefficients | None = None) -> Calibrated:
    """Refit the built-in coefficients to `cases`. Each fold is also predicted from the others alone."""
    count = sum(len(case.observed) for case in cases)
    problem = Problem(
        cases, np.ones(count), prior or built_in().coefficients, _NOISE, _TTFT_NOISE, _spreads(cases)
    )
    fit = solve_from_several_starts(problem)
    metrics, folds = problem.column("metric"), problem.column("fold")
    before = np.concatenate([case.errors(problem.prior) for case in cases])
    held_out = np.zeros(count)
    if can_hold_out := len(set(folds)) > 1:
        for fold in set(folds):
            held_out[folds == fold] = fit.held_out_errors(fold)

    farthest = max((case.fleet for case in cases), key=distance_of)
    rows, ranges, warnings = [], usual_ranges(farthest).model_dump(), list[str]()
    for metric in (metric for metric in METRICS if metric in metrics):
        chosen = metrics == metric
        blind = median_pct(held_out[chosen]) if can_hold_out else None
        rows.append(
            ErrorRow(
                metric, int(chosen.sum()), median_pct(before[chosen]), median_pct(fit.errors[chosen]), blind
            )
        )
        if (blind or rows[-1].fitted_pct) > _POOR_FIT_PCT[metric]:
            warnings.append(diagnostics.POOR_FIT(metric=metric.upper()))
    for metric, narrowest in _NARROWEST.items():
        chosen = metrics == (metric if metric in metrics or metric == "ttft" else "e2e")
        if can_hold_out and chosen.sum() >= _FEWEST_FOR_A_RANGE:
            low, high = range_of(held_out[chosen])
            ranges[metric] = (min(low, round(1 / narrowest, 3)), max(high, narrowest))
        else:
            warnings.append(diagnostics.RANGE_NOT_FITTED(metric=metric.upper()))
    calibration = Calibration(
        coefficients=fit.coefficients,
        ranges=Ranges(**ranges),
        tested=tested_in(cases, fit.coefficients),
        cache_sizes=_cache_sizes(cases),
        held_out={row.metric: round(row.held_out_pct, 2) for row in rows if row.held_out_pct is not None},
        measured=all(case.source == "measured" for case in cases),
    )
    if not calibration.measured:
        warnings.append(diagnostics.FITTED_TO_SIMULATIONS())
    return Calibrated(calibration, rows, warnings)


def _spreads(cases: Sequence[Case]) -> dict[str, float]:
    """The spreads of the coefficients that some case depends on. Each one costs simulations."""
    replicas = [case.fleet.replica for case in cases]
    has_experts = any(each.model.experts for each in replicas)
    matters = {
        "expert_slowdown": has_experts,
        "expert_evenness": has_experts,
        "all_reduce_us": any(each.parallel.tensor > 1 for each in replicas),
        "scheduling_us": not all(each.scheduler.async_scheduling for each in replicas),
    }
    return {name: spread for name, spread in _SPREADS.items() if matters.get(name, True)}


def tested_in(cases: Sequence[Case], coefficients: Coefficients | None) -> tuple[Tested, ...]:
    """The conditions of `cases`, for each model and GPU. The largest batch takes `coefficients` to find."""
    groups: dict[tuple[str, str], list[Case]] = {}
    for case in cases:
        groups.setdefault(_model_and_gpu(case), []).append(case)
    return tuple(
        Tested(
            model=model,
            gpu=gpu,
            tensor_parallel=tuple(sorted({case.fleet.replica.parallel.tensor for case in group})),
            weight_bits=tuple(sorted({case.fleet.replica.weights.bits for case in group})),
            longest_prompt=max(int(case.traffic.prompt.max()) for case in group),
            largest_batch=max(_largest_batch(case, coefficients) if coefficients else 0 for case in group),
            shape=group[0].fleet.replica.model.shape,
            layer_kinds=group[0].fleet.replica.model.kinds,
            features=tuple(sorted({name for case in group for name in case.fleet.features})),
        )
        for (model, gpu), group in sorted(groups.items())
    )


def _largest_batch(case: Case, coefficients: Coefficients) -> int:
    return int(case.simulate(coefficients).fullest["running"].max())


def _model_and_gpu(case: Case) -> tuple[str, str]:
    assert case.fleet.replica.gpu, "every source of cases asks for a GPU"
    return case.fleet.replica.model.name, case.fleet.replica.gpu.name


def _cache_sizes(cases: Sequence[Case]) -> tuple[CacheSize, ...]:
    extras: dict[tuple[str, str, int], list[float]] = {}
    for case in cases:
        fleet = case.fleet
        # A size is kept by tensor-parallel size alone, so only a plain deployment may speak for it.
        if case.kv_tokens and fleet.replica.memory and not fleet.features:
            half_a_token = fleet.replica.kv_bytes_per_token / fleet.replica.parallel.tensor / 2
            real = fleet.with_cache(case.kv_tokens).replica.kv_bytes + half_a_token
            key = (*_model_and_gpu(case), fleet.replica.parallel.tensor)
            extras.setdefault(key, []).append(real - fleet.replica.memory.cache)
    return tuple(
        CacheSize(model=model, gpu=gpu, tensor_parallel=gpus, extra_bytes=round(float(np.median(values))))
        for (model, gpu, gpus), values in extras.items()
    )


@dataclass(frozen=True)
class CalibrateResult(Calibrated, Result):
    out: Path

    def as_json(self) -> dict[str, Any]:
        errors = [*map(asdict, self.errors)]
        return {
            "out": str(self.out),
            **self.calibration.model_dump(),
            "errors": errors,
            "warnings": self.warnings,
        }

    def document(self) -> Document:
        covered = ", ".join(f"{tested.model} on {tested.gpu}" for tested in self.calibration.tested)
        return Document(
            "",
            f"Wrote {self.out}, which applies to {covered}. Use it with --calibration {self.out}.",
            evidence=["The table has the median errors, in %."],
            table=Table(
                ("metric", "observations", "built in", "fitted", "held out"), [*map(astuple, self.errors)]
            ),
            warnings=self.warnings,
        )


@job(CalibrateRequest)
def calibrate(store: StoreOrPath, request: CalibrateRequest) -> CalibrateResult:
    """Fit the simulator's step time to your own measurements, and write the calibration."""
    sources, points, server, out = request.sources, request.points, request.server, request.out
    if not sources and not points:
        raise InputError("Name what to calibrate on: a run, an experiment, a log, or --points FILE.csv.")
    if server.calibration:
        raise InputError("A fit starts from the built-in step time. Drop --calibration.")
    described = server.model or server.serve or server.gpu or server.flags
    if not sources and (described or dict(request.selection) != dict(Selection())):
        raise InputError("Points take their model, GPU and flags from their own columns. Drop those options.")
    inputs = {Path(each).resolve() for each in (*sources, points) if each}
    if out.is_dir() or not out.parent.is_dir() or out.resolve() in inputs:
        raise InputError(f"Cannot write {out}. Name a file that is no input, in a folder that exists.")
    cases = [point.case for point in read_points(points, server.gpu_file)] if points else []
    for source in dict.fromkeys(sources):
        cases += cases_of(store := open_store(store), source, server, request.selection)
    log.info("Fitting to %d observations.", sum(len(case.observed) for case in cases))
    fitted = fit_cases(cases)
    fitted.calibration.write(out)
    if any(case.run_id for case in cases):
        save_predictions(open_store(store), cases, fitted.calibration)
    return CalibrateResult(**vars(fitted), out=out)
