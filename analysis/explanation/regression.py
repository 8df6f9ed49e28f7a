"""Explaining the run in which a check found a regression."""

from collections.abc import Mapping
from typing import Any

from tracefit.analysis.explanation.incidents import Explanation, explain
from tracefit.analysis.explanation.subject import run_subject
from tracefit.analysis.jobs.requests import ServerDescription
from tracefit.analysis.metrics.slo import Slo
from tracefit.analysis.store import Store
from tracefit.analysis.store.rebuilding import stored_runs

# The limit that stands for a check's metric, and the share of requests that must keep it.
_LIMITS = {"ttft_p95_ms": ("ttft_ms", 0.95), "tpot_p50_ms": ("tpot_ms", 0.5)}


def explain_regression(store: Store, check: Mapping[str, Any]) -> Explanation:
    """A run may regress and still meet its SLO, or have none. So it is held to the limit that it broke."""
    slo = Slo(e2e_ms=1e9, attainment=1)  # where only failures regressed
    for finding in reversed(check["findings"]):
        if finding["verdict"] == "regression" and finding["metric"] in _LIMITS:
            name, share = _LIMITS[finding["metric"]]
            limit_ms = float(f"{finding['usual'] * (1 + finding['limit_pct'] / 100):.4g}")
            slo = Slo.model_validate({name: limit_ms, "attainment": share})
    run = stored_runs(store, "run_id = ?", [check["run_id"]]).row(0, named=True)
    return explain(run_subject(store, run, ServerDescription(), slo))
