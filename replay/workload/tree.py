"""The compiled loops over a trace's prefix tree.

`repeats` reads the tree: which earlier request last sent each stretch of a prompt, and how much came between.
Sessions, profiles and the cache curve all use that. `link` builds a tree from the lengths that are repeated.
"""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tracefit.replay.core.compiled import entry_point, inlined
from tracefit.replay.workload.arrays import NO_REQUEST, Ints, flat_hashes

_ODD_MULTIPLIER = 0x5851F42D4C957F2D
_COLUMNS = ("row", "donor", "start", "end", "distance")
_OUT_OF_ROOM = -1


def repeats(requests: pl.DataFrame, block_size: int) -> pl.DataFrame:
    """Tokens `start` to `end` of request `row` were last sent by request `donor`. In order of both.

    `distance` is the stack distance: the tokens that an LRU cache keeps in preference to the first of these.
    A request leaves its prompt and its reply there, and loses its tail first, as in vLLM. So a stretch lies
    in one piece, and a cache of N tokens holds N - distance of it.
    """
    hashes, starts = flat_hashes(requests)
    prompts = requests["prompt_tokens"].cast(pl.Int64).to_numpy()
    hashed = np.minimum(prompts, np.diff(starts) * block_size)
    # The last token of a reply is never fed back, so it has no KV.
    held = prompts + np.maximum(0, requests["output_tokens"].to_numpy() - 1)
    room = 3 * len(prompts) + 1
    while True:
        found = np.empty((room, len(_COLUMNS)), np.int64)
        heads = np.full((1 << (4 * len(prompts)).bit_length(), 2), NO_REQUEST, np.int64)
        sums = np.zeros(len(prompts) + 1, np.int64)
        count = _walk(hashes, starts, block_size, hashed, held, heads, sums, found)
        if count != _OUT_OF_ROOM:
            return pl.DataFrame(found[:count], _COLUMNS, orient="row")
        room *= 4


def parents(requests: pl.DataFrame, block_size: int) -> tuple[Ints, Ints]:
    """For each request, the latest one that has its longest repeated prefix, and that prefix's tokens."""
    deepest = repeats(requests, block_size).filter(pl.col("row").is_last_distinct())
    parent, shared = np.full(requests.height, NO_REQUEST), np.zeros(requests.height, np.int64)
    rows = deepest["row"].to_numpy()
    parent[rows], shared[rows] = deepest["donor"].to_numpy(), deepest["end"].to_numpy()
    return parent, shared


@inlined
def _chained(before: int, value: int) -> int:
    mixed = (before ^ ((before >> 29) & 0x7FFFFFFFF)) * _ODD_MULTIPLIER + value + 1
    return (mixed ^ ((mixed >> 32) & 0xFFFFFFFF)) * _ODD_MULTIPLIER


@inlined
def _slot(heads: Ints, chain: int, block: int, position: int) -> int:
    """Where the owner of the stretch that starts at this node is kept, by open addressing."""
    key = _chained(_chained(chain, block), position)
    slot = (key >> 24) & (len(heads) - 1)
    while heads[slot, 1] != NO_REQUEST and heads[slot, 0] != key:
        slot = (slot + 1) & (len(heads) - 1)
    heads[slot, 0] = key
    return slot


@inlined
def _add(sums: Ints, row: int, tokens: int) -> None:
    """Add tokens to a request in `sums`, a Fenwick tree of the tokens that each was the last to send."""
    at = row + 1
    while at < len(sums):
        sums[at] += tokens
        at += at & -at


@inlined
def _through(sums: Ints, row: int) -> int:
    total, at = 0, row + 1
    while at:
        total += sums[at]
        at -= at & -at
    return total


@entry_point
def _walk(
    hashes: Ints, starts: Ints, size: int, hashed: Ints, held: Ints, heads: Ints, sums: Ints, found: Ints
) -> int:
    """Each request owns the one stretch of its path that no later one has sent. Only the stretches' first
    nodes are indexed, so the work for a block is a comparison, and memory follows the requests."""
    count = total = 0
    for row in range(len(hashed)):
        position = chain = 0  # `chain` stands for the whole blocks before `position`
        while position < hashed[row]:
            block = position // size
            slot = _slot(heads, chain, hashes[starts[row] + block], position)
            donor = heads[slot, 1]
            if not position:
                heads[slot, 1] = row
            if donor == NO_REQUEST:
                break
            end, most = position, min(hashed[row], hashed[donor])
            while end < most and hashes[starts[row] + block] == hashes[starts[donor] + block]:
                end = min(most, (block + 1) * size)
                if end == (block + 1) * size:
                    chain = _chained(chain, hashes[starts[row] + block])
                    block += 1
            if end < hashed[donor]:
                heads[_slot(heads, chain, hashes[starts[donor] + block], end), 1] = donor
            if count == len(found):
                return _OUT_OF_ROOM
            found[count, 0], found[count, 1], found[count, 2], found[count, 3] = row, donor, position, end
            found[count, 4] = position + total - _through(sums, donor)
            _add(sums, donor, position - end)
            count, total, position = count + 1, total - (end - position), end
        _add(sums, row, held[row])
        total += held[row]
    return count


_DONOR_SEARCH = 256  # requests on each side of the wished-for donor that are tried


@inlined
def _size(starts: Ints, row: int) -> int:
    return int(starts[row + 1] - starts[row])


@inlined
def _latest(starts: Ints, longest: Ints, count: int, blocks: int) -> int:
    """The last of the first `count` requests in `longest` that has that many blocks."""
    low, high = 0, count
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if _size(starts, longest[middle]) >= blocks else (low, middle)
    return int(longest[low])


@inlined
def _nearest(starts: Ints, row: int, target: int, blocks: int, fallback: int) -> int:
    for step in range(2 * _DONOR_SEARCH):
        other = target + (step // 2 if step % 2 == 0 else -(step + 1) // 2)
        if 0 <= other < row and _size(starts, other) >= blocks:
            return other
    return fallback


@entry_point
def link(
    hashes: Ints,
    starts: Ints,
    wanted: NDArray[np.float64],
    previous: Ints,
    distances: Ints,
    keep_total: bool,
    longest: Ints,
) -> int:
    """Fill `hashes`: each request's first `wanted` are a donor's, and the others new. `distances` may be
    empty. Return how many are a donor's.

    `longest` is room for the requests that no later one matches in length, longest first.
    """
    count, linked, owed = 0, 0, 0.0
    for row in range(len(wanted)):
        size, donor = _size(starts, row), previous[row]
        available = min(size, _size(starts, longest[0])) if count else 0
        blocks = max(0, min(int(np.rint(wanted[row] + owed)), available)) if wanted[row] else 0
        owed += wanted[row] - blocks
        if not keep_total:
            owed = min(owed, 0.49)
        if blocks and (donor == NO_REQUEST or _size(starts, donor) < blocks):
            donor = _latest(starts, longest, count, blocks)
            if len(distances):
                donor = _nearest(starts, row, max(0, row - distances[row]), blocks, donor)
        own, repeated, fresh = hashes[starts[row] :], hashes[starts[donor] :], starts[row]
        for block in range(blocks):
            own[block] = repeated[block]
        for block in range(blocks, size):
            own[block] = fresh + block
        while count and _size(starts, longest[count - 1]) <= size:
            count -= 1
        longest[count] = row
        count, linked = count + 1, linked + blocks
    return linked
