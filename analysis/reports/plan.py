"""Figures of a plan."""

import re

import altair as alt
import polars as pl

from tracefit.analysis.comparison.wording import metric_name
from tracefit.analysis.document.figure import (
    BLUE,
    FITTED,
    GREY,
    ORANGE,
    PALETTE,
    WIDTH,
    Figure,
    TimeAxis,
    colour,
    limit_line,
    plot,
    tooltips,
)
from tracefit.analysis.planning.document import MOST_SETUPS
from tracefit.analysis.planning.record import Choice, Plan, Scaling, best_of_each_setup
from tracefit.analysis.reports.traffic import traffic_figures
from tracefit.analysis.store import Store
from tracefit.analysis.traffic.facts import trace_rows
from tracefit.replay.core.sql import literal


def plan_figures(store: Store, plan: Plan) -> list[Figure | None]:
    leaders = best_of_each_setup(plan.candidates)[:MOST_SETUPS]
    ours = f"FROM plan_candidates WHERE plan_id = {literal(plan.plan_id)} AND rank IS NOT NULL"
    return [
        _costs(plan, leaders, ours) if leaders else None,
        _cost_against_latency(plan, leaders, ours) if leaders else None,
        _against_measured(store, plan),
        _hours(store, plan, plan.scaling) if plan.scaling else None,
        *traffic_figures(
            store,
            plan.trace,
            plan.trace_version,
            with_cache=True,
            since=plan.period_since,
            until=plan.period_until,
        ),
    ]


def _today_usd(plan: Plan) -> float | None:
    return plan.current.current_usd_per_month if plan.current else None


def _costs(plan: Plan, leaders: list[Choice], ours: str) -> Figure:
    columns = (
        "replicas",
        "replicas_expected",
        "usd_per_month",
        "usd_per_month_expected",
        "usd_per_month_fast",
    )
    rows = pl.DataFrame(
        [{"setup": row.setup} | {name: getattr(row, name) for name in columns} for row in leaders]
    )
    base = plot(rows, WIDTH - 100, 26 * rows.height + 10).encode(
        y=alt.Y("setup:N", sort=rows["setup"].to_list(), title=None), tooltip=tooltips(rows)
    )
    layers = [
        base.mark_rule(color=BLUE, strokeWidth=2).encode(
            x=alt.X("usd_per_month_fast:Q", title="$ a month"), x2="usd_per_month:Q"
        ),
        base.mark_tick(color=BLUE, thickness=2, size=10).encode(x="usd_per_month_expected:Q"),
        base.mark_circle(color=BLUE, size=90, opacity=1).encode(x="usd_per_month:Q"),
    ]
    caption = (
        "The dot is the fleet that meets the SLO at the slow end. The line runs down to the fast end; the "
        "tick is the expected step time."
    )
    if today := _today_usd(plan):
        layers.append(
            plot(pl.DataFrame({"today": [today]}), WIDTH - 100, 26 * rows.height + 10)
            .mark_rule(color=ORANGE, strokeDash=[5, 3], strokeWidth=2)
            .encode(x="today:Q")
        )
        caption += " The dashed line is today's bill."
    query = f"SELECT gpu, tensor_parallel_size, gpus_per_replica, {', '.join(columns)}\n{ours}"
    return Figure("What each setup costs", caption, alt.layer(*layers), [query], "simulated")


