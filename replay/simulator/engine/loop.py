"""The event loop of a simulation: the client, the router and the replicas on one simulated clock.

At equal times the client acts first, so a request that arrives as a step is planned is in time for it.
"""

import numpy as np
from numpy.typing import NDArray

from tracefit.replay.simulator.engine import client, clock, recorder, scheduler
from tracefit.replay.simulator.engine.client import Client
from tracefit.replay.simulator.engine.clock import NEVER
from tracefit.replay.simulator.engine.compiled import entry_point, inlined
from tracefit.replay.simulator.engine.recorder import Recorder
from tracefit.replay.simulator.engine.routing import route
from tracefit.replay.simulator.engine.state import FINISHED, Record, Records, State
from tracefit.replay.simulator.engine.steady import is_steady, skip_steady_steps


@entry_point
def run(s: State, c: Client, r: Recorder, costs: Records, scratch: NDArray[np.int64], stop_ns: int) -> None:
    """Go on until every request is done, a buffer is full, or the clock reaches `stop_ns`."""
    pacing, cursors, cost = c.pacing[0], r.cursors[0], costs[0]
    while pacing.done < len(r.times) and not cursors.full:
        client_ns = client.next_event_ns(c, r.times)
        now = min(client_ns, cursors.next_sample_ns, stop_ns)
        # Replicas are independent until `now`, unless a reply makes the client act before then.
        first, last, until = 0, len(s.engines), now
        if pacing.listens:
            first, until = _earliest(s.engines, now)
            last = first + 1
        caught_up = not pacing.listens or s.engines[first].wake_ns >= now
        for replica in range(first, last):
            _advance(s, c, r, s.engines[replica], cost, scratch, until)
        if not caught_up or cursors.full or pacing.done == len(r.times):
            continue
        if now == stop_ns:
            return
        if now == client_ns:
            for _ in range(client.catch_up(c, r.times, now)):
                _send(s, c, r, cost, now)
        else:
            recorder.sample_replicas(s.engines, r, now)


@inlined
def _earliest(engines: Records, now: int) -> tuple[int, int]:
    """The replica that wakes first, and how far it may go before another, or the client, must have a turn."""
    first, until = 0, now
    for replica in range(1, len(engines)):
        later = replica
        if engines[replica].wake_ns < engines[first].wake_ns:
            first, later = replica, first
        until = min(until, engines[later].wake_ns + 1)
    return first, until


@inlined
def _advance(
    s: State, c: Client, r: Recorder, engine: Record, cost: Record, scratch: NDArray[np.int64], until: int
) -> None:
    """Step one replica up to `until`, or until it sends a reply that the client is listening for."""
    pacing = c.pacing[0]
    events = pacing.events
    while engine.wake_ns < until and pacing.events == events and not r.cursors[0].full:
        seen_ns = engine.wake_ns + int(cost.front_end)
        for position in range(scheduler.deliver(s, engine)):
            index = s.batches[engine.replica, engine.turn, position]
            recorder.note_token(r, s.requests[index], r.times[index], seen_ns)
            if s.requests[index].status == FINISHED:
                _reply(c, r, index, seen_ns)
        if scheduler.is_idle(engine):
            engine.wake_ns = NEVER
            return
        scheduler.schedule(s, engine)
        if engine.victims or engine.admitted:
            recorder.note_queue_changes(s, r, engine)
        recorder.note_cache_use(r, engine, engine.wake_ns)
        clock.time_step(cost, engine)
        if pacing.skips_steady and engine.wake_ns < until and pacing.events == events and is_steady(engine):
            skip_steady_steps(s, r, engine, cost, until, scratch)


@inlined
def _send(s: State, c: Client, r: Recorder, cost: Record, now: int) -> None:
    """Send the head of the client's queue. A request that could never fit is answered at once."""
    pacing = c.pacing[0]
    index = c.queue[pacing.sent]
    request, times = s.requests[index], r.times[index]
    times.sent_ns, times.replica = now, route(s, pacing.routing, request, pacing.sent)
    if pacing.closed:
        times.arrival_ns = now
    pacing.sent += 1
    pacing.in_flight += 1
    if request.prompt + request.output > pacing.longest_request:
        _reply(c, r, index, now + int(cost.front_end))
    else:
        engine = s.engines[times.replica]
        scheduler.add(s, engine, index)
        if engine.wake_ns == NEVER:
            engine.wake_ns = now


@inlined
def _reply(c: Client, r: Recorder, index: int, seen_ns: int) -> None:
    pacing = c.pacing[0]
    r.times[index].done = True
    pacing.done += 1
    if pacing.listens:
        client.push_event(c.events, pacing, seen_ns, index)
