"""`tracefit explain`."""

from pathlib import Path
from typing import TYPE_CHECKING

from tracefit.flows.cli.app import ANSWER, COMMON, EVERY_REQUEST, Common, SelectionOptions, app
from tracefit.flows.cli.engine import NO_HARDWARE, VLLM_DEFAULTS, EngineOptions, Hardware
from tracefit.flows.cli.live import UNJUDGED, JudgingParameters
from tracefit.flows.cli.output import log_diagnostics, print_json, print_table, say

if TYPE_CHECKING:
    from tracefit.analysis.explanation.incidents import Explanation


@app.command(group=ANSWER)
def explain(
    subject: str,
    /,
    *,
    at: str | None = None,
    out: Path | None = None,
    judging: JudgingParameters = UNJUDGED,
    hardware: Hardware = NO_HARDWARE,
    engine: EngineOptions = VLLM_DEFAULTS,
    selection: SelectionOptions = EVERY_REQUEST,
    common: Common = COMMON,
) -> None:
    """Say when the SLO was missed, why, through whose load, and what would have prevented it.

    Example: `tracefit explain prod.csv --model llama-3.1-8b --gpu H100-SXM --replicas 2 --ttft-ms 500`

    Parameters
    ----------
    subject
        A run's id; or a stored trace or a log file, with the deployment that served it and an SLO.
    at
        Only the incident at this time: 14:00 or 2026-03-02T14:00 (UTC unless it has a zone), or 25m from
        the start.
    out
        Also write the incidents as an offline page, or as Markdown if the name ends in .md.
    """
    from tracefit.analysis.explanation import incidents
    from tracefit.analysis.explanation.subject import Described, read_subject

    described = Described(**vars(hardware), flags=engine.given, price_per_hour=judging.price)
    store, report = common.open(), None
    explanation = incidents.explain(read_subject(store, subject, described, judging, selection), at)
    if out:
        from tracefit.analysis.reports.writing import incident_report

        report = incident_report(explanation).write(store, out)
    if common.json:
        print_json(explanation.as_json() | {"report": report})
        return
    show_explanation(explanation)
    if report:
        say(f"\nReport: {report}")


def show_explanation(explanation: "Explanation") -> None:
    from tracefit.analysis.explanation import wording

    say(wording.headline(explanation))
    say(f"SLO: {explanation.subject.slo.words}")
    for incident in explanation.incidents:
        say(f"\n{wording.title(explanation.subject, incident)}")
        for line in wording.findings(incident):
            say(f"  {line}")
        for columns, rows in (
            (wording.TENANT_COLUMNS, wording.tenant_rows(incident)),
            (wording.REMEDY_COLUMNS, wording.remedy_rows(incident)),
        ):
            if rows:
                say()
                print_table(columns, rows)
    log_diagnostics(explanation.warnings)
