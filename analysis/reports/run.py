"""The charts of runs: how their latencies spread, what happened when, and where the time went."""

import math
from collections.abc import Sequence
from typing import Any

import altair as alt
import polars as pl

from tracefit.analysis.document import figure
from tracefit.analysis.document.figure import (
    BLUE,
    GREY,
    HOVER,
    LOG,
    LOG_AXIS,
    ORANGE,
    RED,
    SKY,
    Figure,
    TimeAxis,
    colour,
    limit_line,
    plot,
    tooltips,
)
from tracefit.analysis.document.model import Row, label_words
from tracefit.analysis.explanation.document import PHASE_WORDS
from tracefit.analysis.reports.traffic import traffic_figures
from tracefit.analysis.store import Store
from tracefit.analysis.traffic.facts import logged_period
from tracefit.replay.core.sql import literal

_SAMPLES = 400
_WATERFALL_REQUESTS = 150
_REQUEST_LENGTHS = 15  # of time axis, at most: on a longer one a request would be a dot
_STALLS = 1500
_TITLES = {"ttft_ms": "TTFT, ms", "tpot_ms": "TPOT, ms", "worst_gap_ms": "worst gap, ms"}


def latency_distributions(
    store: Store, runs: str, names: Sequence[str], run: dict[str, Any], where: str
) -> Figure | None:
    """Each latency's distribution. `runs` is an SQL condition on `runs`; `run` gives the SLO."""
    quantiles = "[i / 100 FOR i IN range(0, 101)]"
    columns = ",\n".join(f"       unnest(quantile_cont({name}, {quantiles})) AS {name}" for name in _TITLES)
    sql = f"""
SELECT coalesce(config, 'this run') AS config, unnest({quantiles}) AS share,
{columns}
FROM requests JOIN runs USING (run_id)
WHERE requests.status = 'ok' AND {runs}
GROUP BY 1"""
    data = store.query(sql).filter(pl.col("config").is_in(names))
    panels: list[Any] = []
    for name, title in _TITLES.items():
        if (rows := data.filter(pl.col(name) > 0).select("config", "share", name)).height:
            lines = (
                plot(rows, width=220, height=200)
                .mark_line(point=HOVER)
                .encode(
                    x=alt.X(f"{name}:Q", title=title, scale=LOG, axis=LOG_AXIS),
                    y=alt.Y(
                        "share:Q", title=None if panels else "requests within", axis=alt.Axis(format="%")
                    ),
                    color=colour("config", names),
                    order="share:Q",
                    tooltip=tooltips(rows),
                )
            )
            panels.append(alt.layer(lines, *limit_line("x", run.get(f"slo_{name}"))))
    caption = (
        f"The share of ok requests within each latency{where}. Further left is better; the axes are "
        "logarithmic."
    )
    return Figure("Latency", caption, alt.hconcat(*panels), [sql], run["source"]) if panels else None


