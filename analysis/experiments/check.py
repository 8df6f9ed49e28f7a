"""A quick re-run against the history of one endpoint and workload, judged by that history's own noise."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import polars as pl
from scipy.special import stdtrit

from tracefit.analysis.comparison.estimates import RATES
from tracefit.analysis.experiments.replay import Target
from tracefit.analysis.store import Store
from tracefit.analysis.store.damage import require_runs
from tracefit.analysis.store.diagnostics import with_codes
from tracefit.analysis.store.runs import Label
from tracefit.replay.workload.options import Load
from tracefit.replay.workload.workload import Workload

FEWEST_RUNS = 3
_WARM_UP_REQUESTS = 3
_MOST_RUNS = 30  # the latest ones
_FALSE_ALARMS = 0.01  # a check, over all its metrics
_SMALLEST_CHANGE = 0.03  # however quiet the history
# Settings that say nothing of where or whose the server is. A local model's name may be a path, so it is left
# out.
_SHARED = (
    "load",
    "source",
    "engine",
    "engine_version",
    "gpu",
    "gpu_count",
    "requests",
    "failed",
    "prompt_tokens",
    "output_tokens",
)

_ALIKE = """
SELECT s.*, o.engine, o.engine_version, v.verdicts,
    s.run_id IN (SELECT run_id FROM diagnostics WHERE code = 'other_traffic') AS shared
FROM runs AS r
JOIN runs AS o ON o.endpoint = r.endpoint AND o.workload_digest = r.workload_digest AND o.load = r.load
    AND o.cache = r.cache AND o.source = r.source AND o.model = r.model AND o.experiment IS NULL
    AND o.started_at <= r.started_at
JOIN run_summary AS s ON s.run_id = o.run_id
LEFT JOIN (SELECT run_id, list(verdict) AS verdicts FROM parts.checks GROUP BY run_id) AS v
    ON v.run_id = o.run_id
WHERE r.run_id = ?
ORDER BY o.started_at
"""


@dataclass(frozen=True)
class MetricFinding:
    """A row of `checks`."""

    metric: str
    value: float | None
    verdict: str
    history: int = 0
    usual: float | None = None
    change_pct: float | None = None
    limit_pct: float | None = None


@dataclass(frozen=True)
class Check:
    run: dict[str, Any]  # its run_summary row
    findings: list[MetricFinding]

    @property
    def verdict(self) -> str:
        verdicts = {finding.verdict for finding in self.findings}
        return next(v for v in ("regression", "doubtful", "reset", "learning", "ok") if v in verdicts)

    def as_json(self, *, share: bool = False) -> dict[str, Any]:
        """With `share`, only what names no URL, host, trace, tenant or key."""
        run = {name: self.run[name] for name in _SHARED} if share else self.run
        return {"verdict": self.verdict, "findings": [asdict(finding) for finding in self.findings], **run}


def run_check(
    store: Store, target: Target, workload: Workload, load: Load, label: Label, *, reset: bool = False
) -> Check:
    """Warm the server up, replay the workload once, and judge the run."""
    workload = target.prepare(workload, load)
    target.warm_up(workload, load, _WARM_UP_REQUESTS)
    return judge_run(store, target.measure(store, workload, load, label), reset=reset)


def judge_run(store: Store, run_id: str, *, reset: bool = False) -> Check:
    """Judge a finished run and store the findings. With `reset`, a new history starts at this run."""
    require_runs(store, ())  # or a history that has lost runs would pass for the whole of it
    alike = store.query(_ALIKE, [run_id])
    run = alike.filter(run_id=run_id).drop("verdicts").row(0, named=True)
    shared = run.pop("shared")
    run["warnings"] = with_codes(store, run_id, run["warnings"] or ())
    earlier = alike.filter(pl.col("run_id") != run_id).with_columns(pl.col("verdicts").fill_null([]))
    resets = pl.col("verdicts").list.contains("reset").cum_sum()
    # A regression never becomes the new normal by itself.
    history = (
        earlier.filter(resets == resets.max())
        .filter(
            ~pl.col("verdicts").list.contains("regression"),
            ~(pl.col("client_late") | pl.col("shared")),
            status="complete",
            failed=0,
        )
        .tail(_MOST_RUNS)
    )
    metrics = ["output_tok_s"] if run["load"].startswith("concurrency") else []
    metrics = [name for name in (*metrics, "ttft_p95_ms", "tpot_p50_ms") if run[name]]
    if shared or reset:  # a run that shared its server neither passes nor starts a history
        findings = [MetricFinding(name, run[name], "doubtful" if shared else "reset") for name in metrics]
    else:
        findings = [
            _judge(name, run[name], history[name], len(metrics), run["client_late"]) for name in metrics
        ]
    if run["failed"] or not findings:
        findings.append(MetricFinding("failed", run["failed"], "regression", history.height, usual=0))
    store.append(
        "checks",
        pl.DataFrame(map(asdict, findings), infer_schema_length=None).with_columns(run_id=pl.lit(run_id)),
    )
    return Check(run, findings)


def _judge(metric: str, value: float, history: pl.Series, metrics: int, client_late: bool) -> MetricFinding:
    """Against a one-sided prediction interval for the next run's log."""
    logs = np.log(history.filter(history > 0).to_numpy())
    count = len(logs)
    if count < FEWEST_RUNS:
        return MetricFinding(metric, value, "learning", count)
    margin = (
        float(stdtrit(count - 1, 1 - _FALSE_ALARMS / metrics)) * logs.std(ddof=1) * math.sqrt(1 + 1 / count)
    )
    worse = -1 if metric in RATES else 1
    limit = max(float(margin), math.log1p(_SMALLEST_CHANGE))
    change = math.log(value) - float(logs.mean())
    verdict = "regression" if worse * change > limit else "ok"
    if client_late and verdict == "regression":  # a late client can only make a run look worse
        verdict = "doubtful"
    return MetricFinding(
        metric,
        value,
        verdict,
        count,
        math.exp(logs.mean()),
        100 * math.expm1(change),
        100 * math.expm1(worse * limit),
    )
