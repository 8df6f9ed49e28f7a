"""vLLM's scheduler, first come first served or by priority, with no clock.

A step is `schedule` and, once the GPU has run it, `deliver`. Under async scheduling or pipeline parallelism
further steps are scheduled first, so `deliver` hands back an earlier one. A request's *known* tokens are its
prompt plus the output that has been scheduled. Drafts count as accepted until their step returns.
"""

import numpy as np

from tracefit.replay.core.compiled import compiled, inlined
from tracefit.replay.simulator.engine import blocks, prefixes
from tracefit.replay.simulator.engine.batch import put, put_plain_decodes, take_back
from tracefit.replay.simulator.engine.state import (
    ENDLESS,
    FINISHED,
    KV_CACHE,
    NONE,
    RUNNING,
    SEQUENCE_SLOTS,
    TOKEN_BUDGET,
    WAITING,
    Record,
    State,
    push_back,
    push_front,
    unlink,
)

_AFTER_THE_LOAD = 2**62  # a step


@inlined
def add(s: State, engine: Record, index: int) -> None:
    """Queue a request whose lengths and hashes have been filled in."""
    request = s.requests[index]
    request.status, request.max_tokens = WAITING, 1 if engine.prefills_only else request.output
    request.order = engine.added
    engine.added += 1
    _enqueue(s, engine, index, False)


@inlined
def hand_over(request: Record) -> None:
    """Ready a prefilled request for the decode pool, which computes the last token of its prompt again."""
    request.remote = request.prompt - 1
    request.generated = request.delivered = request.eligible = 0


@inlined
def abort(s: State, engine: Record, index: int) -> None:
    """End a request now, wherever it is."""
    request = s.requests[index]
    if request.status == RUNNING:
        _leave_running(s, engine, index)
        if engine.offloads:
            blocks.renew_offloaded(s, engine, request, False)
    elif request.status == WAITING:
        unlink(s.requests, index)
        engine.num_waiting -= 1
    request.status = FINISHED


@inlined
def schedule(s: State, engine: Record) -> None:
    """Plan one step: running requests first, then admissions if nobody was preempted."""
    engine.tokens = engine.sequences = engine.emitting = engine.victims = engine.admitted = 0
    engine.context_tokens = engine.window_tokens = engine.context_pairs = engine.window_pairs = 0
    engine.prefills = False
    engine.step += 1
    cap = budget = engine.max_num_batched_tokens
    has_other_requests = engine.num_running + engine.num_waiting > 1
    if engine.long_prefill_token_threshold and engine.enable_chunked_prefill and has_other_requests:
        cap = engine.long_prefill_token_threshold
    if engine.pipeline_parallel_size > 1 and engine.pp_microbatch_min_tokens and not engine.only_decodes:
        budget = _microbatch(s, engine)

    _continue_running(s, engine, cap, budget)
    engine.blocked_by = KV_CACHE if engine.victims else NONE
    if engine.num_waiting and not engine.victims:
        engine.blocked_by = _admit_waiting(s, engine, cap, budget)

    flight = s.flights[engine.number, engine.turn]
    flight.size, flight.decodes = engine.sequences, engine.tokens == engine.emitting
    engine.in_flight += engine.sequences
    engine.last_turn = engine.turn
    engine.turn = engine.turn + 1 if engine.turn + 1 < engine.max_concurrent_batches else 0


@inlined
def deliver(s: State, engine: Record) -> int:
    """Hand back the oldest step and finish requests. Returns how many entries it has."""
    flight = s.flights[engine.number, engine.turn]
    count: int = flight.size
    requests, batch = s.requests, s.batches[engine.number, engine.turn]
    for position in range(count):
        entry = batch[position]
        request = requests[np.uint32(entry.request)]
        request.in_flight -= entry.tokens
        if request.status == FINISHED:
            entry.emits = entry.drafts = 0
        if not entry.emits:
            continue
        request.returned += 1
        request.expected_hit = 0
        request.delivered = min(request.delivered + entry.emits, request.max_tokens)
        if request.status == RUNNING:
            prefixes.publish(s, engine, request, request.prompt + request.delivered - 1)
            if request.stores:
                _store(s, engine, request)
        if entry.drafts:
            rejected = abs(entry.drafts) + 1 - entry.emits
            request.generated -= rejected
            request.computed -= rejected if request.status == RUNNING else 0
        if request.delivered == request.max_tokens:  # a victim's token in flight may finish it too
            abort(s, engine, entry.request)
    engine.in_flight -= count
    flight.size = 0
    return count


@compiled
def _store(s: State, engine: Record, request: Record) -> None:
    request.stores = False
    for stores in (False, True):  # first out of the way of eviction
        blocks.renew_offloaded(s, engine, request, stores)


@inlined
def end_load(engine: Record, request: Record) -> None:
    """The request's offloaded blocks have come from the CPU."""
    request.loading = request.eligible = 0
    engine.loads -= 1


