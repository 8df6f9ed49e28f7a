"""Every figure of docs/accuracy.md that rests on ../shared/gpu.

python -m benchmarks.accuracy [--write]

`--write` also replaces the built-in coefficients and docs/accuracy.svg.
"""

import logging
import math
import sys
from collections.abc import Iterator

import polars as pl

from benchmarks.cache_sizes import cache_errors
from benchmarks.fit_step_time import MEDIAN, ROOT, Study, c, coverage, errors_of, headline
from benchmarks.measuring import within
from benchmarks.public_points import GPU, all_points, set_of, source_of
from tracefit.analysis.calibration.points import PointCase
from tracefit.analysis.metrics.definitions import latencies_ms, with_ttft_scaled
from tracefit.flows.cli.output import print_table
from tracefit.replay.simulator.calibration import built_in
from tracefit.replay.simulator.prediction import ranges_of

HELD_OUT = c("fold").is_in(["GPU", "model"])
OPEN_LOOP_TARGETS_PCT = {"ttft": 10, "ttft_p99": 15, "tpot": 6, "tpot, experts": 8}
FAR_OFF = 0.4
SIDE, MARGIN = 300, 46  # of each panel of the picture
COLOURS = {"closed loop": "#8a8f98", "open loop": "#0072B2"}
PANELS = {"tpot": "TPOT", "ttft": "Mean TTFT", "ttft_p99": "p99 TTFT"}


def open_loop(scores: pl.DataFrame) -> pl.DataFrame:
    """The median errors of the open-loop runs, overloaded ones included."""
    rows = scores.filter("open_loop", HELD_OUT, c("metric") != "e2e")
    experts = rows.filter("experts", metric="tpot").with_columns(metric=pl.lit("tpot, experts"))
    return (
        pl.concat([rows, experts])
        .group_by("metric", "fold")
        .agg(runs=pl.len(), median_pct=MEDIAN)
        .sort("metric", "fold")
    )


def at_the_ends(points: list[PointCase]) -> pl.DataFrame:
    """Each mean or median beside what a user is told: the simulations at both ends of its built-in range."""
    rows = []
    for point in points:
        case, ends = point.case, []
        for end in ("fast", "slow"):
            step_factor, ttft_factor = ranges_of(case.fleet).factors(end)
            simulation = case.simulate(built_in().coefficients, step_factor)
            ends.append(with_ttft_scaled(latencies_ms(simulation), ttft_factor))
        for each in (each for each in case.observed if each.percentile != 99):
            fast, slow = (each.of(latencies[each.metric]) / each.measured_ms for latencies in ends)
            rows.append((source_of(point), set_of(point), each.fold, each.metric, fast, slow))
    frame = pl.DataFrame(rows, ("source", "set", "run", "metric", "fast", "slow"), orient="row")
    return frame.with_columns(held=(c("fast") <= 1) & (c("slow") >= 1))


def far_off(study: Study) -> pl.DataFrame:
    """The sets whose median is far off under the whole fit, and whether their range holds that median."""
    medians = (
        study.fitted.filter(c("metric") != "ttft_p99").group_by("set", "metric").agg(c("error").median())
    )
    medians = medians.filter(c("error").abs() > FAR_OFF)
    ends = at_the_ends([point for point in study.points if set_of(point) in medians["set"]])
    held = ends.group_by("set", "metric").agg(held=(c("fast").median() <= 1) & (c("slow").median() >= 1))
    return medians.join(held, ["set", "metric"]).with_columns(c("error") * 100).sort("set", "metric")


def real_layouts(study: Study) -> pl.DataFrame:
    """How many figures of the routers, the offload and the pools lie within their ranges."""
    sources = ("llmd_router", "llmd_offload", "llmd_pd")
    ends = at_the_ends([point for point in study.points if source_of(point) in sources])
    return ends.group_by("source").agg(figures=pl.len(), held=c("held").sum()).sort("source")


