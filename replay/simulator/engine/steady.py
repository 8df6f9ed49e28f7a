"""A short cut through steps in which every running request decodes and nothing else happens.

Most steps are such. Their times need one pass over the steps and one over the requests, where the scheduler
would make a pass over the requests in each. The result is the same, to the nanosecond and the block.
"""

import numpy as np
from numpy.typing import NDArray

from tracefit.replay.simulator.engine import blocks, clock, pricing
from tracefit.replay.simulator.engine.compiled import compiled, inlined
from tracefit.replay.simulator.engine.recorder import Recorder, note_cache_use
from tracefit.replay.simulator.engine.state import NONE, Record, State


@inlined
def is_steady(engine: Record) -> bool:
    """Whether every step in flight is one token for each running request, and nobody can be admitted."""
    running = engine.num_running
    if engine.victims or not running or not running == engine.tokens == engine.emitting == engine.due:
        return False
    # A head that needs room for its whole prompt stays blocked while the cache only fills.
    return bool(not engine.num_waiting or running == engine.max_num_seqs or engine.scheduler_reserve_full_isl)


@inlined
def _quiet_steps(s: State, r: Recorder, engine: Record, most: int) -> tuple[int, int]:
    """Steps sure to have no first or last token and no preemption; and the requests inside the window."""
    steps = min(most, engine.free_blocks // engine.num_running * engine.block_size)
    inside_window = 0
    for position in range(engine.due):
        index = s.batches[engine.replica, engine.turn, position]
        request = s.requests[index]
        if not request.delivered or r.times[index].stalled != NONE:
            return 0, 0
        steps = min(steps, request.output - request.generated)
        if request.computed < engine.window:
            inside_window += 1
            steps = min(steps, engine.window - request.computed)
    return steps, inside_window


@compiled
def skip_steady_steps(
    s: State, r: Recorder, engine: Record, cost: Record, until_ns: int, seen_us: NDArray[np.int64]
) -> None:
    """Take the steady steps that begin before `until_ns`. `seen_us` is scratch space for their times."""
    most, inside_window = _quiet_steps(s, r, engine, len(seen_us))
    delay, batch = int(cost.front_end), pricing.batch_ns(cost, engine, engine.tokens)
    first = last = engine.wake_ns
    steps = worst_gap = 0
    while steps < most and engine.wake_ns < until_ns:
        worst_gap, last = max(worst_gap, engine.wake_ns - last), engine.wake_ns
        seen_us[steps] = (last + delay) // 1000
        engine.context_tokens += engine.num_running
        engine.window_tokens += inside_window
        clock.start_step(engine, pricing.duration_ns(cost, engine, batch))
        steps += 1
    if not steps:
        return

    for position in range(engine.due):
        index = s.batches[engine.replica, engine.turn, position]
        request, times = s.requests[index], r.times[index]
        if r.cursors[0].keeps_tokens and times.measured:
            target = r.token_us[times.first_token + request.delivered :]
            for step in range(steps):
                target[step] = seen_us[step]
        times.worst_gap_ns = max(times.worst_gap_ns, worst_gap, first + delay - times.last_ns)
        times.last_ns = last + delay
        request.computed += steps
        request.generated += steps
        request.delivered += steps
        if request.computed > request.blocks * engine.block_size:
            blocks.allocate(s, engine, request, blocks.blocks_for(engine, request.computed) - request.blocks)
        blocks.publish(s, engine, request, request.computed)
    note_cache_use(r, engine, last)
