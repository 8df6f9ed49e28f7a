"""The paged KV cache: one free list for each engine, and the blocks that a request holds in each group.

Only a block in the prefix index has a record of its own. The others are counted, which is far faster.

CPU offloading gives an engine a second pool in the same arrays, for the full blocks of prompts, whose free
list is the order of eviction. A request's blocks become the newest there when they are loaded or stored, and
again when it ends, its first block last of all. Blocks before a load, which the GPU had, are not renewed.
"""

from tracefit.replay.core.compiled import compiled, inlined
from tracefit.replay.simulator.engine import prefixes
from tracefit.replay.simulator.engine.prefixes import find, key_of, skipped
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
    unlink,
)


@inlined
def _end(group: Record, tokens: int) -> int:
    """The position after the last block that `tokens` need."""
    end: int = group.most if group.kind == STATE else (tokens + group.block_size - 1) // group.block_size
    return end


@inlined
def to_admit(s: State, hit: int, computed: int, tokens: int, capped: bool) -> int:
    """New blocks for a waiting request to reach `tokens`. `capped` allows for windows that move on."""
    needed = 0
    for g in range(len(s.groups)):
        group = s.groups[g]
        end = min(_end(group, tokens), group.most) if capped else _end(group, tokens)
        have = 0 if group.kind == STATE else max(skipped(group, computed), hit // group.block_size)
        needed += max(0, end - have)
    return needed


@inlined
def to_grow(s: State, request: Record, tokens: int) -> int:
    """The same for a running request."""
    needed = 0
    for g in range(len(s.groups)):
        needed += max(0, _end(s.groups[g], tokens) - s.holdings[request.slot, g].end)
    return needed


@inlined
def take_hits(s: State, engine: Record, request: Record, hit: int, computed: int) -> None:
    """Start the request's tables with the blocks that `look_up` found."""
    request.frees_at = ENDLESS
    for g in range(len(s.groups)):
        group, holding = s.groups[g], s.holdings[request.slot, g]
        holding.first = skipped(group, computed)
        holding.end = 0 if group.kind == STATE else max(holding.first, hit // group.block_size)
        request.frees_at = min(request.frees_at, _frees_at(group, holding))
        for position in range(holding.first, holding.end):
            block = find(s, engine, key_of(s, engine, request, g, position))
            if not s.blocks[block].holders:
                unlink(s.blocks, block)
                engine.free_blocks -= 1
            s.blocks[block].holders += 1
            s.tables[request.slot, g, position] = block
    request.cacheable = request.indexed = hit
    request.computed = computed


@compiled
def evict(s: State, engine: Record, count: int) -> None:
    """Take blank blocks, and then those at the front of the free list, which erases what they had cached."""
    blank = min(count, engine.blank_blocks)
    engine.blank_blocks -= blank
    count -= blank
    while count:
        block = s.blocks[engine.free_list].next
        taken = min(count, s.blocks[block].size)
        count -= taken
        s.blocks[block].size -= taken
        if not s.blocks[block].size:
            unlink(s.blocks, block)
        if s.blocks[block].indexed:
            unlink(s.prefix_index, block)
            s.blocks[block].indexed = 0


@compiled
def _queue_unindexed(s: State, engine: Record, count: int) -> None:
    """Put blocks at the back of the free list that no request can look for."""
    last = s.blocks[engine.free_list].prev
    if last == engine.free_list or s.blocks[last].indexed:
        push_back(s.blocks, engine.free_list, prefixes.new_record(s, engine, count))
    else:
        s.blocks[last].size += count


@inlined
def allocate(s: State, engine: Record, request: Record, tokens: int) -> None:
    """Give the request blocks for `tokens` in every group."""
    room = ENDLESS
    for g in range(len(s.groups)):
        group, holding = s.groups[g], s.holdings[request.slot, g]
        end = max(_end(group, tokens), holding.end)
        if engine.enable_prefix_caching and end > holding.end:
            evict(s, engine, end - holding.end)
        engine.free_blocks -= end - holding.end
        holding.end = end
        if group.kind != STATE:
            room = min(room, end * group.block_size)
    request.room = room


@inlined
def _frees_at(group: Record, holding: Record) -> int:
    tokens: int = (holding.first + 1) * group.block_size
    if group.kind == SLIDING:
        return tokens + int(group.window) - 1
    return tokens + -tokens % int(group.window) if group.kind == CHUNKED else ENDLESS


@inlined
def _free(s: State, engine: Record, request: Record, g: int, end: int, lives_on: bool) -> None:
    """Give back a group's blocks before `end`, last first: cached ones to the back of the free list."""
    group, holding = s.groups[g], s.holdings[request.slot, g]
    first, holding.first = holding.first, end
    if not engine.enable_prefix_caching:
        engine.free_blocks += end - first
        return
    cacheable = (request.cacheable - request.cacheable % engine.alignment) // group.block_size
    in_table = 0 if group.kind == STATE else request.indexed // group.block_size
    unindexed = 0  # that are yet to be queued
    if group.kind == FULL:  # what the loop would do for the blocks beyond the table, at once
        blank = end - max(cacheable, in_table) if engine.reuses_uncached_first else 0
        engine.blank_blocks += blank
        engine.free_blocks += end - in_table
        unindexed, end = end - in_table - blank, in_table
    for position in range(end - 1, first - 1, -1):
        block = s.tables[request.slot, g, position] if position < in_table else NONE
        if block == NONE:
            cached = position < cacheable and prefixes.is_retained(engine, group, request, position)
            if not (cached and lives_on):
                is_blank = engine.reuses_uncached_first and not cached
                engine.blank_blocks += is_blank
                engine.free_blocks += 1
                unindexed += not is_blank
                continue
            block = prefixes.enter(s, engine, key_of(s, engine, request, g, position))
        else:
            s.blocks[block].holders -= 1
        if not s.blocks[block].holders:
            if unindexed:
                _queue_unindexed(s, engine, unindexed)
            unindexed = 0
            engine.free_blocks += 1
            push_back(s.blocks, engine.free_list, block)
    if unindexed:
        _queue_unindexed(s, engine, unindexed)


@compiled
def free_skipped(s: State, engine: Record, request: Record, processed: int) -> None:
    """Give back the blocks that have left their windows, now that the GPU is through `processed` tokens."""
    request.frees_at = ENDLESS
    for g in range(len(s.groups)):
        group, holding = s.groups[g], s.holdings[request.slot, g]
        if skipped(group, processed) > holding.first:
            _free(s, engine, request, g, skipped(group, processed), True)
        request.frees_at = min(request.frees_at, _frees_at(group, holding))


@inlined
def release(s: State, engine: Record, request: Record) -> None:
    """Give back every block."""
    for g in range(len(s.groups)):
        _free(s, engine, request, g, s.holdings[request.slot, g].end, False)
    request.computed = request.cacheable = request.indexed = 0


@compiled
def checkpoint(s: State, engine: Record, request: Record) -> None:
    """Cache the request's states as they are at this block boundary, each in a block that is free at once."""
    for g in range(len(s.groups)):
        if s.groups[g].kind == STATE and engine.free_blocks:
            key = key_of(s, engine, request, g, request.computed // s.groups[g].block_size - 1)
            if find(s, engine, key) == NONE:
                evict(s, engine, 1)
                push_back(s.blocks, engine.free_list, prefixes.enter(s, engine, key))


@compiled
def look_up_offloaded(s: State, engine: Record, request: Record, hit: int) -> tuple[int, int]:
    """The leading tokens that are cached on either side, given the `hit` tokens that the GPU has.

    The second number is the junction, as in `prefixes.look_up`.
    """
    tier, last = s.tiers[engine.number], request.prompt + request.generated - 1
    most = request.prompt if request.preemptions else request.shared_blocks * engine.block_size
    most -= most % engine.alignment
    junction = g = 0
    while g < len(s.groups) and most > hit:
        group, found = s.groups[g], most
        size = group.block_size
        if group.kind == FULL:
            position = hit // size
            while position < most // size and find(s, tier, key_of(s, tier, request, g, position)) != NONE:
                position += 1
            found = position * size // engine.alignment * engine.alignment
        else:
            junction, position = max(junction, most), most // size - 1
            while position >= max(skipped(group, min(found, last)), hit // size):
                if find(s, tier, key_of(s, tier, request, g, position)) == NONE:
                    found = position * size // engine.alignment * engine.alignment
                    position = found // size
                position -= 1
        g, most = 0 if g and found < most else g + 1, found  # a shorter hit asks the groups before it again
    return max(hit, min(most, last)), junction if junction > most else 0


@compiled
def renew_offloaded(s: State, engine: Record, request: Record, stores: bool) -> None:
    """Make the request's blocks the newest. With `stores`, those that are missing replace the oldest."""
    tier, first = s.tiers[engine.number], request.first_offloaded
    end = min(request.prompt // engine.block_size, first + tier.usable_blocks)
    for boundary in range(end, first, -1):
        for g in range(len(s.groups) - 1, -1, -1):
            group, tokens = s.groups[g], boundary * engine.block_size
            if tokens % group.block_size:
                continue
            position = tokens // group.block_size - 1
            is_retained = prefixes.is_retained(engine, group, request, position)
            if not (
                is_retained or skipped(group, request.hit) <= position <= request.hit // group.block_size
            ):
                continue
            key = key_of(s, tier, request, g, position)
            block = find(s, tier, key)
            if block != NONE:
                unlink(s.blocks, block)
            elif stores and is_retained:
                evict(s, tier, 1)
                block = prefixes.enter(s, tier, key)
            else:
                continue
            push_back(s.blocks, tier.free_list, block)
