"""A short cut through steps in which every running request decodes and nothing else happens.

Most steps are such. Their times need one pass over the steps and one over the requests, where the scheduler
would make a pass over the requests in each. The result is the same, to the nanosecond and the block.
"""

import numpy as np
from numpy.typing import NDArray

from tracefit.replay.core.compiled import compiled, inlined
from tracefit.replay.simulator.engine import blocks, clock, prefixes, pricing
from tracefit.replay.simulator.engine.recorder import Recorder, note_cache_use, note_gap
from tracefit.replay.simulator.engine.scheduler import is_idle
from tracefit.replay.simulator.engine.state import NONE, Record, State

MOST_STEPS = 1024  # at a time
_NS, _US = range(2)  # the rows of `step_times`


@inlined
def is_steady(s: State, engine: Record) -> bool:
    """Whether every step in flight is one token for each running request, and nobody can be admitted."""
    running, due = engine.num_running, s.flights[engine.number, engine.turn]
    if not (running == engine.tokens == engine.emitting == due.size) or engine.victims:
        return False
    if not running:
        return is_idle(engine)
    # A head that needs room for its whole prompt stays blocked while the cache only fills.
    blocked = running == engine.max_num_seqs or (engine.scheduler_reserve_full_isl and not engine.forgets)
    return bool(due.decodes and (blocked or not engine.num_waiting))


@inlined
def _quiet_steps(s: State, r: Recorder, engine: Record, most: int) -> int:
    """Steps sure to have no first or last token and no preemption."""
    steps: int = min(most, engine.free_blocks // (engine.num_running * len(s.groups)) * engine.block_size)
    engine.inside_window = 0
    requests, times, batch = s.requests, r.times, s.batches[engine.number, engine.turn]
    for position in range(engine.num_running):
        index = np.uint32(batch[position].request)
        request = requests[index]
        if not request.delivered or times[index].stalled != NONE:
            return 0
        steps = min(steps, request.max_tokens - request.generated)
        if request.computed < engine.window:
            engine.inside_window += 1
            steps = min(steps, engine.window - request.computed)
    return steps


@compiled
def count_steady_steps(s: State, r: Recorder, leader: Record, cost: Record) -> None:
    """Count the steady steps that follow the one just timed. None is shorter than that one."""
    ranks = range(leader.number, leader.number + leader.lockstep)
    most, tokens = MOST_STEPS, 0
    for number in ranks:
        if s.engines[number].tokens:
            most = _quiet_steps(s, r, s.engines[number], most)
            tokens += s.engines[number].tokens
    if not (most and tokens):
        return
    for number in ranks:
        if s.engines[number].tokens:
            s.engines[number].steady_ns = clock.known_batch_ns(s, cost, s.engines[number], tokens)
    _expect(leader, most)


@inlined
def _expect(leader: Record, steps: int) -> None:
    leader.steady_steps = steps
    leader.steady_until_ns = leader.wake_ns + steps * leader.step_ns if steps else -clock.NEVER


@inlined
def interrupt(leader: Record) -> None:
    """For a request that has just been added."""
    _expect(leader, 0)


@inlined
def due_ns(leader: Record) -> int:
    """Until then no request starts or ends, so the engines may lag behind the clock."""
    due: int = max(leader.wake_ns, leader.steady_until_ns)
    return due


@compiled
def take_steps(s: State, r: Recorder, leader: Record, cost: Record, until_ns: int) -> None:
    """Take the counted steps that begin before `until_ns`."""
    if not leader.steady_steps or leader.wake_ns >= until_ns:
        return
    ranks, most, seen = (
        range(leader.number, leader.number + leader.lockstep),
        leader.steady_steps,
        r.step_times,
    )
    last = leader.wake_ns
    steps = worst_gap = slow_gaps = 0
    while steps < most and leader.wake_ns < until_ns:
        slow_gaps += leader.wake_ns - last > r.cursors[0].slow_gap_ns
        worst_gap, last = max(worst_gap, leader.wake_ns - last), leader.wake_ns
        seen[_NS, steps], seen[_US, steps] = last, last // 1000
        duration = _next_ns(cost, leader)
        for number in range(leader.number + 1, leader.number + leader.lockstep):
            duration = max(duration, _next_ns(cost, s.engines[number]))
        clock.start_step(leader, duration)
        steps += 1
    _expect(leader, most - steps)

    for number in ranks:
        engine = s.engines[number]
        if engine.forgets:
            _move_windows(s, r, engine, seen[_NS, :steps])
        requests, times, batch = s.requests, r.times, s.batches[number, engine.turn]
        for position in range(engine.num_running):
            index = np.uint32(batch[position].request)
            request = requests[index]
            _stream(r, engine, request, times[index], seen, steps, worst_gap, slow_gaps)
            request.computed += steps
            request.generated += steps
            request.delivered += steps
            request.sampled += steps
            request.returned += steps
            if request.computed > request.room:
                blocks.allocate(s, engine, request, request.computed)
            prefixes.publish(s, engine, request, request.computed)
        note_cache_use(s, r, engine, last)


@inlined
def _next_ns(cost: Record, engine: Record) -> int:
    if not engine.tokens:
        return 0
    engine.context_tokens += engine.num_running
    engine.window_tokens += engine.inside_window
    return pricing.duration_ns(cost, engine, engine.steady_ns)


@inlined
def _stream(
    r: Recorder,
    engine: Record,
    request: Record,
    times: Record,
    seen: NDArray[np.int64],
    steps: int,
    gap: int,
    slow_gaps: int,
) -> None:
    """Write down when the client sees the tokens of `steps` steps, between which `gap` is the longest."""
    keep, interval = r.cursors[0].keeps_tokens and times.measured, engine.stream_interval
    delay_ns, delay_us = times.delay_ns, times.delay_ns // 1000
    if interval == 1:
        if keep:
            source, target = seen[_US], r.token_us[times.first_token + request.delivered :]
            for step in range(steps):
                target[step] = source[step] + delay_us
        note_gap(r, times, seen[_NS, 0] + delay_ns - times.last_ns)
        times.worst_gap_ns = max(times.worst_gap_ns, gap)
        times.gaps, times.slow_gaps = times.gaps + steps - 1, times.slow_gaps + slow_gaps
        times.last_ns, times.streamed = seen[_NS, steps - 1] + delay_ns, times.streamed + steps
        return
    for step in range(times.streamed + interval - request.delivered - 1, steps, interval):
        for token in range(interval if keep else 0):
            r.token_us[times.first_token + times.streamed + token] = seen[_US, step] + delay_us
        note_gap(r, times, seen[_NS, step] + delay_ns - times.last_ns)
        times.last_ns, times.streamed = seen[_NS, step] + delay_ns, times.streamed + interval


@compiled
def _move_windows(s: State, r: Recorder, engine: Record, step_ns: NDArray[np.int64]) -> None:
    """Free and take blocks step by step, since their order decides what the prefix cache loses."""
    requests, batch = s.requests, s.batches[engine.number, engine.turn]
    for step in range(len(step_ns)):
        for position in range(engine.num_running):
            request = requests[np.uint32(batch[position].request)]
            processed = request.computed + step - engine.async_scheduling
            if processed >= request.frees_at:
                request.cacheable = max(request.cacheable, processed)
                blocks.free_skipped(s, engine, request, processed)
            if request.computed + step >= request.room:
                blocks.allocate(s, engine, request, request.computed + step + 1)
        note_cache_use(s, r, engine, step_ns[step])
