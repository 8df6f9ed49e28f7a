"""Simulating what might have prevented an incident."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import numpy as np
import polars as pl

from tracefit.analysis.explanation.outcomes import ARRIVAL, END, Period, attained, judged, simulated
from tracefit.analysis.explanation.subject import Subject
from tracefit.analysis.whatif.demand import warm_up_s
from tracefit.analysis.whatif.remedies import Change, more_cache, other_limits, other_routers, why_not
from tracefit.analysis.whatif.search import fewest
from tracefit.replay.deployment.serve_line import to_words
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.workload.workload import Workload

Kind = Literal["flag", "replicas", "router", "priority", "limit"]

_MOST_REPLICAS = 16  # times today's
_BURST_S = 6  # of a rate limit's allowance


@dataclass(frozen=True)
class Remedy:
    kind: Kind
    change: str
    flags: list[str]  # as `tracefit simulate` takes them
    attainment: float  # of the period's requests; one that a limit rejects is a miss
    others_attainment: float | None  # of those that are not the tenant's
    restores_slo: bool  # in every class
    extra_gpus: int
    extra_usd_per_hour: float | None


@dataclass(frozen=True)
class Twin:
    """The subject in the simulator, with its server's cache size and speed."""

    subject: Subject
    fleet: Fleet
    slowdown: float = 1.0

    def outcomes(self, workload: Workload, fleet: Fleet | None = None) -> pl.DataFrame:
        fleet = fleet or self.fleet
        if self.subject.kv_tokens:  # another config's cache is as far from the estimate as this one's
            fleet = fleet.with_cache(
                self.subject.kv_tokens * fleet.replica.kv_tokens // self.fleet.replica.kv_tokens
            )
        return judged(simulated(workload, fleet, self.slowdown), self.subject.slo)

    def around(self, period: Period) -> Workload:
        """The period's requests, after all that filled the server before and with those that followed."""
        workload = self.subject.workload
        present = self.subject.outcomes.filter(period.end_s >= ARRIVAL, period.start_s <= END)
        first_s, last_s = present.select(ARRIVAL.min(), END.max().alias("end")).row(0)
        first_s -= warm_up_s(workload)
        requests = workload.requests.filter(ARRIVAL.is_between(first_s, max(last_s, period.end_s)))
        return replace(workload, requests=requests.with_columns(lead_in=pl.col("lead_in") | ~period.arrivals))


def remedies(twin: Twin, period: Period, tenant: str | None) -> list[Remedy]:
    """The changes that help. Those that restore the SLO come first, the cheapest of them first."""
    attempts = _Attempts(twin, twin.around(period), tenant)
    today = attempts.of("flag", {})
    found = [*attempts.flags(), *attempts.more_gpus(), *attempts.for_the_tenant()]

    def helps(remedy: Remedy) -> bool:
        others = (remedy.others_attainment or 0) - (today.others_attainment or 0)
        return remedy.restores_slo or max(remedy.attainment - today.attainment, others) >= 0.05

    return sorted(
        filter(helps, found),
        key=lambda r: (
            not r.restores_slo,
            r.extra_gpus * r.restores_slo,
            -round(r.attainment, 3),
            r.extra_gpus,
        ),
    )


