"""The Trace, which every source of traffic becomes, and the tick of the clock that timed it."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

# Why a request was not served in full. With `no_usage` it was, but the log has no counts for it.
CANCELLED, REJECTED, NO_USAGE = "cancelled", "rejected", "no_usage"

TRACE_SCHEMA = pl.Schema(
    {
        "request_id": pl.Int64(),  # a request keeps it in every version of its trace
        "arrival_s": pl.Float64(),  # from the first request; null when the log has no times
        "arrived_at": pl.Datetime("us", "UTC"),  # null when the log's times have no date
        "prompt_tokens": pl.Int32(),  # cached tokens included
        "output_tokens": pl.Int32(),  # reasoning included
        "tenant": pl.String(),
        "model": pl.String(),
        "session": pl.String(),
        "hash_ids": pl.List(pl.Int64()),  # one a block of `hash_block_size` prompt tokens
        "log_id": pl.String(),  # the log's own request id
        "cached_tokens": pl.Int32(),
        "logged_ttft_ms": pl.Float64(),
        "logged_e2e_ms": pl.Float64(),
        "think_s": pl.Float64(),  # from the end of the session's previous reply to this request
        "outcome": pl.String(),  # null for a request that was served and counted
        "logged_replicas": pl.Int32(),  # that served its model when it arrived
        "logged_kv_tokens": pl.Int32(),  # the size of the KV cache that it was served from
    }
)


@dataclass(frozen=True)
class Trace:
    """Requests in arrival order, with the columns of `TRACE_SCHEMA`."""

    name: str
    requests: pl.DataFrame
    hash_block_size: int | None = None
    version: int | None = None  # set once the trace is stored
    warnings: tuple[str, ...] = ()
    digest: str | None = None  # of the stored version, by which it is known if a sync renumbers it
    unserved: pl.DataFrame | None = None  # the requests that have an `outcome`; their counts may be null

    @classmethod
    def from_frame(cls, name: str, frame: pl.DataFrame, hash_block_size: int | None = None) -> "Trace":
        """Build a trace from any subset of the columns: rows are sorted and numbered, the rest is null."""
        absent = [pl.lit(None).alias(column) for column in TRACE_SCHEMA if column not in frame.columns]
        requests = (
            frame.with_columns(absent)
            .select(pl.col(column).cast(dtype) for column, dtype in TRACE_SCHEMA.items())
            .sort("arrival_s", maintain_order=True)
            .with_columns(
                request_id=pl.int_range(pl.len()), arrival_s=pl.col("arrival_s") - pl.col("arrival_s").min()
            )
        )
        return cls(name, requests, hash_block_size)

    @property
    def timed(self) -> bool:
        """Whether the log had arrival times."""
        return self.requests["arrival_s"].null_count() == 0


CLOCK_SAMPLE_ROWS = 100_000
_TICKS_US = (86_400_000_000, 3_600_000_000, 60_000_000, 10_000_000, 1_000_000, 100_000, 10_000, 1000)
FEWEST_TICKS = 5  # distinct times


def tick_us(times_us: NDArray[np.int64]) -> int:
    """The step between the readings that the clock can give, or 1 if none shows."""
    distinct = np.unique_counts(times_us).values  # which sorts: np.unique hashes, and takes far longer
    gaps = np.diff(distinct)
    if not len(gaps) or (len(distinct) < FEWEST_TICKS and len(distinct) == len(times_us)):
        return 1
    low, typical = np.quantile(gaps, [0.25, 0.5])
    if 2 * len(distinct) < len(times_us) and low > 0.9 * typical:  # a sampler's period, round or not
        return int(typical)
    return next((tick for tick in _TICKS_US if not (gaps % tick).any()), 1)


def is_coarse(times_us: NDArray[np.int64], tick: int) -> bool:
    """Whether the tick is long enough to change what a server sees."""
    return tick >= 1_000_000 or (tick >= 50_000 and len(np.unique(times_us)) < 0.9 * len(times_us))
