"""Writing a trace in the layout that other tools read."""

import logging
from pathlib import Path

import numpy as np
import polars as pl

from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.trace import Trace

MOONCAKE_BLOCK = 512
_ROWS_AT_ONCE = 100_000

log = logging.getLogger(__name__)


def write_mooncake(trace: Trace, path: Path | str) -> None:
    """Write Mooncake JSON Lines: milliseconds, lengths, and a hash for every 512 prompt tokens begun.

    Sharing of any origin is carried over, in whole blocks. Tenants, models and sessions are left out.
    """
    from tracefit.replay.workload.select import verbatim

    if not trace.timed:
        raise InputError(f"{trace.name} has no arrival times, which Mooncake needs. Use synth with --rate.")
    workload = verbatim(trace)
    for warning in workload.warnings:
        log.warning("%s", warning)
    requests = workload.requests.select(
        timestamp=(pl.col("arrival_s") * 1000).round(3),
        input_length="prompt_tokens",
        output_length="output_tokens",
        hash_ids=_mooncake_hashes(workload.requests, workload.hash_block_size or MOONCAKE_BLOCK),
    )
    if (requests["timestamp"] % 1 == 0).all():
        requests = requests.cast({"timestamp": pl.Int64})
    with Path(path).open("wb") as file:
        for rows in requests.iter_slices(_ROWS_AT_ONCE):
            rows.write_ndjson(file)


def _mooncake_hashes(requests: pl.DataFrame, block_size: int) -> pl.Series:
    """Blocks get one id when their prompts are equal up to the block's end; ids count up from zero."""
    ids: dict[tuple[int, bytes], int] = {}
    count = 0
    rows = []
    for tokens, logged in requests.select("prompt_tokens", "hash_ids").iter_rows():
        hashes = np.array(logged or [], dtype=np.int64)
        row: list[int] = []
        for start in range(0, tokens, MOONCAKE_BLOCK):
            last = -(-min(start + MOONCAKE_BLOCK, tokens) // block_size)
            key = (row[-1] if row else -1, hashes[start // block_size : last].tobytes())
            row.append(ids.setdefault(key, count) if last <= len(hashes) else count)
            count += row[-1] == count
        rows.append(row)
    return pl.Series(rows, dtype=pl.List(pl.Int64))
