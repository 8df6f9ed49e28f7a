"""Schedulers stepped from Python: by the emulator on the wall clock, and by tests one step at a time."""

from tracefit.replay.core.compiled import by_reference, entry_point
from tracefit.replay.simulator.engine import clock, routing, scheduler
from tracefit.replay.simulator.engine.state import Records, State


@entry_point
def add(state: State, index: int, first: int, replicas: int, now: int) -> int:
    """Queue row `index` on the least loaded of `replicas` from `first` on. Returns the engine."""
    s = by_reference(state)
    request = s.requests[index]
    replica = routing.choose_replica(s, routing.LEAST_LOADED, request, request.identity, first, replicas)
    number = routing.choose_engine(s, replica)
    scheduler.add(s, s.engines[number], index)
    clock.wake(s, s.engines[number], now)
    return number


@entry_point
def abort(state: State, number: int, index: int) -> None:
    """End it. Its row may be used again once it has no tokens in flight."""
    s = by_reference(state)
    scheduler.abort(s, s.engines[number], index)


@entry_point
def deliver(state: State, number: int) -> int:
    """Finish an engine's oldest step. Returns how many entries its current batch has."""
    s = by_reference(state)
    return scheduler.deliver(s, s.engines[number])


@entry_point
def hand_over(state: State, costs: Records, number: int, index: int, now: int) -> int:
    """Send a request on that an engine has prefilled. Returns when it reaches the decode pool."""
    s = by_reference(state)
    scheduler.hand_over(s.requests[index])
    return clock.transfer(costs[s.engines[number].pool], s.engines[number], s.requests[index], now)


@entry_point
def schedule(state: State, costs: Records, first: int) -> bool:
    """Plan a step of the engines in lockstep at `wake_ns`, and move that on. False if they have no work."""
    s = by_reference(state)
    leader, busy = s.engines[first], False
    for number in range(first, first + leader.lockstep):
        busy |= not scheduler.is_idle(s.engines[number])
    if not busy:
        leader.wake_ns = clock.NEVER
        return False
    for number in range(first, first + leader.lockstep):
        clock.end_loads(s, s.engines[number], leader.wake_ns)
        scheduler.schedule(s, s.engines[number])
    clock.time_step(s, costs[leader.pool], leader)
    return True
