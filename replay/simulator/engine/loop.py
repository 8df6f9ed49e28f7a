"""The event loop of a simulation: the client, the router and the replicas on one simulated clock.

At equal times the client acts first, so a request that arrives as a step is planned is in time for it.
"""

import numpy as np

from tracefit.replay.core.compiled import by_reference, compiled, entry_point, inlined
from tracefit.replay.simulator.engine import client, clock, phases, recorder, routing, scheduler, steady
from tracefit.replay.simulator.engine.client import Client
from tracefit.replay.simulator.engine.clock import NEVER
from tracefit.replay.simulator.engine.phases import Phases
from tracefit.replay.simulator.engine.recorder import Recorder
from tracefit.replay.simulator.engine.state import FINISHED, NONE, Record, Records, State
from tracefit.replay.simulator.engine.steady import due_ns


@entry_point
def run(state: State, sender: Client, records: Recorder, spent: Phases, costs: Records, stop_ns: int) -> None:
    """Go on until every request is done, a buffer is full, or the clock reaches `stop_ns`."""
    s, c, r, p = by_reference(state), by_reference(sender), by_reference(records), by_reference(spent)
    pacing, cursors = c.pacing[0], r.cursors[0]
    while pacing.done < len(r.times) and not cursors.full:
        client_ns = client.next_event_ns(c, r.times)
        poll_ns = _next_poll_ns(pacing, client_ns)
        now = min(client_ns, cursors.next_sample_ns, poll_ns, stop_ns)
        # Engines in no lockstep are independent until `now`, unless a reply makes the client act before then.
        first, last, until = 0, len(s.engines), now
        if pacing.listens:
            first, until = _earliest(s.engines, now)
            last = first + 1
        caught_up = not pacing.listens or due_ns(s.engines[first]) >= now
        while first < last:
            leader = s.engines[first]
            _advance(s, c, r, p, leader, costs[leader.pool], until)
            first += leader.lockstep
        if not caught_up or cursors.full or pacing.done == len(r.times):
            continue
        if now == stop_ns:
            return
        if now == poll_ns:
            routing.poll(s)
            pacing.next_poll_ns = now + pacing.poll_every_ns
            continue
        index = client.take_transferred(c, r.times, now)
        if index != NONE:
            _add(s, c, r, p, costs, index, pacing.handed_over, 0, pacing.replicas, NONE, now)
            pacing.handed_over += 1
        elif now == client_ns:
            for _ in range(client.catch_up(c, r.times, now)):
                _send(s, c, r, p, costs, now)
        else:
            _catch_up(s, r, costs, 0, len(r.current), now)
            recorder.sample_replicas(s, r, now)


@inlined
def _next_poll_ns(pacing: Record, client_ns: int) -> int:
    """Where arrivals are known beforehand, only the last poll before each matters."""
    if not pacing.poll_every_ns or pacing.listens:
        return int(pacing.next_poll_ns)
    latest = NEVER if client_ns == NEVER else client_ns - client_ns % pacing.poll_every_ns
    return int(max(pacing.next_poll_ns, latest))


@inlined
def _earliest(engines: Records, now: int) -> tuple[int, int]:
    """The engine that is due first, and how far it may go before another, or the client, must have a turn."""
    first, until = 0, now
    for number in range(1, len(engines)):
        later = number
        if due_ns(engines[number]) < due_ns(engines[first]):
            first, later = number, first
        until = min(until, due_ns(engines[later]) + 1)
    return first, until


@compiled
def _catch_up(s: State, r: Recorder, costs: Records, first: int, replicas: int, now: int) -> None:
    """Take the steady steps by which these replicas lag, for one who looks at their caches."""
    number = s.firsts[first]
    while number < s.firsts[first + replicas]:
        leader = s.engines[number]
        steady.take_steps(s, r, leader, costs[leader.pool], now)
        number += leader.lockstep


@inlined
def _advance(s: State, c: Client, r: Recorder, p: Phases, leader: Record, cost: Record, until: int) -> None:
    """Step engines in lockstep up to `until`, or until they finish a request that the client listens for."""
    pacing, cursors = c.pacing[0], r.cursors[0]
    events = pacing.events
    while due_ns(leader) < until and pacing.events == events and not cursors.full:
        if leader.steady_steps:
            steady.take_steps(s, r, leader, cost, until)
            continue
        now, idle, is_steady, prefills = leader.wake_ns, True, leader.skips_steady, False
        for number in range(leader.number, leader.number + leader.lockstep):
            engine = s.engines[number]
            _deliver(s, c, r, p, engine, cost, now)
            idle &= scheduler.is_idle(engine)
            clock.end_loads(s, engine, now)
            scheduler.schedule(s, engine)
            if cursors.keeps_phases:
                phases.note_blocking(p, engine, now)
                prefills |= engine.tokens > engine.sequences
            if engine.victims or engine.admitted:
                recorder.note_queue_changes(s, r, p, engine, now)
            recorder.note_cache_use(s, r, engine, now)
            is_steady = is_steady and steady.is_steady(s, engine)
        if idle:
            leader.wake_ns = NEVER
            return
        clock.time_step(s, cost, leader)
        if prefills:
            phases.note_prefills(s, p, cost, leader)
        if is_steady:
            steady.count_steady_steps(s, r, leader, cost)


