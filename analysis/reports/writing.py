"""The `report` job: choosing what a page is about, and writing it."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from tracefit.analysis.cluster.result import ClusterResult
from tracefit.analysis.document.figure import Figure
from tracefit.analysis.document.html import render
from tracefit.analysis.document.model import Document
from tracefit.analysis.document.result import Result, to_markdown
from tracefit.analysis.experiments.compare import experiment_document, outcome_of, run_document, runs_where
from tracefit.analysis.explanation.document import incident_document, incident_sections
from tracefit.analysis.explanation.incidents import Explanation, explain
from tracefit.analysis.explanation.subject import run_subject
from tracefit.analysis.jobs.job import StoreOrPath, job
from tracefit.analysis.jobs.requests import ReportRequest, ServerDescription
from tracefit.analysis.planning.document import plan_document
from tracefit.analysis.planning.record import Plan
from tracefit.analysis.reports import incident, plan
from tracefit.analysis.reports.cluster import cluster_figures
from tracefit.analysis.reports.experiment import experiment_figures
from tracefit.analysis.reports.run import run_figures
from tracefit.analysis.reports.traffic import traffic_figures
from tracefit.analysis.store import Store, open_store
from tracefit.analysis.store.damage import require_runs
from tracefit.analysis.store.runs import stored_runs
from tracefit.analysis.traffic.facts import trace_document
from tracefit.replay.core.errors import InputError, TracefitError
from tracefit.replay.core.sql import literal

Kind = Literal["experiment", "plan", "run", "trace"]

# With no name, the newest experiment or plan is meant; failing those a run, and then a trace.
_SUBJECTS = """
SELECT 'experiment' AS kind, experiment AS name, started_at AS at_time, 0 AS rank FROM parts.experiments
UNION ALL SELECT 'plan', plan_id, made_at, 0 FROM parts.plans
UNION ALL SELECT 'plan', cluster_id, max(made_at) + INTERVAL 1 MILLISECOND, 0 FROM parts.plans
    WHERE cluster_id IS NOT NULL GROUP BY cluster_id
UNION ALL SELECT 'run', run_id, started_at, 1 FROM parts.run_starts
UNION ALL SELECT 'trace', trace, stored_at, 2 FROM traces
ORDER BY rank, at_time DESC
"""


@dataclass(frozen=True)
class Report:
    stem: str  # of its file, unless the user names one
    summary: Document
    figures: Callable[[], Sequence[Figure | None]]  # only a page needs them

    def write(self, store: Store, out: Path | None = None) -> Path:
        """A page, or Markdown if `out` ends in .md. By default it goes to the store's `reports/`."""
        out = out or store.root / "reports" / f"{self.stem}.html"
        is_markdown = out.suffix.lower() in (".md", ".markdown")
        text = to_markdown(self.summary) if is_markdown else render(self.summary, self.figures())
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(text, encoding="utf-8")
        return out


@dataclass(frozen=True)
class ReportResult(Result):
    report: Path | None
    summary: Document
    as_markdown: bool

    def as_json(self) -> dict[str, Any]:
        return {"report": self.report, "markdown": to_markdown(self.summary)}

    def document(self) -> Document:
        return self.summary

    def __str__(self) -> str:
        return to_markdown(self.summary).rstrip() if self.as_markdown else f"Report: {self.report}"


@job(ReportRequest)
def report(store: StoreOrPath, request: ReportRequest) -> ReportResult:
    """Write the page of an experiment, plan, run or trace. By default it goes to the store's `reports/`."""
    store = open_store(store, create=False)
    found = find_report(store, request.name, request.kind, request.execution)
    path = found.write(store, request.out) if request.out or not request.markdown else None
    return ReportResult(path, found.summary, request.markdown)


def find_report(store: Store, name: str | None, kind: Kind | None, execution: int | None = None) -> Report:
    found = store.query(_SUBJECTS)
    for column, value in (("name", name), ("kind", kind)):
        found = found.filter(**{column: value}) if value else found
    if found.is_empty():
        what = f"no {kind or 'experiment, plan, run or trace'}" + (f" named {name!r}" if name else "")
        raise InputError(f"The store has {what} to report on. `tracefit list` shows what it has.")
    kind, subject = found.row(0)[:2]
    if kind == "experiment":
        outcome = outcome_of(store, subject, execution)
        stem = _stem(
            "experiment {}" + (f" execution {outcome.execution}" if outcome.execution != 1 else ""), subject
        )
        return Report(stem, experiment_document(store, outcome), lambda: experiment_figures(store, outcome))
    if kind == "plan" and subject.startswith("cluster-"):
        cluster = ClusterResult.load(store, subject)
        return Report(_stem("{}", subject), cluster.document(), lambda: cluster_figures(cluster))
    if kind == "plan":
        stored = Plan.load(store, subject)
        return Report(
            _stem("{}", subject), plan_document(store, stored), lambda: plan.plan_figures(store, stored)
        )
    if kind == "run":
        return _run_report(store, subject)
    trace = store.query("SELECT * FROM traces WHERE trace = ?", [subject]).row(0, named=True)
    return Report(
        _stem("trace {}", subject),
        trace_document(store, trace),
        lambda: traffic_figures(store, subject, trace["version"], with_cache=True),
    )


def incident_report(explanation: Explanation) -> Report:
    stem = _stem("incidents {}", explanation.subject.run_id or explanation.subject.name)
    return Report(stem, incident_document(explanation), lambda: incident.incident_figures(explanation))


def _run_report(store: Store, run_id: str) -> Report:
    require_runs(store, [run_id])
    runs = runs_where(store, f"run_id = {literal(run_id)}")
    run, summary, found = runs.row(0, named=True), run_document(store, runs), None
    if run["slo_classes_short"] or (run["slo_target"] and (run["slo_attainment"] or 0) < run["slo_target"]):
        try:
            stored = stored_runs(store, "run_id = ?", [run_id]).row(0, named=True)
            found = explain(run_subject(store, stored, ServerDescription(), None))
        except TracefitError as error:
            summary.trust.append(f"Its incidents could not be explained. {error}")
    if found and found.incidents:
        summary.evidence.append(f"{incident_document(found).decision}.")
        summary.warnings = [*summary.warnings, *found.warnings]
        summary.sections += incident_sections(found)
    return Report(
        _stem("run {}", run_id),
        summary,
        lambda: [
            *(
                each and replace(each, leads=False)
                for each in (incident.incident_figures(found)[:1] if found else ())
            ),
            *run_figures(store, run),
        ],
    )


def _stem(form: str, name: str) -> str:
    safe = re.sub(r"[^A-Za-z0-9_-]+", "-", form.format(name[:80])).strip("-").lower()
    if re.fullmatch(r"[a-z0-9_-]{1,80}", name):
        return safe
    return f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"  # other names could have become the same