@inlined
def is_idle(engine: Record) -> bool:
    return not (engine.num_running or engine.num_waiting or engine.in_flight)


@inlined
def _left(engine: Record, budget: int) -> int:
    """What is left of the step's token budget for one more request."""
    inputs = engine.max_num_batched_tokens - engine.draft_slots * (engine.sequences + 1)
    left: int = min(budget, inputs) - engine.tokens
    return left


@inlined
def _needs_steps(request: Record) -> bool:
    """False if the scheduled steps already cover the request's remaining tokens."""
    return bool(request.delivered + request.sampled - request.returned < request.max_tokens)


@compiled
def _microbatch(s: State, engine: Record) -> int:
    """A budget that spreads the prefill backlog over the pipeline's stages."""
    budget: int = engine.max_num_batched_tokens
    if engine.checkpoints or not engine.enable_chunked_prefill:
        return budget
    backlog = decoding = 0
    for anchor in (engine.running, engine.waiting):
        index = s.requests[anchor].next
        while index != anchor and backlog < budget * engine.pipeline_parallel_size:
            request = s.requests[index]
            behind = request.prompt + request.generated - request.computed
            if request.status == WAITING:
                known, size = request.prompt + request.delivered, s.groups[0].block_size
                following = prefixes.key_of(s, engine, request, 0, request.expected_hit // size)
                if request.expected_hit + size < known and prefixes.find(s, engine, following) != NONE:
                    request.expected_hit = prefixes.look_up(s, engine, request)[0]
                backlog += known - max(request.remote, request.expected_hit)
            else:
                backlog += behind if request.computed < request.prompt or behind > 1 else 0
                ends = engine.async_scheduling and not _needs_steps(request)
                decodes = request.computed >= request.prompt and not ends
                decoding += 1 + request.drafts if decodes else 0
            index = request.next
    engine.only_decodes = not (backlog or engine.num_waiting or engine.num_speculative_tokens)
    share: int = max(-(-backlog // engine.pipeline_parallel_size), engine.pp_microbatch_min_tokens)
    return min(budget, share + decoding)


@inlined
def _continue_running(s: State, engine: Record, cap: int, budget: int) -> None:
    """In admission order; decoding has no priority of its own."""
    index = s.requests[engine.running].next
    while True:
        if not engine.num_speculative_tokens:
            index = put_plain_decodes(s, engine, index, budget)
        if index == engine.running or _left(engine, budget) <= 0:
            return
        request = s.requests[index]
        if _needs_steps(request) and engine.step >= request.eligible:
            behind = request.prompt + request.generated - request.computed
            tokens = min(behind, cap, _left(engine, budget))
            if request.drafts:
                tokens = min(behind + request.drafts, cap, _left(engine, budget))
                tokens = min(tokens, engine.max_model_len - 1 - request.computed)
            if engine.checkpoints:
                tokens = _to_a_boundary(engine, request, request.computed, tokens)
            if tokens > 0:
                reach = request.computed + tokens + engine.num_lookahead_tokens
                needs_blocks = reach > request.room or request.computed >= request.frees_at
                following = _grow(s, engine, request, tokens) if needs_blocks else NONE
                if following != NONE:
                    index = following
                    continue
                engine.prefills |= not request.drafts
                put(s, engine, index, tokens)
        index = request.next


@compiled
def _to_a_boundary(engine: Record, request: Record, start: int, tokens: int) -> int:
    """A state can be cached only where a step ends, so prefill chunks end at block boundaries."""
    known, size = request.prompt + request.generated, engine.alignment
    prefill_end, end = max(request.prompt, known - 1), start + tokens
    if start >= prefill_end:
        return tokens
    largest = min(
        engine.max_num_batched_tokens - engine.draft_slots, engine.long_prefill_token_threshold or ENDLESS
    )
    if end < prefill_end and (end - end % size > start or size <= largest):
        end -= end % size
    for stop in (start + -start % size, (known - 1) // size * size, request.junction // size * size):
        if start < stop < end:
            end = stop
    return max(0, end - start)


@inlined
def _slots_for(engine: Record, tokens: int) -> int:
    slots: int = min(tokens + engine.num_lookahead_tokens, engine.max_model_len)
    return slots


@compiled
def _grow(s: State, engine: Record, request: Record, tokens: int) -> int:
    """Find blocks for `tokens` more, preempting as needed.

    If the request itself was the victim, returns what followed it in the running queue.
    """
    if request.computed - request.in_flight >= request.frees_at:
        blocks.free_skipped(s, engine, request, request.computed - request.in_flight)
    slots = _slots_for(engine, request.computed + tokens)
    needed = blocks.to_grow(s, request, slots)
    while needed > engine.free_blocks:
        following: int = request.next
        _preempt(s, engine, _next_victim(s, engine))
        if request.status == WAITING:
            return following
    blocks.allocate(s, engine, request, slots)
    return NONE


@inlined
def _preempt(s: State, engine: Record, index: int) -> None:
    """The victim keeps its output, loses its blocks and goes back to the queue."""
    victim = s.requests[index]
    if engine.priority_scheduling:
        take_back(s, engine, index)
    victim.preemptions += 1
    victim.lost, victim.drafts, victim.remote = victim.computed, 0, 0
    if engine.enable_prefix_caching:
        prefixes.index_blocks(s, engine, victim, victim.cacheable)
    _leave_running(s, engine, index)
    victim.status = WAITING
    _enqueue(s, engine, index, True)
    victim.earlier_victim, engine.last_victim = engine.last_victim, index
    engine.victims += 1


@compiled
def _admit_waiting(s: State, engine: Record, cap: int, budget: int) -> int:
    """From the head of the queue. A head that does not fit blocks everything behind it: returns why."""
    following = s.requests[engine.waiting].next
    decodes_run = engine.sequences > 0
    while following != engine.waiting:
        index, left = following, _left(engine, budget)
        request = s.requests[index]
        following = request.next
        if engine.num_running >= engine.max_num_seqs:
            return SEQUENCE_SLOTS
        if left <= 0:
            return TOKEN_BUDGET
        if request.in_flight:  # a victim whose last steps are still in the pipeline
            continue
        known = request.prompt + request.generated
        hit, idle, request.junction = prefixes.look_up(s, engine, request)
        cached = max(hit, request.remote)
        if engine.offloads and not request.remote:
            cached, junction = blocks.look_up_offloaded(s, engine, request, hit)
            request.junction = max(request.junction, junction)
        loading = cached - max(hit, request.remote)
        wanted = known - cached
        # One token joins a batch of decodes with dummy drafts, which keeps the batch uniform.
        if wanted == 1 and not engine.prefills and (decodes_run or cached):
            padded = 1 + engine.num_speculative_tokens
            if cached + padded < engine.max_model_len:
                wanted = padded
            if wanted > left:
                return TOKEN_BUDGET
        tokens = min(wanted, cap, left)
        if tokens < wanted and not engine.enable_chunked_prefill:
            return TOKEN_BUDGET
        if engine.checkpoints:
            tokens = _to_a_boundary(engine, request, cached, tokens)
        slots = cached if loading else _slots_for(engine, cached + tokens)
        needed = blocks.to_admit(s, hit, cached, slots, False)
        if engine.scheduler_reserve_full_isl:
            needed = max(needed, blocks.to_admit(s, hit, cached, known, True))
        spare = engine.watermark_blocks if engine.num_running else 0
        if not tokens or needed + idle + spare > engine.free_blocks:
            return KV_CACHE if tokens else TOKEN_BUDGET

        _join_running(s, engine, index, cached, loading)
        blocks.take_hits(s, engine, request, hit, cached)
        blocks.allocate(s, engine, request, slots)
        if not loading:
            put(s, engine, index, tokens)
    return NONE


@inlined
def _join_running(s: State, engine: Record, index: int, cached: int, loading: int) -> None:
    request = s.requests[index]
    unlink(s.requests, index)
    push_back(s.requests, engine.running, index)
    request.status, request.slot, request.hit = RUNNING, s.slots[engine.number, engine.num_running], cached
    request.drafts = 0
    if request.preemptions:
        request.recomputed += max(0, request.lost - cached)
    elif not request.remote:
        request.first_hit, request.first_loaded = cached, loading
    request.stores, request.first_offloaded = engine.offloads, 0
    if loading:
        request.loading, request.loaded_ns, request.eligible = loading, NONE, _AFTER_THE_LOAD
        request.first_offloaded = (cached - loading) // engine.block_size
        blocks.renew_offloaded(s, engine, request, False)
        engine.loads += 1
    engine.num_waiting -= 1
    engine.num_running += 1
    engine.admitted += 1


@compiled
def _leave_running(s: State, engine: Record, index: int) -> None:
    if s.requests[index].loading:
        end_load(engine, s.requests[index])
    blocks.release(s, engine, s.requests[index])
    unlink(s.requests, index)
    engine.num_running -= 1
    s.slots[engine.number, engine.num_running] = s.requests[index].slot


@inlined
def _precedes(one: Record, other: Record) -> bool:
    return bool(one.priority < other.priority or (one.priority == other.priority and one.order < other.order))


@compiled
def _enqueue(s: State, engine: Record, index: int, preempted: bool) -> None:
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
def _next_victim(s: State, engine: Record) -> int:
    """The request that was admitted last, or the one that is last by priority and arrival."""
    victim: int = s.requests[engine.running].prev
    index = s.requests[victim].prev if engine.priority_scheduling else engine.running
    while index != engine.running:
        if _precedes(s.requests[victim], s.requests[index]):
            victim = index
        index = s.requests[index].prev
    return victim
