"""Figures of a plan."""

import re

import altair as alt
import polars as pl

from tracefit.analysis.comparison.wording import metric_name
from tracefit.analysis.document.figure import (
    BLUE,
    FITTED,
    GREY,
    PALETTE,
    SKY,
    WIDTH,
    Figure,
    Repricing,
    TimeAxis,
    colour,
    limit_line,
    plot,
    tooltips,
)
from tracefit.analysis.planning.answers import token_words
from tracefit.analysis.planning.document import MOST_SETUPS, advised, gpu_words
from tracefit.analysis.planning.record import RESIZED, Choice, CurvePoint, Plan, Scaling, best_of_each_setup
from tracefit.analysis.reports.traffic import traffic_figures
from tracefit.analysis.store import Store
from tracefit.analysis.traffic.facts import trace_rows
from tracefit.replay.core.prices import HOURS_A_MONTH
from tracefit.replay.core.sql import literal


def plan_figures(store: Store, plan: Plan) -> list[Figure | None]:
    leaders = best_of_each_setup(plan.candidates)[:MOST_SETUPS]
    ours = f"FROM plan_candidates WHERE plan_id = {literal(plan.plan_id)} AND rank IS NOT NULL"
    return [
        _monthly_costs(plan) if leaders else None,
        _cost_curve(plan, plan.cost_curve) if plan.cost_curve else None,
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


def _points(plan: Plan) -> list[CurvePoint]:
    """The cost curve, and at the planned volume also each other GPU's best fleet and the advised one."""
    chosen, by_gpu = (
        advised(plan).choice,
        {row.gpu: row for row in reversed(plan.candidates) if not row.held_back},
    )
    planned = {
        row.setup: CurvePoint(
            volume=1,
            setup=row.setup,
            gpu=row.gpu,
            replicas=row.replicas or 0,
            gpu_count=row.gpu_count or 0,
            rented_gpus=(row.gpu_count or 0) if row.rented_gpus is None else row.rented_gpus,
            usd_per_month=row.usd_per_month or 0,
        )
        for row in filter(None, (chosen, *sorted(by_gpu.values(), key=lambda row: row.position)))
    }
    curve = plan.cost_curve or []
    return [
        *planned.values(),
        *(each for each in curve if each["volume"] != 1 or each["setup"] not in planned),
    ]


def _monthly_costs(plan: Plan) -> Figure:
    points, today, chosen = _points(plan), plan.current, advised(plan).setup
    volumes = {
        each["volume"]: f"{each['volume']:g}×" for each in sorted(points, key=lambda each: each["volume"])
    }
    if tokens := plan.tokens_per_month:
        volumes = {
            volume: f"{text}: {token_words(volume * tokens)} a month" for volume, text in volumes.items()
        }
    fleets = []
    for each in points:
        size = "today's config" if each["setup"] == RESIZED else each["setup"].removeprefix(f"{each['gpu']} ")
        kind = "advised" if (each["volume"], each["setup"]) == (1, chosen) else "alternative"
        fleets.append({**each, "name": f"{gpu_words(each['gpu_count'], each['gpu'])} ({size})", "kind": kind})
    prices = {
        row.gpu: row.gpu_price_per_hour or 0
        for row in plan.candidates
        if row.gpu in {each["gpu"] for each in points}
    }
    if today:
        own = {"gpu": today.current_gpu, "rented_gpus": today.current_rented_gpus or 0, "kind": "today"}
        name = (
            f"Today: {gpu_words(today.current_gpu_count, today.current_gpu)}"
            if today.current_gpu
            else "Today"
        )
        for volume in volumes:
            limit = today.current_runs_out_at
            meets = volume <= limit if limit else today.current_meets_slo if volume == 1 else None
            too_small = ", too slow" if meets is False else ""
            fleets.append(
                own
                | {
                    "volume": volume,
                    "name": name + too_small,
                    "meets": bool(meets),
                    "usd_per_month": today.current_usd_per_month,
                }
            )
        if today.current_gpu:
            prices[today.current_gpu] = today.current_gpu_price or 0
    bars = alt.Chart({"values": []}).encode(y=alt.Y("place:O", axis=None))
    kinds = alt.Scale(domain=["advised", "alternative", "today"], range=[BLUE, SKY, GREY])
    chart = alt.layer(
        bars.mark_bar(size=11, yOffset=8).encode(
            x=alt.X("usd_per_month:Q", axis=None),
            color=alt.Color("kind:N", scale=kinds, legend=None),
            tooltip=[alt.Tooltip("name:N"), alt.Tooltip("usd_per_month:Q", format=",.0f")],
        ),
        bars.mark_text(align="left", dy=-7, fontSize=13).encode(x=alt.value(0), text="label:N"),
    ).properties(width="container", height=alt.Step(34))
    query = (
        f"SELECT gpu, gpu_count, usd_per_month FROM plan_candidates WHERE plan_id = {literal(plan.plan_id)} "
        "AND rank IS NOT NULL"
    )
    caption = "The cheapest first. Change the traffic or a price below, and the ranking follows."
    repricing = Repricing(fleets, prices, volumes, HOURS_A_MONTH)
    return Figure("What each fleet costs a month", caption, chart, [query], "simulated", True, repricing)


def _cost_curve(plan: Plan, curve: list[CurvePoint]) -> Figure:
    rows = pl.DataFrame(curve).select("volume", "setup", "gpu_count", "usd_per_month")
    caption = "Each dot is a fleet that was sized for that many times the planned users."
    if api := plan.api:
        ends = pl.DataFrame({"volume": [0.0, rows["volume"].max()]})
        line = ends.with_columns(
            setup=pl.lit("the API"), usd_per_month=pl.col("volume") * api.api_usd_per_month
        )
        rows = pl.concat([rows, line], how="diagonal")
    lines = (
        plot(rows)
        .mark_line(point=True)
        .encode(
            x=alt.X("volume:Q", title="times the planned traffic", axis=alt.Axis(tickCount=6)),
            y=alt.Y("usd_per_month:Q", title="$ a month", axis=alt.Axis(format="~s")),
            color=colour("setup", rows["setup"].unique(maintain_order=True).to_list()),
            tooltip=tooltips(rows),
        )
    )
    limit = plan.current.current_runs_out_at if plan.current else None
    shown = limit if limit and limit <= curve[-1]["volume"] else None
    query = f"SELECT unnest(cost_curve, recursive := true) FROM plans WHERE plan_id = {literal(plan.plan_id)}"
    chart = alt.layer(lines, *limit_line("x", shown, "today's limit"))
    return Figure("Cost as the traffic grows", caption, chart, [query], "simulated")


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