def picture(scores: pl.DataFrame) -> Iterator[str]:
    """Predicted against measured, with the model left out, as the lines of an SVG file."""
    step = SIDE + MARGIN + 14
    size = f'width="{len(PANELS) * step + 24}" height="{SIDE + 100}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    yield f'<rect {size} fill="white"/>'
    for number, (metric, title) in enumerate(PANELS.items()):
        rows = scores.filter(fold="model", metric=metric).sort("open_loop", "set", "run")
        points = [
            (each["measured_ms"], each["measured_ms"] * (1 + each["error"]), each["open_loop"])
            for each in rows.to_dicts()
        ]
        logs = [math.log10(value) for point in points for value in point[:2]]
        low, high = math.floor(min(logs)), math.ceil(max(logs))
        scale = SIDE / (high - low)
        yield f'<g transform="translate({MARGIN + 14 + number * step} {SIDE + 30})">'
        yield f'<text y="{-SIDE - 10}" font-weight="bold">{title}: predicted against measured</text>'
        for power in range(low, high + 1):
            at, label = (
                (power - low) * scale,
                f"{10**power:g} ms" if power < 3 else f"{10 ** (power - 3):g} s",
            )
            yield f'<path d="M{at:.0f} 0v-{SIDE}M0 -{at:.0f}h{SIDE}" stroke="#e3e5e8"/>'
            yield f'<text x="{at:.0f}" y="16" text-anchor="middle">{label}</text>'
            yield f'<text x="-5" y="{4 - at:.0f}" text-anchor="end">{label}</text>'
        yield f'<path d="M0 0l{SIDE} -{SIDE}" stroke="#222"/>'
        for measured, predicted, is_open in points:
            x, y = ((math.log10(value) - low) * scale for value in (measured, predicted))
            colour = COLOURS["open loop" if is_open else "closed loop"]
            yield f'<circle cx="{x:.0f}" cy="-{y:.0f}" r="2.5" fill="{colour}" opacity=".6"/>'
        yield f'<text x="{SIDE // 2}" y="34" text-anchor="middle">measured</text></g>'
    for number, (name, colour) in enumerate(COLOURS.items()):
        yield f'<text x="{MARGIN + 14 + 100 * number}" y="{SIDE + 88}" fill="{colour}">● {name}</text>'
    yield "</svg>"


def _show(title: str, table: pl.DataFrame) -> None:
    print(f"\n{title}")
    print_table(table.columns, table.with_columns(pl.selectors.float().round(1)).rows())


def _medians(scores: pl.DataFrame, by: str) -> pl.DataFrame:
    columns = {
        f"{metric}, {fold} out": c("error").filter(metric=metric, fold=fold).abs().median() * 100
        for metric in ("tpot", "ttft")
        for fold in ("GPU", "model")
    }
    return scores.group_by(by).agg(points=c("run").n_unique(), **columns).sort(by)


def main() -> int:
    logging.disable(logging.WARNING)
    points = all_points()
    study = Study([point for point in points if not point.row.get("doubt")])
    calibration = study.calibration()
    print(calibration.coefficients, calibration.ranges, *calibration.farther_ranges, sep="\n")
    print(*calibration.known_misses, sep="\n")
    if "--write" in sys.argv[1:]:
        calibration.write(ROOT / "replay" / "simulator" / "coefficients.json")
        built_in.cache_clear()
        (ROOT / "docs" / "accuracy.svg").write_text("\n".join(picture(study.scores)) + "\n", encoding="utf-8")
    doubted = [row for p in points if p.row.get("doubt") for row in errors_of(p, study.fit.coefficients)]
    _show("In doubt, median error %", pl.DataFrame(doubted).group_by("set", "metric").agg(MEDIAN).sort("set"))
    _show("Median error % by set", _medians(study.scores, "set"))
    _show("Median error % by source", _medians(study.scores, "source"))
    _show("Closed loop", headline(study.scores))
    _show("Held-out points within their range", coverage(study.scores))
    _show("Sets that are far off, error %", far_off(study))
    _show("Real layouts", real_layouts(study))
    _show(
        "Logged cache sizes, error %",
        pl.DataFrame(cache_errors(GPU), ("GPU", "model", "error"), orient="row").with_columns(
            c("error") * 100
        ),
    )
    met = [
        within(
            f"open loop, {fold} left out, median {metric} error %",
            median,
            OPEN_LOOP_TARGETS_PCT[metric],
            f"{runs} runs",
        )
        for metric, fold, runs, median in open_loop(study.scores).rows()
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