@inlined
def _deliver(s: State, c: Client, r: Recorder, p: Phases, engine: Record, cost: Record, now: int) -> None:
    requests, all_times, batch = s.requests, r.times, s.batches[engine.number, engine.turn]
    keeps_phases = r.cursors[0].keeps_phases
    if keeps_phases:
        phases.note_delivery(p, engine)
    for position in range(scheduler.deliver(s, engine)):
        entry = batch[position]
        if not entry.emits:
            continue
        request, times = requests[np.uint32(entry.request)], all_times[np.uint32(entry.request)]
        seen_ns = now + times.delay_ns
        if engine.prefills_only:
            if keeps_phases:
                phases.enter(p, engine.number, entry.request, phases.OUTSIDE, now)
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
            was_held_up = not times.streamed or times.stalled != NONE
            recorder.note_tokens(r, request, times, seen_ns)
            if keeps_phases and ((was_held_up and times.stalled == NONE) or request.status == FINISHED):
                phases.enter(p, engine.number, entry.request, phases.DECODE, now)
        if request.status == FINISHED:
            _reply(c, r, entry.request, seen_ns)


@inlined
def _send(s: State, c: Client, r: Recorder, p: Phases, costs: Records, now: int) -> None:
    """Send the head of the client's queue. A request that could never fit is answered at once."""
    pacing = c.pacing[0]
    index = c.queue[pacing.sent]
    request, times = s.requests[index], r.times[index]
    times.sent_ns = now
    if r.cursors[0].keeps_phases:
        p.stages[index].since_ns = now
    if pacing.closed:
        times.arrival_ns = now
    sent, first, replicas = pacing.sent - pacing.long_sent, 0, pacing.replicas - pacing.long_replicas
    is_long = pacing.long_replicas > 0 and request.prompt >= pacing.long_prompt_tokens
    if is_long:
        sent, first, replicas = pacing.long_sent, replicas, pacing.long_replicas
    fits = request.prompt + request.output <= s.engines[s.firsts[first]].longest_request
    if pacing.prefill_replicas:
        first, replicas = pacing.replicas, pacing.prefill_replicas
        fits &= request.prompt < s.engines[s.firsts[first]].longest_request
    if fits:
        pacing.long_sent += is_long
        _add(s, c, r, p, costs, index, sent, first, replicas, c.sessions[index], now)
    else:
        times.replica = pacing.sent % pacing.replicas
        _reply(c, r, index, now + times.delay_ns)
    pacing.sent += 1
    pacing.in_flight += 1


@compiled
def _add(
    s: State, c: Client, r: Recorder, p: Phases, costs: Records,
    index: int, sent: int, first: int, replicas: int, session: int, now: int,
) -> None:  # fmt: skip
    """Route a request, which follows `sent` others, in the pool of `replicas` from `first` on."""
    policy, request = c.pacing[0].routing, s.requests[index]
    sticks = policy == routing.STICKY and session != NONE
    replica = c.homes[session] if sticks else NONE
    if not first <= replica < first + replicas:
        if policy == routing.PREFIX_AWARE and request.shared_blocks:
            _catch_up(s, r, costs, first, replicas, now)
        replica = routing.choose_replica(s, policy, request, sent, first, replicas)
    if sticks:
        c.homes[session] = replica
    _catch_up(s, r, costs, replica, 1, now)
    engine = s.engines[routing.choose_engine(s, replica)]
    r.times[index].replica = replica
    scheduler.add(s, engine, index)
    steady.interrupt(s.engines[engine.leader])
    clock.wake(s, engine, now)
    if r.cursors[0].keeps_phases:
        phases.enter(p, engine.number, index, phases.QUEUED, now)


@inlined
def _reply(c: Client, r: Recorder, index: int, seen_ns: int) -> None:
    pacing = c.pacing[0]
    r.times[index].done = True
    pacing.done += 1
    if pacing.listens:
        client.push_event(c.events, pacing, seen_ns, index)
