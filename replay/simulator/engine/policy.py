"""vLLM's scheduling policy: who is admitted first, and who is preempted first."""

from tracefit.replay.core.compiled import compiled, inlined
from tracefit.replay.simulator.engine.lists import push_back, push_front
from tracefit.replay.simulator.engine.state import Record, State


@inlined
def _precedes(one: Record, other: Record) -> bool:
    return bool(one.priority < other.priority or (one.priority == other.priority and one.order < other.order))


@compiled
def enqueue(s: State, engine: Record, index: int, preempted: bool) -> None:
    """Put a request in the waiting queue."""
    requests, anchor = s.requests, engine.waiting
    engine.num_waiting += 1
    engine.only_decodes = False
    ahead, behind = requests[anchor].next, requests[anchor].prev
    at_front = preempted
    while engine.priority_scheduling:  # from both ends, since a backlog is mostly of one priority
        at_front = ahead == anchor or _precedes(requests[index], requests[ahead])
        if at_front or _precedes(requests[behind], requests[index]):
            break
        ahead, behind = requests[ahead].next, requests[behind].prev
    if at_front:
        push_back(requests, ahead, index)
    else:
        push_front(requests, behind, index)


@inlined
def next_victim(s: State, engine: Record) -> int:
    """The request that was admitted last, or the one that is last by priority and arrival."""
    victim: int = s.requests[engine.running].prev
    index = s.requests[victim].prev if engine.priority_scheduling else engine.running
    while index != engine.running:
        if _precedes(s.requests[victim], s.requests[index]):
            victim = index
        index = s.requests[index].prev
    return victim
