"""From token timings to answers.

The names below are public; docs/python.md describes them. Sub-packages may change in any release.
"""

from typing import TYPE_CHECKING

from tracefit.replay.core import exports

if TYPE_CHECKING:
    from tracefit.analysis.caching.cache import cache
    from tracefit.analysis.caching.kv import kv
    from tracefit.analysis.calibration.calibrate import calibrate
    from tracefit.analysis.cluster.manifests import manifests
    from tracefit.analysis.cluster.plan import plan
    from tracefit.analysis.experiments.check import check
    from tracefit.analysis.experiments.compare import compare
    from tracefit.analysis.experiments.replay import replay
    from tracefit.analysis.experiments.run import run
    from tracefit.analysis.metrics.slo import Slo
    from tracefit.analysis.metrics.summary import Summary, summarize
    from tracefit.analysis.planning.question import Question
    from tracefit.analysis.reports.explain import explain
    from tracefit.analysis.reports.sharing import export, sync
    from tracefit.analysis.reports.writing import report
    from tracefit.analysis.runs.simulate import simulate
    from tracefit.analysis.store import open_store
    from tracefit.analysis.store.loading import load_trace
    from tracefit.analysis.store.query import connect
    from tracefit.analysis.traffic.fit import fit
    from tracefit.analysis.traffic.ingest import ingest
    from tracefit.analysis.watching.watch import watch

__all__ = [
    "Question",
    "Slo",
    "Summary",
    "cache",
    "calibrate",
    "check",
    "compare",
    "connect",
    "explain",
    "export",
    "fit",
    "ingest",
    "kv",
    "load_trace",
    "manifests",
    "open_store",
    "plan",
    "replay",
    "report",
    "run",
    "simulate",
    "summarize",
    "sync",
    "watch",
]
__getattr__ = exports(
    __name__,
    {
        "caching.cache": "cache",
        "caching.kv": "kv",
        "calibration.calibrate": "calibrate",
        "cluster.manifests": "manifests",
        "cluster.plan": "plan",
        "experiments.check": "check",
        "experiments.compare": "compare",
        "experiments.replay": "replay",
        "experiments.run": "run",
        "metrics.slo": "Slo",
        "metrics.summary": "Summary summarize",
        "planning.question": "Question",
        "reports.explain": "explain",
        "reports.sharing": "export sync",
        "reports.writing": "report",
        "runs.simulate": "simulate",
        "store": "open_store",
        "store.loading": "load_trace",
        "store.query": "connect",
        "traffic.fit": "fit",
        "traffic.ingest": "ingest",
        "watching.watch": "watch",
    },
)