def timeline(store: Store, run: dict[str, Any], clock: TimeAxis) -> Figure | None:
    """The KV cache, the queue and each request over time, for a row of `run_summary`."""
    if not run["duration_s"]:
        return None
    this = f"run_id = {literal(run['run_id'])}"
    start_ms, end_ms = _worst_stretch(store, run, this)
    step_ms = float(f"{(end_ms - start_ms) / _SAMPLES:.1g}")
    during = f"{this} AND t_ms BETWEEN {start_ms} AND {end_ms}"
    alive = f"{this} AND arrival_ms <= {end_ms} AND arrival_ms + e2e_ms >= {start_ms}"
    every = max(
        -(-store.query(f"SELECT count(*) FROM requests WHERE {alive}").item() // _WATERFALL_REQUESTS), 1
    )
    shown = (
        f"SELECT * FROM requests WHERE {alive}\n    QUALIFY (row_number() OVER (ORDER BY request_id) - 1) % "
        f"{every} = 0"
    )
    queries = [
        f"""
SELECT min(t_ms) / 1000 AS t_s, max(kv_usage) AS kv_usage, max(running) AS running, max(waiting) AS waiting
FROM server_metrics WHERE {during} AND running IS NOT NULL
GROUP BY floor(t_ms / {step_ms}) ORDER BY 1""",
        f"""
SELECT min(t_ms) / 1000 AS t_s, count(*) AS preemptions
FROM preemptions WHERE {during} GROUP BY floor(t_ms / {step_ms})""",
        f"""
SELECT request_id, tenant, status, prompt_tokens, output_tokens, preemptions, arrival_ms / 1000 AS arrival_s,
       (arrival_ms + ttft_ms) / 1000 AS first_token_s, (arrival_ms + e2e_ms) / 1000 AS last_token_s
FROM ({shown}) ORDER BY arrival_ms, request_id""",
    ]
    samples, preempted, requests = map(store.query, queries)
    if requests.is_empty():
        return None
    # Naming the requests lets DuckDB unpack only their tokens.
    queries.append(f"""
SELECT request_id, (t_ms - gap_ms) / 1000 AS from_s, t_ms / 1000 AS to_s, gap_ms
FROM tokens WHERE {this} AND gap_ms > {5 * (run["tpot_p50_ms"] or 0):.4g}
    AND request_id IN ({", ".join(map(str, requests["request_id"]))})
ORDER BY gap_ms DESC LIMIT {_STALLS}""")
    stalls = store.query(queries[-1])
    stretch_s, t_s = (start_ms / 1000, end_ms / 1000), pl.col("t_s")
    t = clock.x("t", *stretch_s, labelled=False)
    samples, preempted = (
        rows.select(clock.text(t_s).alias("time"), pl.exclude("t_s"), t=clock.at(t_s))
        for rows in (samples, preempted)
    )
    panels = []
    if samples.height:
        use = (
            plot(samples, height=70)
            .mark_area(color=SKY, clip=True, point=HOVER)
            .encode(
                x=t,
                y=alt.Y(
                    "kv_usage:Q", title="KV cache", scale=alt.Scale(domain=[0, 1]), axis=alt.Axis(format="%")
                ),
                tooltip=tooltips(samples.drop("t")),
            )
        )
        counts = samples.unpivot(
            ["running", "waiting"], index=["time", "t"], variable_name="state", value_name="requests"
        )
        queue = (
            plot(counts, height=80)
            .mark_line(clip=True, point=HOVER)
            .encode(
                x=t,
                y="requests:Q",
                color=colour("state", ["running", "waiting"]),
                tooltip=tooltips(counts.drop("t")),
            )
        )
        panels += [use, queue]
    if preempted.height:
        ticks = plot(preempted, height=40).mark_bar(color=RED, size=2, clip=True)
        panels.append(
            ticks.encode(
                x=t,
                y=alt.Y("preemptions:Q", title="preempted", axis=alt.Axis(tickMinStep=1)),
                tooltip=tooltips(preempted.drop("t")),
            )
        )
    panels.append(_waterfall(requests, stalls, clock, clock.x("start", *stretch_s)))
    sample = f" One request in {every} is drawn." if every > 1 else ""
    if end_ms - start_ms < run["duration_s"] * 1000:
        sample = f" It shows the stretch around the worst wait, of {run['duration_s']:,.0f} s in all.{sample}"
    load = label_words(run["load"])
    name = f"{run['config']}, position {run['position']}, {load}" if run["config"] else "The run"
    if (run["replicas"] or 1) > 1:
        sample += " The cache and the queue are those of the fullest replica."
    caption = f"{name}. A stall is a gap of over five times the median TPOT.{sample}"
    chart = alt.vconcat(*panels, spacing=6).resolve_scale(color="independent")
    return Figure("The cache, the queue and each request", caption, chart, queries, run["source"])


def _worst_stretch(store: Store, run: dict[str, Any], this: str) -> tuple[int, int]:
    """The whole run in ms; or if it is long, the part around the request that waited longest."""
    whole_ms = math.ceil(run["duration_s"] * 1000)
    length_ms = min(
        whole_ms,
        round(max(_REQUEST_LENGTHS * (run["e2e_p50_ms"] or whole_ms), 2 * (run["e2e_p99_ms"] or 0), 5000)),
    )
    worst = (
        f"SELECT arg_max(arrival_ms + ttft_ms, greatest(ttft_ms, worst_gap_ms)) FROM requests WHERE {this}"
    )
    start_ms = min(max(round((store.query(worst).item() or 0) - length_ms / 2), 0), whole_ms - length_ms)
    return start_ms, start_ms + length_ms


def _waterfall(requests: pl.DataFrame, stalls: pl.DataFrame, clock: TimeAxis, x: alt.X) -> Any:
    requests = requests.with_row_index("row")
    phases = {"until the first token": GREY, "streaming": BLUE, "stall": ORANGE}
    spans = (
        pl.concat(
            [
                requests.with_columns(
                    from_s="arrival_s", to_s="first_token_s", phase=pl.lit("until the first token")
                ),
                requests.with_columns(from_s="first_token_s", to_s="last_token_s", phase=pl.lit("streaming")),
                requests.join(stalls, on="request_id").with_columns(phase=pl.lit("stall")),
            ],
            how="diagonal",
        )
        .drop_nulls(["from_s", "to_s"])
        .with_columns(
            phase_ms=(pl.col("to_s") - pl.col("from_s")) * 1000,
            start=clock.at(pl.col("from_s")),
            end=clock.at(pl.col("to_s")),
        )
        .drop("arrival_s", "first_token_s", "last_token_s", "gap_ms", "from_s", "to_s")
    )
    height = min(max(6 * requests.height, 60), 330)
    return (
        plot(spans, height=height)
        .mark_rule(strokeWidth=min(0.75 * height / requests.height, 8), clip=True)
        .encode(
            x=x,
            x2="end:Q",
            y=alt.Y("row:O", title="requests, by arrival", axis=alt.Axis(labels=False, ticks=False)),
            color=alt.Color(
                "phase:N", title=None, scale=alt.Scale(domain=list(phases), range=list(phases.values()))
            ),
            tooltip=tooltips(spans.drop("row", "start", "end")),
        )
    )


_PHASES_TITLE = "Where the time went"
_PHASE_COLOURS = {
    "client": figure.GREY,
    "sequence_slots": figure.RED,
    "kv_cache": figure.PINK,
    "token_budget": figure.YELLOW,
    "prefill": figure.GREEN,
    "queue_or_prefill": figure.ORANGE,
    "decode": figure.BLUE,
    "other_prefills": figure.SKY,
    "preempted": figure.BLACK,
}


def phases_figure(
    data: pl.DataFrame, value: str, caption: str, source: str | None, sql: Sequence[str] = ()
) -> Figure | None:
    """Stacked bars of phases. `data` has `requests` (a bar's name), `phase`, and `mean_ms` or `share`."""
    if data.is_empty():
        return None
    names, present = data["requests"].unique(maintain_order=True).to_list(), set(data["phase"])
    phases = [phase for phase in _PHASE_COLOURS if phase in present]
    words = data.with_columns(
        pl.col("phase").replace(PHASE_WORDS), order=pl.col("phase").replace_strict(phases, range(len(phases)))
    )
    scale = alt.Scale(domain=[PHASE_WORDS[p] for p in phases], range=[_PHASE_COLOURS[p] for p in phases])
    axis = (
        alt.Axis(title="share of their time", format="%") if value == "share" else alt.Axis(title="mean ms")
    )
    chart = (
        plot(words, figure.WIDTH - 80, 30 * len(names))
        .mark_bar()
        .encode(
            x=alt.X(f"{value}:Q", axis=axis),
            y=alt.Y("requests:N", title=None, sort=names),
            color=alt.Color("phase:N", title=None, scale=scale),
            order="order:Q",
            tooltip=tooltips(words.drop("order")),
        )
    )
    return Figure(_PHASES_TITLE, caption, chart, sql, source)


def run_phases(store: Store, runs: str, names: Sequence[str], run: Row) -> Figure | None:
    """A bar for each config. `runs` is an SQL condition on the `runs` view, and `run` is one of them."""
    sql = f"""
WITH spent AS (
    SELECT coalesce(config, 'this run') AS config, run_id, request_id, phase, ms
    FROM request_phases JOIN runs USING (run_id) WHERE {runs}
), totals AS (SELECT config, count(DISTINCT (run_id, request_id)) AS n FROM spent GROUP BY 1)
SELECT config, phase, sum(ms) / any_value(n) AS mean_ms FROM spent JOIN totals USING (config) GROUP BY 1, 2"""
    data = store.query(sql).filter(pl.col("config").is_in(names))
    data = data.sort(pl.col("config").replace_strict(names, range(len(names)))).rename({"config": "requests"})
    caption = "The mean request's end-to-end time, by cause."
    caption += (
        " It is inferred from token times and the server's metrics." if run["source"] != "simulated" else ""
    )
    return phases_figure(data, "mean_ms", caption, run["source"], [sql])


def run_figures(store: Store, run: Row) -> list[Figure | None]:
    this, names = f"run_id = {literal(run['run_id'])}", [run["config"] or "this run"]
    return [
        run_phases(store, this, names, run),
        latency_distributions(store, this, names, run, ""),
        timeline(store, run, time_axis(store, run)),
        *traffic_figures(store, run["trace"], run["trace_version"], run["run_id"]),
    ]


def time_axis(store: Store, run: Row) -> TimeAxis:
    """The log's own clock, unless the run was a closed loop or waited for turns."""
    logged = logged_period(store, run) if run["speed"] and "wait_for_turns" not in run["load"] else None
    return TimeAxis(logged[0], run["speed"]) if logged else TimeAxis()
