"""Schedulers stepped from Python: by the emulator on the wall clock, and by tests one step at a time."""

from tracefit.replay.simulator.engine import clock, routing, scheduler
from tracefit.replay.simulator.engine.compiled import entry_point
from tracefit.replay.simulator.engine.state import Records, State


@entry_point
def add(s: State, index: int, first: int, replicas: int, now: int) -> int:
    """Queue row `index` on the least loaded of `replicas` from `first` on. Returns the engine."""
    number = routing.route(
        s, routing.LEAST_LOADED, s.requests[index], s.requests[index].identity, first, replicas
    )
    scheduler.add(s, s.engines[number], index)
    clock.wake(s, s.engines[number], now)
    return number


@entry_point
def abort(s: State, number: int, index: int) -> None:
    """End it. Its row may be used again once it has no tokens in flight."""
    scheduler.abort(s, s.engines[number], index)


@entry_point
def deliver(s: State, number: int) -> int:
    """Finish an engine's oldest step. Returns how many entries its current batch has."""
    return scheduler.deliver(s, s.engines[number])


@entry_point
def hand_over(s: State, costs: Records, number: int, index: int, now: int) -> int:
    """Send a request on that an engine has prefilled. Returns when it reaches the decode pool."""
    scheduler.hand_over(s.requests[index])
    return clock.transfer(costs[0], s.engines[number], s.requests[index], now)


@entry_point
def schedule(s: State, costs: Records, first: int) -> bool:
    """Plan a step of the engines in lockstep at `wake_ns`, and move that on. False if they have no work."""
    leader, busy = s.engines[first], False
    for number in range(first, first + leader.lockstep):
        busy |= not scheduler.is_idle(s.engines[number])
    if not busy:
        leader.wake_ns = clock.NEVER
        return False
    for number in range(first, first + leader.lockstep):
        scheduler.schedule(s, s.engines[number])
    clock.time_step(s, costs[0], leader)
    return True
