"""One scheduler stepped from Python: by the emulator on the wall clock, and by tests one step at a time."""

from tracefit.replay.simulator.engine import clock, scheduler
from tracefit.replay.simulator.engine.compiled import entry_point
from tracefit.replay.simulator.engine.state import Records, State


@entry_point
def add(s: State, index: int) -> None:
    """Queue the request in row `index`."""
    scheduler.add(s, s.engines[0], index)


@entry_point
def abort(s: State, index: int) -> None:
    """End it. Its row may be used again once all the tokens that it has generated are delivered."""
    scheduler.abort(s, s.engines[0], index)


@entry_point
def deliver(s: State) -> int:
    """Finish the oldest step. Returns how many requests of the current batch emitted a token."""
    return scheduler.deliver(s, s.engines[0])


@entry_point
def schedule(s: State, costs: Records) -> bool:
    """Plan a step at the engine's `wake_ns`, and move that on. False if the engine has nothing to do."""
    engine = s.engines[0]
    if scheduler.is_idle(engine):
        return False
    scheduler.schedule(s, engine)
    clock.time_step(costs[0], engine)
    return True
