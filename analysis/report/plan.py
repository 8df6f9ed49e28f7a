"""The page of a plan."""

import altair as alt
import polars as pl

from tracefit.analysis.planning import wording
from tracefit.analysis.planning.plan import stored_plan
from tracefit.analysis.planning.wording import Row
from tracefit.analysis.report.figure import (
    BLUE,
    FITTED,
    GREY,
    LOG,
    LOG_AXIS,
    ORANGE,
    PALETTE,
    WIDTH,
    Figure,
    Page,
    colour,
    limit_line,
    plot,
    tooltips,
)
from tracefit.analysis.store import Store
from tracefit.analysis.store.catalog import literal
from tracefit.replay.simulator.calibration import built_in

_MOST_SETUPS = 12
_NOT_SHOWN = [
    "Answer quality, at any precision.",
    "Speculative decoding, disaggregated prefill and KV offload, which are not modelled.",
    "Other traffic. The fleet is sized for the peak of this log; a busier day or longer prompts need "
    "another plan.",
    "The rest of the bill: storage, network, the router, and whether these GPUs can be had at these prices.",
]


def plan_page(store: Store, plan_id: str) -> Page:
    plan = stored_plan(store, plan_id)
    rows = plan["candidates"]
    page = Page(
        plan_id.capitalize(), "simulated", plan["answers"], _trust(plan), plan["warnings"], limits=_NOT_SHOWN
    )
    leaders = wording.best_of_each_setup(rows)[:_MOST_SETUPS]
    if rows:
        page.trust.append(wording.TABLE_KEY)
        page.tables["The cheapest deployments"] = wording.TABLE_COLUMNS, wording.table(rows)[:_MOST_SETUPS]
        page.tables["To start one replica"] = (
            ("setup", "command"),
            [(wording.setup_of(row), row["serve_command"] + _changed(row)) for row in leaders[:3]],
        )
    if out := wording.ruled_out(plan)[:_MOST_SETUPS]:
        page.tables["Ruled out"] = ("setup", "why"), out
    ours = f"FROM plan_candidates WHERE plan_id = {literal(plan_id)} AND rank IS NOT NULL"
    page.figures = [
        _costs(plan, leaders, ours) if rows else None,
        _cost_against_latency(plan, leaders, ours) if rows else None,
        _against_measured(store, plan),
        _hours(plan) if plan["hourly_replicas"] else None,
    ]
    return page


def _trust(plan: Row) -> list[str]:
    best = (plan["candidates"] or plan["rejected"])[0]
    limits = [
        f"{name} ≤ {plan[key]:,g} ms"
        for name, key in (("TTFT", "slo_ttft_ms"), ("TPOT", "slo_tpot_ms"))
        if plan[key]
    ]
    facts = [
        f"{plan['simulated'] + plan['reused']:,} candidates for {plan['model']} were simulated on "
        f"{plan['requests']:,} "
        f"requests of {plan['trace']} ({plan['workload']}). The SLO is {' and '.join(limits)} for "
        f"{100 * plan['slo_target']:g}% of requests."
    ]
    held_out = built_in().held_out
    if best["slow_factor"] == 1:
        facts.append("The step time was given, so the figures have no range.")
    elif best["calibrated"]:
        facts.append(
            f"The step time of {best['gpu']} is calibrated on your own runs; the slow end takes "
            f"{best['slow_factor']:.2f} times as long."
        )
    else:
        facts.append(
            "The step time is not calibrated. On public measurements that it had not seen, its median "
            "error was "
            f"{held_out['tpot']:.0f}% for TPOT and {held_out['ttft']:.0f}% for TTFT, and one in five fell "
            f"outside the range, whose slow end takes {best['slow_factor']:.2f} times as long."
        )
        facts[-1] += f" Here, {best['evidence']}." if best["evidence"] else ""
    if not plan["measured_runs"] and not plan["current_errors"]:
        facts.append(
            "Nothing in this plan was checked against a server. `tracefit plan --verify` writes the "
            "experiments."
        )
    return facts


