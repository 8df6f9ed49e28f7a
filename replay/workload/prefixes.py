"""Prefix sharing: measuring it, and expressing every kind of it as block hashes."""

from bisect import bisect_right

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

Ints = NDArray[np.int64]

BLOCK = 64  # a multiple of every block size that vLLM uses by default
NO_REQUEST = -1
_DONOR_SEARCH = 256  # requests on each side of the wished-for donor that are tried


def has_hashes(requests: pl.DataFrame) -> bool:
    """Whether the trace states its sharing as hashes. An empty list states that there is none."""
    return requests["hash_ids"].null_count() < requests.height


def hash_reuse(requests: pl.DataFrame, block_size: int) -> pl.DataFrame:
    """For each request, `reused`: its tokens in a leading run of blocks that an earlier request sent,
    and `distance`: how many requests earlier the last of those blocks was last sent."""
    rows = requests.select("prompt_tokens", "hash_ids").with_row_index("row")
    blocks = rows.select("row", "hash_ids").explode("hash_ids").drop_nulls()
    runs = (
        blocks.with_columns(
            seen=pl.col("row").min().over("hash_ids") < pl.col("row"),
            distance=pl.col("row") - pl.col("row").shift().over("hash_ids"),
        )
        .filter(pl.col("seen").cast(pl.Int8).cum_min().over("row") == 1)
        .group_by("row")
        .agg(pl.col("distance").last(), blocks=pl.len().cast(pl.Int64))
    )
    return rows.join(runs, on="row", how="left", maintain_order="left").select(
        "distance", reused=pl.min_horizontal(pl.col("blocks").fill_null(0) * block_size, "prompt_tokens")
    )


def ideal_reuse(requests: pl.DataFrame, block_size: int | None) -> float:
    """The share of prompt tokens that an unlimited prefix cache would serve."""
    if block_size is None or not has_hashes(requests):
        return 0.0
    reused = hash_reuse(requests, block_size)["reused"].sum()
    return float(reused) / float(requests["prompt_tokens"].cast(pl.Int64).sum())


def implied_reuse(requests: pl.DataFrame) -> tuple[Ints, str] | None:
    """The tokens that each request repeats and the evidence for it, in a log without hashes."""
    # Gateways write zero when the server reports nothing, so zeros alone are not evidence.
    logged = (requests["cached_tokens"] > 0).any()
    if not logged and requests["session"].null_count() == requests.height:
        return None
    prompts, previous = requests["prompt_tokens"].to_numpy(), previous_turns(requests)
    reused = prompts[previous]
    # A prompt shorter than the turn before it has had its history cut, which changes its start.
    reused[(previous == NO_REQUEST) | (reused > prompts)] = 0
    if logged:
        reused = np.minimum(requests["cached_tokens"].fill_null(pl.Series(reused)).to_numpy(), prompts)
    basis = "logged cached-token counts" if logged else "session turns"
    return (reused.astype(np.int64), basis) if reused.any() else None


def previous_turns(requests: pl.DataFrame) -> Ints:
    """The row of each request's previous turn, or NO_REQUEST. A sort takes less memory than a grouping."""
    keys = requests["session"].hash().to_numpy()
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    starts = order[np.append(True, keys[1:] != keys[:-1])]
    del keys
    previous = np.empty_like(order)
    previous[order[1:]] = order[:-1]
    previous[starts] = previous[requests["session"].is_null().to_numpy()] = NO_REQUEST
    return previous


def flat_hashes(requests: pl.DataFrame) -> tuple[Ints, Ints]:
    """Every hash, and where those of each request start, with the total at the end."""
    lengths = requests["hash_ids"].list.len().fill_null(0)
    hashes = requests["hash_ids"].filter(lengths > 0).explode().fill_null(0).to_numpy()
    return hashes, np.concatenate([[0], np.cumsum(lengths.to_numpy(), dtype=np.int64)])


def as_lists(values: Ints, offsets: Ints) -> pl.Series:
    """The reverse of `flat_hashes`."""
    return pl.Series("hash_ids", pa.LargeListArray.from_arrays(offsets, values))


def common_prefix(prompts: Ints, share: float) -> pl.Series:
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
) -> pl.Series:
    """Hashes under which each request repeats `reused` tokens of an earlier one, to the nearest block.

    The donor is the previous turn if that is long enough, else the long-enough request nearest to
    `distances` requests back (by default the latest). With `keep_total`, what a request cannot repeat,
    because nothing so long came before it, passes to later requests.
    """
    whole = prompts // block_size
    offsets = np.concatenate([[0], np.cumsum(whole)]).astype(np.int64)
    hashes = np.arange(offsets[-1])
    starts, sizes = offsets.tolist(), whole.tolist()
    longest: list[int] = []  # the requests that no later one matches in length, longest first
    owed = 0.0
    for row, (wanted, donor) in enumerate(
        zip((reused / block_size).tolist(), previous.tolist(), strict=True)
    ):
        available = min(sizes[row], sizes[longest[0]]) if longest else 0
        blocks = max(0, min(round(wanted + owed), available)) if wanted else 0
        owed += wanted - blocks
        if not keep_total:
            owed = min(owed, 0.49)
        if blocks:
            if donor == NO_REQUEST or sizes[donor] < blocks:
                donor = longest[bisect_right(longest, -blocks, key=lambda other: -sizes[other]) - 1]
                if distances is not None:
                    donor = _nearest(whole[:row], max(0, row - int(distances[row])), blocks, donor)
            hashes[starts[row] : starts[row] + blocks] = hashes[starts[donor] : starts[donor] + blocks]
        while longest and sizes[longest[-1]] <= sizes[row]:
            longest.pop()
        longest.append(row)
    return as_lists(hashes, offsets)


def _nearest(sizes: Ints, target: int, blocks: int, fallback: int) -> int:
    low = max(0, target - _DONOR_SEARCH)
    fitting = np.flatnonzero(sizes[low : target + _DONOR_SEARCH] >= blocks) + low
    return int(fitting[np.abs(fitting - target).argmin()]) if len(fitting) else fallback
