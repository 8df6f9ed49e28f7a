"""The `plan` job."""

import logging
from dataclasses import dataclass, field
from typing import Any

from tracefit.analysis.document.model import Document, Row, Section
from tracefit.analysis.document.result import Result
from tracefit.analysis.jobs.job import StoreOrPath, job
from tracefit.analysis.planning.document import plan_document
from tracefit.analysis.planning.plan import make_plan, read_problem, stored_plan
from tracefit.analysis.planning.question import PlanRequest
from tracefit.analysis.planning.verify import read_server, write_verifications
from tracefit.analysis.store import Store, open_store
from tracefit.replay.backends.settings import read_variable

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlanResult(Result):
    store: Store = field(repr=False)
    record: Row  # its row of `plans`, with its `candidates`, those `rejected`, and the files to `verify`

    @property
    def plan_id(self) -> str:
        return str(self.record["plan_id"])

    @property
    def warnings(self) -> list[str]:
        return list(self.record["warnings"])

    def as_json(self) -> dict[str, Any]:
        return self.record

    def document(self) -> Document:
        plan = self.record
        if "calibrations" in plan:
            steps = [
                f"Calibrated on what was measured: --calibration {file}" for file in plan["calibrations"]
            ]
        else:
            steps = [f"To measure a finalist: tracefit run {file}" for file in plan["verify"]]
        steps += [
            f"For the page: tracefit report {self.plan_id}",
            f"All {len(plan['candidates']) + len(plan['rejected']):,} candidates are in the plan_candidates "
            "view, where `reason` says why one lost.",
        ]
        document = plan_document(self.store, plan)
        document.sections.append(Section("Next", steps))
        return document


@job(PlanRequest)
def plan(store: StoreOrPath, request: PlanRequest) -> PlanResult:
    """Find the cheapest fleets that meet an SLO in every hour of a trace, by simulation."""
    store = open_store(store)
    problem = read_problem(store, request, read_variable)
    checking, files = request.checking, []
    tables = read_server(checking.server, problem.space)
    planned = make_plan(store, problem)
    if checking.verify:
        files = write_verifications(
            store, planned, checking.out or store.root / "plans", tables, checking.finalists
        )
        if not files:
            log.warning("No candidate comes near the SLO, so there is nothing to verify.")
    return PlanResult(
        store, stored_plan(store, planned.plan_id) | {"verify": [str(each.file) for each in files]}
    )
