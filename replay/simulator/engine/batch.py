"""Putting requests in the step that is being scheduled, and the sums that price it."""

import numpy as np

from tracefit.replay.core.compiled import compiled, inlined
from tracefit.replay.simulator.engine import blocks, prefixes
from tracefit.replay.simulator.engine.state import Record, State

_PATTERN_STRIDE = 7919  # between the starts of two requests in the pattern of acceptance


@inlined
def put(s: State, engine: Record, index: int, tokens: int) -> None:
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

    _count(engine, request, tokens, 1)


@inlined
def _count(engine: Record, request: Record, tokens: int, sign: int) -> None:
    engine.tokens += sign * tokens
    engine.sequences += sign
    engine.context_tokens += sign * request.computed
    if engine.window:
        engine.window_tokens += sign * min(request.computed, engine.window + tokens - 1)
    if tokens > 1:
        mean_context = request.computed - tokens // 2
        engine.context_pairs += sign * tokens * mean_context
        engine.window_pairs += sign * tokens * min(mean_context, engine.window)


@compiled
def take_back(s: State, engine: Record, index: int) -> None:
    """Undo `put`, if the request is in the step: under priority, a victim may have been scheduled already."""
    request, batch, position = s.requests[index], s.batches[engine.number, engine.turn], 0
    while position < engine.sequences and batch[position].request != index:
        position += 1
    if position == engine.sequences:
        return
    entry = batch[position]
    _count(engine, request, entry.tokens, -1)
    request.computed -= entry.tokens
    request.in_flight -= entry.tokens
    if entry.emits:
        request.generated -= 1 + abs(entry.drafts)
        request.sampled -= 1
        request.eligible = engine.step
        engine.emitting -= 1
    for later in range(position, engine.sequences):
        batch[later] = batch[later + 1]


@inlined
def put_plain_decodes(s: State, engine: Record, index: int, budget: int) -> int:
    """`put` for the requests from `index` on that take one token and no block. Returns the first other.

    Most of a simulation's time goes here, so the step's sums are kept in registers.
    """
    requests, batch = s.requests, s.batches[engine.number, engine.turn, engine.sequences :]
    anchor, step, window, most = engine.running, engine.step, engine.window, budget - engine.tokens
    eligible = step + engine.pipeline_parallel_size
    block_size = engine.block_size if engine.enable_prefix_caching else 0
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
