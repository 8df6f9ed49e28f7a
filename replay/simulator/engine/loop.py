"""The event loop of a simulation: the client, the router and the replicas on one simulated clock.

At equal times the client acts first, so a request that arrives as a step is planned is in time for it.
"""

import numpy as np
from numpy.typing import NDArray

from tracefit.replay.simulator.engine import client, clock, recorder, scheduler
from tracefit.replay.simulator.engine.client import Client
from tracefit.replay.simulator.engine.clock import NEVER
from tracefit.replay.simulator.engine.compiled import entry_point, inlined, merged
from tracefit.replay.simulator.engine.recorder import Recorder
from tracefit.replay.simulator.engine.reference import by_reference
from tracefit.replay.simulator.engine.routing import route
from tracefit.replay.simulator.engine.state import FINISHED, NONE, Record, Records, State
from tracefit.replay.simulator.engine.steady import is_steady, skip_steady_steps


@entry_point
def run(
    state: State, sender: Client, records: Recorder, costs: Records, scratch: NDArray[np.int64], stop_ns: int
) -> None:
    """Go on until every request is done, a buffer is full, or the clock reaches `stop_ns`."""
    s, c, r = by_reference(state), by_reference(sender), by_reference(records)
    pacing, cursors, cost = c.pacing[0], r.cursors[0], costs[0]
    while pacing.done < len(r.times) and not cursors.full:
        client_ns = client.next_event_ns(c, r.times)
        now = min(client_ns, cursors.next_sample_ns, stop_ns)
        # Engines in no lockstep are independent until `now`, unless a reply makes the client act before then.
        first, last, until = 0, len(s.engines), now
        if pacing.listens:
            first, until = _earliest(s.engines, now)
            last = first + 1
        caught_up = not pacing.listens or s.engines[first].wake_ns >= now
        for number in range(first, last, s.engines[0].lockstep):
            _advance(s, c, r, s.engines[number], cost, scratch, until)
        if not caught_up or cursors.full or pacing.done == len(r.times):
            continue
        if now == stop_ns:
            return
        index = client.take_transferred(c, r.times, now)
        if index != NONE:
            _add(s, c, r, index, pacing.handed_over, 0, pacing.replicas, now)
            pacing.handed_over += 1
        elif now == client_ns:
            for _ in range(client.catch_up(c, r.times, now)):
                _send(s, c, r, now)
        else:
            recorder.sample_replicas(s.engines, r, now)


@inlined
def _earliest(engines: Records, now: int) -> tuple[int, int]:
    """The engine that wakes first, and how far it may go before another, or the client, must have a turn."""
    first, until = 0, now
    for number in range(1, len(engines)):
        later = number
        if engines[number].wake_ns < engines[first].wake_ns:
            first, later = number, first
        until = min(until, engines[later].wake_ns + 1)
    return first, until


@merged
def _advance(
    s: State, c: Client, r: Recorder, leader: Record, cost: Record, scratch: NDArray[np.int64], until: int
) -> None:
    """Step engines in lockstep up to `until`, or until they finish a request that the client listens for."""
    pacing = c.pacing[0]
    events = pacing.events
    while leader.wake_ns < until and pacing.events == events and not r.cursors[0].full:
        now, idle, steady = leader.wake_ns, True, pacing.skips_steady
        for number in range(leader.number, leader.number + leader.lockstep):
            engine = s.engines[number]
            _deliver(s, c, r, engine, cost, now)
            idle &= scheduler.is_idle(engine)
            scheduler.schedule(s, engine)
            if engine.victims or engine.admitted:
                recorder.note_queue_changes(s, r, engine, now)
            recorder.note_cache_use(s, r, engine, now)
            steady = steady and is_steady(s, engine)
        if idle:
            leader.wake_ns = NEVER
            return
        clock.time_step(s, cost, leader)
        if steady and leader.wake_ns < until and pacing.events == events:
            skip_steady_steps(s, r, leader, cost, until, scratch)


@merged
def _deliver(s: State, c: Client, r: Recorder, engine: Record, cost: Record, now: int) -> None:
    requests, all_times, batch = s.requests, r.times, s.batches[engine.number, engine.turn]
    for position in range(scheduler.deliver(s, engine)):
        entry = batch[position]
        if not entry.emits:
            continue
        request, times = requests[np.uint32(entry.request)], all_times[np.uint32(entry.request)]
        seen_ns = now + times.delay_ns
        if engine.prefills_only:
            scheduler.hand_over(request)
            times.in_transfer = True
            client.push_event(
                c.events, c.pacing[0], clock.transfer(cost, engine, request, seen_ns), entry.request
            )
            continue
        if entry.drafts > 0 and times.measured:
            r.current[engine.replica].draft_tokens += entry.drafts
            r.current[engine.replica].accepted_tokens += entry.emits - 1
        if recorder.is_streamed(engine, request, times.streamed):
            recorder.note_tokens(r, request, times, seen_ns)
        if request.status == FINISHED:
            _reply(c, r, entry.request, seen_ns)


@merged
def _send(s: State, c: Client, r: Recorder, now: int) -> None:
    """Send the head of the client's queue. A request that could never fit is answered at once."""
    pacing = c.pacing[0]
    index = c.queue[pacing.sent]
    request, times = s.requests[index], r.times[index]
    times.sent_ns = now
    if pacing.closed:
        times.arrival_ns = now
    if request.prompt + request.output > pacing.longest_request:
        times.replica = pacing.sent % pacing.replicas
        _reply(c, r, index, now + times.delay_ns)
    else:
        first = pacing.replicas if pacing.prefill_replicas else 0
        _add(s, c, r, index, pacing.sent, first, pacing.prefill_replicas or pacing.replicas, now)
    pacing.sent += 1
    pacing.in_flight += 1


@merged
def _add(
    s: State, c: Client, r: Recorder, index: int, sent: int, first: int, replicas: int, now: int
) -> None:
    engine = s.engines[route(s, c.pacing[0].routing, s.requests[index], sent, first, replicas)]
    r.times[index].replica = engine.replica
    scheduler.add(s, engine, index)
    clock.wake(s, engine, now)


@inlined
def _reply(c: Client, r: Recorder, index: int, seen_ns: int) -> None:
    pacing = c.pacing[0]
    r.times[index].done = True
    pacing.done += 1
    if pacing.listens:
        client.push_event(c.events, pacing, seen_ns, index)
