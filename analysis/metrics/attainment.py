"""Whether requests meet an SLO. Runs and plans are judged here, and the `request_slo` view is held equal."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tracefit.analysis.metrics.definitions import attainment, reaches
from tracefit.analysis.metrics.slo import LIMITS, Slo, SloClass
from tracefit.replay.core.diagnostic import Rule
from tracefit.replay.workload.workload import Workload

Flags = NDArray[np.bool_]
Floats = NDArray[np.float64]

EMPTY_CLASS = Rule(
    "empty_slo_class",
    "warning",
    "No request is in the SLO's class {name}, so its limits were not tested.",
    "Check its tenant and prompt lengths, and that no earlier class takes its requests.",
)


def class_number(slo: Slo) -> pl.Expr:
    """A request's index in `slo.resolved`, from its `tenant` and `prompt_tokens`."""

    def takes(each: SloClass) -> pl.Expr:
        length = pl.col("prompt_tokens").fill_null(0)
        fits = length.is_between(each.min_prompt_tokens or 0, each.max_prompt_tokens or np.inf)
        return fits & pl.col("tenant").cast(pl.String).is_in(each.tenant) if each.tenant else fits

    return pl.coalesce(pl.when(takes(each)).then(n) for n, each in enumerate(slo.resolved)).alias("class")


def under_slo(workload: Workload, slo: Slo | None) -> Workload:
    """Give a workload the SLO's priorities, if it has any, and a warning for each empty class."""
    if not slo or not slo.classes:
        return workload
    requests, taken = workload.requests, set(workload.measured.select(class_number(slo)).to_series())
    if any(each.priority is not None for each in slo.classes):
        priorities = {n: each.priority or 0 for n, each in enumerate(slo.resolved)}
        requests = requests.with_columns(
            priority=class_number(slo).replace_strict(priorities, return_dtype=pl.Int32)
        )
    empty = [
        EMPTY_CLASS(name=each.name)
        for n, each in enumerate(slo.resolved)
        if each.conditions and n not in taken
    ]
    return replace(workload, requests=requests, warnings=(*dict.fromkeys([*workload.warnings, *empty]),))


@dataclass(frozen=True)
class Attained:
    overall: float
    by_class: dict[str, float]  # of the classes that have requests
    short: list[str]  # those of them that miss their target


@dataclass(frozen=True)
class RequestLimits:
    """An SLO laid over some requests: the class of each, and its limits."""

    classes: list[SloClass]
    number: NDArray[np.int32]
    limits_ms: dict[str, Floats]  # only the limits that some class sets; infinite for the others

    @classmethod
    def of(cls, slo: Slo, requests: pl.DataFrame) -> "RequestLimits":
        classes, number = slo.resolved, requests.select(class_number(slo)).to_series().to_numpy()
        limits = {
            name.removesuffix("_ms"): np.broadcast_to(
                np.array([each.limits.get(name, np.inf) for each in classes])[number if classes[1:] else 0],
                len(number),
            )
            for name in LIMITS
            if any(name in each.limits for each in classes)
        }
        return cls(classes, number, limits)

    def exceeded(self, latencies_ms: Mapping[str, Floats], rows: slice = slice(None)) -> dict[str, Flags]:
        """For each limit, which requests exceed it. A NaN, such as a one-token reply's TPOT, never does."""
        return {name: latencies_ms[name] > limit[rows] for name, limit in self.limits_ms.items()}

    def attained(self, missed: Flags, among: Flags | None = None) -> Attained:
        """The attainment of all requests, or of those marked in `among`, which must not be empty."""
        number, missed = (self.number, missed) if among is None else (self.number[among], missed[among])
        counts, misses = (np.bincount(each, minlength=len(self.classes)) for each in (number, number[missed]))
        shares = [
            (str(each.name), attainment(int(bad), int(count)), each.attainment or 1)
            for each, bad, count in zip(self.classes, misses, counts, strict=True)
            if count
        ]
        return Attained(
            attainment(int(misses.sum()), len(number)),
            {name: share for name, share, _ in shares},
            [name for name, share, target in shares if not reaches(share, target)],
        )
