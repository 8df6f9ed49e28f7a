"""Putting times on the scheduler's steps. Times are whole nanoseconds."""

from tracefit.replay.simulator.engine.compiled import inlined
from tracefit.replay.simulator.engine.pricing import batch_ns, duration_ns
from tracefit.replay.simulator.engine.state import Record

NEVER = 2**62


@inlined
def start_step(engine: Record, duration: int) -> None:
    """Queue the step that was scheduled at `wake_ns` on the GPU, and sleep until the oldest step returns."""
    start = max(engine.wake_ns, engine.busy_until_ns)
    engine.busy_until_ns = start + duration
    engine.wake_ns = start if engine.async_scheduling else engine.busy_until_ns


@inlined
def time_step(cost: Record, engine: Record) -> None:
    """`start_step` for the latest step. One with nothing to compute takes no time."""
    start_step(
        engine, duration_ns(cost, engine, batch_ns(cost, engine, engine.tokens)) if engine.tokens else 0
    )
