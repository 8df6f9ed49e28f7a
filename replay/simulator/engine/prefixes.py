"""The prefix cache: an index of the blocks whose content is known, and the longest hit over all groups."""

import numpy as np
from numpy.typing import NDArray

from tracefit.replay.core.compiled import compiled, entry_point, inlined
from tracefit.replay.simulator.engine.state import (
    CHUNKED,
    ENDLESS,
    FULL,
    NONE,
    SLIDING,
    STATE,
    Record,
    State,
    push_back,
)

_ODD_MULTIPLIER = 0x2545F4914F6CDD1D


@inlined
def mix(before: int, value: int) -> int:
    """A 64-bit hash of the pair, in which every bit of each counts."""
    mixed = (before * _ODD_MULTIPLIER + 1) * _ODD_MULTIPLIER
    mixed = ((mixed ^ ((mixed >> 32) & 0xFFFFFFFF)) + value) * _ODD_MULTIPLIER
    return mixed ^ ((mixed >> 32) & 0xFFFFFFFF)


@entry_point
def chain_hashes(hashes: NDArray[np.int64], starts: NDArray[np.int64]) -> None:
    """Make each hash stand for everything before it in its prompt too. `starts` ends with the total."""
    for request in range(len(starts) - 1):
        chained = 0
        for i in range(starts[request], starts[request + 1]):
            hashes[i] = chained = mix(chained, hashes[i])


@inlined
def key_of(s: State, engine: Record, request: Record, g: int, position: int) -> int:
    """Stands for the content of a request's block in group `g`.

    Neighbouring blocks get neighbouring keys, so that a walk along a prompt reads the index in order.
    """
    end = (position + 1) * s.groups[g].block_size
    if end > request.shared_blocks * engine.block_size:
        return mix(request.identity, ~g) + position
    piece = np.uint32(end - 1) // np.uint32(engine.hash_block_size)
    return mix(s.hashes[request.first_hash + piece], g) + position


@inlined
def find(s: State, engine: Record, key: int) -> int:
    """The oldest block with this content."""
    bucket = engine.first_bucket + (key & engine.bucket_mask)
    block: int = s.prefix_index[bucket].next
    while block and block != bucket:
        if s.blocks[block].key == key:
            return block
        block = s.prefix_index[block].next
    return NONE


@inlined
def skipped(group: Record, computed: int) -> int:
    """The leading blocks that the token after `computed` others does not attend to."""
    tokens = 0
    if group.kind == SLIDING:
        tokens = max(0, computed - group.window + 1)
    elif group.kind == CHUNKED:
        tokens = computed - computed % group.window
    return tokens and tokens // int(group.block_size)


@inlined
def _hit_in(s: State, engine: Record, request: Record, g: int, most: int) -> tuple[int, int]:
    """The longest aligned prefix up to `most` that one group can resume from, and its idle blocks."""
    group, idle = s.groups[g], 0
    size: int = group.block_size
    if group.kind == FULL:
        for position in range(most // size):
            block = find(s, engine, key_of(s, engine, request, g, position))
            if block == NONE:
                return position * size, idle
            idle += s.blocks[block].holders == 0
        return most, idle
    position = most // size - 1
    while position >= (max(0, most // size - 1) if group.kind == STATE else skipped(group, most)):
        block = find(s, engine, key_of(s, engine, request, g, position))
        if block == NONE:
            most, idle = position * size // engine.alignment * engine.alignment, 0
            position = most // size
        elif group.kind != STATE:  # a state is copied, not shared
            idle += s.blocks[block].holders == 0
        position -= 1
    return most, idle


@compiled
def look_up(s: State, engine: Record, request: Record) -> tuple[int, int, int]:
    """The leading tokens that every group has cached, their blocks that nobody holds, and the junction.

    That is where the hit would end if full attention alone counted, or 0 if it ends there anyway. At least
    one token is always left to compute, since it yields the next one.
    """
    hit = request.prompt + request.generated - 1
    if not request.preemptions:
        hit = min(hit, request.shared_blocks * engine.block_size)
    if not (hit and engine.enable_prefix_caching):
        return 0, 0, 0
    hit -= hit % engine.alignment
    longest = idle = g = 0
    while g < len(s.groups):
        found, its_idle = _hit_in(s, engine, request, g, hit)
        aligned = found - found % engine.alignment
        longest = max(longest, aligned)
        if aligned < (hit if g else found):  # the groups before it must be asked again
            idle = g = 0
        else:
            idle, g = idle + its_idle, g + 1
        hit = aligned
    return hit, idle, longest if longest > hit else 0


@inlined
def is_retained(engine: Record, group: Record, request: Record, position: int) -> bool:
    """Whether a full block is worth caching: in a window, only if a likely hit would end just after it."""
    if group.kind != SLIDING or not engine.sparse_retention:
        return bool(group.kind != STATE)
    for boundary in (request.prompt - 1, np.int64(request.prompt), np.int64(request.junction)):
        end = boundary - boundary % engine.alignment
        if skipped(group, end) <= position < end // group.block_size:
            return True
    return False


@inlined
def new_record(s: State, engine: Record, size: int) -> int:
    """The next spare one in memory, so that the blocks of a prompt lie together."""
    block: int = engine.newest_record
    while True:
        block = block + 1 if block < engine.last_record else engine.free_list + 1
        if not s.blocks[block].size:
            s.blocks[block].size, engine.newest_record = size, block
            return block


@inlined
def enter(s: State, engine: Record, key: int) -> int:
    """A new record for one block with this content. Duplicates are not merged."""
    block, bucket = new_record(s, engine, 1), engine.first_bucket + (key & engine.bucket_mask)
    s.blocks[block].key, s.blocks[block].indexed = key, min(max(engine.step, 1), ENDLESS)
    if not s.prefix_index[bucket].next:
        s.prefix_index[bucket].prev = s.prefix_index[bucket].next = bucket
    push_back(s.prefix_index, bucket, block)
    return block


@compiled
def index_blocks(s: State, engine: Record, request: Record, most: int) -> None:
    """Enter the request's cacheable blocks, within `most` tokens, in the index."""
    tokens = min(most, request.cacheable - request.cacheable % engine.alignment)
    for g in range(len(s.groups)):
        group = s.groups[g]
        first = max(request.indexed // group.block_size, s.holdings[request.slot, g].first)
        for position in range(first, tokens // group.block_size):
            s.tables[request.slot, g, position] = NONE
            if is_retained(engine, group, request, position):
                block = enter(s, engine, key_of(s, engine, request, g, position))
                s.tables[request.slot, g, position], s.blocks[block].holders = block, 1
    request.indexed = max(request.indexed, tokens)


@inlined
def publish(s: State, engine: Record, request: Record, tokens: int) -> None:
    """The full blocks within `tokens` count as cached, as far as their tokens' ids are known.

    Only the request itself could look for its own blocks, so those are indexed if it is ever preempted.
    """
    request.cacheable = max(request.cacheable, min(tokens, request.prompt + request.delivered))
    if request.indexed < request.shared_blocks * engine.block_size and engine.enable_prefix_caching:
        index_blocks(s, engine, request, request.shared_blocks * engine.block_size)


def forget_cache(s: State) -> None:
    """Empty the prefix index. No request may be running."""
    s.blocks["indexed"] = s.prefix_index[:] = 0
