"""Incomplete days, drift and the projection, on traffic whose truth is known."""

from datetime import UTC, date, datetime, timedelta

import numpy as np
import pytest

from tracefit.analysis.watching.forecast import forecast
from tracefit.analysis.watching.history import Days

TODAY = date(2026, 6, 1)


def peaks(weeks, growth, scatter=0.0, rng=None):
    """Each week has its peak in its middle, four days before its end. Today's level is 100."""
    daily = np.zeros(84)
    for week in range(weeks):
        level = 100 * growth ** (-week - 4 / 7) * (np.exp(rng.normal(0, scatter)) if scatter else 1)
        daily[7 * week : 7 * week + 7] = level * np.array([0.3, 0.3, 0.9, 1, 0.9, 0.9, 0.9])
    return daily


def test_ten_percent_a_week_doubles_in_51_days():
    found = forecast(peaks(8, 1.1), TODAY, 30, 200)  # 7 × ln 2 ÷ ln 1.1 = 50.9
    assert found.runs_out_earliest < found.runs_out_on == TODAY + timedelta(51) < found.runs_out_latest
    assert (found.weekly_growth_pct, found.forecast_error_pct) == pytest.approx((10, 0), abs=1e-6)
    assert forecast(peaks(8, 1.0), TODAY, 30, 200).runs_out_on is None


def test_under_three_whole_weeks_give_no_projection():
    daily = peaks(3, 1.1)
    daily[20] = 0
    found = forecast(daily, TODAY, 30, 101)
    assert (found.forecast_weeks, found.runs_out_on, found.projected_peak) == (2, None, None)


@pytest.mark.parametrize("weeks", [3, 12])
def test_the_interval_holds_the_later_peak_four_times_in_five(weeks):
    rng, held = np.random.default_rng(weeks), []
    for _ in range(400):
        found = forecast(daily := peaks(weeks, 1.05, 0.1, rng), TODAY, 28, None)
        later = 100 * 1.05**4 * np.exp(rng.normal(0, 0.1)) / daily[:7].max()
        held.append(found.projected_peak_low <= later <= found.projected_peak_high)
    assert np.mean(held) == pytest.approx(0.8, abs=0.06)


def office_days(hourly_by_day):
    """Day 0 first. Each has Poisson counts around 24 hourly means, and lengths of 100 tokens."""
    sums, rng = np.zeros((84, 1440, 7)), np.random.default_rng(0)
    for day, hourly in enumerate(hourly_by_day):
        sums[day] = rng.poisson(np.repeat(hourly, 60) / 60)[:, None] * [1, 1, 100, 1e4, 1, 100, 1e4]
    days = Days(datetime(2026, 6, 1, tzinfo=UTC), sums)
    return days.why_incomplete(days.earlier({})), days.drifted(days.earlier({}))


WORKDAY, WEEKEND = np.array([2] * 8 + [900] * 10 + [2] * 6), np.full(24, 2)


def test_a_weekend_is_neither_incomplete_nor_drift_and_a_lost_afternoon_is_incomplete():
    week = [WORKDAY] * 5 + [WEEKEND] * 2
    assert office_days([WEEKEND, *week * 2]) == (None, [])
    assert office_days([WORKDAY, *week[1:], *week]) == (None, [])
    assert office_days([WORKDAY * 1.5, *week[1:], *week]) == (None, ["requests"])
    reason, _ = office_days([WORKDAY * (np.arange(24) < 14), *week[1:], *week])
    assert "the first at 14:00 UTC" in reason


def test_the_command_draws_no_verdict_from_a_day_with_a_bad_file(cli, tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "a.csv").write_text("timestamp,prompt_tokens,output_tokens\n2026-03-01T10:00,5,5\n")
    (tmp_path / "logs" / "b.csv.gz").write_bytes(b"\x1f\x8b cut")
    cli("ingest", tmp_path / "logs", "--name", "prod", "--append", status=1)
    words = ("watch", "prod", "--model", "llama-3.1-8b", "--ttft-ms", 500, "--until")
    assert "b.csv.gz" in cli(*words, "2026-03-02", status=1).out
    assert "no served request" in cli(*words, "2026-03-03", status=1).out
    assert "as it was logged" in cli(*words, "2026-03-02", "--growth", 2, status=2).err
