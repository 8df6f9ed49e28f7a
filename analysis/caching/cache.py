"""The `cache` job."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

import polars as pl

from tracefit.analysis.caching.savings import Savings, savings
from tracefit.analysis.document.model import Document, Section, Table, counted
from tracefit.analysis.document.result import Result
from tracefit.analysis.jobs.job import StoreOrPath, job
from tracefit.analysis.jobs.requests import CacheRequest
from tracefit.analysis.store import open_store
from tracefit.analysis.store.loading import load_workload
from tracefit.analysis.store.store import Store
from tracefit.analysis.store.traces import resolve_version
from tracefit.replay.core.errors import InputError
from tracefit.replay.core.progress import tracking
from tracefit.replay.deployment.serve_line import to_words
from tracefit.replay.workload.curve import CacheCurve, Curve, cache_curve, rebuilt_from
from tracefit.replay.workload.options import Load, duration_text
from tracefit.replay.workload.workload import Workload


@dataclass(frozen=True)
class AtSize:
    cache_tokens: int
    hit_rate: float


@dataclass(frozen=True)
class WithinTime:
    within_s: int
    hit_rate: float


@dataclass(frozen=True)
class Figures:
    """The cache curve of one tenant's requests, or of all requests if `tenant` is None."""

    tenant: str | None
    prompt_tokens: int
    ceiling: float
    curve: list[AtSize]
    reuse: list[WithinTime]
    reuse_p50_s: float | None
    reuse_p90_s: float | None


def figures(whole: CacheCurve, sizes: Sequence[int]) -> list[Figures]:
    """The figures of all requests, and then each tenant's."""
    curves: dict[str | None, Curve] = {None: whole}
    curves.update(whole.tenants.items())
    return [
        Figures(
            tenant,
            curve.prompt_tokens,
            curve.ceiling,
            [AtSize(*point) for point in zip(sizes, curve.hit_rates(sizes).tolist(), strict=True)],
            [WithinTime(*point) for point in curve.within()],
            curve.reuse_s(0.5),
            curve.reuse_s(0.9),
        )
        for tenant, curve in curves.items()
    ]


def save_curve(store: Store, workload: Workload, version: int | None, found: Sequence[Figures]) -> None:
    """`version` is the trace's, which a grown workload does not state."""
    about = {
        "trace": workload.trace,
        "trace_version": version,
        "workload": workload.label,
        "computed_at": datetime.now(UTC),
        "basis": workload.reuse_basis,
    }
    curves = [
        about
        | {"tenant": each.tenant, "prompt_tokens": each.prompt_tokens, "ceiling": each.ceiling}
        | asdict(at)
        for each in found
        for at in each.curve
    ]
    reuses = [about | {"tenant": each.tenant} | asdict(at) for each in found for at in each.reuse]
    with store.lock():
        for table, rows in (("cache_curves", curves), ("cache_reuses", reuses)):
            store.append(table, pl.DataFrame(rows, infer_schema_length=None))


_BAR, _TENANTS_SHOWN, _SIZES_BY_TENANT = 30, 20, 4
_BASES = {
    "hashes": "the log's prefix hashes",
    "sessions": "the log's sessions",
    "cached_tokens": "the log's cached tokens",
    "prefix_reuse": "--prefix-reuse",
}


@dataclass(frozen=True)
class CacheResult(Result):
    trace: str
    workload: str
    curve: CacheCurve = field(repr=False)
    figures: list[Figures]  # of all requests, and then of each tenant
    cache_tokens: tuple[int, ...]  # the sizes that were asked for
    savings: Savings | None
    warnings: list[str]

    def _at(self, sizes: list[int]) -> list[Figures]:
        shown = set(self.cache_tokens or sizes)
        return [
            replace(each, curve=[at for at in each.curve if at.cache_tokens in shown])
            for each in self.figures
        ]

    def as_json(self) -> dict[str, Any]:
        curve, saved = self.curve, self.savings
        whole, *tenants = map(asdict, self._at(curve.sizes()))
        del whole["tenant"]
        return {
            "trace": self.trace,
            "workload": self.workload,
            "basis": curve.basis,
            "requests": curve.requests,
            **whole,
            "logged_hit_rate": curve.logged_hit_rate,
            "tenants": tenants,
            "slo": saved and saved.slo.words,
            "today": saved and asdict(saved.today),
            "options": [*map(asdict, saved.options if saved else ())],
            "warnings": self.warnings,
        }

    def document(self) -> Document:
        curve = self.curve
        whole, *tenants = self._at(curve.sizes(an_octave=1))
        evidence = [
            f"That is the ceiling for its {curve.requests:,} requests and {curve.prompt_tokens:,} prompt "
            f"tokens. Reuse is taken from {_BASES[curve.basis]}."
        ]
        if curve.logged_hit_rate is not None:
            evidence.append(f"The log itself reports {curve.logged_hit_rate:.1%} as cached.")
        bars = [
            (at.cache_tokens, _percent(at.hit_rate), "█" * round(_BAR * at.hit_rate / (curve.ceiling or 1)))
            for at in whole.curve
        ]
        table = Table(("cache tokens", "hit rate", "against the ceiling"), bars)
        sections = [Section("One cache that every request goes through, at light load", tables=[table])]
        sections += [_reuse(whole)] if whole.reuse else []
        sections += [_tenants(tenants)] if tenants else []
        return Document(
            f"The prefix cache of {self.trace}",
            _headline(curve),
            evidence=evidence,
            warnings=self.warnings,
            sections=[*sections, *(_savings(self.savings) if self.savings else ())],
        )


