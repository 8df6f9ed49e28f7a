"""The `watch` job: plan for one day's traffic, compare with the days before, and record what it shows."""

import hashlib
import math
from dataclasses import asdict, dataclass, field
from datetime import UTC, date, datetime, timedelta
from typing import Any

from tracefit.analysis.document.model import Document, period
from tracefit.analysis.document.result import Result
from tracefit.analysis.jobs.job import StoreOrPath, job
from tracefit.analysis.planning.plan import plan_one
from tracefit.analysis.planning.question import Question
from tracefit.analysis.planning.record import Plan
from tracefit.analysis.planning.space import space_of
from tracefit.analysis.store import Store, open_store
from tracefit.analysis.store.increments import sources_seen
from tracefit.analysis.store.loading import load_period, load_workload
from tracefit.analysis.store.traces import resolve_version
from tracefit.analysis.store.versions import History
from tracefit.analysis.watching import alerts
from tracefit.analysis.watching.alerts import Alert
from tracefit.analysis.watching.forecast import CONFIDENCE, Forecast, forecast
from tracefit.analysis.watching.history import DAY, Days
from tracefit.analysis.watching.question import WatchRequest
from tracefit.analysis.whatif.demand import busiest, token_work
from tracefit.replay.core.text import first_few
from tracefit.replay.workload.options import parse_moment

_EARLIER = """
SELECT period_until, plan_id, judged_at FROM parts.nights
WHERE trace = ? AND question = ? AND period_until < ?
QUALIFY judged_at = max(judged_at) OVER (PARTITION BY period_until) ORDER BY period_until
"""


@dataclass
class WatchResult(Result):
    """A day that looks incomplete has no plan, no drift and no projection."""

    trace: str
    question: str  # a digest: only nights with the same question are compared
    period_until: datetime
    horizon_days: int
    alerts: list[Alert] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)  # columns of `drift_history` and `plan_history`
    plan: Plan | None = None
    forecast: Forecast | None = None

    @property
    def day(self) -> date:
        """The date that most of its hours have."""
        return (self.period_until - DAY / 2).date()

    @property
    def warnings(self) -> list[str]:
        return self.plan.warnings if self.plan else []

    @property
    def exit_status(self) -> int:
        return int(bool(self.alerts))

    def as_json(self) -> dict[str, Any]:
        own = {
            name: getattr(self, name) for name in ("trace", "question", "day", "period_until", "horizon_days")
        }
        found = {"plan_id": self.plan and self.plan.plan_id, "alerts": [*map(asdict, self.alerts)]}
        return own | found | self.figures | (asdict(self.forecast) if self.forecast else {})

    def document(self) -> Document:
        title = f"{self.trace}, {period(self.period_until - DAY, self.period_until)}"
        first, *others = [each.summary for each in self.alerts] or ["Nothing needs attention."]
        if not (self.plan and (ahead := self.forecast)):
            return Document(title, first)
        facts = {
            "Traffic": f"{self.figures['requests']:,.0f} requests",
            "Cheapest fleet": alerts.fleet_words(next(iter(self.plan.candidates), None)),
            "Trend": " ".join(alerts.forecast_words(ahead)),
            "Plan": f"tracefit report {self.plan.plan_id}",
        }
        if ahead.projected_peak:
            facts[f"Weekly peak in {self.horizon_days} days"] = (
                f"{ahead.projected_peak:.2f} times last week's ({CONFIDENCE:.0%} interval: "
                f"{ahead.projected_peak_low:.2f} to {ahead.projected_peak_high:.2f})"
            )
        if not self.plan.current:
            facts["Today's fleet"] = "Not simulated. Name it with --current, to hear when it runs out."
        elif ahead.projected_peak and not ahead.runs_out_earliest:
            facts["Today's fleet"] = (
                "It is projected to hold for more than a year."
                if self.plan.current.current_runs_out_at
                else "No volume was found at which it stops meeting the SLO, so it has no date."
            )
        return Document(title, first, "simulated", evidence=others, facts=facts, warnings=self.warnings)


@job(WatchRequest)
def watch(store: StoreOrPath, request: WatchRequest) -> WatchResult:
    """Plan for yesterday's traffic, and say what has changed and when today's fleet runs out."""
    return watch_at(open_store(store), request, datetime.now(UTC))


