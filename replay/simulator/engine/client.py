"""The simulated load generator: when each request arrives, and when it is sent."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracefit.replay.core.compiled import compiled, inlined
from tracefit.replay.simulator.engine.clock import NEVER
from tracefit.replay.simulator.engine.state import NONE, Record, Records, record

PACING = record(
    ("closed", np.bool_),  # a request arrives only when it can be sent
    ("listens", np.bool_),  # what an engine finishes decides when requests arrive or are sent
    ("limit", np.int64),  # of requests in flight
    ("gate", np.int64),
    ("gate_timeout_ns", np.int64),
    ("routing", np.int64),
    ("replicas", np.int64),
    ("prefill_replicas", np.int64),
    ("long_replicas", np.int64),  # the last of `replicas`
    ("long_prompt_tokens", np.int64),
    ("long_sent", np.int64),
    ("poll_every_ns", np.int64),
    ("next_poll_ns", np.int64),
    ("handed_over", np.int64),
    ("arrived", np.int64),  # how many of `recorded` have
    ("held", np.int64),  # how many of `queue` have arrived
    ("sent", np.int64),  # and been sent
    ("in_flight", np.int64),
    ("done", np.int64),
    ("events", np.int64),
)
EVENT = record(("t_ns", np.int64), ("request", np.int64))  # its reply, its hand-over or its arrival
TURN = record(
    ("next", np.int64), ("think_ns", np.int64)
)  # the session's next request, and the pause before it


class Client(NamedTuple):
    pacing: Records  # one record
    recorded: NDArray[np.int64]  # the requests whose arrival is known beforehand, in order
    turns: Records
    queue: NDArray[np.int64]
    events: Records  # a binary heap
    sessions: NDArray[np.int64]  # of each request
    homes: NDArray[np.int64]  # the replica that each session went to last


@inlined
def _before(t_ns: int, request: int, event: Record) -> bool:
    return bool(t_ns < event.t_ns or (t_ns == event.t_ns and request < event.request))


@compiled
def push_event(events: Records, pacing: Record, t_ns: int, request: int) -> None:
    node = pacing.events
    pacing.events += 1
    while node and _before(t_ns, request, events[(node - 1) // 2]):
        events[node] = events[(node - 1) // 2]
        node = (node - 1) // 2
    events[node].t_ns, events[node].request = t_ns, request


@inlined
def _pop_event(events: Records, pacing: Record) -> int:
    first: int = events[0].request
    pacing.events -= 1
    last, node = events[pacing.events], 0
    while 2 * node + 1 < pacing.events:
        child = 2 * node + 1
        if child + 1 < pacing.events and _before(
            events[child + 1].t_ns, events[child + 1].request, events[child]
        ):
            child += 1
        if _before(last.t_ns, last.request, events[child]):
            break
        events[node] = events[child]
        node = child
    events[node] = last
    return first


@inlined
def _gate_deadline(c: Client, times: Records) -> int:
    pacing = c.pacing[0]
    if not pacing.gate or pacing.in_flight or pacing.sent == pacing.held:
        return NEVER
    deadline: int = times[c.queue[pacing.sent]].arrival_ns + pacing.gate_timeout_ns
    return deadline


@inlined
def next_event_ns(c: Client, times: Records) -> int:
    """When the client next has something to do."""
    pacing = c.pacing[0]
    soonest = _gate_deadline(c, times)
    if pacing.arrived < len(c.recorded):
        soonest = min(soonest, times[c.recorded[pacing.arrived]].arrival_ns)
    return min(soonest, c.events[0].t_ns) if pacing.events else soonest


@inlined
def take_transferred(c: Client, times: Records, now: int) -> int:
    """The request whose cache reaches the decode pool by `now`, if that is the next event."""
    pacing = c.pacing[0]
    if pacing.events and c.events[0].t_ns <= now and times[c.events[0].request].in_transfer:
        times[c.events[0].request].in_transfer = False
        return _pop_event(c.events, pacing)
    return NONE


@compiled
def catch_up(c: Client, times: Records, now: int) -> int:
    """Take in the arrivals and replies up to `now`. Returns how many requests of the queue to send."""
    pacing = c.pacing[0]
    while pacing.arrived < len(c.recorded) and times[c.recorded[pacing.arrived]].arrival_ns <= now:
        c.queue[pacing.held] = c.recorded[pacing.arrived]
        pacing.held += 1
        pacing.arrived += 1
    while pacing.events and c.events[0].t_ns <= now and not times[c.events[0].request].in_transfer:
        request = _pop_event(c.events, pacing)
        if times[request].done:
            pacing.in_flight -= 1
            if c.turns[request].next != NONE:
                push_event(c.events, pacing, now + c.turns[request].think_ns, c.turns[request].next)
        else:
            times[request].arrival_ns = now
            c.queue[pacing.held] = request
            pacing.held += 1

    waiting: int = pacing.held - pacing.sent
    if not pacing.gate:
        return min(waiting, int(pacing.limit - pacing.in_flight))
    opens = not pacing.in_flight and (waiting >= pacing.gate or _gate_deadline(c, times) <= now)
    return min(waiting, int(pacing.gate)) if opens else 0
