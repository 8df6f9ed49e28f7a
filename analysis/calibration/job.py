"""The `calibrate` job."""

import logging
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Any

from tracefit.analysis.calibration import calibrate as fitting
from tracefit.analysis.calibration.points import read_points
from tracefit.analysis.calibration.predictions import save_predictions
from tracefit.analysis.calibration.records import cases_of
from tracefit.analysis.document.model import Document, Table
from tracefit.analysis.document.result import Result
from tracefit.analysis.jobs.job import StoreOrPath, job
from tracefit.analysis.jobs.requests import CalibrateRequest
from tracefit.analysis.store import open_store
from tracefit.replay.core.errors import InputError
from tracefit.replay.workload.options import Selection

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CalibrateResult(fitting.Calibrated, Result):
    out: Path

    def as_json(self) -> dict[str, Any]:
        errors = [*map(asdict, self.errors)]
        return {
            "out": str(self.out),
            **self.calibration.model_dump(),
            "errors": errors,
            "warnings": self.warnings,
        }

    def document(self) -> Document:
        covered = ", ".join(f"{tested.model} on {tested.gpu}" for tested in self.calibration.tested)
        return Document(
            "",
            f"Wrote {self.out}, which applies to {covered}. Use it with --calibration {self.out}.",
            evidence=["The table has the median errors, in %."],
            table=Table(
                ("metric", "observations", "built in", "fitted", "held out"), [*map(astuple, self.errors)]
            ),
            warnings=self.warnings,
        )


@job(CalibrateRequest)
def calibrate(store: StoreOrPath, request: CalibrateRequest) -> CalibrateResult:
    """Fit the simulator's step time to your own measurements, and write the calibration."""
    sources, points, server, out = request.sources, request.points, request.server, request.out
    if not sources and not points:
        raise InputError("Name what to calibrate on: a run, an experiment, a log, or --points FILE.csv.")
    if server.calibration:
        raise InputError("A fit starts from the built-in step time. Drop --calibration.")
    described = server.model or server.serve or server.gpu or server.flags
    if not sources and (described or dict(request.selection) != dict(Selection())):
        raise InputError("Points take their model, GPU and flags from their own columns. Drop those options.")
    inputs = {Path(each).resolve() for each in (*sources, points) if each}
    if out.is_dir() or not out.parent.is_dir() or out.resolve() in inputs:
        raise InputError(f"Cannot write {out}. Name a file that is no input, in a folder that exists.")
    cases = [point.case for point in read_points(points, server.gpu_file)] if points else []
    for source in dict.fromkeys(sources):
        cases += cases_of(store := open_store(store), source, server, request.selection)
    log.info("Fitting to %d observations.", sum(len(case.observed) for case in cases))
    fitted = fitting.calibrate(cases)
    fitted.calibration.write(out)
    if any(case.run_id for case in cases):
        save_predictions(open_store(store), cases, fitted.calibration)
    return CalibrateResult(**vars(fitted), out=out)
