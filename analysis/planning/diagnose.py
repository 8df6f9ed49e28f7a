"""What a reader must know before spending money on a plan."""

from collections.abc import Iterator, Sequence

from tracefit.analysis.metrics.attainment import under_slo
from tracefit.analysis.metrics.slo import Slo
from tracefit.analysis.metrics.summary import DRAIN_SHARE
from tracefit.analysis.planning.question import Question
from tracefit.analysis.planning.space import Space
from tracefit.analysis.planning.wording import Row, setup_of
from tracefit.analysis.whatif.demand import Demand, span_s
from tracefit.replay.deployment.gpus import EXAMPLE_PRICE
from tracefit.replay.runs import diagnostics
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.simulator.prediction import ranges_of

_FEWEST_REQUESTS = 200
_OF_EVERY_CANDIDATE = (diagnostics.QUANTIZATION_ASSUMED.code, diagnostics.KERNEL_TUNING.code)


def diagnose(
    plan: Row, rows: Sequence[Row], question: Question, space: Space, demand: Demand, slo: Slo
) -> Iterator[str]:
    yield from under_slo(demand.whole, slo).warnings
    best, gpus = (
        rows[0],
        [*space.gpus, *([space.current.replica.gpu] if space.current and space.current.replica.gpu else [])],
    )
    if examples := [*dict.fromkeys(gpu.name for gpu in gpus if gpu.price_source == EXAMPLE_PRICE)]:
        which = "every GPU" if len(examples) == len({gpu.name for gpu in gpus}) else ", ".join(examples)
        yield diagnostics.EXAMPLE_PRICES(gpus=which, source=EXAMPLE_PRICE)
    if best["outside_tested"]:
        yield diagnostics.PLAN_OUTSIDE_TESTED(
            conditions=", ".join(best["outside_tested"]), setup=setup_of(best)
        )
    if best["price_source"].endswith("out of stock"):
        yield diagnostics.OUT_OF_STOCK(gpu=best["gpu"])
    if not best["calibrated"] and any(row["calibrated"] for row in rows):
        yield diagnostics.LEADER_NOT_CALIBRATED(gpu=best["gpu"])
    if any(row["quality_untested"] for row in rows):
        yield diagnostics.QUALITY_UNTESTED()
    yield from (each for each in space.fleet(space.gpus[0]).warnings if each.code in _OF_EVERY_CANDIDATE)
    for path, calibration in zip(question.calibration, space.calibrations, strict=True):
        if not any(calibration.covers(space.model, gpu.name) for gpu in gpus):
            yield diagnostics.CALIBRATION_UNUSED(path=str(path))
        elif not calibration.measured:
            yield diagnostics.CALIBRATION_NOT_MEASURED(calibration=str(path))
    if question.selection.fraction is not None:
        yield diagnostics.SIZED_FOR_A_FRACTION(fraction=question.selection.fraction)
    if plan["requests"] < _FEWEST_REQUESTS:
        yield diagnostics.FEW_REQUESTS(requests=plan["requests"])
    drain_s = (best["tpot_p95_ms"] or 0) / 1000 * (demand.peak.measured["output_tokens"].quantile(0.95) or 0)
    window_s = span_s(demand.peak) / demand.speed
    if not demand.peak.requests["lead_in"].any() and drain_s > DRAIN_SHARE * window_s:
        yield diagnostics.SHORT_PEAK(drain_s=drain_s, window_s=window_s)
    if space.current:
        yield from _of_today(plan["current_errors"], space.current)


def _of_today(errors: Sequence[Row], current: Fleet) -> Iterator[str]:
    if not errors:
        yield diagnostics.NO_LOGGED_LATENCIES()
    ranges = ranges_of(current)
    for row in (row for row in errors if "p50" in row["metric"]):
        low, high = ranges.ttft if row["metric"].startswith("ttft") else ranges.tpot
        if not min(low, 0.95) <= row["logged"] / row["predicted"] <= max(high, 1.05):
            yield diagnostics.OFF_ON_TODAY(error_pct=row["error_pct"], metric=row["metric"])
            return
