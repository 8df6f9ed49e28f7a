"""NumPy helpers: list columns as the flat arrays that compiled code reads, and stratified draws."""

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

NO_REQUEST = -1


def flat_hashes(requests: pl.DataFrame) -> tuple[Ints, Ints]:
    """Every hash, and where those of each request start, with the total at the end."""
    lengths = requests["hash_ids"].list.len().fill_null(0)
    hashes = requests["hash_ids"].filter(lengths > 0).explode()
    if hashes.null_count():  # a hash that could not be read is like no other
        hashes = hashes.fill_null(-1 - pl.int_range(len(hashes), eager=True))
    return hashes.to_numpy(), np.concatenate([[0], np.cumsum(lengths.to_numpy(), dtype=np.int64)])


def as_lists(values: NDArray[np.integer], offsets: Ints) -> pl.Series:
    """The reverse of `flat_hashes`: a list column, named `hash_ids` unless the caller renames it."""
    return pl.Series("hash_ids", pa.LargeListArray.from_arrays(offsets, values))


def stratified(count: int, rng: np.random.Generator) -> Floats:
    """Uniform draws that cover 0 to 1 evenly, in random order, so that a small sample has the right mean."""
    return np.minimum((rng.permutation(count) + rng.random(count)) / max(count, 1), np.nextafter(1, 0))
