"""The paged KV cache: one free list for each replica, and an index of the blocks whose content is known."""

import numpy as np
from numpy.typing import NDArray

from tracefit.replay.simulator.engine.compiled import compiled, entry_point, inlined
from tracefit.replay.simulator.engine.lists import push_back, push_front, unlink
from tracefit.replay.simulator.engine.state import NONE, Record, State

_ODD_MULTIPLIER = 0x2545F4914F6CDD1D


@inlined
def _mix(before: int, value: int) -> int:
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
            hashes[i] = chained = _mix(chained, hashes[i])


@inlined
def _key(s: State, engine: Record, request: Record, position: int) -> int:
    if position >= request.shared_blocks:
        return _mix(request.identity, ~position)
    last_token = (position + 1) * engine.block_size - 1
    return _mix(s.hashes[request.first_hash + last_token // engine.hash_block_size], position)


@inlined
def _find(s: State, engine: Record, key: int) -> int:
    """The oldest block with this content."""
    bucket = engine.first_bucket + (key & engine.bucket_mask)
    block: int = s.prefix_index[bucket].next
    while block != bucket:
        if s.blocks[block].key == key:
            return block
        block = s.prefix_index[block].next
    return NONE


@inlined
def blocks_for(engine: Record, tokens: int) -> int:
    blocks: int = (tokens + engine.block_size - 1) // engine.block_size
    return blocks


@compiled
def look_up(s: State, engine: Record, request: Record) -> tuple[int, int]:
    """How many leading blocks are cached, and how many of those nobody holds.

    At least one token is always left to compute, since it yields the next one.
    """
    hits = idle = 0
    if engine.enable_prefix_caching:
        limit = (request.prompt + request.generated - 1) // engine.block_size
        if not request.preemptions:
            limit = min(limit, request.shared_blocks)
        while hits < limit:
            block = _find(s, engine, _key(s, engine, request, hits))
            if block == NONE:
                break
            hits += 1
            idle += s.blocks[block].holders == 0
    return hits, idle


@compiled
def take_hits(s: State, engine: Record, request: Record, hits: int) -> None:
    """Start the request's table with the blocks that `look_up` found."""
    for position in range(hits):
        block = _find(s, engine, _key(s, engine, request, position))
        if not s.blocks[block].holders:
            unlink(s.blocks, block)
            engine.free_blocks -= 1
        s.blocks[block].holders += 1
        s.tables[request.slot, position] = block
    request.blocks = request.indexed = hits
    request.cacheable = request.computed = hits * engine.block_size


@compiled
def allocate(s: State, engine: Record, request: Record, count: int) -> None:
    """Take blocks from the front of the free list, which erases what they had cached."""
    if engine.enable_prefix_caching:
        for position in range(request.blocks, request.blocks + count):
            block = s.blocks[engine.free_list].next
            unlink(s.blocks, block)
            if s.blocks[block].indexed:
                unlink(s.prefix_index, block)
                s.blocks[block].indexed = False
            s.blocks[block].holders = 1
            s.tables[request.slot, position] = block
    request.blocks += count
    engine.free_blocks -= count


@compiled
def index_blocks(s: State, engine: Record, request: Record, most: int) -> None:
    """Enter the request's cacheable blocks, up to `most`, in the prefix index. Duplicates are not merged."""
    while request.indexed < most and (request.indexed + 1) * engine.block_size <= request.cacheable:
        block = s.tables[request.slot, request.indexed]
        key = _key(s, engine, request, request.indexed)
        s.blocks[block].key, s.blocks[block].indexed = key, True
        push_back(s.prefix_index, engine.first_bucket + (key & engine.bucket_mask), block)
        request.indexed += 1


@inlined
def publish(s: State, engine: Record, request: Record, tokens: int) -> None:
    """The full blocks within `tokens` count as cached, as far as their tokens' ids are known.

    Only the request itself could look for its own blocks, so those are indexed if it is ever preempted.
    """
    request.cacheable = max(request.cacheable, min(tokens, request.prompt + request.delivered))
    if request.indexed < request.shared_blocks:
        index_blocks(s, engine, request, request.shared_blocks)


@compiled
def release(s: State, engine: Record, request: Record) -> None:
    """Give back every block, tail first: cached ones join the back of the free list, the rest its front."""
    if engine.enable_prefix_caching:
        cached = request.cacheable // engine.block_size
        for position in range(request.blocks - 1, -1, -1):
            block = s.tables[request.slot, position]
            s.blocks[block].holders -= 1
            if not s.blocks[block].holders:
                engine.free_blocks += 1
                if position >= cached and engine.reuses_uncached_first:
                    push_front(s.blocks, engine.free_list, block)
                else:
                    push_back(s.blocks, engine.free_list, block)
    else:
        engine.free_blocks += request.blocks
    request.blocks = request.computed = request.cacheable = request.indexed = 0


def forget_cache(s: State) -> None:
    """Empty the prefix index. No request may be running."""
    anchors = np.arange(len(s.blocks), len(s.prefix_index))
    s.blocks["indexed"] = False
    s.prefix_index["prev"][anchors] = s.prefix_index["next"][anchors] = anchors
