"""The charts of an experiment: its positions, its effects, and its curves."""

from collections.abc import Sequence

import altair as alt
import numpy as np
import polars as pl

from tracefit.analysis.comparison.estimates import AT_CAPACITY, COST, RATES
from tracefit.analysis.comparison.wording import SHOWN_METRICS, metric_name
from tracefit.analysis.document.figure import (
    BLACK,
    BLUE,
    FITTED,
    GREY,
    LOG,
    LOG_AXIS,
    RED,
    Figure,
    colour,
    limit_line,
    plot,
    tooltips,
)
from tracefit.analysis.document.model import Row, cell_words, label_words
from tracefit.analysis.experiments.compare import Focus, Outcome
from tracefit.analysis.reports.run import latency_distributions, run_phases, time_axis, timeline
from tracefit.analysis.reports.traffic import traffic_figures
from tracefit.analysis.store import Store
from tracefit.replay.core.sql import literal


def experiment_figures(store: Store, outcome: Outcome) -> list[Figure | None]:
    if not (focus := Focus.of(store, outcome)):
        return []
    first, names, ours = focus.first, focus.configs, focus.condition
    lead = focus.deciding[0] if focus.deciding else None
    cell, where = _cell_condition(lead or first), f", for {cell_words(first['workload'], focus.load)}"
    alike = focus.runs.filter(workload=first["workload"]).drop_nulls("ttft_p95_ms")
    hardest = alike.sort("preemptions", "ttft_p95_ms", nulls_last=True, descending=True).row(0, named=True)
    return [
        *([_effects(store, lead, names), _positions(store, lead, names)] if lead else []),
        _capacity_search(store, ours, first, names),
        None if "shape_map" in outcome.tables else _sweep(store, ours, first),
        _shape_map(store, ours, first["source"]),
        run_phases(store, cell, names, first),
        latency_distributions(store, cell, names, first, where),
        timeline(store, hardest, time_axis(store, hardest)),
        *traffic_figures(store, first["trace"], first["trace_version"], first["run_id"]),
    ]


_LINEAR_PCT = 1000


def _cell_condition(row: Row) -> str:
    """An SQL condition for the runs behind a row of `comparisons`, or beside a row of `runs`."""
    load = "role = 'search'" if row["load"] == AT_CAPACITY else f"load = {literal(row['load'])}"
    return (
        f"experiment = {literal(row['experiment'])} AND execution = {row['execution']}\n"
        f"    AND workload = {literal(row['workload'])} AND {load} AND run_id IN (SELECT run_id FROM "
        "execution_runs)"
    )


def _positions(store: Store, row: Row, names: Sequence[str]) -> Figure | None:
    """The deciding metric at each position, with its drift. `row` is a deciding comparison."""
    metric = row["metric"]
    sql = f"""
SELECT position, config, avg({metric}) AS {metric}
FROM run_summary
WHERE {_cell_condition(row)}
GROUP BY ALL ORDER BY position"""
    data = store.query(sql).filter(pl.col("config").is_in(names), pl.col(metric) > 0)
    if data.height <= data["config"].n_unique():
        return None
    # The regression's slope: log(metric) on position, both measured from their config's mean.
    logs, centred = pl.col(metric).log(), pl.col("position") - pl.col("position").mean().over("config")
    slope = data.select((centred * logs).sum() / (centred**2).sum()).item()
    data = data.with_columns(drift_line=(logs.mean().over("config") + slope * centred).exp())
    unit = "$ per million output tokens" if metric == COST else "tokens a second" if metric in RATES else "ms"
    title = f"{metric_name(metric)}, {unit}"
    base = plot(data, height=200).encode(
        x=alt.X("position:O", title="position, in time order", axis=alt.Axis(labelAngle=0)),
        color=colour("config", names),
    )
    line = base.mark_line(strokeDash=[4, 3]).encode(y=alt.Y("drift_line:Q", title=title, scale=FITTED))
    points = base.mark_point(filled=True, size=90, opacity=1).encode(
        y=alt.Y(f"{metric}:Q", title=title), tooltip=tooltips(data)
    )
    caption = (
        f"Each point is one start of the server. The dashed lines are the drift, {np.expm1(slope):+.2%} a "
        "position, which the verdict removes."
    )
    return Figure("Positions in time order", caption, line + points, [sql], row["source"])