def watch_at(store: Store, request: WatchRequest, now: datetime) -> WatchResult:
    """Judge the day that ends at `until`, by default at the last midnight (UTC) before `now`."""
    midnight = now.astimezone(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    until = parse_moment(request.selection.until, "until", now) if request.selection.until else midnight
    trace, version = resolve_version(store, request.trace)
    asked = request.model_dump_json(
        exclude_defaults=True,
        exclude={"trace": True, "current": True, "horizon_days": True, "selection": {"until"}},
    )
    result = WatchResult(trace, hashlib.sha256(asked.encode()).hexdigest()[:12], until, request.horizon_days)
    selection = request.selection.model_copy(update={"since": str(until - DAY), "until": str(until)})
    own = {name: getattr(request, name) for name in Question.model_fields if name in request.model_fields_set}
    _judge(store, Question(**own | {"trace": trace, "selection": selection}), version, result)
    store.append_row(
        "nights",
        result.as_json() | {"judged_at": datetime.now(UTC), "alerts": result.as_json()["alerts"] or None},
    )
    return result


def _judge(store: Store, question: Question, version: int | None, result: WatchResult) -> None:
    trace, until, selection, slo = question.trace, result.period_until, question.selection, question.slo
    served = space_of(question, slo).base.replica.log_names
    nights = store.query(_EARLIER, [trace, result.question, until])
    logged = load_period(
        store, trace, version, selection.since, selection.until, columns=["arrival_s"], may_be_empty=True
    )
    if logged.requests.is_empty():
        return _incomplete(result, "The trace has no served request in it.")
    day = load_workload(store, trace, version, selection, served=served)
    columns = ("model", "tenant") if selection.tenant else ("model",)
    days = Days.read(
        store, trace, version, until, {c: day.requests[c].drop_nulls().unique().to_list() for c in columns}
    )
    earlier = days.earlier({end: plan_id is not None for end, plan_id, _ in nights.rows()})
    result.figures = {name: figure.value for name, figure in days.figures().items()}
    if reason := _set_aside_since(store, trace, nights["judged_at"].max()) or days.why_incomplete(earlier):
        return _incomplete(result, reason)

    made = result.plan = plan_one(store, question).plan
    peaks, limit = days.peaks(), None
    if made.current and (volume := made.current.current_runs_out_at):
        # Added users do not come in the very same minutes, so the peak may grow by less than the volume.
        grown = selection.model_copy(update={"growth": volume})
        grown_day = load_workload(store, trace, version, grown, served=served)
        work, grown_work = (token_work(busiest(each, 0, math.inf, 1)) for each in (day, grown_day))
        limit = peaks[0] * grown_work / work
    result.forecast = forecast(peaks, until.date(), result.horizon_days, limit)
    result.figures["peak_work_per_s"] = float(peaks[0])
    if as_logged := alerts.as_logged(day, slo):
        result.figures["logged_worst_hour_attainment"] = as_logged.worst_hour_attainment
    horizon = until.date() + timedelta(result.horizon_days)
    result.alerts += alerts.on_todays_fleet(made, as_logged, result.forecast, horizon)
    if len(plan_ids := nights["plan_id"].drop_nulls()):
        result.alerts += alerts.on_the_cheapest(made, Plan.load(store, plan_ids[-1]))
    if earlier:
        before = days.figures(earlier[0])
        changes = {name: 100 * (result.figures[name] / (before[name].value or 1) - 1) for name in before}
        result.figures |= {f"{name}_change_pct": change for name, change in changes.items()}
        result.alerts += alerts.on_drift(days.drifted(earlier), changes)
    return None


def _incomplete(result: WatchResult, reason: str) -> None:
    summary = (
        f"The logs of {result.day} look incomplete, so no verdict is drawn. {reason} If the service was up, "
        "supply the logs and run this night again."
    )
    result.alerts.append(Alert("incomplete", summary))


def _set_aside_since(store: Store, trace: str, last_night: object) -> str | None:
    """A file that went bad since the night before may have held this day's requests."""
    lately = store.query(
        "SELECT source FROM parts.trace_sources WHERE trace = ? AND fault IS NOT NULL "
        "AND coalesce(read_at > ?::TIMESTAMPTZ, true)",
        [trace, last_night],
    )
    bad = sorted(
        {each.source for each in sources_seen(History(store, trace)) if each.fault} & {*lately["source"]}
    )
    return f"These files could not be read: {first_few(bad, 5)}." if bad else None
