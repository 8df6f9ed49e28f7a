"""The compiled loop of `prefixes.link_prefixes`, which takes a million requests at a time."""

import numpy as np
from numpy.typing import NDArray

from tracefit.replay.core.compiled import entry_point, inlined
from tracefit.replay.workload.hashes import NO_REQUEST, Ints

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