@dataclass(frozen=True)
class _Attempts:
    twin: Twin
    workload: Workload
    tenant: str | None

    def of(self, kind: Kind, changes: Change, change: str = "", workload: Workload | None = None) -> Remedy:
        fleet = self.twin.fleet.with_flags(**changes)
        return self._remedy(kind, changes, change, self.twin.outcomes(workload or self.workload, fleet))

    def _remedy(self, kind: Kind, changes: Change, change: str, outcomes: pl.DataFrame) -> Remedy:
        slo, today, price = self.twin.subject.slo, self.twin.fleet, self.twin.subject.price_per_hour
        others = (
            outcomes.filter(pl.col("tenant").ne_missing(self.tenant)) if self.tenant else outcomes.clear()
        )
        extra = today.with_flags(**changes).gpu_count - today.gpu_count
        result, words = attained(outcomes, slo), to_words(changes)
        return Remedy(
            kind,
            change or shlex.join(words),
            words,
            result.overall,
            attained(others, slo).overall if others.height else None,
            not result.short,
            extra,
            price and price * extra / today.gpu_count if extra else 0.0,
        )

    def _starts(self, changes: Change) -> bool:
        return not why_not(self.twin.fleet.with_flags(**changes))

    def _best(self, kind: Kind, choices: list[Change]) -> Iterator[Remedy]:
        """The first, and so the smallest, change that restores the SLO; else the one that comes nearest."""
        tried: list[Remedy] = []
        for changes in filter(self._starts, choices):
            if tried and tried[-1].restores_slo:
                break
            tried.append(self.of(kind, changes))
        if tried:
            yield max(tried, key=lambda remedy: (remedy.restores_slo, round(remedy.attainment, 2)))

    def flags(self) -> Iterator[Remedy]:
        today = self.twin.fleet
        for choices in other_limits(today):
            yield from self._best("flag", choices)
        for change in more_cache(today).values():
            if self.workload.hash_block_size or "kv_cache_dtype" in change:  # the others need repeats
                yield from self._best("flag", [change])
        if today.replicas > 1:
            yield from self._best("router", [*other_routers(today).values()])

    def more_gpus(self) -> Iterator[Remedy]:
        """The fewest replicas that restore the SLO. Where none do, larger replicas may."""
        today = self.twin.fleet
        larger: Change = {"tensor_parallel_size": 2 * today.replica.parallel.tensor}
        yield (same := self._fewest({}, today.replicas + 1))
        if not same.restores_slo and today.replica.gpu and self._starts(larger):
            yield self._fewest(larger, today.replicas)

    def _fewest(self, changes: Change, least: int) -> Remedy:
        """If no number of replicas restores the SLO, this is what `least` of them do."""
        tried = cache(lambda count: self.of("replicas", changes | {"replicas": count}))
        most = max(least, min(_MOST_REPLICAS * self.twin.fleet.replicas, 2048))
        enough = fewest(lambda count: tried(count).restores_slo, least, least - 1, most, lambda: False)
        return tried(enough or least)

    def for_the_tenant(self) -> Iterator[Remedy]:
        requests = self.workload.requests
        theirs = requests["tenant"].eq_missing(self.tenant)
        if self.tenant is None or theirs.all():
            return
        given = pl.col("priority") if "priority" in requests.columns else pl.lit(0)
        last = requests.with_columns(priority=pl.when(theirs).then(given.max() + 1).otherwise(given))
        words = f"--scheduling-policy priority, with {self.tenant} served last"
        yield self.of(
            "priority", {"scheduling_policy": "priority"}, words, replace(self.workload, requests=last)
        )

        tokens = (requests["prompt_tokens"] + requests["output_tokens"]).to_numpy() * theirs.to_numpy()
        times, in_period = requests["arrival_s"].to_numpy(), ~requests["lead_in"].to_numpy()
        rate = tokens[in_period].sum() / max(np.ptp(times[in_period]), _BURST_S)
        for share in (0.5, 0.25, 0.1) if rate else ():
            a_minute = float(f"{60 * share * rate:.2g}")
            remedy = self._limited(_admitted(times, tokens, a_minute / 60), a_minute)
            if (remedy.others_attainment or 0) >= self.twin.subject.slo.attainment or share == 0.1:
                yield remedy
                return

    def _limited(self, admitted: pl.Series, a_minute: float) -> Remedy:
        requests = self.workload.requests
        served = self.twin.outcomes(replace(self.workload, requests=requests.filter(admitted)))
        rejected = requests.filter(~admitted, ~pl.col("lead_in")).select(
            "tenant", "prompt_tokens", missed=True
        )
        words = (
            f"limit {self.tenant} to {a_minute:,.0f} tokens a minute, rejecting {rejected.height:,} requests"
        )
        return self._remedy("limit", {}, words, pl.concat([served.select(rejected.columns), rejected]))


def _admitted(times: Any, tokens: Any, a_second: float) -> pl.Series:
    """A gateway's token bucket, which lets a request through while it is not in debt."""
    admitted, allowance, before = [], a_second * _BURST_S, times[0]
    for t_s, count in zip(times.tolist(), tokens.tolist(), strict=True):
        allowance, before = min(allowance + (t_s - before) * a_second, a_second * _BURST_S), t_s
        admitted.append(not count or allowance > 0)
        allowance -= count * admitted[-1]
    return pl.Series(admitted, dtype=pl.Boolean)
