"""Load over time, in tokens and by tenant."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import altair as alt
import polars as pl

from tracefit.analysis.document.figure import PALETTE, RED, Clock, Figure, colour, plot, tooltips

_BINS = 120
_STEPS_S = (1, 2, 3, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600, 43_200, 86_400)
_PANELS = {"prompt_tok_s": "prompt tokens/s", "output_tok_s": "output tokens/s", "requests_s": "requests/s"}


@dataclass(frozen=True)
class Stretch:
    """The time that a chart covers, and periods to mark in it."""

    clock: Clock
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
    """`rows` is what follows FROM: requests with `arrival_s`, `tenant` and their lengths."""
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
    """`data` is the result of `load_sql`."""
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
