"""Where requests' time went."""

from collections.abc import Sequence

import altair as alt
import polars as pl

from tracefit.analysis.document import figure
from tracefit.analysis.document.figure import Figure, plot, tooltips
from tracefit.analysis.document.model import Row
from tracefit.analysis.explanation.wording import PHASE_WORDS
from tracefit.analysis.store import Store

_TITLE = "Where the time went"
_COLOURS = {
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
    """`data` has `requests`, a name for each bar; `phase`; and the `value`, `mean_ms` or `share`."""
    if data.is_empty():
        return None
    names, present = data["requests"].unique(maintain_order=True).to_list(), set(data["phase"])
    phases = [phase for phase in _COLOURS if phase in present]
    words = data.with_columns(
        pl.col("phase").replace(PHASE_WORDS), order=pl.col("phase").replace_strict(phases, range(len(phases)))
    )
    scale = alt.Scale(domain=[PHASE_WORDS[p] for p in phases], range=[_COLOURS[p] for p in phases])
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
    return Figure(_TITLE, caption, chart, sql, source)


def of_runs(store: Store, runs: str, names: Sequence[str], run: Row) -> Figure | None:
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
