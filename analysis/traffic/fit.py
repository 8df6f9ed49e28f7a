"""The `fit` job: fitting a stored trace, keeping its profile, and checking that by simulation."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from tracefit.analysis.document.model import Document, Section, Table, cell
from tracefit.analysis.document.result import Result
from tracefit.analysis.jobs.job import StoreOrPath, job
from tracefit.analysis.jobs.requests import FitRequest
from tracefit.analysis.metrics.definitions import latencies_ms, percentile
from tracefit.analysis.store import open_store
from tracefit.analysis.store.loading import TIMES_AND_LENGTHS, load_period
from tracefit.analysis.store.store import Store
from tracefit.analysis.store.traces import resolve_version
from tracefit.replay.core.errors import InputError
from tracefit.replay.simulator.engine.simulation import Simulation, Traffic
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload import diagnostics
from tracefit.replay.workload.fit import fit as fit_profile
from tracefit.replay.workload.fit import lengths
from tracefit.replay.workload.offered import offered, unserved_notes
from tracefit.replay.workload.options import Load, Selection
from tracefit.replay.workload.profile import Profile
from tracefit.replay.workload.quality import Quality, judge, mean_rate
from tracefit.replay.workload.select import choose_model, select
from tracefit.replay.workload.synth import synth
from tracefit.replay.workload.workload import Served, Workload

HIT_RATE_GAP, TTFT_GAP = 0.05, 0.15
SEEDS = (0, 1, 2)


@dataclass(frozen=True)
class Behaviour:
    hit_rate: float
    ttft_p50_ms: float | None
    ttft_p95_ms: float | None
    tpot_p95_ms: float | None
    e2e_p95_ms: float | None


@dataclass(frozen=True)
class Likeness:
    """A trace beside its copies, which are `alike` if each has about its hit rate and p95 TTFT."""

    source: Behaviour
    copies: list[Behaviour]
    alike: bool
    warnings: list[str]


def behaviour(trace: Trace, fleet: Fleet, warnings: list[str] | None = None) -> Behaviour:
    """Simulate a trace at its recorded times. Requests past max_model_len are clipped, with a warning."""
    load = Load(too_long="clip")
    whole = select(trace, Selection(log_model="*"))  # the models were chosen when it was fitted
    workload = whole.prepare(load, fleet.replica.scheduler.max_model_len)
    if warnings is not None:
        warnings += (each for each in workload.warnings if each not in trace.warnings)
    return behaviour_of(workload, fleet, load)


def behaviour_of(workload: Workload, fleet: Fleet, load: Load) -> Behaviour:
    """Simulate a workload that fits max_model_len, and give the figures of its measured requests."""
    traffic = Traffic.of(workload)
    simulation = Simulation(traffic, load, fleet)
    while not simulation.finished:
        simulation.advance()
    requests, latencies = simulation.requests[traffic.measured], latencies_ms(simulation)
    figures = (("ttft", 50), ("ttft", 95), ("tpot", 95), ("e2e", 95))
    return Behaviour(
        float(requests["first_hit"].sum() / requests["prompt"].sum()),
        *(percentile(latencies[name][traffic.measured], rank) for name, rank in figures),
    )


def likeness(trace: Trace, profile: Profile, fleet: Fleet, seeds: Sequence[int] = SEEDS) -> Likeness:
    """Check a profile by simulating the trace that it was fitted to beside copies drawn from it."""
    if not trace.timed:
        raise InputError(
            f"{trace.name} has no arrival times to simulate. Its profile is stored: drop --model."
        )
    warnings: list[str] = [*fleet.warnings]
    source = behaviour(trace, fleet, warnings)
    copies = [behaviour(synth(profile, seed=seed), fleet) for seed in seeds]
    points = max(abs(copy.hit_rate - source.hit_rate) for copy in copies)
    change = max(abs((copy.ttft_p95_ms or 0) / (source.ttft_p95_ms or np.inf) - 1) for copy in copies)
    if not (alike := points <= HIT_RATE_GAP and change <= TTFT_GAP):
        warnings.append(diagnostics.COPY_DIFFERS(points=100 * points, change=change))
    return Likeness(source, copies, alike, warnings)


@dataclass(frozen=True)
class Fitted:
    """A profile, its quality, and its row of the view `profiles`."""

    profile: Profile
    quality: Quality
    row: dict[str, Any]


def load_to_fit(
    store: Store,
    name: str,
    version: int | None,
    since: str | None,
    until: str | None,
    now: datetime | None = None,
    log_model: str | None = None,
    served: Served | None = None,
) -> Trace:
    """The load that a stored trace offered in a period, with only the columns that a fit reads."""
    columns = (
        *TIMES_AND_LENGTHS,
        "session",
        "hash_ids",
        "cached_tokens",
        "logged_e2e_ms",
        "think_s",
        "model",
    )
    trace = offered(load_period(store, name, version, since, until, now=now, columns=columns))
    choice = choose_model(
        trace, trace.requests, Selection(log_model=log_model), now or datetime.now(UTC), served
    )
    warnings = (*trace.warnings, *choice.warnings, *unserved_notes(choice.requests))
    return replace(
        trace, requests=choice.requests.with_columns(model=pl.lit(None, pl.String)), warnings=warnings
    )


def fit_trace(store: Store, trace: Trace, *, tables_only: bool = False) -> Fitted:
    """Fit a trace, or a period of one, and store the profile. The same fit again adds no row."""
    profile, quality = fit_profile(trace, tables_only=tables_only), judge(trace)
    row, text = _row(trace, profile, quality), profile.to_json()
    with store.lock():
        if _latest(store, trace.name) != (trace.version, text):
            store.append_row("profiles", row | {"profile": text})
    return Fitted(profile, quality, row)


def resolve_profile(store: Store, name_or_path: str) -> Profile:
    """A profile file, or the latest fit of a stored trace."""
    if (path := Path(name_or_path).expanduser()).is_file():
        return Profile.read(path)
    if (stored := _latest(store, name_or_path)) is None:
        names = store.query("SELECT DISTINCT trace FROM profiles ORDER BY trace LIMIT 10")["trace"]
        known = f" The store has profiles of: {', '.join(names)}." if len(names) else ""
        raise InputError(
            f"{name_or_path} is neither a profile file nor a fitted trace. Run `tracefit fit` first.{known}"
        )
    return Profile.model_validate_json(stored[1])


def _latest(store: Store, name: str) -> tuple[int | None, str] | None:
    rows = store.query(
        "SELECT version, profile FROM parts.profiles WHERE trace = ? ORDER BY fitted_at DESC LIMIT 1", [name]
    )
    return (rows[0, 0], rows[0, 1]) if rows.height else None


def _row(trace: Trace, profile: Profile, quality: Quality) -> dict[str, Any]:
    requests, rate = trace.requests, mean_rate(trace.requests)
    gaps = np.diff(requests["arrival_s"].to_numpy())
    row: dict[str, Any] = {
        "trace": trace.name,
        "version": trace.version,
        "fitted_at": datetime.now(UTC),
        "first_at": requests["arrived_at"][0],
        "last_at": requests["arrived_at"][-1],
        "requests": requests.height,
        "requests_per_s": rate,
        "gap_cv": float(gaps.std() / gaps.mean()) if rate else None,
        "prefix_reuse": profile.prefixes.reuse if profile.prefixes else None,
    }
    for side, tokens in zip(("prompt", "output"), lengths(requests), strict=True):
        figures = [tokens.mean(), *np.quantile(tokens, [0.5, 0.9, 0.99, 1])]
        for name, figure in zip(_FIGURES, figures, strict=True):
            row[f"{side}_{name}"] = float(figure)
        row[f"{side}_distribution"] = str(quality.named[side]) if side in quality.named else None
        row[f"{side}_drift_ks"] = getattr(quality.halves, f"{side}_ks", None)
    for side, score in quality.held_out.items():
        row |= {f"{side}_ks": score.error, f"{side}_ks_floor": score.floor}
    return row


_FIGURES = ("mean", "p50", "p90", "p99", "max")


@dataclass(frozen=True)
class FitResult(Fitted, Result):
    out: Path | None
    check: Likeness | None  # the trace beside its copies, if a server was described
    warnings: list[str]

    def as_json(self) -> dict[str, Any]:
        return self.row | asdict(self.quality) | {"out": self.out, "check": self.check and asdict(self.check)}

    def document(self) -> Document:
        row, profile = self.row, self.profile
        pace = "with no times"
        if row["requests_per_s"]:
            pace = f"at {cell(row['requests_per_s'])} a second; gap CV {row['gap_cv']:.2f} (Poisson has 1)"
        lengths = [[side, *(row[f"{side}_{name}"] for name in _FIGURES)] for side in ("prompt", "output")]
        facts = {
            "Prefix reuse": f"{profile.prefixes.reuse:.1%} of prompt tokens"
            if profile.prefixes
            else "unknown"
        }
        if sessions := profile.sessions:
            turns = sessions.share * profile.requests / sessions.turns.count
            facts["Sessions"] = f"{sessions.turns.count:,}, of {turns:.1f} turns on average"
        if sample := profile.conversations:
            facts["Sample"] = (
                f"The profile keeps the prefix tree of {max(sample.session) + 1:,} "
                f"{'' if sessions else 'inferred '}sessions with {len(sample.session):,} requests, whose "
                "lengths and gaps are changed at random. --tables-only leaves them out."
            )
        return Document(
            "",
            f"{row['trace']}: {row['requests']:,} requests {pace}",
            table=Table(("tokens", *_FIGURES), lengths),
            facts=facts,
            warnings=self.warnings,
            sections=[*_quality(self.quality), *([_copies(self.check)] if self.check else ())],
        )


@job(FitRequest)
def fit(store: StoreOrPath, request: FitRequest) -> FitResult:
    """Fit and store a profile. With a model and a GPU, also simulate the trace beside three copies of it."""
    fleet = request.server.fleet() if request.server.is_given else None
    store = open_store(store)
    trace = load_to_fit(
        store,
        *resolve_version(store, request.trace),
        request.since,
        request.until,
        log_model=request.log_model,
        served=fleet.replica.log_names if fleet else None,
    )
    fitted = fit_trace(store, trace, tables_only=request.tables_only)
    if request.out:
        request.out.write_text(fitted.profile.to_json(), encoding="utf-8")
    check = likeness(trace, fitted.profile, fleet) if fleet else None
    warnings = [*trace.warnings, *(check.warnings if check else ())]
    return FitResult(**vars(fitted), out=request.out, check=check, warnings=warnings)


def _quality(quality: Quality) -> list[Section]:
    if (halves := quality.halves) is None:
        return [Section("The fit", ["There are too few requests to judge the fit."])]
    lines = ["These are KS distances, and 0 is a perfect match. The floor is that between two random halves."]
    if halves.moved:
        lines.append(
            f"The traffic drifts by more than chance ({halves.noise_ks:.3f}): in its later half, mean "
            f"prompts change by {halves.prompt_mean_change_pct:+.0f}% and outputs by "
            f"{halves.output_mean_change_pct:+.0f}%."
        )
    drifts = {"prompt": round(halves.prompt_ks, 3), "output": round(halves.output_ks, 3), "joint": None}
    errors = [[key, round(s.error, 3), round(s.floor, 3), drifts[key]] for key, s in quality.held_out.items()]
    sections = [
        Section(
            "The fit",
            lines,
            [Table(("length", "held-out error", "noise floor", "drift between halves"), errors)],
        )
    ]
    if named := [[key, str(each), round(each.ks, 3)] for key, each in quality.named.items()]:
        table = Table(("series", "distribution", "KS distance"), named)
        sections.append(
            Section(
                "The nearest named distributions",
                ["They are for quoting. The profile does not use them."],
                [table],
            )
        )
    return sections


def _copies(check: Likeness) -> Section:
    names = ("source", *(f"copy, --seed {seed}" for seed in range(len(check.copies))))
    rows = [
        (name, f"{each.hit_rate:6.1%}", each.ttft_p50_ms, each.ttft_p95_ms, each.e2e_p95_ms)
        for name, each in zip(names, (check.source, *check.copies), strict=True)
    ]
    return Section(
        "The trace and its copies, SIMULATED side by side",
        [f"Within 5 points of the hit rate and 15% of p95 TTFT: {'yes' if check.alike else 'no'}"],
        [Table(("traffic", "hit rate", "p50 TTFT ms", "p95 TTFT ms", "p95 end-to-end ms"), rows)],
    )
