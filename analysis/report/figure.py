"""What a report is made of, and the look that its charts share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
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
class Figure:
    title: str
    caption: str
    chart: Any  # of Altair
    sql: Sequence[str]  # each can be pasted into `tracefit sql`
    source: str | None = None  # simulated or emulated figures are labelled inside the chart


@dataclass
class Page:
    """The answer, why to trust it or not, the figures, and what it does not show; in that order."""

    title: str
    source: str | None
    answers: list[str]
    trust: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    tables: dict[str, tuple[Sequence[str], Sequence[Sequence[Any]]]] = field(default_factory=dict)
    figures: list[Figure | None] = field(default_factory=list)  # None for one that does not apply
    limits: list[str] = field(default_factory=list)


def plot(rows: pl.DataFrame, width: int = WIDTH, height: int = HEIGHT) -> Any:
    """A chart of `rows`, with five significant digits. Users' text is only ever a value in them."""
    rounded = rows.with_columns(pl.selectors.float().fill_nan(None).round_sig_figs(5))
    return alt.Chart({"values": rounded.to_dicts()}, width=width, height=height)


def colour(column: str, names: Sequence[str], title: str | None = None) -> alt.Color:
    """The same colour for a name in every chart."""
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
