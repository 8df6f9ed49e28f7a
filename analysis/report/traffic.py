"""Figures of a trace: when its requests came, how long they were, and how well the fit follows."""

import logging

import altair as alt
import numpy as np
import polars as pl

from tracefit.analysis.report.figure import BLUE, GREY, LOG, LOG_AXIS, Figure, colour, plot, tooltips
from tracefit.analysis.store import Store
from tracefit.analysis.store.catalog import literal
from tracefit.analysis.store.loading import load_period, not_at_hand
from tracefit.replay.workload.fit import fit
from tracefit.replay.workload.synth import synth

log = logging.getLogger(__name__)

_BINS = 240
_DRAWN = 20_000


def traffic_figures(store: Store, trace: str, version: int, run_id: str | None = None) -> list[Figure | None]:
    """With `run_id`, the requests of that run stand out."""
    if why := not_at_hand(store, trace, version):
        log.warning("The report leaves out the charts of the whole trace. %s", why)
        return []
    rows = f"trace_version_requests WHERE trace = {literal(trace)} AND version = {version}"
    return [_arrivals(store, rows, run_id), _lengths(store, rows), _fitted(store, rows, trace, version)]


def _arrivals(store: Store, rows: str, run_id: str | None) -> Figure | None:
    span_s = store.query(f"SELECT max(arrival_s) FROM {rows}").item()
    if not span_s:
        return None
    step_s = float(f"{max(span_s / _BINS, min(1, span_s / 10)):.1g}")
    unit, unit_s = (
        ("hours", 3600) if span_s > 4 * 3600 else ("minutes", 60) if span_s > 180 else ("seconds", 1)
    )
    ran = (
        f"request_id IN (SELECT request_id FROM requests WHERE run_id = {literal(run_id)})"
        if run_id
        else "false"
    )
    sql = f"""
SELECT floor(arrival_s / {step_s}) * {step_s} / {unit_s} AS {unit},
       count(*) / {step_s} AS requests_per_s, count(*) FILTER ({ran}) / {step_s} AS replayed_per_s
FROM {rows}
GROUP BY 1 ORDER BY 1"""
    data = store.query(sql)
    bars = plot(data.with_columns(end=pl.col(unit) + step_s / unit_s), height=160).encode(
        x=alt.X(f"{unit}:Q", title=f"{unit} from the first request", scale=alt.Scale(nice=False)),
        x2="end:Q",
        y2=alt.datum(0),
        tooltip=tooltips(data),
    )
    title = "requests a second"
    layers = [bars.mark_rect(color=GREY if run_id else BLUE).encode(y=alt.Y("requests_per_s:Q", title=title))]
    if run_id:
        layers.append(bars.mark_rect(color=BLUE).encode(y=alt.Y("replayed_per_s:Q", title=title)))
    caption = f"The log's request rate, in steps of {step_s:g} s." + (
        " Blue is what was run." if run_id else ""
    )
    return Figure("Arrivals", caption, alt.layer(*layers), [sql])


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


def _fitted(store: Store, rows: str, trace: str, version: int) -> Figure:
    shares = np.arange(1, 200) / 200
    quantiles = "[i / 200 FOR i IN range(1, 200)]"
    sql = f"""
SELECT unnest({quantiles}) AS share,
       unnest(quantile_cont(prompt_tokens, {quantiles})) AS prompt_tokens,
       unnest(quantile_cont(output_tokens, {quantiles})) AS output_tokens
FROM {rows}"""
    # Only lengths are drawn, so arrivals that no profile could repeat, such as a stray one, are no obstacle.
    lengths = load_period(store, trace, version, columns=("request_id", "prompt_tokens", "output_tokens"))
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
        .mark_line()
        .encode(
            x=alt.X(f"{side}:Q", title=side.replace("_", " "), scale=LOG, axis=LOG_AXIS),
            y=alt.Y("share:Q", title="requests up to this length", axis=alt.Axis(format="%")),
            color=colour("line", ["real", "fitted"]),
            strokeDash=alt.StrokeDash("line:N", scale=alt.Scale(domain=["real", "fitted"]), legend=None),
            order="share:Q",
            tooltip=tooltips(data),
        )
        for side in sides
    ]
    caption = f"The log's lengths, and those of {_DRAWN:,} requests drawn from a profile fitted to it."
    return Figure("Fitted against real", caption, alt.hconcat(*panels), [sql])
