"""From a log to token timings.

The names below are public; docs/python.md describes them. Sub-packages may change in any release.
"""

from typing import TYPE_CHECKING

from tracefit.replay.core import exports

if TYPE_CHECKING:
    from tracefit.replay.core.errors import InputError, RunError, TracefitError
    from tracefit.replay.runs.run import Run
    from tracefit.replay.simulator.fleet import Deployment
    from tracefit.replay.simulator.simulate import simulate
    from tracefit.replay.traces.options import ReadOptions
    from tracefit.replay.traces.trace import Trace
    from tracefit.replay.workload.fit import fit
    from tracefit.replay.workload.options import Load, Selection
    from tracefit.replay.workload.profile import Profile
    from tracefit.replay.workload.select import select
    from tracefit.replay.workload.synth import shape_trace, synth

__all__ = [
    "Deployment",
    "InputError",
    "Load",
    "Profile",
    "ReadOptions",
    "Run",
    "RunError",
    "Selection",
    "Trace",
    "TracefitError",
    "fit",
    "select",
    "shape_trace",
    "simulate",
    "synth",
]
__getattr__ = exports(
    __name__,
    {
        "core.errors": "InputError RunError TracefitError",
        "runs.run": "Run",
        "simulator.fleet": "Deployment",
        "simulator.simulate": "simulate",
        "traces.options": "ReadOptions",
        "traces.trace": "Trace",
        "workload.fit": "fit",
        "workload.options": "Load Selection",
        "workload.profile": "Profile",
        "workload.select": "select",
        "workload.synth": "shape_trace synth",
    },
)
