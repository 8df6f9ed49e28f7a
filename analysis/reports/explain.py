"""The `explain` job."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tracefit.analysis.document.model import Document
from tracefit.analysis.document.result import Result
from tracefit.analysis.explanation import incidents
from tracefit.analysis.explanation.document import incident_document
from tracefit.analysis.explanation.subject import read_subject
from tracefit.analysis.jobs.job import StoreOrPath, job
from tracefit.analysis.jobs.requests import ExplainRequest
from tracefit.analysis.store import open_store


@dataclass(frozen=True)
class ExplainResult(incidents.Explanation, Result):
    report: Path | None = None

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"report": self.report}

    def document(self) -> Document:
        document = incident_document(self)
        document.facts |= {"Report": str(self.report)} if self.report else {}
        return document


@job(ExplainRequest)
def explain(store: StoreOrPath, request: ExplainRequest) -> ExplainResult:
    """Say when the SLO was missed, why, through whose load, and what would have prevented it."""
    store, report = open_store(store), None
    subject = read_subject(store, request.subject, request.server, request.judging, request.selection)
    explanation = incidents.explain(subject, request.at, request.trying)
    if explanation.incidents and not request.at:
        resized = incidents.replicas_needed(subject, request.trying, is_peak=bool(request.selection.window))
        explanation = replace(explanation, resized_replicas=resized)
    if request.out:
        from tracefit.analysis.reports.writing import (
            incident_report,  # the charts' libraries are slow to import
        )

        report = incident_report(explanation).write(store, request.out)
    return ExplainResult(**vars(explanation), report=report)
