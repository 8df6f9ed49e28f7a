"""Figures of a trace: its load, its reuse, its lengths, and how well the fit follows."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

import altair as alt
import numpy as np
import polars as pl

from tracefit.analysis.document.figure import (
    HOVER,
    LOG,
    LOG_AXIS,
    PALETTE,
    RED,
    Figure,
    TimeAxis,
    colour,
    plot,
    tooltips,
)
from tracefit.analysis.document.model import counted
from tracefit.analysis.store import Store
from tracefit.analysis.store.loading import load_period, load_workload, why_incomplete
from tracefit.analysis.traffic.facts import trace_rows
from tracefit.replay.core.sql import literal
from tracefit.replay.workload.curve import cache_curve
from tracefit.replay.workload.diagnostics import CURVE_RESTS_ON
from tracefit.replay.workload.fit import fit
from tracefit.replay.workload.options import Selection
from tracefit.replay.workload.synth import synth

log = logging.getLogger(__name__)

_CURVE_REQUESTS = 100_000
_DRAWN = 20_000


def traffic_figures(
    store: Store,
    trace: str,
    version: int | None,
    run_id: str | None = None,
    *,
    with_cache: bool = False,
    since: datetime | None = None,
    until: datetime | None = None,
) -> list[Figure | None]:
    """Charts of the requests between `since` and `until`. With `run_id`, that run's period stands out."""
    if not version:
        return []
    if why := why_incomplete(store, trace, version):
        log.warning("The report leaves out the charts of the whole trace. %s", why)
        return []
    rows = trace_rows(trace, version, since, until)
    period = Selection(since=since.isoformat() if since else None, until=until.isoformat() if until else None)
    return [
        _load(store, rows, run_id),
        _cache(store, trace, version, period) if with_cache else None,
        _lengths(store, rows),
        _fitted(store, rows, trace, version, period),
    ]


def _load(store: Store, rows: str, run_id: str | None) -> Figure | None:
    began_at, first_s, last_s, (low_s, high_s) = store.query(
        "SELECT min(arrived_at), min(arrival_s), max(arrival_s), "
        f"coalesce(quantile_disc(arrival_s, [0.02, 0.98]), [0, 0]) FROM {rows}"
    ).row(0)
    if last_s == first_s:
        return None
    began_at = began_at and began_at - timedelta(seconds=first_s)  # the clock counts from the trace's start
    start_s, end_s, note, marked = first_s, last_s, "", []
    if 0 < 4 * (reach_s := high_s - low_s) < last_s - first_s:  # a few strays would leave the rest no room
        near = f"arrival_s BETWEEN {low_s - reach_s} AND {high_s + reach_s}"
        start_s, end_s, strays = store.query(
            f"SELECT min(arrival_s) FILTER ({near}), max(arrival_s) FILTER ({near}), "
            f"count(*) FILTER (NOT {near}) FROM {rows}"
        ).row(0)
        note = f" It leaves out {counted(strays, 'request')} far from the rest."
    if run_id:
        ran = f"request_id IN (SELECT request_id FROM requests WHERE run_id = {literal(run_id)})"
        marked = (
            store.query(f"SELECT min(arrival_s), max(arrival_s) FROM {rows} AND {ran}").drop_nulls().rows()
        )
        note += " The band is the period that was run."
    stretch = Stretch(TimeAxis(began_at), start_s, end_s, marked)
    sql = load_sql(rows, stretch)
    return replace(load_figure(store.query(sql), stretch, note), sql=[sql])


