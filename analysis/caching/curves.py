"""A cache curve as rows: for the command's JSON, and for the store."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime

import polars as pl

from tracefit.analysis.store.store import Store
from tracefit.replay.workload.curve import CacheCurve, Curve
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