@job(CacheRequest)
def cache(store: StoreOrPath, request: CacheRequest) -> CacheResult:
    """Find a trace's hit rate at every cache size, and what more cache or another router would save."""
    selection, saving = request.selection, request.saving
    if request.reuse_from and selection.prefix_reuse is not None:
        raise InputError("Give --reuse-from or --prefix-reuse, not both.")
    fleet = request.server.fleet() if request.server.is_given or saving.model_fields_set else None
    slo, store = saving.read_slo(), open_store(store)
    name, version = resolve_version(store, request.trace)
    workload = load_workload(
        store, name, version, selection, served=fleet.replica.log_names if fleet else None
    )
    workload = rebuilt_from(workload, request.reuse_from) if request.reuse_from else workload
    if fleet:
        if workload.requests["arrival_s"].null_count():
            raise InputError(f"{name} has no arrival times to size a fleet by. For the curve, drop --model.")
        fitted = workload.prepare(Load(too_long=saving.too_long), fleet.replica.scheduler.max_model_len)
    with tracking("Finding the cache curve"):
        curve = cache_curve(workload)
    found = figures(curve, sorted({*curve.sizes(), *request.cache_tokens}))
    save_curve(store, workload, version, found)
    saved, warnings = None, [*curve.warnings]
    if fleet:
        with tracking("Pricing the cache") as progress:
            progress.so_far = _headline(curve)
            saved = savings(fitted, curve, fleet, slo, saving, is_peak=bool(selection.window))
        warnings += (*fitted.warnings, *saved.warnings)
    return CacheResult(
        name, workload.label, curve, found, request.cache_tokens, saved, [*dict.fromkeys(warnings)]
    )


def _headline(curve: CacheCurve) -> str:
    return f"An endless cache would serve {curve.ceiling:.1%} of the prompt tokens."


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:6.1%}"


def _time(seconds: float | None) -> str:
    return "" if seconds is None else duration_text(seconds)


def _reuse(whole: Figures) -> Section:
    line = (
        f"Half of the repeated tokens come again within {_time(whole.reuse_p50_s)}, and 90% within "
        f"{_time(whole.reuse_p90_s)}."
    )
    rows = [(_time(at.within_s), _percent(at.hit_rate)) for at in whole.reuse]
    return Section("Time between reuses", [line], [Table(("kept for", "hit rate"), rows)])


def _tenants(tenants: list[Figures]) -> Section:
    sizes, step = tenants[0].curve, -(-len(tenants[0].curve) // _SIZES_BY_TENANT)
    columns = range(len(sizes))[(step - 1) // 2 :: step]
    rows = [
        (
            each.tenant,
            each.prompt_tokens,
            *(_percent(each.curve[i].hit_rate) for i in columns),
            _percent(each.ceiling),
            _time(each.reuse_p50_s),
        )
        for each in tenants[:_TENANTS_SHOWN]
    ]
    titles = (
        "tenant",
        "prompt tokens",
        *(f"at {sizes[i].cache_tokens:,}" for i in columns),
        "ceiling",
        "median reuse",
    )
    more = (
        [f"These are the largest {_TENANTS_SHOWN}; --json has more."] if len(tenants) > _TENANTS_SHOWN else []
    )
    return Section("By tenant, in the cache that they share", more, [Table(titles, rows)])


def _savings(saved: Savings) -> list[Section]:
    today = saved.today
    rates = [("one engine's cache, on the curve", today.cache_tokens, _percent(today.hit_rate))]
    if today.fleet_cache_tokens > today.cache_tokens:
        rates.append(
            ("all as one cache, on the curve", today.fleet_cache_tokens, _percent(today.fleet_hit_rate))
        )
    rates.append(
        (f"SIMULATED, {today.routing} router", today.fleet_cache_tokens, _percent(today.simulated_hit_rate))
    )
    options = [
        (
            each.change,
            _percent(each.hit_rate),
            each.replicas,
            each.gpus,
            each.usd_per_month and round(each.usd_per_month),
            each.saves_replicas,
            each.saves_usd_per_month and round(each.saves_usd_per_month),
        )
        for each in saved.options
    ]
    lines = [f"{each.change}: {each.reason}" for each in saved.options if each.reason]
    if sized := [each for each in saved.options if each.replicas]:
        best = min(sized, key=lambda each: (each.usd_per_month or 0, each.replicas, len(each.flags)))
        flags = " ".join(word.removesuffix(".0") for word in to_words(best.flags))
        lines.append(f"Cheapest: {best.change} ({flags})." if flags else "No change saves money.")
    columns = (
        "change",
        "hit rate at peak",
        "replicas",
        "GPUs",
        "$ a month",
        "saves replicas",
        "saves $ a month",
    )
    return [
        Section(
            f"Today, with {counted(today.replicas, 'replica')}",
            tables=[Table(("cache", "GPU cache tokens", "hit rate"), rates)],
        ),
        Section(
            f"The fewest replicas for {saved.slo.words} (SIMULATED, at the slow end of the range)",
            lines,
            [Table(columns, options)],
        ),
    ]
