"""Simulating what might have prevented an incident."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import numpy as np
import polars as pl

from tracefit.analysis.explanation.outcomes import ARRIVAL, END, Period, attained, judged, simulated
from tracefit.analysis.explanation.subject import Subject
from tracefit.analysis.jobs.requests import RemedyOptions
from tracefit.analysis.whatif.bill import bill_of
from tracefit.analysis.whatif.demand import warm_up_s
from tracefit.analysis.whatif.remedies import Change, more_cache, other_limits, other_routers, why_not
from tracefit.analysis.whatif.runner import on_all_cores
from tracefit.analysis.whatif.search import fewest
from tracefit.replay.core.prices import monthly
from tracefit.replay.deployment.serve_line import from_words, to_words
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.workload.workload import Workload

Kind = Literal["flag", "replicas", "router", "priority", "limit"]

_MOST_REPLICAS = 16  # times today's
_MOST_SHARED = 3  # changes of one flag that are tried on every incident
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
    extra_usd_per_month: float | None


@dataclass(frozen=True)
class Twin:
    """The subject in the simulator, with its server's cache size and speed."""

    subject: Subject
    fleet: Fleet
    trying: RemedyOptions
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
    searches = [*attempts.flags(), attempts.more_gpus(), attempts.for_the_tenant()]  # none has begun
    found = [each for tried in on_all_cores("Trying remedies", list, searches) for each in tried]

    def helps(remedy: Remedy) -> bool:
        others = (remedy.others_attainment or 0) - (today.others_attainment or 0)
        return remedy.restores_slo or max(remedy.attainment - today.attainment, others) >= 0.05

    return sorted(filter(helps, found), key=_order)


def one_remedy(cases: Sequence[tuple[Twin, Period, list[Remedy]]]) -> Remedy | None:
    """The cheapest change that restores the SLO in all of these periods, or else the one that comes nearest.

    It is chosen among each period's own remedies, and the first flags of them all together.
    """
    if len(cases) < 2:
        return next((remedy for *_, found in cases for remedy in found), None)
    own = [[each for each in found if each.kind in ("flag", "router", "replicas")] for *_, found in cases]
    together = {
        name: value
        for found in own
        for each in found[:1]
        for name, value in from_words(each.flags).items()
        if each.kind != "replicas"
    }
    votes = Counter(
        (each.kind, *each.flags)
        for found in own
        for each in found
        if each.restores_slo and not each.extra_gpus
    )
    largest = max(
        (each for found in own for each in found if each.extra_gpus),
        key=lambda each: each.extra_gpus,
        default=None,
    )
    choices: list[tuple[Any, Change]] = [
        (kind, from_words(flags)) for (kind, *flags), _ in votes.most_common(_MOST_SHARED)
    ]
    choices += [("flag", together)] if together else []
    choices += [(largest.kind, from_words(largest.flags))] if largest else []
    attempts = [_Attempts(twin, twin.around(period), None) for twin, period, _ in cases]
    weights = [each.workload.measured.height for each in attempts]
    tried: list[Remedy] = []
    for kind, changes in choices:
        if attempts[0].starts(changes) and not any(
            each.restores_slo and not each.extra_usd_per_hour and not each.extra_gpus for each in tried
        ):
            results = [each.of(kind, changes) for each in attempts]
            attainment = float(np.average([each.attainment for each in results], weights=weights))
            tried.append(
                replace(
                    results[0], attainment=attainment, restores_slo=all(each.restores_slo for each in results)
                )
            )
    return min(tried, key=_order, default=None)


def _order(remedy: Remedy) -> tuple[float, ...]:
    """Those that restore the SLO first, the cheapest of them first."""
    cost = (remedy.extra_gpus, bool(remedy.extra_usd_per_hour)) if remedy.restores_slo else (0, 0)
    return not remedy.restores_slo, *cost, -round(remedy.attainment, 3), remedy.extra_gpus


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
        changed = today.with_flags(**changes)
        extra = changed.gpu_count - today.gpu_count
        usd = price and price * extra / today.gpu_count if extra else 0.0
        if today.replica.gpu and (not extra or (price and price == today.price_per_hour)):
            usd = round(bill_of(changed).usd_per_hour - bill_of(today).usd_per_hour, 6)
        result, words = attained(outcomes, slo), to_words(changes)
        return Remedy(
            kind,
            change or shlex.join(words),
            words,
            result.overall,
            attained(others, slo).overall if others.height else None,
            not result.short,
            extra,
            usd,
            monthly(usd),
        )

    def starts(self, changes: Change) -> bool:
        return not why_not(self.twin.fleet.with_flags(**changes))

    def _best(self, kind: Kind, choices: list[Change]) -> Iterator[Remedy]:
        """The first, and so the smallest, change that restores the SLO; else the one that comes nearest."""
        tried: list[Remedy] = []
        for changes in filter(self.starts, choices):
            if tried and tried[-1].restores_slo:
                break
            tried.append(self.of(kind, changes))
        if tried:
            yield max(tried, key=lambda remedy: (remedy.restores_slo, round(remedy.attainment, 2)))

    def flags(self) -> Iterator[Iterator[Remedy]]:
        """A search for each flag."""
        today = self.twin.fleet
        for choices in other_limits(today):
            yield self._best("flag", choices)
        for change in more_cache(today, self.twin.trying).values():
            if self.workload.hash_block_size or "kv_cache_dtype" in change:  # the others need repeats
                yield self._best("flag", [change])
        if today.replicas > 1:
            yield self._best("router", [*other_routers(today).values()])

    def more_gpus(self) -> Iterator[Remedy]:
        """The fewest replicas that restore the SLO. Where none do, larger replicas may."""
        today = self.twin.fleet
        larger: Change = {"tensor_parallel_size": 2 * today.replica.parallel.tensor}
        yield (same := self._fewest({}, today.replicas + 1))
        if not same.restores_slo and today.replica.gpu and self.starts(larger):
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
