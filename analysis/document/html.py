"""A Document and its charts as one HTML file that asks the network for nothing."""

import json
import re
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from tracefit.analysis.document.figure import RED, Figure
from tracefit.analysis.document.model import HEADINGS, Document, cell

_STYLE = {
    "font": "system-ui, sans-serif",
    "view": {"stroke": None},
    "axis": {
        "labelFontSize": 11,
        "titleFontSize": 12,
        "titleFontWeight": 500,
        "gridColor": "#eceef1",
        "labelLimit": 260,
    },
    "legend": {
        "orient": "top",
        "labelFontSize": 12,
        "titleFontSize": 12,
        "labelLimit": 340,
        "titleLimit": 340,
        "columns": 4,
        "symbolOpacity": 1,
    },
    "header": {"labelFontSize": 12, "labelLimit": 260},
}


def _spec(figure: Figure) -> dict[str, Any]:
    spec: dict[str, Any] = figure.chart.to_dict(validate=False)
    spec.pop("$schema", None)
    spec["config"] = _STYLE
    if figure.source not in (None, "measured"):  # it stays on a screenshot that is passed around
        spec["title"] = {
            "text": f"{figure.source}, not measured".upper(),
            "anchor": "end",
            "color": RED,
            "fontSize": 11,
        }
    return spec


def _flags_whole(text: str) -> Markup:
    """Mark each flag, so that the browser does not break a line at its hyphens."""
    return Markup(re.sub(r"(?<!\S)--[a-z-]{1,32}", r'<span class="flag">\g<0></span>', str(escape(text))))


def render(summary: Document, charts: Iterable[Figure | None]) -> str:
    """The page. Jinja escapes all text, and `tojson` keeps the charts' data from closing their script."""
    figures = sorted(filter(None, charts), key=lambda figure: not figure.leads)
    repricing = next((figure.repricing for figure in figures if figure.repricing), None)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(cell=cell, flags=_flags_whole)
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    return template.render(
        summary=summary,
        headings=HEADINGS,
        figures=figures,
        specs=json.loads(json.dumps([_spec(figure) for figure in figures], default=str)),
        repricing=repricing and vars(repricing) | {"volumes": [*repricing.volumes.items()]},
        repricing_script=Path(__file__).with_name("repricing.js").read_text(encoding="utf-8"),
        script=Path(__file__).with_name("vega.js").read_text(encoding="utf-8"),  # build.py writes it
        version=version("tracefit"),
    )
