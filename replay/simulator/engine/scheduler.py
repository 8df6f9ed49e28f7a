"""vLLM's first-come-first-served scheduler, with no clock.

A step is `schedule` and, once the GPU has run it, `deliver`. Under async scheduling or pipeline parallelism
further steps are scheduled first, so `deliver` hands back an earlier one. A request's *known* tokens are its
prompt plus the output that has been scheduled. Drafts count as accepted until their step returns.
"""

import numpy as np

from tracefit.replay.simulator.engine import blocks, prefixes
from tracefit.replay.simulator.engine.compiled import compiled, inlined, merged
from tracefit.replay.simulator.engine.lists import push_back, push_front, unlink
from tracefit.replay.simulator.engine.state import ENDLESS, FINISHED, NONE, RUNNING, WAITING, Record, State

_PATTERN_STRIDE = 7919  # between the starts of two requests in the pattern of acceptance


@inlined
def add(s: State, engine: Record, index: int) -> None:
    """Queue a request whose lengths and hashes have been filled in."""
    request = s.requests[index]
    request.status, request.max_tokens = WAITING, 1 if engine.prefills_only else request.output
    push_back(s.requests, engine.waiting, index)
    engine.num_waiting += 1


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
    elif request.status == WAITING:
        unlink(s.requests, index)
        engine.num_waiting -= 1
    request.status = FINISHED


@merged
def schedule(s: State, engine: Record) -> None:
    """Plan one step: running requests first, then admissions if nobody was preempted."""
    engine.tokens = engine.sequences = engine.emitting = engine.victims = engine.admitted = 0
    engine.context_tokens = engine.window_tokens = engine.context_pairs = engine.window_pairs = 0
    engine.prefills = False
    engine.step += 1
    cap = budget = engine.max_num_batched_tokens
    company = engine.num_running + engine.num_waiting > 1
    if engine.long_prefill_token_threshold and engine.enable_chunked_prefill and company:
        cap = engine.long_prefill_token_threshold
    if engine.pipeline_parallel_size > 1 and engine.pp_microbatch_min_tokens:
        budget = _microbatch(s, engine)

    _continue_running(s, engine, cap, budget)
    if engine.num_waiting and not engine.victims:
        _admit_waiting(s, engine, cap, budget)

    flight = s.flights[engine.number, engine.turn]
    flight.size, flight.decodes = engine.sequences, engine.tokens == engine.emitting
    engine.in_flight += engine.sequences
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
        if entry.drafts:
            rejected = abs(entry.drafts) + 1 - entry.emits
            request.generated -= rejected
            request.computed -= rejected if request.status == RUNNING else 0
        if request.delivered == request.max_tokens:  # a victim's token in flight may finish it too
            abort(s, engine, entry.request)
    engine.in_flight -= count
    flight.size = 0
    return count


@inlined
def is_idle(engine: Record) -> bool:
    return not (engine.num_running or engine.num_waiting or engine.in_flight)


@inlined
def _left(engine: Record, budget: int) -> int:
    """Of the step's token budget, for one more request."""
    inputs = engine.max_num_batched_tokens - engine.draft_slots * (engine.sequences + 1)
    left: int = min(budget, inputs) - engine.tokens
    return left


