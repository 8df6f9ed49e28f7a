"""The `compare` job: the verdict of an experiment, of two runs, or of figures measured elsewhere."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tracefit.analysis.comparison import wording
from tracefit.analysis.comparison.compare import compare_figures, compare_runs, read_figures
from tracefit.analysis.document.model import Document, Table
from tracefit.analysis.document.result import Result
from tracefit.analysis.experiments.document import experiment_document
from tracefit.analysis.experiments.outcome import Outcome, outcome_of
from tracefit.analysis.jobs.job import StoreOrPath, job
from tracefit.analysis.jobs.requests import CompareRequest
from tracefit.analysis.store import Store, open_store
from tracefit.replay.core.errors import InputError


@dataclass(frozen=True)
class CompareResult(Result):
    outcome: Outcome
    store: Store | None = field(default=None, repr=False)  # that has the experiment, if it is one

    @property
    def warnings(self) -> list[str]:
        return self.outcome.warnings

    def as_json(self) -> dict[str, Any]:
        return self.outcome.as_json()

    def document(self) -> Document:
        if self.store:
            return experiment_document(self.store, self.outcome)
        rows = self.outcome.comparisons
        first, *others = wording.answers(rows) or ["There is no figure that both have."]
        return Document(
            self.outcome.experiment,
            first,
            rows[0]["source"] if rows else None,
            caution="Not decision-eligible",
            evidence=others,
            table=Table(wording.TABLE_COLUMNS, wording.table(rows)),
            trust=wording.cautions(rows),
        )


@job(CompareRequest)
def compare(store: StoreOrPath, request: CompareRequest) -> CompareResult:
    """Give the verdict of a stored experiment, of two runs, or of throughputs measured elsewhere."""
    name, *other = request.subjects
    if other:
        rows = compare_runs(open_store(store, create=False), name, other[0], request.price)
        return CompareResult(Outcome(f"{other[0]} against {name}", None, rows, {}, []))
    if (path := Path(name)).is_file():
        rows = compare_figures(path.stem, *read_figures(path), request.price)
        return CompareResult(Outcome(path.stem, None, rows, {}, []))
    if path.suffix.lower() == ".csv":
        raise InputError(f"There is no file {path}. Check the path.")
    store = open_store(store, create=False)
    return CompareResult(outcome_of(store, name, request.execution, request.price), store)
