"""The cost curve: the fleet, and its bill, at each volume of the planned traffic.

A volume is a multiple of the planned users. Each fleet on the curve is sized by the plan's own rule.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import polars as pl

from tracefit.analysis.planning.question import ApiPrices
from tracefit.analysis.planning.record import ApiCost, Choice, CurvePoint
from tracefit.analysis.planning.space import Problem
from tracefit.analysis.whatif.bill import Bill, bill_of
from tracefit.analysis.whatif.demand import Demand, Task, busiest, demand_of, span_s
from tracefit.analysis.whatif.runner import on_all_cores, run_trial
from tracefit.analysis.whatif.search import Search, Trials, fewest
from tracefit.analysis.whatif.sizing import Candidate, Sizing
from tracefit.analysis.whatif.tuning import Tuner
from tracefit.replay.core.errors import InputError
from tracefit.replay.core.prices import HOURS_A_MONTH, monthly
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.simulator.prediction import ranges_of
from tracefit.replay.traces.trace import TRACE_SCHEMA, Trace
from tracefit.replay.workload.growth import grow
from tracefit.replay.workload.prefixes import ideal_reuse

VOLUMES = (0.5, 1.0, 1.5, 2.0, 3.0)
_LEADING_GPUS = 3
_MOST_USERS = 1000  # times the logged ones, as --growth allows
_FEWEST_REQUESTS = 30
_MOST_REQUESTS = 150_000  # A log that would grow beyond this is cut to its busiest stretch first.
_MOST_TO_CONFIRM = 2_000_000  # At the break-even it is not cut before this.
_RESOLUTION = 1.05  # of the volume at which a fleet runs out
_LARGE_FLEET = 128  # replicas, from which more traffic no longer lowers the cost a token
_RETUNED_FROM = 1.5  # times the planned volume, at which other flags may do better
_POOLING = 16  # More traffic is taken to lower the cost a token of n replicas by at most 1 + this / n times.


def leaders(candidates: Sequence[Candidate], choices: Sequence[Choice]) -> dict[str, Candidate]:
    """By setup, the best on each of the cheapest GPUs, and the one that is cheapest when it is busy."""
    ranked = [
        pair for pair in zip(choices, candidates, strict=True) if pair[0].rank and not pair[0].held_back
    ]
    by_gpu: dict[str, tuple[Choice, Candidate]] = {}
    for pair in ranked:
        by_gpu.setdefault(pair[0].gpu, pair)

    def cost_when_busy(pair: tuple[Choice, Candidate]) -> float:
        sizing, fleet = pair[1].sizing, pair[1].fleet
        return (fleet.with_flags(replicas=sizing.replicas).price_per_hour or 0) / (sizing.headroom or 1)

    chosen = [*[*by_gpu.values()][:_LEADING_GPUS], *sorted(ranked, key=cost_when_busy)[:1]]
    return dict(reversed({choice.setup: candidate for choice, candidate in reversed(chosen)}.items()))


class CostCurve:
    def __init__(self, problem: Problem, task: Task) -> None:
        self._problem, self._task = problem, task
        self._latest: tuple[float, Task | None] = 1, task  # a grown log is large, so only one is kept
        self._sized: dict[tuple[str, float], int | None] = {}

    def _task_at(self, volume: float, most_requests: int = _MOST_REQUESTS) -> Task | None:
        """None if the volume has too few or too many requests to simulate."""
        task = self._task
        if volume == 1:
            return task
        if self._latest[0] != volume or most_requests != _MOST_REQUESTS:
            demand = self._demand_at(volume, most_requests)
            self._latest = (
                volume,
                Task.of(demand, task.slo, task.max_replicas, task.headroom) if demand else None,
            )
        return self._latest[1]

    def _demand_at(self, volume: float, most_requests: int) -> Demand | None:
        problem, planned = self._problem, self._task.demand
        users, requests = problem.question.users * volume, planned.whole.requests.height * volume
        if not 1 / _MOST_USERS <= users <= _MOST_USERS or (volume < 1 and requests < _FEWEST_REQUESTS):
            return None
        try:
            if requests <= most_requests:
                return problem.with_users(users)
            length_s = span_s(planned.whole) * most_requests / requests
            stretch = busiest(planned.whole, 0, math.inf, planned.speed, length_s)
            if not stretch or stretch.requests.height * volume > 2 * most_requests:
                return None
            rows = stretch.requests.select(*TRACE_SCHEMA).with_columns(
                pl.col("arrival_s") - pl.min("arrival_s")
            )
            grown = grow(Trace(stretch.trace, rows, stretch.hash_block_size), volume).requests
            grown = grown.with_columns(pl.col("arrival_s") - pl.min("arrival_s"), lead_in=False)
            return demand_of(
                replace(stretch, requests=grown), problem.space.max_model_len, speed=planned.speed
            )
        except InputError:  # the share of the sessions that was drawn is no traffic to plan for
            return None

    @staticmethod
    def _fleet(rival: Candidate, volume: float) -> Fleet:
        """Its further pools grow with the volume."""
        pools = {
            name: math.ceil(count * volume)
            for name in ("prefill_replicas", "long_replicas")
            if (count := getattr(rival.fleet.options, name))
        }
        return rival.fleet.with_flags(replicas=None, **pools)

    def replicas(self, rival: Candidate, volume: float) -> int | None:
        """The replicas of its config at that volume, without the spares."""
        return self._size([rival], volume)[0]

    def _size(self, rivals: Sequence[Candidate], volume: float) -> list[int | None]:
        for rival in rivals:
            if rival.sizing.replicas and not rival.fleet.options.replicas:
                self._sized.setdefault((self._key(rival), 1), rival.sizing.replicas)
        unsized = [rival for rival in rivals if (self._key(rival), volume) not in self._sized]
        if unsized and (task := self._task_at(volume)):
            size = partial(self._fewest, volume=volume, task=task)
            counts = [*on_all_cores(f"Sizing for {volume:g}× the traffic", size, unsized)]
            self._sized |= {(self._key(rival), volume): n for rival, n in zip(unsized, counts, strict=True)}
        return [self._sized.get((self._key(rival), volume)) for rival in rivals]

    def _fewest(self, rival: Candidate, volume: float, task: Task) -> int | None:
        """The nearest volume at which it was sized gives the first guess."""
        key = self._key(rival)
        known = {each: count for (owner, each), count in self._sized.items() if owner == key and count}
        near = min(known, key=lambda each: abs(math.log(each / volume)), default=None)
        start = math.ceil((known[near] - 0.5) * volume / near) if near else None
        # Steps that are f times as slow load a fleet as traffic does that is f times as fast.
        only_slow = ranges_of(rival.fleet).tpot[1] >= 1 + task.headroom
        return Search(Trials(task, only_slow), self._fleet(rival, volume)).fewest("slow", start=start)

    def _bill(self, rival: Candidate, volume: float, replicas: int, *, uses_owned: bool = True) -> Bill:
        fleet = self._fleet(rival, volume).with_flags(replicas=replicas + rival.spares)
        return bill_of(fleet, uses_owned=uses_owned)

    def points(self, rivals: Mapping[str, Candidate]) -> list[CurvePoint]:
        """At each volume, the cheapest first. A fleet whose GPUs are not available is left out."""
        found = [
            CurvePoint(
                volume=volume,
                setup=setup,
                gpu=rival.gpu.name,
                replicas=count + rival.spares,
                gpu_count=self._fleet(rival, volume).with_flags(replicas=count + rival.spares).gpu_count,
                rented_gpus=bill.rented_gpus,
                usd_per_month=monthly(bill.usd_per_hour) or 0.0,
            )
            for volume in (VOLUMES if rivals else ())
            for (setup, rival), count in zip(
                rivals.items(), self._size([*rivals.values()], volume), strict=True
            )
            if count and not (bill := self._bill(rival, volume, count)).shortage
        ]
        return sorted(found, key=lambda point: (point["volume"], point["usd_per_month"]))

    def runs_out_at(self, fleet: Fleet, meets_now: bool, resized: Candidate) -> float | None:
        """The highest volume at which a fleet meets the SLO at the expected step time, if one is found."""
        if not (needed := resized.sizing.replicas or resized.sizing.replicas_expected):
            return None
        simulated = set()

        def misses(step: int) -> bool:
            if not (task := self._task_at(_RESOLUTION**step)):
                return step > 0
            simulated.add(step)
            return not all(run_trial(window, fleet, task.load).meets for window in task.windows)

        farthest = math.ceil(math.log(_MOST_USERS**2, _RESOLUTION))
        least, most = (1, farthest) if meets_now else (-farthest, 0)
        guess = round(math.log(fleet.replicas / needed * (resized.sizing.headroom or 1), _RESOLUTION))
        first = fewest(
            lambda step: not step or misses(step),
            min(max(guess, least), most),
            least - 1,
            most,
            lambda: False,
        )
        if first is None or not {first - 1, first} <= simulated | {0}:
            return None
        return float(f"{_RESOLUTION ** (first - 1):.3g}")

    def against_an_api(self, rivals: Sequence[Candidate], prices: ApiPrices) -> ApiCost:
        demand = self._task.demand
        reuse, bill = (
            ideal_reuse(demand.whole.measured, demand.whole.hash_block_size),
            api_bill(demand, prices),
        )
        highest, is_cheaper = self._volume_that_is_cheaper(rivals, bill)
        break_even = self._break_even(rivals, highest, prices) if is_cheaper else None
        tokens = HOURS_A_MONTH * sum(map(demand.tokens_an_hour, ("prompt_tokens", "output_tokens")))
        return ApiCost(
            api_usd_per_month=monthly(bill) or 0.0,
            api_break_even=break_even,
            api_break_even_tokens_per_month=break_even and break_even * tokens,
            api_compared_up_to=highest if rivals else None,
            api_cached_share=None if prices.cached is None else reuse,
            repeated_prefix_share=reuse,
        )

    def _volume_that_is_cheaper(self, rivals: Sequence[Candidate], api_usd: float) -> tuple[float, bool]:
        """Double the volume until self-hosting is sure to stay cheaper from there on, or cannot become so.

        It stays cheaper if it is so with one more replica and with no owned GPU, since k such fleets carry k
        times the volume.
        """
        volume, highest = 1.0, 1.0
        while rivals:
            hopeful = []
            for rival, count in zip(rivals, self._size(rivals, volume), strict=True):
                if not count:
                    continue
                highest, node = volume, rival.gpu.gpus_per_node or 1
                more = count + math.ceil(node / rival.fleet.replica.parallel.gpus)
                if self._bill(rival, volume, more, uses_owned=False).usd_per_hour <= api_usd * volume:
                    return volume, True
                busy = self._fleet(rival, volume).with_flags(replicas=count)
                usd = bill_of(busy, uses_owned=False).usd_per_hour * (1 - min(1, (more - count) / count))
                is_large = count >= _LARGE_FLEET and volume >= VOLUMES[-1]
                if not is_large and usd <= api_usd * volume * (1 + _POOLING / count):
                    hopeful.append(rival)
            rivals, volume = hopeful, 2 * volume
        return highest, False

    def _break_even(self, rivals: Sequence[Candidate], volume: float, prices: ApiPrices) -> float | None:
        """The volume from which self-hosting stays cheaper, given a `volume` from which it does.

        The fleet for one volume carries any lower one, so it is cheaper down to where the API's bill equals
        its own. From there the same holds for the fleet of that volume, until no smaller fleet will do.
        """

        def cheapest(among: Sequence[Candidate]) -> tuple[Bill, Candidate] | None:
            sized = zip(among, self._size(among, volume), strict=True)
            bills = [(self._bill(rival, volume, count), rival) for rival, count in sized if count]
            return min(bills, key=lambda each: (bool(each[0].shortage), each[0].usd_per_hour), default=None)

        api_usd, winner = api_bill(self._task.demand, prices), rivals[0]
        among, tuned_at = rivals, 1.0
        while volume:  # where the last winner gets no further, the others are tried, and then other flags
            found = cheapest(among)
            winner = found[1] if found else winner
            if found and (lower := _rounded_up(found[0].usd_per_hour / api_usd)) < volume:
                volume, among = lower, [winner]
            elif len(among) < len(rivals):
                among = rivals
            elif (
                self._problem.space.tuned
                and volume > _RETUNED_FROM > tuned_at
                and (task := self._task_at(volume))
            ):
                retune = partial(self._retuned, volume=volume, task=task)
                among = rivals = [
                    *rivals,
                    *on_all_cores(f"Tuning for {volume:g}× the traffic", retune, rivals),
                ]
                tuned_at = volume
            else:
                break
        # Confirm it as a plan there would see it, whose users have a few more or fewer tokens than the mean.
        while task := self._task_at(volume, _MOST_TO_CONFIRM):
            there = self._retuned(winner, volume, task)
            if (
                not (count := self.replicas(there, volume))
                or (bill := self._bill(there, volume, count)).shortage
            ):
                return None
            is_cut = self._task.demand.whole.requests.height * volume > _MOST_TO_CONFIRM
            api_there = api_usd * volume if is_cut else api_bill(task.demand, prices)
            if bill.usd_per_hour <= api_there:
                break
            volume = _rounded_up(volume * max(1.002, bill.usd_per_hour / api_there))
        return volume

    def _retuned(self, rival: Candidate, volume: float, task: Task) -> Candidate:
        """Its setup with the limits that a plan would find at that volume, where it is then sized."""
        tuned = self._problem.space.tuned
        tuner = Tuner(task, [self._fleet(rival, volume)], tuned)
        count, flags = tuner.fewest("slow"), tuner.best.fleet.replica.flags
        fleet = rival.fleet.with_flags(**{name: getattr(flags, name) for name in tuned})
        self._sized[self._key(found := replace(rival, fleet=fleet, sizing=Sizing())), volume] = count
        return found

    @staticmethod
    def _key(rival: Candidate) -> str:
        return rival.fleet.words


def api_bill(demand: Demand, prices: ApiPrices) -> float:
    """Dollars an hour. The API is taken to cache every repeated prefix, so this is the lowest it could be."""
    cached = (
        0.0 if prices.cached is None else ideal_reuse(demand.whole.measured, demand.whole.hash_block_size)
    )
    prompt_price = cached * (prices.cached or 0) + (1 - cached) * prices.input
    usd = prompt_price * demand.tokens_an_hour("prompt_tokens")
    return (usd + prices.output * demand.tokens_an_hour("output_tokens")) / 1e6


def _rounded_up(volume: float) -> float:
    """To three digits."""
    if not volume:
        return 0.0
    digits = 2 - math.floor(math.log10(volume))
    return round(math.ceil(volume * 10.0**digits - 1e-9) / 10.0**digits, digits)