def _cache(store: Store, trace: str, version: int, period: Selection) -> Figure | None:
    workload = load_workload(store, trace, version, period.model_copy(update={"limit": _CURVE_REQUESTS}))
    if workload.reuse_basis is None or not (curve := cache_curve(workload)).ceiling:
        return None
    sizes = curve.sizes()
    tenants = [*curve.tenants.items()][: len(PALETTE) - 1] if len(curve.tenants) > 1 else []
    curves = {"all requests": curve} | {f"tenant {name}": each for name, each in tenants}
    data = pl.concat(
        pl.DataFrame({"requests": name, "cache_tokens": sizes, "hit_rate": each.hit_rates(sizes)})
        for name, each in curves.items()
    )
    chart = (
        plot(data, height=200)
        .mark_line(point=HOVER)
        .encode(
            x=alt.X("cache_tokens:Q", title="prefix cache, tokens", scale=LOG, axis=LOG_AXIS),
            y=alt.Y("hit_rate:Q", title="prompt tokens that hit", axis=alt.Axis(format="%")),
            color=colour("requests", [*curves]),
            tooltip=tooltips(data),
        )
    )
    first = f", for the first {curve.requests:,} requests" if curve.requests == _CURVE_REQUESTS else ""
    basis = rule().removesuffix(rule.remedy) if (rule := CURVE_RESTS_ON.get(curve.basis)) else ""
    caption = (
        f"The hit rate of one cache of each size{first}. It reaches {curve.ceiling:.0%} at "
        f"{curve.enough_tokens:,} tokens. {basis}"
    )
    return Figure("What a prefix cache is worth", caption, chart)


def _lengths(store: Store, rows: str) -> Figure:
    sql = f"""
SELECT 2 ** (floor(log2(prompt_tokens) * 2) / 2) AS prompt_tokens_from,
       2 ** (floor(log2(output_tokens) * 2) / 2) AS output_tokens_from, count(*) AS requests
FROM {rows}
GROUP BY ALL"""
    data = store.query(sql)
    edges = data.with_columns(
        right=pl.col("prompt_tokens_from") * 2**0.5, top=pl.col("output_tokens_from") * 2**0.5
    )
    chart = (
        plot(edges, height=260)
        .mark_rect()
        .encode(
            x=alt.X("prompt_tokens_from:Q", title="prompt tokens", scale=LOG, axis=LOG_AXIS),
            x2="right:Q",
            y=alt.Y("output_tokens_from:Q", title="output tokens", scale=LOG, axis=LOG_AXIS),
            y2="top:Q",
            color=alt.Color("requests:Q", scale=alt.Scale(scheme="blues", type="sqrt")),
            tooltip=tooltips(data),
        )
    )
    return Figure(
        "Prompt and output lengths",
        "Each square counts the log's requests of about that shape.",
        chart,
        [sql],
    )


def _fitted(store: Store, rows: str, trace: str, version: int, period: Selection) -> Figure:
    shares = np.arange(1, 200) / 200
    quantiles = "[i / 200 FOR i IN range(1, 200)]"
    sql = f"""
SELECT unnest({quantiles}) AS share,
       unnest(quantile_cont(prompt_tokens, {quantiles})) AS prompt_tokens,
       unnest(quantile_cont(output_tokens, {quantiles})) AS output_tokens
FROM {rows}"""
    # Only lengths are drawn, so arrivals that no profile could repeat, such as a stray one, are no obstacle.
    lengths = load_period(
        store,
        trace,
        version,
        period.since,
        period.until,
        columns=("request_id", "prompt_tokens", "output_tokens"),
    )
    drawn = synth(fit(lengths), requests=_DRAWN).requests
    sides = ("prompt_tokens", "output_tokens")
    fitted = pl.DataFrame(
        {"share": shares} | {side: np.quantile(drawn[side].to_numpy(), shares) for side in sides}
    )
    data = pl.concat(
        [store.query(sql).with_columns(line=pl.lit("real")), fitted.with_columns(line=pl.lit("fitted"))]
    )
    panels = [
        plot(data, width=335, height=200)
        .mark_line(point=HOVER)
        .encode(
            x=alt.X(f"{side}:Q", title=side.replace("_", " "), scale=LOG, axis=LOG_AXIS),
            y=alt.Y("share:Q", title="requests up to this length", axis=alt.Axis(format="%")),
            color=colour("line", ["real", "fitted"]),
            strokeDash=alt.StrokeDash("line:N", scale=alt.Scale(domain=["real", "fitted"]), title=None),
            order="share:Q",
            tooltip=tooltips(data),
        )
        for side in sides
    ]
    caption = f"The log's lengths, and those of {_DRAWN:,} requests drawn from a profile fitted to it."
    return Figure("Fitted against real", caption, alt.hconcat(*panels), [sql])


