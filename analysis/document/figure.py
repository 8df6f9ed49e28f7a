"""A chart of a report, and the look that all share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import altair as alt
import polars as pl

# Okabe and Ito's palette, which people with any common colour blindness can tell apart.
BLUE, ORANGE, GREEN, PINK, SKY, RED, YELLOW, BLACK = PALETTE = (
    "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#B8A800", "#222222",
)  # fmt: skip
GREY = "#8a8f98"
WIDTH, HEIGHT = 720, 240


@dataclass(frozen=True)
class Repricing:
    """The data with which repricing.js lets a reader change the prices and the volume of a chart."""

    fleets: Sequence[Mapping[str, Any]]  # each has volume, name, gpu, rented_gpus, usd_per_month and kind
    prices: Mapping[str, float]  # by GPU, at which those costs were taken
    volumes: Mapping[float, str]  # in words
    hours_a_month: int


@dataclass(frozen=True)
class Figure:
    title: str
    caption: str
    chart: Any  # of Altair
    sql: Sequence[str] = ()  # each can be pasted into `tracefit sql`
    source: str | None = None  # simulated or emulated figures are labelled inside the chart
    leads: bool = False  # it stands on the first screen
    repricing: "Repricing | None" = None


@dataclass(frozen=True)
class TimeAxis:
    """A time axis: the log's clock in UTC if it has dates, else the time from the first request."""

    began_at: datetime | None = None
    speed: float = 1.0  # seconds of the log for each of the chart's data

    def at(self, t_s: pl.Expr) -> pl.Expr:
        """The value on the axis. Whole milliseconds pass `plot` unrounded."""
        if not self.began_at:
            return (t_s * 1000).round().cast(pl.Int64)
        return (self.began_at.timestamp() * 1000 + t_s * (1000 * self.speed)).round().cast(pl.Int64)

    def text(self, t_s: pl.Expr) -> pl.Expr:
        if not self.began_at:
            return pl.format("{} s", t_s.round(3))
        return pl.from_epoch(self.at(t_s), "ms").dt.strftime("%Y-%m-%d %H:%M:%S%.f UTC")

    def x(self, column: str, start_s: float, end_s: float, *, labelled: bool = True) -> alt.X:
        domain = pl.DataFrame({"t": [float(start_s), float(end_s)]}).select(self.at(pl.col("t")))
        span_s, ends = (end_s - start_s) * self.speed, domain.to_series().to_list()
        shown: dict[str, Any] = {"labels": labelled, "tickCount": 6, "labelOverlap": "greedy"}
        if start := self.began_at and datetime.fromtimestamp(ends[0] / 1000, UTC):
            steps = {6: "%H:%M:%S.%L", 600: "%H:%M:%S", 86_400: "%H:%M", 6 * 86_400: "%b %d %H:%M"}
            form = next((form for most_s, form in steps.items() if span_s < most_s), "%Y-%m-%d")
            title = f"time in the log, UTC, from {start:%Y-%m-%d}"
            axis = alt.Axis(format=form, title=title if labelled else None, labelSeparation=8, **shown)
            # Vega-Lite warns of a conflict if two layers give the same `domain` of dates.
            scale = alt.Scale(type="utc", domainMin=ends[0], domainMax=ends[1])
            return alt.X(f"{column}:T", scale=scale, axis=axis)
        unit, ms = ("hours", 3.6e6) if span_s > 14_400 else ("minutes", 6e4) if span_s > 300 else ("s", 1e3)
        step = ms * float(f"{span_s * 1000 / ms / 6:.1g}")
        axis = alt.Axis(
            values=[step * i for i in range(math.ceil(ends[0] / step), int(ends[1] / step) + 1)],
            labelExpr=f"format(datum.value / {ms}, ',~r')",
            title=f"{unit} from the first request" if labelled else None,
            **shown,
        )
        return alt.X(f"{column}:Q", scale=alt.Scale(domain=ends, nice=False, zero=False), axis=axis)


def plot(rows: pl.DataFrame, width: int = WIDTH, height: int = HEIGHT) -> Any:
    """A chart of `rows`, with five significant digits. Users' text is only ever a value in them."""
    rounded = rows.with_columns(pl.selectors.float().fill_nan(None).round_sig_figs(5))
    return alt.Chart({"values": rounded.to_dicts()}, width=width, height=height)


def colour(column: str, names: Sequence[str], title: str | None = None) -> alt.Color:
    """A colour encoding that gives a name the same colour in every chart."""
    return alt.Color(f"{column}:N", title=title, scale=alt.Scale(domain=list(names), range=list(PALETTE)))


def tooltips(rows: pl.DataFrame) -> list[alt.Tooltip]:
    """Every column, under its SQL name, which carries its unit."""
    return [
        alt.Tooltip(f"{name}:Q", format=",.5~r") if dtype.is_float() else alt.Tooltip(f"{name}:N")
        for name, dtype in rows.schema.items()
    ]


def limit_line(axis: str, value: float | None, label: str = "SLO") -> list[Any]:
    """Layers for a dashed, labelled line across the x or y axis; none if there is no value."""
    if value is None:
        return []
    at = alt.Chart({"values": [{"limit": value, "label": label}]}).encode(**{axis: "limit:Q"})
    edge = {"y": alt.value(150)} if axis == "x" else {"x": alt.value(2)}
    text = at.mark_text(align="left", dx=4, dy=4 if axis == "x" else 9, color=RED).encode(
        text="label:N", **edge
    )
    return [at.mark_rule(color=RED, strokeDash=[5, 3]), text]


LOG = alt.Scale(type="log", nice=False, padding=12)
LOG_AXIS = alt.Axis(format=",~r", tickCount=5, labelOverlap="greedy", labelSeparation=8)
FITTED = alt.Scale(zero=False, padding=12)
# On a line alone, every place would give the values of its first point.
HOVER = alt.OverlayMarkDef(opacity=0, size=120, clip=True)
