"""A Page as one HTML file that asks the network for nothing."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
import vl_convert

from tracefit.analysis.display import cell
from tracefit.analysis.report.figure import RED, Figure, Page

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
        "columns": 3,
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


def render(page: Page) -> str:
    """Jinja escapes all text, and its `tojson` keeps the charts' data from closing their script."""
    figures = [figure for figure in page.figures if figure]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["cell"] = cell
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    bundle: str = vl_convert.javascript_bundle()  # type: ignore[call-arg]  # its stub omits the default
    return template.render(
        page=page,
        figures=figures,
        specs=json.loads(json.dumps([_spec(figure) for figure in figures], default=str)),
        script=bundle.replace("</script", "<\\/script"),
        version=version("tracefit"),
    )