_BINS = 120
_STEPS_S = (1, 2, 3, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600, 43_200, 86_400)
_PANELS = {"prompt_tok_s": "prompt tokens/s", "output_tok_s": "output tokens/s", "requests_s": "requests/s"}


@dataclass(frozen=True)
class Stretch:
    """The time that a chart covers, and periods to mark in it."""

    clock: TimeAxis
    start_s: float
    end_s: float
    marked: Sequence[tuple[float, float]] = ()

    @property
    def step_s(self) -> float:
        least_s = (self.end_s - self.start_s) / _BINS
        steps = (step for step in _STEPS_S if step >= least_s > 0.2)
        return next(steps, float(f"{max(least_s, 0.001):.1g}"))

    def binned(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Rows by `t_s`, the start of their step, with what `bars` draws."""
        t_s = pl.col("t_s")
        return rows.select(
            self.clock.text(t_s).alias("time"),
            pl.exclude("t_s"),
            start=self.clock.at(t_s),
            end=self.clock.at(t_s + self.step_s),
        )

    def bars(self, rows: pl.DataFrame, height: int, labelled: bool, **encoded: Any) -> Any:
        x = self.clock.x("start", self.start_s, self.end_s + self.step_s, labelled=labelled)
        bars = plot(rows, height=height).mark_rect(clip=True).encode(x=x, x2="end:Q", **encoded)
        if not self.marked:
            return bars
        bands = pl.DataFrame(self.marked, schema={"start": float, "end": float}, orient="row")
        bands = bands.select(self.clock.at(pl.col(name)).alias(name) for name in bands.columns)
        band = plot(bands, height=height).mark_rect(
            fill=RED, fillOpacity=0.07, stroke=RED, strokeDash=[3, 3], strokeWidth=1, clip=True
        )
        return band.encode(x=x, x2="end:Q") + bars


def load_sql(rows: str, stretch: Stretch) -> str:
    """A query for load by tenant and step. `rows` follows FROM, with `arrival_s`, `tenant` and lengths."""
    step_s, start_s = stretch.step_s, stretch.start_s
    return f"""
WITH shown AS (
    FROM (FROM {rows}) WHERE arrival_s BETWEEN {start_s} AND {stretch.end_s}
), largest AS (
    SELECT tenant FROM shown WHERE tenant IS NOT NULL
    GROUP BY 1 ORDER BY sum(prompt_tokens::BIGINT + output_tokens) DESC, 1 LIMIT {len(PALETTE) - 2}
)
SELECT {start_s} + floor((arrival_s - {start_s}) / {step_s}) * {step_s} AS t_s,
       CASE WHEN tenant IN (FROM largest) THEN tenant WHEN tenant IS NULL THEN '(none)' ELSE '(others)' END
           AS tenant,
       sum(prompt_tokens) / {step_s} AS prompt_tok_s, sum(output_tokens) / {step_s} AS output_tok_s,
       count(*) / {step_s} AS requests_s
FROM shown GROUP BY 1, 2 ORDER BY 1, 2"""


def load_figure(data: pl.DataFrame, stretch: Stretch, note: str) -> Figure:
    """The chart of what `load_sql` returns."""
    tenants, data = data["tenant"].unique().sort().to_list(), stretch.binned(data)
    panels: list[alt.LayerChart] = []
    for column, title in _PANELS.items():
        top = pl.col(column).cum_sum().over("start")
        stacked = data.select("time", "tenant", column, "start", "end", top=top, bottom=top - pl.col(column))
        panels.append(
            stretch.bars(
                stacked,
                95,
                labelled=len(panels) == len(_PANELS) - 1,
                y=alt.Y("top:Q", title=title, axis=alt.Axis(format="~s", tickCount=3, minExtent=32)),
                y2="bottom:Q",
                color=colour("tenant", tenants) if tenants != ["(none)"] else alt.value(PALETTE[0]),
                tooltip=tooltips(stacked.select("time", "tenant", column)),
            )
        )
    caption = f"What arrived, in steps of {stretch.step_s * stretch.clock.speed:,g} s.{note}"
    return Figure("Load by tenant", caption, alt.vconcat(*panels, spacing=8))