def _cost_against_latency(plan: Plan, leaders: list[Choice], ours: str) -> Figure:
    names = [row.setup for row in leaders[: len(PALETTE)]]
    columns = (
        "replicas",
        "max_num_seqs",
        "max_num_batched_tokens",
        "usd_per_month",
        "ttft_p95_ms",
        "tpot_p95_ms",
    )
    rows = pl.DataFrame(
        [{"setup": row.setup} | {name: getattr(row, name) for name in columns} for row in plan.candidates],
        infer_schema_length=None,
    )
    rows = rows.filter(pl.col("setup").is_in(names))
    panels = []
    for name in ("ttft", "tpot"):
        dots = (
            plot(rows, WIDTH // 2 - 10)
            .mark_circle(size=110, opacity=0.8)
            .encode(
                x=alt.X("usd_per_month:Q", title="$ a month", scale=FITTED, axis=alt.Axis(tickCount=5)),
                y=alt.Y(f"{name}_p95_ms:Q", title=f"p95 {name.upper()}, ms"),
                color=colour("setup", names),
                tooltip=tooltips(rows),
            )
        )
        today = limit_line("x", _today_usd(plan), "today")
        panels.append(alt.layer(dots, *limit_line("y", getattr(plan.slo, f"{name}_ms")), *today))
    caption = (
        "Each dot is a candidate that meets the SLO, with the replicas that it needs, at the expected step "
        "time. Lower and further left is better."
    )
    query = f"SELECT gpu, tensor_parallel_size, gpus_per_replica, {', '.join(columns)}\n{ours}"
    return Figure("Cost against latency", caption, alt.hconcat(*panels), [query], "simulated")


def _against_measured(store: Store, plan: Plan) -> Figure | None:
    runs = ", ".join(map(literal, plan.measured_runs or [""]))
    query = (
        "SELECT DISTINCT run_id, gpu, source, fitted_to_it, metric, measured, predicted, error_pct FROM "
        "predicted_vs_measured\n"
        f"WHERE (run_id IN ({runs}) OR starts_with(experiment, {literal(plan.plan_id)})) AND metric LIKE "
        "'t%_p%'"
    )
    rows = [
        row
        | {
            "basis": (
                f"{row['gpu']} ({row['source']}), {'after' if row['fitted_to_it'] else 'before'} "
                "calibrating on it"
            )
        }
        for row in store.query(query).sort("gpu", "fitted_to_it", "metric").iter_rows(named=True)
    ]
    rows += [
        {**row, "measured": row["logged"], "basis": "today's fleet, against the log"}
        for row in (plan.current.current_errors if plan.current else ())
    ]
    if not rows:
        return None
    frame = pl.DataFrame(
        [
            {name: row[name] for name in ("basis", "metric", "measured", "predicted", "error_pct")}
            for row in rows
        ]
    )
    frame = frame.with_columns(pl.col("metric").map_elements(metric_name, pl.String))
    height = 30 * frame["metric"].n_unique() + 10
    dots = (
        plot(frame, WIDTH - 100, height)
        .mark_circle(size=90, opacity=0.85)
        .encode(
            x=alt.X("error_pct:Q", title="predicted against measured, %", scale=FITTED),
            y=alt.Y("metric:N", title=None),
            color=colour("basis", frame["basis"].unique(maintain_order=True).to_list()),
            tooltip=tooltips(frame),
        )
    )
    zero = plot(pl.DataFrame({"zero": [0.0]}), WIDTH - 100, height).mark_rule(color=GREY).encode(x="zero:Q")
    caption = (
        "Left of the line the simulator is too hopeful. An error after calibrating is on the run that was "
        "fitted, so it flatters."
    )
    queries = [query, f"SELECT current_errors FROM plans WHERE plan_id = {literal(plan.plan_id)}"]
    return Figure("Predicted against measured", caption, alt.layer(zero, dots), queries)


def _hours(store: Store, plan: Plan, scaling: Scaling) -> Figure:
    counts = scaling.hourly_replicas
    first_at = f"SELECT min(arrived_at) FROM {trace_rows(plan.trace, plan.trace_version)}"
    # The hours count from the first request that was chosen, which is known only if all were.
    whole = plan.trace_version and not re.search(r"(since|tenant|fraction|growth)=", plan.workload)
    clock = TimeAxis(store.query(first_at).item() if whole and plan.speed == 1 else None)
    start_s = pl.int_range(pl.len()) * 3600.0
    rows = pl.DataFrame({"replicas": counts}).with_columns(
        hour=clock.text(start_s), start=clock.at(start_s), end=clock.at(start_s + 3600)
    )
    steps = (
        plot(rows, height=160)
        .mark_rect(color=BLUE, opacity=0.6)
        .encode(
            x=clock.x("start", 0, 3600 * len(counts)),
            x2="end:Q",
            y=alt.Y("replicas:Q", axis=alt.Axis(tickMinStep=1)),
            y2=alt.datum(0),
            tooltip=tooltips(rows.drop("start", "end")),
        )
    )
    chart = alt.layer(steps, *limit_line("y", plan.best.replicas, "fixed fleet"))
    query = f"SELECT unnest(hourly_replicas) AS replicas FROM plans WHERE plan_id = {literal(plan.plan_id)}"
    caption = "What each hour needs, as a whole and in its busiest ten minutes."
    return Figure("Replicas hour by hour", caption, chart, [query], "simulated")
