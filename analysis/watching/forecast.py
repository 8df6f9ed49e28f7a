"""Projecting the weekly peak at a steady rate of growth, and the date on which it passes a fleet's limit."""

from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np

from tracefit.replay.workload.arrays import Floats

FEWEST_WEEKS, CONFIDENCE = 3, 0.8
_TESTED_WEEKS, _FARTHEST_DAYS = 4, 365
_LEAST_SCATTER = 0.02  # three weeks may lie on a line by chance


@dataclass(frozen=True)
class Forecast:
    """The fields are columns of `plan_history`, which describes each one."""

    forecast_weeks: int
    weekly_growth_pct: float | None = None
    projected_peak: float | None = None
    projected_peak_low: float | None = None
    projected_peak_high: float | None = None
    forecast_error_pct: float | None = None
    runs_out_on: date | None = None
    runs_out_earliest: date | None = None
    runs_out_latest: date | None = None


def forecast(daily_peaks: Floats, today: date, horizon_days: int, limit: float | None) -> Forecast:
    """`daily_peaks` go back from yesterday, and are 0 without logs. `limit` is the fleet's, in their unit."""
    from scipy.stats import t

    by_week = daily_peaks.reshape(-1, 7)
    logged_days = len(np.trim_zeros(daily_peaks, "b"))
    weeks = np.flatnonzero(by_week[: logged_days // 7].any(axis=1))[::-1]
    if len(weeks) < FEWEST_WEEKS:
        return Forecast(len(weeks))
    # A week's peak is dated to its middle, since the day on which it falls is mostly chance.
    days, logs = -7.0 * weeks - 4, np.log(by_week[weeks].max(axis=1))
    line, ahead = np.polyfit(days, logs, 1), np.arange(_FARTHEST_DAYS + 1)
    scatter = max(_LEAST_SCATTER, np.sqrt(((logs - np.polyval(line, days)) ** 2).sum() / (len(days) - 2)))
    leverage = 1 / len(days) + (ahead - days.mean()) ** 2 / ((days - days.mean()) ** 2).sum()
    margin = t.ppf((1 + CONFIDENCE) / 2, len(days) - 2) * scatter * np.sqrt(1 + leverage)
    expected, low, high = (np.exp(np.polyval(line, ahead) + side * margin) for side in (0, -1, 1))
    errors = [  # each of the last weeks, as the weeks before it would have projected it
        np.expm1(np.polyval(np.polyfit(days[:week], logs[:week], 1), days[week]) - logs[week])
        for week in range(max(2, len(days) - _TESTED_WEEKS), len(days))
    ]

    def passes_on(peaks: Floats) -> date | None:
        over = np.flatnonzero(peaks > (limit or np.inf))
        return today + timedelta(int(over[0])) if len(over) else None

    at_the_horizon = (
        float(peaks[horizon_days] / by_week[weeks[-1]].max()) for peaks in (expected, low, high)
    )
    growth_pct, error_pct = float(100 * np.expm1(7 * line[0])), float(100 * np.abs(errors).mean())
    middle, lowest, highest = at_the_horizon
    return Forecast(
        len(days), growth_pct, middle, lowest, highest, error_pct, *map(passes_on, (expected, high, low))
    )
