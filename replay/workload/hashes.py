"""Prefix hashes as flat arrays, which compiled code reads and writes."""

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

Ints = NDArray[np.int64]

NO_REQUEST = -1


def flat_hashes(requests: pl.DataFrame) -> tuple[Ints, Ints]:
    """Every hash, and where those of each request start, with the total at the end."""
    lengths = requests["hash_ids"].list.len().fill_null(0)
    hashes = requests["hash_ids"].filter(lengths > 0).explode()
    if hashes.null_count():  # a hash that could not be read is like no other
        hashes = hashes.fill_null(-1 - pl.int_range(len(hashes), eager=True))
    return hashes.to_numpy(), np.concatenate([[0], np.cumsum(lengths.to_numpy(), dtype=np.int64)])


def as_lists(values: Ints, offsets: Ints) -> pl.Series:
    """The reverse of `flat_hashes`."""
    return pl.Series("hash_ids", pa.LargeListArray.from_arrays(offsets, values))
