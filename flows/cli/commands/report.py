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
        The file to write. Default: one under reports/ in the store.
    kind
        Which is meant, where several have the name.
    execution
        Which execution of an experiment. Default: the latest.
    """
    from tracefit.analysis.report.writing import write_report

    path = write_report(common.open(create=False), name, out, kind=kind, execution=execution)
    if common.json:
        print_json({"report": path})
    else:
        say(f"Report: {path}")
