"""Prefix sharing: measuring it, expressing every kind of it as block hashes, and the sessions it shows."""

from typing import Literal

import numpy as np
import polars as pl

from tracefit.replay.workload.arrays import NO_REQUEST, Floats, Ints, as_lists

BLOCK = 64  # a multiple of every block size that vLLM uses by default


def has_hashes(requests: pl.DataFrame) -> bool:
    """Whether the trace states its sharing as hashes. An empty list states that there is none."""
    return requests["hash_ids"].null_count() < requests.height


def hash_reuse(requests: pl.DataFrame, block_size: int) -> pl.DataFrame:
    """For each request, `reused`: its tokens in a leading run of blocks that an earlier request sent,
    and `distance`: how many requests earlier the last of those blocks was last sent."""
    from tracefit.replay.workload.tree import parents  # numba takes half a second to import

    parent, reused = parents(requests, block_size)
    distance = pl.Series(np.arange(len(parent)) - parent).set(pl.Series(parent == NO_REQUEST), None)
    return pl.DataFrame({"distance": distance, "reused": reused})


def ideal_reuse(requests: pl.DataFrame, block_size: int | None) -> float:
    """The share of prompt tokens that an unlimited prefix cache would serve."""
    if block_size is None or not has_hashes(requests):
        return 0.0
    reused = hash_reuse(requests, block_size)["reused"].sum()
    return float(reused) / float(requests["prompt_tokens"].cast(pl.Int64).sum())


def implied_reuse(requests: pl.DataFrame) -> tuple[Ints, Literal["sessions", "cached_tokens"]] | None:
    """The tokens that each request repeats and the evidence for it, in a log without hashes."""
    cached = requests["cached_tokens"]
    if (logged := bool(cached.count())) and not (cached > 0).any():
        return np.zeros(requests.height, np.int64), "cached_tokens"
    if not logged and requests["session"].null_count() == requests.height:
        return None
    prompts, previous = requests["prompt_tokens"].to_numpy(), previous_turns(requests)
    reused = prompts[previous]
    # A prompt shorter than the turn before it has had its history cut, which changes its start.
    reused[(previous == NO_REQUEST) | (reused > prompts)] = 0
    if logged:
        # vLLM leaves the count out where it is zero, so only beside zeros is a missing one unknown.
        reused = np.minimum(
            cached.fill_null(pl.Series(reused) if (cached == 0).any() else 0).to_numpy(), prompts
        )
    return (reused.astype(np.int64), "cached_tokens" if logged else "sessions") if reused.any() else None


def previous_turns(requests: pl.DataFrame) -> Ints:
    """The row of each request's previous turn, or NO_REQUEST. A sort takes less memory than a grouping."""
    if not requests["session"].count():
        return np.full(requests.height, NO_REQUEST, np.int64)
    keys = requests["session"].hash().to_numpy()
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    starts = order[np.append(True, keys[1:] != keys[:-1])]
    del keys
    previous = np.empty_like(order)
    previous[order[1:]] = order[:-1]
    previous[starts] = previous[requests["session"].is_null().to_numpy()] = NO_REQUEST
    return previous


def common_prefix(prompts: Ints, share: float | Floats) -> pl.Series:
    """Hashes that give every prompt its first `share` from one text that they all have in common."""
    whole = prompts // BLOCK
    blocks = np.minimum(np.diff(np.round(np.cumsum(prompts * share / BLOCK)), prepend=0), whole)
    offsets = np.concatenate([[0], np.cumsum(blocks)]).astype(np.int64)
    return as_lists(np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets)), offsets)


def link_prefixes(
    prompts: Ints,
    reused: Ints,
    previous: Ints,
    block_size: int = BLOCK,
    distances: Ints | None = None,
    *,
    keep_total: bool = False,
) -> tuple[pl.Series, int]:
    """Hashes under which each request repeats `reused` tokens of an earlier one, to the nearest block.

    The donor is the previous turn if that is long enough, else the long-enough request nearest to
    `distances` requests back (by default the latest). With `keep_total`, what a request cannot repeat,
    because nothing so long came before it, passes to later requests. Also gives the tokens repeated.
    """
    from tracefit.replay.workload.tree import link  # numba takes half a second to import

    offsets = np.concatenate([[0], np.cumsum(prompts // block_size)]).astype(np.int64)
    hashes, scratch = np.empty(offsets[-1], np.int64), np.empty(len(prompts), np.int64)
    back = np.zeros(0, np.int64) if distances is None else distances.copy()
    blocks = link(hashes, offsets, reused / block_size, previous.copy(), back, keep_total, scratch)
    return as_lists(hashes, offsets), blocks * block_size


def rebuild_prefixes(requests: pl.DataFrame, reused: Ints) -> tuple[pl.Series, int]:
    """Hashes for what `implied_reuse` gave, and the tokens that they repeat.

    A turn that its session can account for repeats only whole blocks of the previous prompt. To find the few
    more tokens of a last block or a reply, it would have to take its whole history from another session.
    """
    prompts, previous = requests["prompt_tokens"].cast(pl.Int64).to_numpy(), previous_turns(requests)
    before = prompts[previous]
    own = (previous != NO_REQUEST) & (reused <= before + requests["output_tokens"].to_numpy()[previous])
    reused = np.where(own, np.minimum(reused, before // BLOCK * BLOCK), reused)
    return link_prefixes(prompts, reused, previous)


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
