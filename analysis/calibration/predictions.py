"""Simulations of stored runs, which the `predicted_vs_measured` view puts beside them."""

from collections.abc import Sequence

from tracefit.analysis.calibration.cases import Case
from tracefit.analysis.store import Store
from tracefit.analysis.store.runs import Label, save_run
from tracefit.replay.simulator.calibration import Calibration
from tracefit.replay.simulator.simulate import simulate


def save_predictions(
    store: Store, cases: Sequence[Case], fitted: Calibration, before: Calibration | None = None
) -> None:
    """Each run among `cases` as it was predicted `before` (by default, built in), and as it is now."""
    for case in (case for case in cases if case.run_id):
        for calibration in (before, fitted):
            run = simulate(case.workload, case.load, case.fleet.on(case.fleet.replica.gpu, calibration))
            run.info.prediction = (run.info.prediction or {}) | {
                "of_run": case.run_id,
                "fitted_to_it": calibration is fitted,
            }
            save_run(store, run, Label(role="prediction"))
