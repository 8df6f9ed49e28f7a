"""The tick of a log's clock. Bursts shorter than a tick are made by the clock, not by the users."""

import numpy as np
from numpy.typing import NDArray

SAMPLE_ROWS = 100_000
_TICKS_US = (86_400_000_000, 3_600_000_000, 60_000_000, 10_000_000, 1_000_000, 100_000, 10_000, 1000)
LEAST_EVIDENCE = 5  # distinct times


def tick_us(times_us: NDArray[np.int64]) -> int:
    """The step between the readings that the clock can give, or 1 if none shows."""
    distinct = np.unique(times_us)
    gaps = np.diff(distinct)
    if not len(gaps) or (len(distinct) < LEAST_EVIDENCE and len(distinct) == len(times_us)):
        return 1
    low, typical = np.quantile(gaps, [0.25, 0.5])
    if 2 * len(distinct) < len(times_us) and low > 0.9 * typical:  # a sampler's period, round or not
        return int(typical)
    return next((tick for tick in _TICKS_US if not (gaps % tick).any()), 1)


def is_coarse(times_us: NDArray[np.int64], tick: int) -> bool:
    """Whether the tick is long enough to change what a server sees."""
    return tick >= 1_000_000 or (tick >= 50_000 and len(np.unique(times_us)) < 0.9 * len(times_us))


def jitter_sql(tick: int, seed: int) -> str:
    """Move the new rows of each tick to sorted uniform times within it, so that their order holds."""

    def spacing(key: str) -> str:
        return f"-ln((hash({seed}::BIGINT, t_us, {key}) % 1000000007 + 1) / 1000000008)"

    return f"""
        UPDATE staged SET t_us = t_us + shift, jitter_us = shift FROM (
            SELECT position, floor({tick} * sum(gap) OVER (PARTITION BY t_us ORDER BY position)
                / (sum(gap) OVER (PARTITION BY t_us) + {spacing("-1")}))::BIGINT AS shift
            FROM (
                SELECT rowid AS position, t_us,
                    {spacing("row_number() OVER (PARTITION BY t_us ORDER BY rowid)")} AS gap
                FROM staged WHERE skip IS NULL AND file >= 0
            )
        ) WHERE staged.rowid = position"""
