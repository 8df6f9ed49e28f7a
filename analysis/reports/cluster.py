"""The figure of a cluster's plan."""

import altair as alt
import polars as pl

from tracefit.analysis.cluster.result import ClusterResult
from tracefit.analysis.document.figure import Figure, colour, tooltips
from tracefit.replay.core.sql import literal


def cluster_figures(cluster: ClusterResult) -> list[Figure]:
    rows = pl.DataFrame(
        [
            {
                "model": row["name"],
                "served_by": row["gpu"] or "its API",
                "usd_per_month": row["usd_per_month"],
            }
            for row in cluster.as_json()["models"]
            if row["usd_per_month"] is not None
        ]
    )
    if rows.is_empty():
        return []
    rows = rows.sort("usd_per_month", descending=True).with_columns(
        label=pl.format("{}: ${}", "model", pl.col("usd_per_month").map_elements("{:,.0f}".format, pl.String))
    )
    bars = alt.Chart({"values": rows.to_dicts()}).encode(y=alt.Y("model:N", sort=None, axis=None))
    chart = alt.layer(
        bars.mark_bar(size=11, yOffset=8).encode(
            x=alt.X("usd_per_month:Q", axis=None),
            color=colour("served_by", rows["served_by"].unique(maintain_order=True).to_list()),
            tooltip=tooltips(rows.drop("label")),
        ),
        bars.mark_text(align="left", dy=-7, fontSize=13).encode(x=alt.value(0), text="label:N"),
    ).properties(width="container", height=alt.Step(34))
    query = "SELECT cluster_model, cluster_usd_per_month FROM plans "
    query += f"WHERE cluster_id = {literal(cluster.plan_id)}"
    caption = "Each model's share of the cluster's bill, or the price of its API."
    return [Figure("What each model costs a month", caption, chart, [query], "simulated", leads=True)]
