"""Prefect flows and the command line.

The names below are public; docs/python.md describes them. Modules may change in any release.
"""

from typing import TYPE_CHECKING

from tracefit.replay.core import exports

if TYPE_CHECKING:
    from tracefit.flows.check import check_flow
    from tracefit.flows.experiment import experiment_flow
    from tracefit.flows.nightly import nightly_flow
    from tracefit.flows.plan import plan_flow
    from tracefit.flows.reap import reap_flow
    from tracefit.flows.traffic import fit_flow, ingest_flow
    from tracefit.flows.watch import watch_flow

__all__ = [
    "check_flow",
    "experiment_flow",
    "fit_flow",
    "ingest_flow",
    "nightly_flow",
    "plan_flow",
    "reap_flow",
    "watch_flow",
]
__getattr__ = exports(
    __name__,
    {
        "check": "check_flow",
        "experiment": "experiment_flow",
        "nightly": "nightly_flow",
        "plan": "plan_flow",
        "reap": "reap_flow",
        "traffic": "fit_flow ingest_flow",
        "watch": "watch_flow",
    },
)
