"""From token times to the gaps that the store keeps, and back."""

import numpy as np
import numpy.typing as npt
import polars as pl
import pyarrow as pa

Ints = npt.NDArray[np.int64]


def flatten(lists: pl.Series) -> tuple[Ints, Ints]:
    """A list column as its values and its offsets; a null list is an empty one."""
    offsets = np.concatenate([[0], lists.list.len().fill_null(0).cast(pl.Int64).to_numpy().cumsum()])
    return lists.to_arrow().flatten().to_numpy().astype(np.int64, copy=False), offsets


def as_lists(values: npt.NDArray[np.integer], offsets: Ints) -> pl.Series:
    """The reverse of `flatten`."""
    return pl.Series(pa.LargeListArray.from_arrays(offsets, values))


def _sum_each(values: npt.NDArray[np.integer | np.bool_], offsets: Ints) -> Ints:
    totals = np.concatenate([[0], values.cumsum(dtype=np.int64)])
    return np.diff(totals[offsets])


def with_gaps(requests: pl.DataFrame) -> pl.DataFrame:
    """Replace `token_us` with its gaps, and with the two figures that a summary needs of them.

    A gap in microseconds is `gap_high` × 256 + `gap_low`, and a first token's is 0. The low byte is noise
    and the rest repeats, so apart they take about 1.5 bytes a token, even in a small file.
    """
    times, offsets = flatten(requests["token_us"])
    first = np.zeros(len(times), dtype=np.bool_)
    first[offsets[:-1][np.diff(offsets) > 0]] = True
    gaps = np.diff(times, prepend=0)
    gaps[first] = 0
    follows = (gaps == 0) & ~first
    merged = follows | np.append(follows[1:], False)[: len(follows)]
    # The lower quartile of a reply's gaps is a step that no prefill lengthened.
    moves = _sum_each(gaps > 0, offsets)
    rank = np.maximum(np.diff(offsets) - moves + (moves - 1) // 4, 0)
    quartile = as_lists(gaps, offsets).list.sort().list.get(pl.Series(rank), null_on_oob=True)
    return requests.drop("token_us").with_columns(
        merged_tokens=_sum_each(merged, offsets),
        steady_us=quartile * pl.Series(moves),
        gap_high=as_lists((gaps >> 8).astype(np.int32), offsets),
        gap_low=as_lists(gaps.astype(np.uint8), offsets),
    )


def token_times(stored: pl.DataFrame) -> tuple[Ints, Ints]:
    """Every token's time in microseconds, and each request's offsets into them, from stored rows."""
    high, offsets = flatten(stored["gap_high"])
    elapsed = ((high << 8) + flatten(stored["gap_low"])[0]).cumsum()
    counts = np.diff(offsets)
    some = counts > 0
    origin = stored["first_us"].fill_null(0).to_numpy()[some] - elapsed[offsets[:-1][some]]
    return elapsed + np.repeat(origin, counts[some]), offsets