def _effects(store: Store, row: Row, names: Sequence[str]) -> Figure:
    metrics = list(dict.fromkeys((row["metric"], *(SHOWN_METRICS if len(names) <= 3 else ()))))
    sql = f"""
SELECT config, metric, change_pct, low_pct, high_pct, verdict, decision_eligible
FROM comparison_history
WHERE experiment = {literal(row["experiment"])} AND execution = {row["execution"]}
    AND method = 'drift_regression' AND workload = {literal(row["workload"])}
    AND load = {literal(row["load"])} AND metric IN ({", ".join(map(literal, metrics))})"""
    data = store.query(sql).filter(pl.col("config").is_in(names))
    data = data.sort(pl.col("metric").replace_strict(metrics, range(len(metrics))), maintain_order=True)
    name = pl.col("metric").replace({metric: metric_name(metric) for metric in metrics})
    labelled = data.with_columns(label=name if len(names) == 2 else pl.format("{}: {}", "config", name))
    # One huge interval would flatten the rest, so the axis is set by the changes.
    reach = max(10.0, 2 * data.select(pl.col("change_pct").abs().max()).item())
    labelled = labelled.with_columns(
        low=pl.col("low_pct").clip(-reach, reach), high=pl.col("high_pct").clip(-reach, reach)
    )
    verdicts = alt.Scale(domain=["better", "worse", "inconclusive"], range=[BLUE, RED, GREY])
    base = plot(labelled, width=600, height=28 * data.height).encode(
        y=alt.Y("label:N", title=None, sort=None),
        color=alt.Color("verdict:N", title=None, scale=verdicts)
        if data["low_pct"].count()
        else alt.value(BLUE),
        tooltip=tooltips(data),
    )
    title = "change from the baseline, %"
    scale = alt.Scale(type="symlog", constant=20) if reach > _LINEAR_PCT else alt.Undefined
    layers = [
        alt.Chart({"values": [{"zero": 0}]})
        .mark_rule(color=BLACK)
        .encode(x=alt.X("zero:Q", title=title, scale=scale)),
        base.mark_point(filled=True, size=80, opacity=1).encode(x=alt.X("change_pct:Q", title=title)),
    ]
    caption = f"Against {row['baseline']}. There is no interval, because nothing here measures noise."
    if data["low_pct"].count():
        layers.append(base.mark_rule(strokeWidth=2.5).encode(x=alt.X("low:Q", title=title), x2="high:Q"))
        caption = (
            f"Against {row['baseline']}, with drift removed and 95% intervals. One that crosses zero is "
            "inconclusive."
        )
        if max(data["high_pct"].abs().append(data["low_pct"].abs()).drop_nulls()) > reach:
            caption += " One that ends in an arrow goes on beyond the chart."
            for end, side in (("low", "left"), ("high", "right")):
                if not (data[f"{end}_pct"].abs() > reach).any():  # Vega warns of a layer with no rows
                    continue
                arrows = base.transform_filter(f"abs(datum.{end}_pct) > {reach}").mark_point(
                    shape=f"triangle-{side}", filled=True, size=90, opacity=1
                )
                layers.append(arrows.encode(x=alt.X(f"{end}:Q", title=title)))
    return Figure("Each effect", caption, alt.layer(*layers), [sql], row["source"])


def _sweep(store: Store, ours: str, run: Row) -> Figure | None:
    """Throughput against latency. `ours` selects the execution in SQL; `run` gives workload and SLO."""
    sql = f"""
SELECT curve, config, load, output_tok_s, tpot_p50_ms, ttft_p95_ms, usd_per_m_output,
       meets_slo, is_knee, is_best
FROM sweep WHERE {ours} AND workload = {literal(run["workload"])}"""
    data = store.query(sql).drop_nulls(["output_tok_s", "tpot_p50_ms"]).with_row_index("step")
    if data.height < 3:
        return None
    marks = {"is_knee": ("knee", "right", -10, -9), "is_best": ("best", "left", 11, 11)}
    panels = []
    for column, title, limit in (
        ("tpot_p50_ms", "median TPOT, ms", "slo_tpot_ms"),
        ("ttft_p95_ms", "p95 TTFT, ms", "slo_ttft_ms"),
    ):
        axes = {
            "x": alt.X("output_tok_s:Q", title="output tokens a second", scale=FITTED),
            "y": alt.Y(f"{column}:Q", title=title, scale=LOG, axis=LOG_AXIS),
        }
        points = plot(data, width=330).encode(
            **axes, color=colour("curve", data["curve"].unique(maintain_order=True).to_list())
        )
        layers = [
            points.mark_point(filled=True, size=50, opacity=1).encode(tooltip=tooltips(data.drop("step")))
        ]
        if data["load"].n_unique() > 1:  # configs at one load have no order to join them in
            layers.append(points.mark_line().encode(order="step:Q"))
        for flag, (label, align, dx, dy) in marks.items():
            if (marked := data.filter(flag)).height:
                at = plot(marked, width=330).encode(**axes)
                layers += [
                    at.mark_point(size=220, color=BLACK),
                    at.mark_text(text=label, align=align, dx=dx, dy=dy),
                ]
        panels.append(alt.layer(*layers, *limit_line("y", run[limit])))
    caption = (
        f"For {label_words(run['workload'])}. Past the knee, more throughput costs much more latency. "
        "The best point is the cheapest within the SLO."
    )
    return Figure("Throughput against latency", caption, alt.hconcat(*panels), [sql], run["source"])


