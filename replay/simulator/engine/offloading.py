"""vLLM's CPU offloading: a second cache for each engine, of the full blocks of prompts.

It is a pool of blocks like the GPU's, in the same arrays, whose free list is the order of eviction. A
request's blocks become the newest when they are loaded or stored, and again when it ends, its first block
last of all. Blocks before a load, which the GPU had, are not renewed.
"""

from tracefit.replay.core.compiled import compiled
from tracefit.replay.simulator.engine import blocks, prefixes
from tracefit.replay.simulator.engine.lists import push_back, unlink
from tracefit.replay.simulator.engine.state import NONE, Record, State


@compiled
def look_up(s: State, engine: Record, request: Record, hit: int) -> int:
    """The leading tokens that are cached on either side, given the `hit` tokens that the GPU has."""
    tier, position = s.tiers[engine.number], hit // engine.block_size
    end = request.prompt // engine.block_size if request.preemptions else request.shared_blocks
    while position < end and prefixes.find(s, tier, prefixes.key_of(s, tier, request, 0, position)) != NONE:
        position += 1
    tokens: int = min(position * engine.block_size, request.prompt + request.generated - 1)
    return tokens


@compiled
def renew(s: State, engine: Record, request: Record, stores: bool) -> None:
    """Make the request's blocks the newest. With `stores`, those that are missing replace the oldest."""
    tier, first = s.tiers[engine.number], request.first_offloaded
    end = min(request.prompt // engine.block_size, first + tier.usable_blocks)
    for position in range(end - 1, first - 1, -1):
        key = prefixes.key_of(s, tier, request, 0, position)
        block = prefixes.find(s, tier, key)
        if block != NONE:
            unlink(s.blocks, block)
        elif stores:
            block = blocks.evict(s, tier)
            prefixes.enter(s, tier, block, key)
        else:
            continue
        push_back(s.blocks, tier.free_list, block)