@inlined
def _needs_steps(request: Record) -> bool:
    """Else the steps in flight are sure to finish it."""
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
    share: int = max(-(-backlog // engine.pipeline_parallel_size), engine.pp_microbatch_min_tokens)
    return min(budget, share + decoding)


@merged
def _continue_running(s: State, engine: Record, cap: int, budget: int) -> None:
    """In admission order; decoding has no priority of its own."""
    index = s.requests[engine.running].next
    while True:
        if not engine.num_speculative_tokens:
            index = _run_plain_decodes(s, engine, index, budget)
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
                at_an_edge = reach > request.room or request.computed >= request.frees_at
                if at_an_edge and not _grow(s, engine, request, tokens):
                    return
                engine.prefills |= not request.drafts
                _run(s, engine, index, tokens)
        index = request.next


@inlined
def _run_plain_decodes(s: State, engine: Record, index: int, budget: int) -> int:
    """`_run` for the requests from `index` on that take one token and no block. Returns the first other.

    Most of a simulation's time goes here, so the step's sums are kept in registers.
    """
    requests, batch = s.requests, s.batches[engine.number, engine.turn, engine.sequences :]
    anchor, step, window, most = engine.running, engine.step, engine.window, budget - engine.tokens
    eligible, block_size = step + engine.pipeline_parallel_size, engine.block_size
    count = context = inside = 0
    while index != anchor and count < most:
        request = requests[np.uint64(index)]
        computed = request.computed + 1
        fits = computed <= request.room and computed <= request.frees_at
        decodes = computed == request.prompt + request.generated and request.generated < request.max_tokens
        if (
            not (fits and decodes)
            or step < request.eligible
            or request.indexed < request.shared_blocks * block_size
        ):
            break
        request.computed, request.eligible = computed, eligible
        request.cacheable = max(request.cacheable, min(computed, request.prompt + request.delivered))
        request.in_flight += 1
        request.generated += 1
        request.sampled += 1
        entry = batch[np.uint64(count)]
        entry.request, entry.tokens, entry.drafts, entry.emits = index, 1, 0, 1
        count, context, inside = count + 1, context + computed, inside + min(computed, window)
        index = request.next
    engine.tokens += count
    engine.sequences += count
    engine.emitting += count
    engine.context_tokens += context
    engine.window_tokens += inside
    return index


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
def _grow(s: State, engine: Record, request: Record, tokens: int) -> bool:
    """Find blocks for `tokens` more, preempting as needed. False if the request itself was the victim."""
    if request.computed - request.in_flight >= request.frees_at:
        blocks.free_skipped(s, engine, request, request.computed - request.in_flight)
    slots = _slots_for(engine, request.computed + tokens)
    needed = blocks.to_grow(s, request, slots)
    while needed > engine.free_blocks:
        _preempt_newest(s, engine)
        if request.status == WAITING:
            return False
    blocks.allocate(s, engine, request, slots)
    return True


@merged
def _preempt_newest(s: State, engine: Record) -> None:
    """The victim keeps its output, loses its blocks and goes to the front of the queue."""
    index = s.requests[engine.running].prev
    victim = s.requests[index]
    victim.preemptions += 1
    victim.lost, victim.drafts, victim.remote = victim.computed, 0, 0
    if engine.enable_prefix_caching:
        prefixes.index_blocks(s, engine, victim, victim.cacheable)
    _leave_running(s, engine, index)
    victim.status = WAITING
    push_front(s.requests, engine.waiting, index)
    engine.num_waiting += 1
    engine.victims += 1


@compiled
def _admit_waiting(s: State, engine: Record, cap: int, budget: int) -> None:
    """From the head of the queue. A head that does not fit blocks everything behind it."""
    following = s.requests[engine.waiting].next
    decodes_run = engine.sequences > 0
    while following != engine.waiting and engine.num_running < engine.max_num_seqs:
        index, left = following, _left(engine, budget)
        request = s.requests[index]
        following = request.next
        if left <= 0:
            return
        if request.in_flight:  # a victim whose last steps are still in the pipeline
            continue
        known = request.prompt + request.generated
        hit, idle, request.junction = prefixes.look_up(s, engine, request)
        cached = max(hit, request.remote)
        wanted = known - cached
        # One token joins a batch of decodes with dummy drafts, which keeps the batch uniform.
        if wanted == 1 and not engine.prefills and (decodes_run or cached):
            padded = 1 + engine.num_speculative_tokens
            if cached + padded < engine.max_model_len:
                wanted = padded
            if wanted > left:
                return
        tokens = min(wanted, cap, left)
        if tokens < wanted and not engine.enable_chunked_prefill:
            return
        if engine.checkpoints:
            tokens = _to_a_boundary(engine, request, cached, tokens)
        slots = _slots_for(engine, cached + tokens)
        needed = blocks.to_admit(s, hit, cached, slots, False)
        if engine.scheduler_reserve_full_isl:
            needed = max(needed, blocks.to_admit(s, hit, cached, known, True))
        spare = engine.watermark_blocks if engine.num_running else 0
        if not tokens or needed + idle + spare > engine.free_blocks:
            return

        _join_running(s, engine, index, cached)
        blocks.take_hits(s, engine, request, hit, cached)
        blocks.allocate(s, engine, request, slots)
        _run(s, engine, index, tokens)


@inlined
def _run(s: State, engine: Record, index: int, tokens: int) -> None:
    """Put a request's next `tokens` in the step. It emits if that brings it up to date."""
    request, entry = s.requests[index], s.batches[engine.number, engine.turn, engine.sequences]
    request.computed += tokens
    request.in_flight += tokens
    prefixes.publish(s, engine, request, request.computed)
    known = request.prompt + request.generated
    drafts = request.computed - known
    entry.request, entry.tokens, entry.drafts, entry.emits = index, tokens, 0, drafts >= 0
    if drafts > 0 and request.drafts:
        draw = (request.identity * _PATTERN_STRIDE + request.sampled) % len(s.acceptance)
        entry.drafts, entry.emits = drafts, 1 + min(drafts, s.acceptance[draw])
    elif drafts > 0:
        entry.drafts = -drafts
    if drafts >= 0:
        request.generated += 1 + drafts
        request.sampled += 1
        request.drafts = engine.num_speculative_tokens
        request.eligible = engine.step + engine.pipeline_parallel_size
        engine.emitting += 1
    elif engine.checkpoints and request.computed % engine.alignment == 0:
        likely_hit = known - request.computed <= engine.alignment or request.computed == request.junction
        if likely_hit or not engine.sparse_retention:
            blocks.checkpoint(s, engine, request)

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
    request.status, request.slot, request.hit = RUNNING, s.slots[engine.number, engine.num_running], cached
    request.drafts = 0
    if request.preemptions:
        request.recomputed += max(0, request.lost - cached)
    elif not request.remote:
        request.first_hit = cached
    engine.num_waiting -= 1
    engine.num_running += 1
    engine.admitted += 1


@compiled
def _leave_running(s: State, engine: Record, index: int) -> None:
    blocks.release(s, engine, s.requests[index])
    unlink(s.requests, index)
    engine.num_running -= 1
    s.slots[engine.number, engine.num_running] = s.requests[index].slot
