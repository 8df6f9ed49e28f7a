"""A day's traffic beside that of the days before it: whether its logs look whole, and whether it drifted."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tracefit.analysis.store import Store, catalog
from tracefit.analysis.store.versions import History, overlapping
from tracefit.analysis.whatif.demand import PEAK_S
from tracefit.replay.core.sql import among
from tracefit.replay.workload.arrays import Floats
from tracefit.replay.workload.select import OUTPUT_WEIGHT

DAY, WEEKS = timedelta(days=1), 12
_DAYS, _MINUTES, _MINUTE_US = 7 * WEEKS, 1440, 60_000_000
_THIN = 0.1  # of an hour's usual requests
_LEAST_MISSING, _LEAST_MISSING_SHARE = 30, 0.02
_DRIFT, _STANDARD_ERRORS = 1.25, 4
_SUMS = (
    "count(*)",
    *("count(prompt_tokens)", "sum(prompt_tokens)", "sum(prompt_tokens ** 2)"),
    *("count(output_tokens)", "sum(output_tokens)", "sum(output_tokens ** 2)"),
)


@dataclass(frozen=True)
class Figure:
    value: float
    variance: float  # of the value, by chance alone

    def differs_from(self, other: "Figure") -> bool:
        low, high = sorted((self.value, other.value))
        return high > _DRIFT * low and high - low > _STANDARD_ERRORS * math.sqrt(
            self.variance + other.variance
        )


@dataclass(frozen=True)
class Days:
    """The traffic of each minute. Day 0 is the one that ends at `until`, and day 1 the one before."""

    until: datetime
    sums: Floats  # by day, minute and `_SUMS`

    @classmethod
    def read(
        cls,
        store: Store,
        trace: str,
        version: int | None,
        until: datetime,
        only: Mapping[str, Collection[str]],
    ) -> "Days":
        """`only` has the names that are kept of a column. Requests that were not served count too."""
        last_us = round(until.timestamp() * 1e6)
        first_us, sums = last_us - _DAYS * _MINUTES * _MINUTE_US, np.zeros((_DAYS * _MINUTES, len(_SUMS)))
        chosen = "".join(f" AND {among(column, names)}" for column, names in only.items() if names)
        with store.reading() as generation, catalog.cursor() as db:
            stored = (history := History(store, trace, generation)).find(version)
            assert stored, "the caller has resolved the trace"
            found = db.sql(
                f"SELECT (t_us - {first_us}) // {_MINUTE_US}, {', '.join(f'{s}::DOUBLE' for s in _SUMS)} "
                f"FROM {history.rows(stored, overlapping(first_us, last_us))} "
                f"WHERE t_us >= {first_us} AND t_us < {last_us}{chosen} GROUP BY 1"
            ).pl()
        sums[found[:, 0].to_numpy()] = found[:, 1:].fill_null(0).to_numpy()
        return cls(until, sums.reshape(_DAYS, _MINUTES, -1)[::-1])

    def requests(self, day: int = 0) -> int:
        return int(self.sums[day, :, 0].sum())

    def figures(self, day: int = 0) -> dict[str, Figure]:
        """Its requests, and the mean of each length."""
        requests, *lengths = self.sums[day].sum(axis=0).tolist()
        found = {"requests": Figure(requests, requests)}
        for name, (count, total, squares) in (("prompt_mean", lengths[:3]), ("output_mean", lengths[3:])):
            mean = total / max(1, count)
            found[name] = Figure(mean, max(0, squares / max(1, count) - mean**2) / max(1, count))
        return found

    def peaks(self) -> Floats:
        """The token work of each day's busiest ten minutes, a second. Unknown lengths count as the mean."""
        requests, prompts, prompt_tokens, _, outputs, output_tokens, _ = np.moveaxis(self.sums, 2, 0)
        work = requests * (prompt_tokens / prompts.clip(1) + OUTPUT_WEIGHT * output_tokens / outputs.clip(1))
        return np.asarray(sliding_window_view(work, PEAK_S // 60, axis=1).sum(axis=2).max(axis=1) / PEAK_S)

    def earlier(self, verdicts: Mapping[datetime, bool]) -> list[int]:
        """The earlier days to compare with. `verdicts` says by its end whether a day was found complete.

        The first day of a log is most often a part of one, and a day with no request has no logs.
        """
        logged = [day for day in range(1, _DAYS) if self.requests(day)]
        return [
            day
            for day in logged
            if verdicts.get(self.until - day * DAY, day != logged[-1] or self.sums[day, :60, 0].any())
        ]

    def why_incomplete(self, earlier: Collection[int]) -> str | None:
        """It looks so if hours are nearly empty that are busy on most days, and on this weekday."""
        hours = self.sums[:, :, 0].reshape(_DAYS, 24, 60).sum(axis=2)
        if not hours[0].any():
            return "The trace has no request in it."
        if not (recent := sorted(earlier)[:7]):
            return None
        usual = np.quantile(hours[recent], 0.25, axis=0)
        if same_weekday := [day for day in earlier if day % 7 == 0][:4]:
            usual = np.minimum(usual, np.median(hours[same_weekday], axis=0))
        thin = hours[0] < _THIN * usual
        if usual[thin].sum() < max(_LEAST_MISSING, _LEAST_MISSING_SHARE * usual.sum()):
            return None
        first = self.until - DAY + timedelta(hours=int(thin.argmax()))
        return (
            f"{thin.sum()} of its hours, the first at {first:%H:%M} UTC, have {hours[0][thin].sum():,.0f} "
            f"requests where most days have {usual[thin].sum():,.0f} or more."
        )

    def drifted(self, earlier: Collection[int]) -> list[str]:
        """The figures that are unlike those of every day in the week before, so a weekend is no drift."""
        week = [self.figures(day) for day in sorted(earlier)[:7]]
        return [
            name
            for name, figure in self.figures().items()
            if week and all(figure.differs_from(other[name]) for other in week)
        ]
