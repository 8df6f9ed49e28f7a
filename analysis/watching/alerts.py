"""What a day's plan shows that someone should be told of, and the words for it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Literal

import numpy as np

from tracefit.analysis.document.model import counted, dollars, share
from tracefit.analysis.metrics.definitions import tpot
from tracefit.analysis.metrics.slo import Slo
from tracefit.analysis.planning.record import Choice, Plan
from tracefit.analysis.planning.what_ifs import verdict_on
from tracefit.analysis.watching.forecast import CONFIDENCE, FEWEST_WEEKS, Forecast
from tracefit.analysis.whatif.demand import Window
from tracefit.replay.core.diagnostic import as_diagnostic
from tracefit.replay.runs.diagnostics import OFF_ON_TODAY
from tracefit.replay.workload.workload import WAS_REJECTED, Workload

Kind = Literal["slo-missed", "runs-out", "cheapest-changed", "drift", "simulator-off", "incomplete"]
_FIGURES = {"requests": "requests", "prompt_mean": "the mean prompt", "output_mean": "the mean output"}
_MOSTLY = 0.9  # of the requests must have a latency, for the log to show that its limit was kept


@dataclass(frozen=True)
class Alert:
    kind: Kind
    summary: str


@dataclass(frozen=True)
class AsLogged:
    """The SLO by the log's own latencies, in which a request without one counts as meeting it."""

    worst_hour_attainment: float
    holds: bool
    shows_every_limit: bool


def as_logged(day: Workload, slo: Slo) -> AsLogged | None:
    ttft, e2e = (day.requests[f"logged_{name}_ms"].to_numpy() for name in ("ttft", "e2e"))
    latencies = {"ttft": ttft, "tpot": tpot(ttft, e2e, day.requests["output_tokens"].to_numpy()), "e2e": e2e}
    window = Window.of(day, slo, is_whole=True)
    over = window.limits.exceeded(latencies | {"worst_gap": np.full(len(ttft), np.nan)})
    known = [np.isfinite(latencies[name]).mean() if name in latencies else 0 for name in over]
    if not any(known):
        return None
    missed = np.any([day.requests.select(WAS_REJECTED).to_series().to_numpy(), *over.values()], axis=0)
    whole = min(known) >= _MOSTLY and not slo.itl_ms
    return AsLogged(window.worst_hour(missed).attainment, window.keeps(missed), bool(whole))


def on_todays_fleet(plan: Plan, logged: AsLogged | None, ahead: Forecast, horizon: date) -> Iterator[Alert]:
    """What production logged counts before what is simulated."""
    today = plan.current
    if logged and not logged.holds:
        met = share(logged.worst_hour_attainment)
        yield Alert("slo-missed", f"Today's fleet missed the SLO: as logged, {met} met it in the worst hour.")
    elif today and not today.current_meets_slo and not (logged and logged.shows_every_limit):
        yield Alert(
            "slo-missed",
            f"Today's fleet misses the SLO: in simulation, {share(today.current_slo_attainment)} meet it "
            f"at the peak, and {share(today.current_worst_hour_attainment)} in the worst hour.",
        )
    elif ahead.runs_out_on and ahead.runs_out_on <= horizon:
        yield Alert("runs-out", " ".join(forecast_words(ahead)[::-1]))
    for warning in plan.warnings:
        if as_diagnostic(warning).code == OFF_ON_TODAY.code:
            yield Alert("simulator-off", str(warning))


def on_the_cheapest(plan: Plan, last: Plan) -> Iterator[Alert]:
    """It is a tie if the last setup could still be the cheapest, and neither plan is clearly cheaper."""
    now, before = (next(iter(each.candidates), None) for each in (plan, last))
    if now and before:
        new, old = (
            (c.usd_per_month or 0, c.usd_per_month_expected or 0, c.usd_per_month_fast or 0)
            for c in (now, before)
        )
        stays = any(each.could_be_cheapest and each.setup == before.setup for each in plan.candidates)
        if stays and "cheaper" not in (verdict_on(old, new), verdict_on(new, old)):
            return
    if now or before:
        yield Alert(
            "cheapest-changed", f"The cheapest fleet is now {fleet_words(now)}. It was {fleet_words(before)}."
        )


def on_drift(names: Sequence[str], changes_pct: Mapping[str, float]) -> Iterator[Alert]:
    if names:
        changes = ", ".join(f"{_FIGURES[name]} {changes_pct[name]:+.0f}%" for name in names)
        yield Alert(
            "drift", f"The traffic is unlike each of the last seven days. Against the latest: {changes}."
        )


def fleet_words(choice: Choice | None) -> str:
    if not choice:
        return "none of those searched, since none meets the SLO"
    replicas = counted(choice.replicas or 0, "replica")
    return f"{replicas} of {choice.setup}, at {dollars(choice.usd_per_month)} a month"


def forecast_words(ahead: Forecast) -> list[str]:
    """The trend, and then the date on which today's fleet runs out, if it has one."""
    if ahead.weekly_growth_pct is None:
        return [
            f"There is no projection yet: it needs {FEWEST_WEEKS} weeks of traffic, and the trace has "
            f"{counted(ahead.forecast_weeks, 'whole week')}."
        ]
    trend = (
        f"Over {ahead.forecast_weeks} weeks, the weekly peak has changed by {ahead.weekly_growth_pct:+.1f}% "
        f"a week. Projected a week ahead, the last weeks were off by {ahead.forecast_error_pct:.1f}% on "
        "average."
    )
    if not (earliest := ahead.runs_out_earliest):
        return [trend]
    latest = ahead.runs_out_latest or "more than a year ahead"
    when = f"on {ahead.runs_out_on}" if ahead.runs_out_on else "in more than a year"
    return [
        trend,
        f"Today's fleet is projected to stop meeting the SLO {when} ({CONFIDENCE:.0%} interval: "
        f"{earliest} to {latest}).",
    ]
