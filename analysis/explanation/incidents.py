"""From a subject to its incidents."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
import polars as pl

from tracefit.analysis.explanation.causes import Cause, LoadChange, cause_of, phase_shares, whose_load
from tracefit.analysis.explanation.outcomes import ARRIVAL, END, Period, attained, find_periods, judged
from tracefit.analysis.explanation.resimulation import Remedy, Twin, one_remedy, remedies
from tracefit.analysis.explanation.subject import Subject, run_subject
from tracefit.analysis.jobs.requests import RemedyOptions, ServerDescription
from tracefit.analysis.metrics.slo import Slo
from tracefit.analysis.store import Store
from tracefit.analysis.store.runs import stored_runs
from tracefit.analysis.whatif.demand import Task, demand_of
from tracefit.analysis.whatif.sizing import size_fleet
from tracefit.replay.core.diagnostic import Rule
from tracefit.replay.core.errors import InputError
from tracefit.replay.core.progress import tracking
from tracefit.replay.simulator.prediction import ranges_of
from tracefit.replay.workload.options import duration_text, parse_duration, parse_moment

_MOST_INCIDENTS, _MOST_TENANTS = 10, 8
_FEWEST_CALM = 20  # requests
_CALM_SHARE = 0.2  # of the time. If less of it is calm, the usual load is that of the whole log.
_NEAR_S = 300  # to the time that was asked for
_REPRODUCED = 0.3  # of the misses
_PLAUSIBLE = 1.5  # times as slow or as fast as the simulator

FAR_FROM_THE_SIMULATOR = Rule(
    "far_from_the_simulator",
    "warning",
    "In calm periods the server took {factor:.2f}× the simulated time. The simulation was scaled to match.",
    "Check the model, GPU, flags and --replicas, or pass a file from `tracefit calibrate`.",
)
NO_CALM_PERIOD = Rule(
    "no_calm_period",
    "info",
    "Too few requests lie outside the incidents to show what is usual, for the load or the server's speed.",
    "Explain a longer stretch of the log.",
)
MORE_INCIDENTS = Rule(
    "more_incidents",
    "info",
    "{count:,} further incidents, each with fewer misses, are not shown.",
    "Pick one with --at TIME.",
)
BRIEF_DIPS = Rule(
    "brief_dips",
    "info",
    "The run met its SLO as a whole, though it fell short for a while at {times}.",
    "To have such a period explained, pass --at TIME.",
)


@dataclass(frozen=True)
class TenantOutcome:
    tenant: str | None
    requests: int
    missed: int
    caused: bool


@dataclass(frozen=True)
class Incident:
    start_s: float
    end_s: float
    start_at: datetime | None
    end_at: datetime | None
    requests: int
    attainment: float
    simulated_attainment: float | None  # of the same traffic, where the latencies are a real server's
    misses: dict[str, int]  # by limit, and `failed`
    cause: Cause
    phases: dict[str, float]  # shares of the time of the requests that missed
    tenant: str | None
    load_change: LoadChange
    tenants: list[TenantOutcome]  # those with the most misses, and the one that caused it
    remedies: list[Remedy]


@dataclass(frozen=True)
class Explanation:
    subject: Subject  # its outcomes are judged
    attainment: float
    meets_slo: bool
    incidents: list[Incident]
    warnings: list[str]
    at_s: float | None = None
    remedy: Remedy | None = None  # one for all the incidents that the traffic explains
    resized_replicas: int | None = None  # of `replicas_needed`

    def as_json(self) -> dict[str, Any]:
        subject = self.subject
        return {
            "subject": subject.name,
            "run_id": subject.run_id,
            "source": subject.source,
            "slo": subject.slo.words,
            "requests": subject.outcomes.height,
            "attainment": self.attainment,
            "meets_slo": self.meets_slo,
            "incidents": [asdict(incident) for incident in self.incidents],
            "remedy": self.remedy and asdict(self.remedy),
            "resized_replicas": self.resized_replicas,
            "warnings": [str(warning) for warning in self.warnings],
        }


def explain(subject: Subject, at: str | None = None, trying: RemedyOptions | None = None) -> Explanation:
    """Find the incidents, in order of time; with `at`, only the one nearest to that time."""
    subject = replace(subject, outcomes=(outcomes := judged(subject.outcomes, subject.slo)))
    whole, every = attained(outcomes, subject.slo), find_periods(outcomes, subject.slo)
    warnings, at_s, periods = [*subject.warnings], None, every
    if at:
        at_s = _seconds_in(subject, at)
        distance = {period: max(period.start_s - at_s, at_s - period.end_s) for period in every}
        periods = [
            period for period in sorted(every, key=distance.__getitem__)[:1] if distance[period] <= _NEAR_S
        ]
    elif subject.run_id and not whole.short and every:
        times = ", ".join(moment_text(subject, period.start_s) for period in every[:_MOST_INCIDENTS])
        warnings.append(BRIEF_DIPS(times=times))
        periods = []
    elif len(every) > _MOST_INCIDENTS:
        by_misses = sorted(every, key=lambda period: -outcomes.filter(period.arrivals)["missed"].sum())
        periods = sorted(by_misses[:_MOST_INCIDENTS])
        warnings.append(MORE_INCIDENTS(count=len(every) - _MOST_INCIDENTS))
    incidents, reproduced = [], []
    if periods:
        with tracking("Explaining incidents", len(periods)) as task:
            task.so_far = f"{whole.overall:.1%} of the requests met the SLO."
            is_calm, calm_s = _calm(outcomes, every)
            twin, twins_outcomes = _twin(subject, trying or RemedyOptions(), is_calm, warnings)
            warnings += [] if is_calm.any() else [NO_CALM_PERIOD()]
            for period in periods:
                incident, its_twin = _incident(subject, period, twin, twins_outcomes, is_calm, calm_s)
                incidents.append(incident)
                if its_twin and incident.cause != "unexplained":
                    reproduced.append((its_twin, period, incident.remedies))
                task.done += 1
    return Explanation(
        subject,
        whole.overall,
        not whole.short,
        incidents,
        [*dict.fromkeys(warnings)],
        at_s,
        one_remedy(reproduced),
    )


def replicas_needed(subject: Subject, trying: RemedyOptions, *, is_peak: bool) -> int | None:
    """The replicas of today's config that `plan` and `cache` find for all of this traffic, if any will do."""
    if not (subject.fleet and subject.fleet.replica.gpu):
        return None
    try:
        demand = demand_of(subject.workload, subject.fleet.replica.scheduler.max_model_len, is_peak=is_peak)
    except InputError:  # a plan refuses this traffic
        return None
    with tracking("Sizing the fleet for the whole log"):
        task = Task.of(demand, subject.slo, headroom=trying.headroom)
        return size_fleet(task, subject.fleet).sizing.replicas


