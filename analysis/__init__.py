"""From token timings to answers.

The names below are public; docs/python.md describes them. Sub-packages may change in any release.
"""

from typing import TYPE_CHECKING

from tracefit.replay.core.lazy import exports

if TYPE_CHECKING:
    from tracefit.analysis.metrics.slo import Slo
    from tracefit.analysis.metrics.summary import Summary, summarize
    from tracefit.analysis.planning.question import Question
    from tracefit.analysis.store import open_store
    from tracefit.analysis.store.query import connect
    from tracefit.analysis.store.traces import ingest, load_trace

__all__ = ["Question", "Slo", "Summary", "connect", "ingest", "load_trace", "open_store", "summarize"]
__getattr__ = exports(
    __name__,
    {
        "store.query": "connect",
        "planning.question": "Question",
        "metrics.slo": "Slo",
        "store": "open_store",
        "store.traces": "ingest load_trace",
        "metrics.summary": "Summary summarize",
    },
)
