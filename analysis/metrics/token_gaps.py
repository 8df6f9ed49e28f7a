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


def _count_each(marked: npt.NDArray[np.bool_], offsets: Ints) -> Ints:
    return np.diff(np.searchsorted(np.flatnonzero(marked), offsets))


def with_gaps(requests: pl.DataFrame) -> pl.DataFrame:
    """Replace `token_us` with its gaps, and with the figures that a summary needs of them.

    A gap in microseconds is `gap_high` × 256 + `gap_low`, and a first token's is 0. The low byte is noise
    and the rest repeats, so apart they take about 1.5 bytes a token, even in a small file.
    """
    times, offsets = flatten(requests["token_us"])
    starts = offsets[:-1][np.diff(offsets) > 0]
    gaps = np.zeros(len(times), np.int64)
    np.subtract(times[1:], times[:-1], out=gaps[1:])
    gaps[starts] = 0
    high, low = (gaps >> 8).astype(np.int32), gaps.astype(np.uint8)
    still = gaps <= 0
    moves = np.diff(offsets) - _count_each(still, offsets)
    # Tokens that came with the first took no time that the client could see, so TPOT must not count them.
    moved = np.append(np.flatnonzero(~still), len(gaps))
    first_tokens = np.minimum(moved[np.searchsorted(moved, offsets[:-1])], offsets[1:]) - offsets[:-1]
    still[starts] = False
    still[:-1] |= still[1:]  # now the tokens that share their time with another
    # The lower quartile of a reply's gaps is a step that no prefill lengthened.
    quartiles = offsets[1:] - moves + (moves - 1) // 4
    for start, quartile, end in np.column_stack([offsets[:-1], quartiles, offsets[1:]])[moves > 0].tolist():
        gaps[start:end].partition(quartile - start)
    steady_us = np.zeros(len(moves), np.int64)
    steady_us[moves > 0] = gaps[quartiles[moves > 0]] * moves[moves > 0]
    return requests.drop("token_us").with_columns(
        first_tokens=first_tokens.clip(1),  # also where the token times were not kept
        merged_tokens=_count_each(still, offsets),
        steady_us=pl.when(pl.Series(np.diff(offsets) > 0)).then(pl.Series(steady_us)),
        gap_high=as_lists(high, offsets),
        gap_low=as_lists(low, offsets),
    )


def token_times(stored: pl.DataFrame) -> tuple[Ints, Ints]:
    """Every token's time in microseconds, and each request's offsets into them, from stored rows."""
    high, offsets = flatten(stored["gap_high"])
    elapsed = ((high << 8) + flatten(stored["gap_low"])[0]).cumsum()
    counts = np.diff(offsets)
    some = counts > 0
    origin = stored["first_us"].fill_null(0).to_numpy()[some] - elapsed[offsets[:-1][some]]
    return elapsed + np.repeat(origin, counts[some]), offsets
