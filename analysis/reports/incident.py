"""Figures of an explanation."""

from functools import partial

import altair as alt
import duckdb
import polars as pl

from tracefit.analysis.document.figure import (
    BLUE,
    RED,
    Figure,
    TimeAxis,
    limit_line,
    tooltips,
)
from tracefit.analysis.explanation.incidents import Explanation, moment_text
from tracefit.analysis.metrics.slo import LIMITS
from tracefit.analysis.reports.run import phases_figure
from tracefit.analysis.reports.traffic import Stretch, load_figure, load_sql

_CONTEXT_S = 300  # at least, on either side of the incidents


def incident_figures(explanation: Explanation) -> list[Figure | None]:
    subject, incidents = explanation.subject, explanation.incidents
    start_s, end_s = subject.outcomes["arrival_s"][0], subject.outcomes["arrival_s"][-1]
    if incidents:
        context_s = max(_CONTEXT_S, 2 * (incidents[-1].end_s - incidents[0].start_s))
        start_s = max(start_s, incidents[0].start_s - context_s)
        end_s = min(end_s, incidents[-1].end_s + context_s)
    periods = [(each.start_s, each.end_s) for each in incidents]
    stretch = Stretch(TimeAxis(subject.began_at, subject.speed), start_s, end_s, periods)
    with duckdb.connect() as connection:
        load = connection.register("outcomes", subject.outcomes).sql(load_sql("outcomes", stretch)).pl()
    shares = pl.DataFrame(
        [(moment_text(subject, each.start_s), *phase) for each in incidents for phase in each.phases.items()],
        schema={"requests": str, "phase": str, "share": float},
        orient="row",
    )
    note = " A band is an incident." if incidents else ""
    return [
        _misses(explanation, stretch, note),
        load_figure(load, stretch, note),
        phases_figure(
            shares.filter(pl.col("share") > 0),
            "share",
            "The time of the requests that missed the SLO, by cause, in each incident.",
            "simulated" if subject.source == "logged" else subject.source,
        ),
    ]


def _misses(explanation: Explanation, stretch: Stretch, note: str) -> Figure:
    subject, step_s = explanation.subject, stretch.step_s
    shown = subject.outcomes.filter(pl.col("arrival_s").is_between(stretch.start_s, stretch.end_s))
    t_s = (pl.col("arrival_s") - stretch.start_s) // step_s * step_s + stretch.start_s
    limited = dict.fromkeys(name for each in subject.slo.resolved for name in each.limits)
    limits = [name for name in limited if shown[name].count()]
    steps = shown.group_by(t_s=t_s).agg(
        *(pl.col(name).quantile(0.95, "linear").alias(f"p95_{name}") for name in limits),
        requests=pl.len(),
        missed=pl.sum("missed"),
        missed_share=pl.mean("missed"),
    )
    data = stretch.binned(steps.sort("t_s"))
    hover, axis = tooltips(data.drop("start", "end")), partial(alt.Axis, tickCount=3, minExtent=40)
    y = alt.Y("missed_share:Q", title="missed the SLO", axis=axis(format="%"))
    panels = [stretch.bars(data, 95, not limits, y=y, y2=alt.datum(0), color=alt.value(RED), tooltip=hover)]
    for name in limits:
        y = alt.Y(f"p95_{name}:Q", title=f"p95 {LIMITS[name]}, ms", axis=axis())
        bars = stretch.bars(
            data, 95, name == limits[-1], y=y, y2=alt.datum(0), color=alt.value(BLUE), tooltip=hover
        )
        panels.append(alt.layer(bars, *limit_line("y", getattr(subject.slo, name))))
    caption = f"Requests by their arrival, in steps of {step_s * subject.speed:,g} s.{note}"
    source = None if subject.source == "logged" else subject.source
    return Figure(
        "When the SLO was missed", caption, alt.vconcat(*panels, spacing=8), source=source, leads=True
    )
