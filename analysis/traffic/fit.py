"""The `fit` job."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tracefit.analysis.document.model import Document, Section, Table
from tracefit.analysis.document.result import Result
from tracefit.analysis.document.words import cell
from tracefit.analysis.jobs.job import StoreOrPath, job
from tracefit.analysis.jobs.requests import FitRequest
from tracefit.analysis.store import open_store
from tracefit.analysis.store.traces import resolve_version
from tracefit.analysis.traffic.fitting import Fitted, fit_trace, load_to_fit
from tracefit.analysis.traffic.likeness import Likeness, likeness
from tracefit.replay.workload.quality import Quality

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