def moment_text(subject: Subject, t_s: float) -> str:
    """As --at takes it."""
    clock = subject.clock(t_s)
    return f"{clock:%Y-%m-%d %H:%M:%S}" if clock else f"{int(t_s // 60)}m{int(t_s % 60):02}s"


def _seconds_in(subject: Subject, at: str) -> float:
    """`at` is a date and time, a time of day, or a duration from the start."""
    last_s, began = subject.outcomes["arrival_s"][-1], subject.began_at
    covers = (
        f"It runs from {moment_text(subject, 0)} to {moment_text(subject, last_s)}{' UTC' if began else ''}."
    )
    if not re.search(r"[:-]", at):
        found = [parse_duration(at, "at")]
    elif not began:
        raise InputError(f"{subject.name} has no dates. Give --at as a time from its start, such as 12m30s.")
    else:
        days = range(-1, int(last_s * subject.speed // 86_400) + 3) if re.match(r"\d\d?:", at) else ()
        texts = [
            f"{began + timedelta(days=day):%Y-%m-%d}T{'0' if at[1] == ':' else ''}{at}" for day in days
        ] or [at]
        moments = (parse_moment(text, "at", datetime.now(UTC)) for text in texts)
        found = [(moment - began).total_seconds() / subject.speed for moment in moments]
    if not (within := [t_s for t_s in found if -_NEAR_S <= t_s <= last_s + _NEAR_S]):
        raise InputError(f"{at} is outside {subject.name}. {covers}")
    if len(within) > 1:
        raise InputError(
            f"{subject.name} lasts {duration_text(last_s * subject.speed)}, so {at} is in it more than once. "
            f'Add the date, as in --at "{moment_text(subject, within[-1])}".'
        )
    return within[0]


def _calm(outcomes: pl.DataFrame, periods: list[Period]) -> tuple[pl.Series, float]:
    """The requests that came while no incident was building or under way, and the seconds that they had."""
    is_calm, last_s = np.ones(outcomes.height, np.bool_), outcomes["arrival_s"][-1]
    calm_s, reached_s = last_s - outcomes["arrival_s"][0], outcomes["arrival_s"][0]
    for period in periods:
        running = outcomes.filter(period.start_s >= ARRIVAL, period.start_s <= END)
        start_s = max(reached_s, running.select(ARRIVAL.quantile(0.1, "lower")).item())
        is_calm &= ~outcomes["arrival_s"].is_between(start_s, period.end_s).to_numpy()
        calm_s, reached_s = calm_s - (period.end_s - start_s), period.end_s
    return pl.Series(is_calm & (is_calm.sum() >= _FEWEST_CALM and calm_s > 0)), calm_s


def _twin(
    subject: Subject, trying: RemedyOptions, is_calm: pl.Series, warnings: list[str]
) -> tuple[Twin | None, pl.DataFrame | None]:
    """The simulation whose calm requests take as long as the subject's, and its outcomes."""
    if not subject.fleet:
        return None, None
    twin = Twin(subject, subject.fleet, trying)
    if subject.source == "simulated" and not subject.run_id:
        return twin, subject.outcomes
    theirs, ours = subject.outcomes.filter(is_calm), twin.outcomes(subject.workload)
    figure = next((name for name in ("tpot_ms", "e2e_ms", "ttft_ms") if theirs[name].count()), None)
    for _ in range(3 if figure else 0):  # slower steps make larger batches, so the factor takes a few tries
        ratio = pl.select((theirs[figure or ""] / ours.filter(is_calm)[figure or ""]).median()).item()
        if not ratio or abs(ratio - 1) < 0.02:
            break
        twin = replace(twin, slowdown=twin.slowdown * ratio**0.85)
        ours = twin.outcomes(subject.workload)
    if not 1 / _PLAUSIBLE <= twin.slowdown <= _PLAUSIBLE:
        warnings.append(FAR_FROM_THE_SIMULATOR(factor=twin.slowdown))
    return twin, ours


def _incident(
    subject: Subject,
    period: Period,
    twin: Twin | None,
    twins: pl.DataFrame | None,
    is_calm: pl.Series,
    calm_s: float,
) -> tuple[Incident, Twin | None]:
    """The incident, and the twin if that misses the SLO in its period too."""
    seen = subject.outcomes.filter(period.arrivals)
    missed, simulated_attainment = seen.filter("missed"), None
    timed = subject.outcomes  # those whose phases tell the cause
    evidence = missed
    if twin and twins is not None:
        twin, again = _reproduced(twin, twins.filter(period.arrivals), period, missed.height)
        if subject.source != "simulated":
            simulated_attainment = attained(again, subject.slo).overall
        if not missed["decode_ms"].count():
            timed, evidence = twins, again.filter("missed") if twin else missed
    cause = cause_of(evidence, timed.filter(is_calm))
    loads = subject.outcomes.with_columns(pl.col("cached_tokens").fill_null(timed["cached_tokens"]))
    usual, usual_s = loads.filter(is_calm), calm_s
    if usual.height and calm_s < _CALM_SHARE * (span_s := loads["arrival_s"][-1] - loads["arrival_s"][0]):
        # The usual requests would not have waited in this period's queue.
        calm_ms = usual.select(pl.median("e2e_ms")).item()
        usual, usual_s = loads.with_columns(pl.col("e2e_ms").clip(0, calm_ms)), span_s
    tenant, change = whose_load(loads, period, cause, usual, usual_s)
    if not twin and subject.fleet and subject.source != "simulated" and not change.rose:
        cause = "unexplained"  # its queue was real, but the traffic did not make it
    if cause == "unexplained":
        tenant = None
    flags = {name.removeprefix("over_"): name for name in seen.columns if name.startswith("over_")}
    incident = Incident(
        *period,
        subject.clock(period.start_s),
        subject.clock(period.end_s),
        seen.height,
        attained(seen, subject.slo).overall,
        simulated_attainment,
        {
            name: count
            for name, flag in (flags | {"failed": "failed"}).items()
            if (count := int(seen[flag].sum()))
        },
        cause,
        phase_shares(evidence),
        tenant,
        change,
        _by_tenant(seen, tenant),
        remedies(twin, period, tenant) if twin and cause != "unexplained" else [],
    )
    return incident, twin


def _reproduced(
    twin: Twin, outcomes: pl.DataFrame, period: Period, misses: int
) -> tuple[Twin | None, pl.DataFrame]:
    """The twin if it misses in the period too, if need be at the slow end of its range; and its outcomes."""
    if outcomes["missed"].sum() < _REPRODUCED * misses:
        twin = replace(twin, slowdown=twin.slowdown * ranges_of(twin.fleet).tpot[1])
        if (slow := twin.outcomes(twin.around(period)))["missed"].sum() < _REPRODUCED * misses:
            return None, outcomes
        outcomes = slow
    return twin, outcomes


def _by_tenant(seen: pl.DataFrame, culprit: str | None) -> list[TenantOutcome]:
    caused = pl.col("tenant").is_not_null() & pl.col("tenant").eq_missing(culprit)
    rows = seen.group_by("tenant").agg(pl.len(), pl.col("missed").sum()).with_columns(caused=caused)
    rows = rows.sort("caused", "missed", "tenant", descending=[True, True, False])
    return [TenantOutcome(*row) for row in rows.head(_MOST_TENANTS).iter_rows()]


# The limit that stands for a check's metric, and the share of requests that must keep it.
_LIMITS = {"ttft_p95_ms": ("ttft_ms", 0.95), "tpot_p50_ms": ("tpot_ms", 0.5)}


def explain_regression(store: Store, check: Mapping[str, Any]) -> Explanation:
    """A run may regress and still meet its SLO, or have none. So it is held to the limit that it broke."""
    slo = Slo(e2e_ms=1e9, attainment=1)  # where only failures regressed
    for finding in reversed(check["findings"]):
        if finding["verdict"] == "regression" and finding["metric"] in _LIMITS:
            name, share = _LIMITS[finding["metric"]]
            limit_ms = float(f"{finding['usual'] * (1 + finding['limit_pct'] / 100):.4g}")
            slo = Slo.model_validate({name: limit_ms, "attainment": share})
    run = stored_runs(store, "run_id = ?", [check["run_id"]]).row(0, named=True)
    return explain(run_subject(store, run, ServerDescription(), slo))
