"""Which requests belong together: the log's own sessions, or those that its prefix tree shows."""

import numpy as np
import polars as pl

from tracefit.replay.workload.hashes import NO_REQUEST, Ints
from tracefit.replay.workload.prefixes import has_hashes, previous_turns

# A conversation forks when a reply is regenerated or a question edited, which is rare at any one point.
_FORKS_OF_A_TEMPLATE = 3


def session_numbers(requests: pl.DataFrame, block_size: int | None) -> Ints:
    """For each request, the row of its session's first. A request that stands alone has its own row.

    Sessions are inferred from the hashes when no request names one.
    """
    if requests["session"].count() or not (block_size and has_hashes(requests)):
        first = previous_turns(requests)
    else:
        first = _inferred_turns(requests, block_size)
    opening = np.flatnonzero(first == NO_REQUEST)
    first[opening] = opening
    while not np.array_equal(further := first[first], first):
        first = further
    return first


def _inferred_turns(requests: pl.DataFrame, block_size: int) -> Ints:
    """A request continues the latest one with its longest repeated prefix, if that is at least half of the
    earlier prompt's whole blocks, and is not a template: a prefix that prompts go on from in many ways."""
    from tracefit.replay.workload.tree import parents  # numba takes half a second to import

    parent, shared = parents(requests, block_size)
    prompts = requests["prompt_tokens"].to_numpy()
    before = prompts[parent] // block_size * block_size
    last_shared = pl.Series(np.maximum(0, shared - 1) // block_size)
    forks = requests.select(
        node=pl.col("hash_ids").list.get(pl.lit(last_shared), null_on_oob=True),
        depth=pl.Series(shared),
        fork=pl.Series((shared < before) | (prompts <= prompts[parent])),
    ).select(pl.col("fork").sum().over("node", "depth"))
    continues = (2 * shared >= before) & (forks["fork"].to_numpy() < _FORKS_OF_A_TEMPLATE)
    return np.where(continues, parent, NO_REQUEST)