def _costs(plan: Row, leaders: list[Row], ours: str) -> Figure:
    columns = (
        "replicas",
        "replicas_expected",
        "usd_per_month",
        "usd_per_month_expected",
        "usd_per_month_fast",
    )
    rows = pl.DataFrame(
        [{"setup": wording.setup_of(row)} | {name: row[name] for name in columns} for row in leaders]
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
    if today := plan["current_usd_per_month"]:
        layers.append(
            plot(pl.DataFrame({"today": [today]}), WIDTH - 100, 26 * rows.height + 10)
            .mark_rule(color=ORANGE, strokeDash=[5, 3], strokeWidth=2)
            .encode(x="today:Q")
        )
        caption += " The dashed line is today's bill."
    query = f"SELECT gpu, tensor_parallel_size, gpus_per_replica, {', '.join(columns)}\n{ours}"
    return Figure("What each setup costs", caption, alt.layer(*layers), [query], "simulated")


def _cost_against_latency(plan: Row, leaders: list[Row], ours: str) -> Figure:
    names = [wording.setup_of(row) for row in leaders[: len(PALETTE)]]
    columns = (
        "replicas",
        "max_num_seqs",
        "max_num_batched_tokens",
        "usd_per_month",
        "ttft_p95_ms",
        "tpot_p95_ms",
    )
    rows = pl.DataFrame(
        [
            {"setup": wording.setup_of(row)} | {name: row[name] for name in columns}
            for row in plan["candidates"]
        ],
        infer_schema_length=None,
    )
    rows = rows.filter(pl.col("setup").is_in(names))
    panels = []
    for name in ("ttft", "tpot"):
        dots = (
            plot(rows, WIDTH // 2 - 10)
            .mark_circle(size=55, opacity=0.75)
            .encode(
                x=alt.X("usd_per_month:Q", title="$ a month", scale=LOG, axis=LOG_AXIS),
                y=alt.Y(f"{name}_p95_ms:Q", title=f"p95 {name.upper()}, ms"),
                color=colour("setup", names),
                tooltip=tooltips(rows),
            )
        )
        panels.append(alt.layer(dots, *limit_line("y", plan[f"slo_{name}_ms"])))
    caption = (
        "Each dot is a config of one of the leading setups, with the replicas that it needs, at the "
        "expected step time."
    )
    query = f"SELECT gpu, tensor_parallel_size, gpus_per_replica, {', '.join(columns)}\n{ours}"
    return Figure("Cost against latency", caption, alt.hconcat(*panels), [query], "simulated")


def _against_measured(store: Store, plan: Row) -> Figure | None:
    runs = ", ".join(map(literal, plan["measured_runs"] or [""]))
    query = (
        "SELECT DISTINCT run_id, gpu, source, fitted_to_it, metric, measured, predicted, error_pct FROM "
        "predicted_vs_measured\n"
        f"WHERE (run_id IN ({runs}) OR starts_with(experiment, {literal(plan['plan_id'])})) AND metric LIKE "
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
        row | {"measured": row["logged"], "basis": "today's fleet, against the log"}
        for row in plan["current_errors"]
    ]
    if not rows:
        return None
    frame = pl.DataFrame(
        [
            {name: row[name] for name in ("basis", "metric", "measured", "predicted", "error_pct")}
            for row in rows
        ]
    )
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
    queries = [query, f"SELECT current_errors FROM plans WHERE plan_id = {literal(plan['plan_id'])}"]
    return Figure("Predicted against measured", caption, alt.layer(zero, dots), queries)


def _hours(plan: Row) -> Figure:
    counts = plan["hourly_replicas"]
    rows = pl.DataFrame({"hour": range(len(counts) + 1), "replicas": [*counts, counts[-1]]})
    steps = (
        plot(rows)
        .mark_area(interpolate="step-after", color=BLUE, opacity=0.6)
        .encode(
            x=alt.X("hour:Q", title="hours from the first request", axis=alt.Axis(tickMinStep=1)),
            y=alt.Y("replicas:Q", axis=alt.Axis(tickMinStep=1)),
            tooltip=tooltips(rows),
        )
    )
    chart = alt.layer(steps, *limit_line("y", plan["candidates"][0]["replicas"], "fixed fleet"))
    query = (
        f"SELECT unnest(hourly_replicas) AS replicas FROM plans WHERE plan_id = {literal(plan['plan_id'])}"
    )
    return Figure(
        "Replicas hour by hour",
        "What the busiest ten minutes of each hour need.",
        chart,
        [query],
        "simulated",
    )


def _changed(row: wording.Row) -> str:
    """As a comment, so that the command can still be pasted."""
    return f"\n# changed: {', '.join(row['changed_flags'])}" if row["changed_flags"] else ""
