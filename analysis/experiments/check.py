"""The `check` job: a quick re-run, judged against the history of one endpoint and workload, and its noise."""

import math
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from typing import Any

import numpy as np
import polars as pl
from scipy.special import stdtrit

from tracefit.analysis.comparison.estimates import RATES
from tracefit.analysis.document.model import Document, Row, Table
from tracefit.analysis.document.result import Result
from tracefit.analysis.experiments.replay import connected, measure
from tracefit.analysis.jobs.job import StoreOrPath, job
from tracefit.analysis.jobs.requests import CheckRequest
from tracefit.analysis.metrics.slo import Slo
from tracefit.analysis.store import Store, open_store
from tracefit.analysis.store.damage import require_runs
from tracefit.analysis.store.diagnostics import with_codes
from tracefit.analysis.store.runs import Label
from tracefit.replay.backends.backend import Server
from tracefit.replay.servers.endpoint import ReadSecret
from tracefit.replay.workload.options import Load
from tracefit.replay.workload.workload import Workload

FEWEST_RUNS = 3
_WARM_UP_REQUESTS = 3
_MOST_RUNS = 30  # the latest ones
_FALSE_ALARMS = 0.01  # a check, over all its metrics
_SMALLEST_CHANGE = 0.03  # however quiet the history
# What says nothing of where or whose the server is. A model's name may be a path, so it is left out.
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
_VERDICTS = {
    "ok": "No regression.",
    "regression": "REGRESSION. If the change was meant, run the check once with --reset.",
    "doubtful": "Not judged: the client fell behind or the server had other traffic. Run it again.",
    "reset": "The history starts again at this run.",
    "learning": "Not judged yet: a check needs three earlier runs of these requests on this server.",
}
_FINDINGS = ("metric", "value", "usual", "change_pct", "limit_pct", "history", "verdict")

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
class CheckResult(Result):
    run: Row  # of run_summary
    findings: list[MetricFinding]
    share: bool = False  # whether it must name no URL, host, trace, tenant or key

    @property
    def verdict(self) -> str:
        verdicts = {finding.verdict for finding in self.findings}
        return next(v for v in ("regression", "doubtful", "reset", "learning", "ok") if v in verdicts)

    @property
    def regressions(self) -> str:
        """What got worse, in words."""
        return ", ".join(
            f"{each.metric} is {each.value:,.4g} where {each.usual:,.4g} is usual"
            for each in self.findings
            if each.verdict == "regression"
        )

    @property
    def warnings(self) -> list[str]:
        return [] if self.share else list(self.run["warnings"])

    @property
    def exit_status(self) -> int:
        return int(self.verdict in ("regression", "doubtful"))

    def as_json(self) -> dict[str, Any]:
        run = {name: self.run[name] for name in _SHARED} if self.share else self.run
        return {"verdict": self.verdict, "findings": [asdict(finding) for finding in self.findings], **run}

    def document(self) -> Document:
        run = self.run
        engine = " ".join(filter(None, (run["engine"], run["engine_version"])))
        return Document(
            "Check" if self.share else f"Run {run['run_id']} of {run['trace']} ({run['workload']})",
            _VERDICTS[self.verdict],
            run["source"],
            evidence=[f"{run['requests']:,} requests at {run['load']} on {engine}."],
            table=Table(_FINDINGS, [[getattr(each, name) for name in _FINDINGS] for each in self.findings]),
            warnings=self.warnings,
        )


@job(CheckRequest)
def check(store: StoreOrPath, request: CheckRequest) -> CheckResult:
    """Replay a trace, and judge it against earlier runs of it on this server."""
    return check_url(open_store(store), request, request.judging.slo)


def check_url(
    store: Store,
    request: CheckRequest,
    slo: Slo | None,
    read_secret: ReadSecret | None = None,
    now: datetime | None = None,
) -> CheckResult:
    """The job's work. A flow has an SLO that is read already, and its own secrets and clock."""
    label = Label(price_per_hour=request.judging.price, slo=slo)
    with connected(store, request, read_secret, now) as (server, workload):
        result = run_check(store, server, workload, request.load, label, reset=request.reset)
    return replace(result, share=request.share)


def run_check(
    store: Store, server: Server, workload: Workload, load: Load, label: Label, *, reset: bool = False
) -> CheckResult:
    """Warm the server up, replay the workload once, and judge the run."""
    workload = server.prepare(workload, load)
    server.warm_up(workload, load, _WARM_UP_REQUESTS)
    return judge_run(store, measure(store, server, workload, load, label), reset=reset)


def judge_run(store: Store, run_id: str, *, reset: bool = False) -> CheckResult:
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
    return CheckResult(run, findings)


def _judge(metric: str, value: float, history: pl.Series, metrics: int, client_late: bool) -> MetricFinding:
    """Judge one metric against a one-sided prediction interval for the logarithm of the next run's value."""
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