def _shape_map(store: Store, ours: str, source: str) -> Figure | None:
    sql = f"""
SELECT config, load, shape, shape_prompt_tokens, shape_output_tokens, traffic_share, usd_per_m_output,
       output_tok_s, input_tok_s, ttft_p50_ms, ttft_p99_ms, tpot_p50_ms, tpot_p99_ms,
       peak_kv_usage, preemptions, meets_slo
FROM shape_map WHERE {ours}"""
    data = store.query(sql).drop_nulls("output_tok_s")
    if data.is_empty():
        return None
    priced = not data["usd_per_m_output"].null_count()
    metric, title = (
        (COST, "$ per million output tokens") if priced else ("output_tok_s", "output tokens a second")
    )

    def text(row: Row) -> str:
        share = "" if row["traffic_share"] is None else f"{row['traffic_share']:.0%} of traffic"
        value = f"${row[metric]:,.2f}" if priced else f"{row[metric]:,.0f} tok/s"
        return "\n".join(filter(None, (value, share, "misses SLO" if row["meets_slo"] is False else "")))

    panel = pl.col("load") if data["config"].n_unique() == 1 else pl.format("{}, {}", "config", "load")
    cells = data.with_columns(panel=panel, text=pl.Series(map(text, data.iter_rows(named=True))))
    width, height = 96 * data["shape_prompt_tokens"].n_unique(), 52 * data["shape_output_tokens"].n_unique()
    base = plot(cells, width, height).encode(
        x=alt.X("shape_prompt_tokens:O", title="prompt tokens", axis=alt.Axis(labelAngle=0)),
        y=alt.Y("shape_output_tokens:O", title="output tokens", sort="descending"),
        tooltip=tooltips(data),
    )
    shade = alt.Color(
        f"{metric}:Q",
        title=title,
        scale=alt.Scale(type="log", range=["#eef5fb", "#6fb1dc"], interpolate="rgb"),
    )
    layers = base.mark_rect(stroke="white").encode(color=shade) + base.mark_text(
        lineBreak="\n", dy=-12, fontSize=11
    ).encode(text="text:N")
    order = cells["panel"].unique(maintain_order=True).to_list()
    chart = layers.facet(alt.Facet("panel:N", title=None, sort=order), columns=max(1, 820 // width))
    caption = (
        "Each shape was run by itself. Its share is that of the trace's requests which lie nearest to it."
    )
    return Figure("The shape map", caption, chart, [sql], source)


def _capacity_search(store: Store, ours: str, run: Row, names: Sequence[str]) -> Figure | None:
    sql = f"""
SELECT s.config, s.position, r.speed, s.slo_attainment, s.overloaded, s.cost_basis = 'capacity' AS at_capacity
FROM (SELECT * FROM run_summary WHERE {ours}
      AND role = 'search' AND workload = {literal(run["workload"])}) AS s
JOIN runs AS r USING (run_id)"""
    data = store.query(sql).filter(pl.col("config").is_in(names)).drop_nulls("slo_attainment")
    if data.is_empty():
        return None
    axes = {
        "x": alt.X("speed:Q", title="speed-up of the recorded timing", scale=LOG, axis=LOG_AXIS),
        "y": alt.Y(
            "slo_attainment:Q", title="requests within the SLO", axis=alt.Axis(format="%"), scale=FITTED
        ),
    }
    probes = (
        plot(data)
        .mark_line(point=True)
        .encode(**axes, color=colour("config", names), detail="position:N", tooltip=tooltips(data))
    )
    chosen = plot(data.filter("at_capacity")).mark_point(size=220, color=BLACK).encode(**axes)
    caption = "Each point is a probe. The ringed one is the fastest that kept the SLO with no growing queue."
    chart = alt.layer(probes, chosen, *limit_line("y", run["slo_target"], "target"))
    return Figure("The search for capacity", caption, chart, [sql], run["source"])
