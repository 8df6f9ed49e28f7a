"""`tracefit report`."""

from pathlib import Path
from typing import Literal

from tracefit.flows.cli.app import ANSWER, COMMON, Common, app
from tracefit.flows.cli.output import print_json, say


@app.command(group=ANSWER)
def report(
    name: str | None = None,
    /,
    *,
    out: Path | None = None,
    markdown: bool = False,
    kind: Literal["experiment", "plan", "run", "trace"] | None = None,
    execution: int | None = None,
    common: Common = COMMON,
) -> None:
    """Write one offline HTML page: the answer, why to trust it, and the charts.

    Example: `tracefit report batching --out batching.html`

    Parameters
    ----------
    name
        An experiment, a plan, a run or a trace. Default: the newest experiment or plan.
    out
        The file to write; one that ends in .md gets the summary. Default: under reports/ in the store.
    markdown
        Print the summary as Markdown, for a pull request or a chat. No file is written without --out.
    kind
        Which is meant, where several have the name.
    execution
        Which execution of an experiment. Default: the latest.
    """
    from tracefit.analysis.document.markdown import to_markdown
    from tracefit.analysis.reports.writing import find_report

    store = common.open(create=False)
    found = find_report(store, name, kind, execution)
    path, text = found.write(store, out) if out or not markdown else None, to_markdown(found.summary)
    if common.json:
        print_json({"report": path, "markdown": text})
    else:
        say(text.rstrip() if markdown else f"Report: {path}")
