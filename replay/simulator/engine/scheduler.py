"""vLLM's first-come-first-served scheduler, with no clock.

A step is `schedule` and, once the GPU has run it, `deliver`. Under async scheduling the next step is
scheduled first, so `deliver` hands back the step before the latest. A request's *known* tokens are its prompt
plus the output that has been scheduled.
"""

from tracefit.replay.simulator.engine import blocks
from tracefit.replay.simulator.engine.compiled import compiled, inlined
from tracefit.replay.simulator.engine.lists import push_back, push_front, unlink
from tracefit.replay.simulator.engine.state import FINISHED, RUNNING, WAITING, Record, State


@inlined
def add(s: State, engine: Record, index: int) -> None:
    """Queue a request whose lengths and hashes have been filled in."""
    s.requests[index].status = WAITING
    push_back(s.requests, engine.waiting, index)
    engine.num_waiting += 1


@inlined
def abort(s: State, engine: Record, index: int) -> None:
    """End a request now, wherever it is."""
    request = s.requests[index]
    if request.status == RUNNING:
        _leave_running(s, engine, index)
    elif request.status == WAITING:
        unlink(s.requests, index)
        engine.num_waiting -= 1
    request.status = FINISHED


@inlined
def schedule(s: State, engine: Record) -> None:
    """Plan one step: running requests first, then admissions if nobody was preempted."""
    engine.tokens = engine.sequences = engine.emitting = engine.victims = engine.admitted = 0
    engine.context_tokens = engine.window_tokens = engine.context_pairs = engine.window_pairs = 0
    cap = engine.max_num_batched_tokens
    company = engine.num_running + engine.num_waiting > 1
    if engine.long_prefill_token_threshold and engine.enable_chunked_prefill and company:
        cap = engine.long_prefill_token_threshold

    _continue_running(s, engine, cap)
    if engine.num_waiting and not engine.victims:
        _admit_waiting(s, engine, cap)

    if engine.async_scheduling:
        engine.due, engine.ahead, engine.turn = engine.ahead, engine.emitting, 1 - engine.turn
    else:
        engine.due = engine.emitting


@inlined
def deliver(s: State, engine: Record) -> int:
    """Hand back the oldest step's tokens and finish requests. Returns how many of the batch emitted one."""
    count: int = engine.due
    for position in range(count):
        index = s.batches[engine.replica, engine.turn, position]
        request = s.requests[index]
        request.delivered += 1
        if request.status == RUNNING:
            blocks.publish(s, engine, request, request.prompt + request.delivered - 1)
        if request.delivered == request.output:  # a victim's token in flight may finish it too
            abort(s, engine, index)
    engine.due = 0
    return count


@inlined
def is_idle(engine: Record) -> bool:
    return not (engine.num_running or engine.num_waiting or engine.due or engine.ahead)


@inlined
def _continue_running(s: State, engine: Record, cap: int) -> None:
    """In admission order; decoding has no priority of its own."""
    index = s.requests[engine.running].next
    while index != engine.running and engine.tokens < engine.max_num_batched_tokens:
        request = s.requests[index]
        if request.generated < request.output:  # else it only waits for its last token to be delivered
            behind = request.prompt + request.generated - request.computed
            tokens = min(behind, cap, engine.max_num_batched_tokens - engine.tokens)
            needs_blocks = request.computed + tokens > request.blocks * engine.block_size
            if needs_blocks and not _grow(s, engine, request, tokens):
                return
            _run(s, engine, index, tokens)
        index = request.next


@compiled
def _grow(s: State, engine: Record, request: Record, tokens: int) -> bool:
    """Find blocks for `tokens` more, preempting as needed. False if the request itself was the victim."""
    needed = blocks.blocks_for(engine, request.computed + tokens) - request.blocks
    while needed > engine.free_blocks:
        _preempt_newest(s, engine)
        if request.status == WAITING:
            return False
    blocks.allocate(s, engine, request, needed)
    return True


@inlined
def _preempt_newest(s: State, engine: Record) -> None:
    """The victim keeps its output, loses its blocks and goes to the front of the queue."""
    index = s.requests[engine.running].prev
    victim = s.requests[index]
    victim.preemptions += 1
    victim.lost = victim.computed
    if engine.enable_prefix_caching:
        blocks.index_blocks(s, engine, victim, victim.blocks)
    _leave_running(s, engine, index)
    victim.status = WAITING
    push_front(s.requests, engine.waiting, index)
    engine.num_waiting += 1
    engine.victims += 1


@compiled
def _admit_waiting(s: State, engine: Record, cap: int) -> None:
    """From the head of the queue. A head that does not fit blocks everything behind it."""
    while engine.num_waiting and engine.num_running < engine.max_num_seqs:
        budget = engine.max_num_batched_tokens - engine.tokens
        if not budget:
            return
        index = s.requests[engine.waiting].next
        request = s.requests[index]
        known = request.prompt + request.generated
        hits, idle_hits = blocks.look_up(s, engine, request)
        cached = hits * engine.block_size
        tokens = min(known - cached, cap, budget)
        if tokens < known - cached and not engine.enable_chunked_prefill:
            return
        must_fit = known if engine.scheduler_reserve_full_isl else cached + tokens
        spare = engine.watermark_blocks if engine.num_running else 0
        if blocks.blocks_for(engine, must_fit) - hits + idle_hits + spare > engine.free_blocks:
            return

        _join_running(s, engine, index, cached)
        blocks.take_hits(s, engine, request, hits)
        blocks.allocate(s, engine, request, blocks.blocks_for(engine, cached + tokens) - hits)
        _run(s, engine, index, tokens)


@inlined
def _run(s: State, engine: Record, index: int, tokens: int) -> None:
    """Put a request's next `tokens` in the step. It emits a token if that brings it up to date."""
    request = s.requests[index]
    request.computed += tokens
    blocks.publish(s, engine, request, request.computed)
    if request.computed == request.prompt + request.generated:
        request.generated += 1
        s.batches[engine.replica, engine.turn, engine.emitting] = index
        engine.emitting += 1

    engine.tokens += tokens
    engine.sequences += 1
    engine.context_tokens += request.computed
    if engine.window:
        engine.window_tokens += min(request.computed, engine.window + tokens - 1)
    if tokens > 1:
        mean_context = request.computed - tokens // 2
        engine.context_pairs += tokens * mean_context
        engine.window_pairs += tokens * min(mean_context, engine.window)


@inlined
def _join_running(s: State, engine: Record, index: int, cached: int) -> None:
    request = s.requests[index]
    unlink(s.requests, index)
    push_back(s.requests, engine.running, index)
    request.status, request.slot, request.hit = RUNNING, s.slots[engine.replica, engine.num_running], cached
    if request.preemptions:
        request.recomputed += max(0, request.lost - cached)
    else:
        request.first_hit = cached
    engine.num_waiting -= 1
    engine.num_running += 1
    engine.admitted += 1


@compiled
def _leave_running(s: State, engine: Record, index: int) -> None:
    blocks.release(s, engine, s.requests[index])
    unlink(s.requests, index)
    engine.num_running -= 1
    s.slots[engine.replica, engine.num_running] = s.requests[index].slot
