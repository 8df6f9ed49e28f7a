"""Where a deployment's cache lies on the curve, and what more cache or another router would save."""

from dataclasses import dataclass, replace

from tracefit.analysis.jobs.requests import RemedyOptions
from tracefit.analysis.metrics.slo import Slo
from tracefit.analysis.traffic.fit import behaviour_of
from tracefit.analysis.whatif.demand import Task, demand_of
from tracefit.analysis.whatif.remedies import Change, more_cache, other_routers, why_not
from tracefit.analysis.whatif.runner import on_all_cores
from tracefit.analysis.whatif.sizing import size_fleet
from tracefit.replay.core.diagnostic import Rule
from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment.gpus import EXAMPLE_PRICE
from tracefit.replay.runs.diagnostics import EXAMPLE_PRICES, OUTSIDE_TESTED
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.simulator.memory import GIB
from tracefit.replay.workload.curve import Curve
from tracefit.replay.workload.options import Load
from tracefit.replay.workload.workload import Workload

SLO_ASSUMED = Rule(
    "slo_assumed",
    "warning",
    "No SLO was given, so replicas are counted for {slo}: {factor} times the p95 of an idle server with no "
    "cache.",
    "Give yours with --ttft-ms and --tpot-ms, or --slo.",
)
NOT_ONE_LRU = Rule(
    "cache_not_one_lru",
    "warning",
    "{model} has layers with a window or a state, whose cache the curve does not describe.",
    "Go by the simulated hit rates.",
)
CACHING_OFF = Rule(
    "prefix_caching_off",
    "warning",
    "Prefix caching is off in this deployment, so it has no hits at any size.",
    "",
)
HOST_MEMORY_PRICED = Rule(
    "host_memory_priced",
    "info",
    "Offload takes {gib:,.0f} GiB of host memory for each GPU, and is priced at ${price:g} a GiB an hour.",
    "Give your own host_memory_gib and host_memory_price_per_gib_hour in the GPU file.",
)
FP8_CACHE_UNTESTED = Rule(
    "fp8_cache_untested", "info", "The effect of an fp8 KV cache on answers is not tested.", ""
)
OFFLOAD_TOO_SMALL = Rule(
    "offload_too_small",
    "warning",
    "The offload buffer is smaller than each GPU's own {gib:,.0f} GiB of cache, whose blocks it holds too, "
    "so it adds little.",
    "Raise --offload-gib.",
)


AS_IT_IS = "as it is"
_SLO_FACTOR, _IDLE_REQUESTS = 3, 2000


@dataclass(frozen=True)
class Today:
    """`replicas` are the user's, or else the fewest that meet the SLO."""

    replicas: int
    routing: str
    cache_tokens: int  # of one engine's GPUs
    hit_rate: float  # on the curve at that size
    fleet_cache_tokens: int
    fleet_hit_rate: float  # on the curve at that size: what a perfect router would get
    simulated_hit_rate: float  # behind its own router, under load


@dataclass(frozen=True)
class Option:
    """A change of flags, with the fewest replicas that then meet the SLO at the slow end of the range.

    Savings are against the unchanged deployment sized in the same way, so that idle replicas are not in them.
    """

    change: str
    flags: Change
    hit_rate: float | None = None  # in the busiest stretch
    replicas: int | None = None
    gpus: int | None = None
    usd_per_month: float | None = None
    saves_replicas: int | None = None
    saves_usd_per_month: float | None = None
    reason: str | None = None  # why it has no replicas
    outside_tested: tuple[str, ...] = ()


@dataclass(frozen=True)
class Savings:
    slo: Slo
    today: Today
    options: list[Option]
    warnings: tuple[str, ...]


def savings(
    workload: Workload,
    curve: Curve,
    fleet: Fleet,
    slo: Slo | None,
    trying: RemedyOptions,
    *,
    is_peak: bool = False,
) -> Savings:
    """`workload` fits the fleet's max_model_len. A window that the user chose `is_peak`, as in a plan."""
    if (gpu := fleet.replica.gpu) is None:
        raise InputError("Savings are counted in GPUs. Name one with --gpu.")
    fleet.check_runnable()
    warnings = _cautions(fleet)
    if slo is None:
        slo = _assumed_slo(workload, fleet)
        warnings.append(SLO_ASSUMED(slo=slo.words, factor=_SLO_FACTOR))
    demand = demand_of(workload, fleet.replica.scheduler.max_model_len, is_peak=is_peak)
    options = _options(Task.of(demand, slo, headroom=trying.headroom), fleet, trying)
    if any(each.replicas and "kv_offloading_size" in each.flags for each in options):
        offload_gib = trying.offload_gib or gpu.offload_gib
        warnings.append(HOST_MEMORY_PRICED(gib=offload_gib, price=gpu.host_memory_price_per_gib_hour))
        if offload_gib * GIB < fleet.replica.kv_bytes:
            warnings.append(OFFLOAD_TOO_SMALL(gib=fleet.replica.kv_bytes / GIB))
    if any(each.replicas and "kv_cache_dtype" in each.flags for each in options):
        warnings.append(FP8_CACHE_UNTESTED())
    if outside := options[0].outside_tested:
        warnings.append(OUTSIDE_TESTED(conditions=", ".join(outside)))
    fleet = fleet.with_flags(replicas=fleet.options.replicas or options[0].replicas or 1)
    one, engines = fleet.replica.kv_tokens, fleet.replicas * fleet.replica.parallel.data
    alone, pooled = curve.hit_rates([one, one * engines]).tolist()
    simulated = behaviour_of(workload, fleet, Load()).hit_rate
    today = Today(fleet.replicas, fleet.routing, one, alone, one * engines, pooled, simulated)
    return Savings(slo, today, options, tuple(warnings))


def _cautions(fleet: Fleet) -> list[str]:
    warnings: list[str] = [*fleet.warnings]
    if fleet.replica.gpu and fleet.replica.gpu.price_source == EXAMPLE_PRICE:
        warnings.append(EXAMPLE_PRICES(gpus=fleet.replica.gpu.name, source=EXAMPLE_PRICE))
    if any(group.kind != "full" for group in fleet.replica.scheduler.cache_groups):
        warnings.append(NOT_ONE_LRU(model=fleet.replica.model.name))
    if not fleet.replica.scheduler.enable_prefix_caching:
        warnings.append(CACHING_OFF())
    return warnings


def _assumed_slo(workload: Workload, fleet: Fleet) -> Slo:
    """Without the cache, so that enough replicas meet it behind any router."""
    some = workload.measured.gather_every(-(-workload.measured.height // _IDLE_REQUESTS))
    idle = behaviour_of(replace(workload, requests=some, hash_block_size=None), fleet, Load(concurrency=1))
    ttft_ms, tpot_ms = (
        ms and float(f"{_SLO_FACTOR * ms:.2g}") for ms in (idle.ttft_p95_ms, idle.tpot_p95_ms)
    )
    return Slo(ttft_ms=ttft_ms, tpot_ms=tpot_ms)


def _options(task: Task, fleet: Fleet, trying: RemedyOptions) -> list[Option]:
    """Each change alone. Then more cache with the best router, since a router decides what a cache gets."""

    def sized(named: tuple[str, Change]) -> Option:
        change, flags = named
        changed = fleet.with_flags(**flags)
        if reason := why_not(changed):
            return Option(change, flags, reason=reason)
        found = size_fleet(task, changed).within_supply()
        if not (replicas := found.sizing.replicas):
            return Option(change, flags, reason=found.sizing.reason)
        return Option(
            change,
            flags,
            found.sizing.prefix_hit_rate,
            replicas,
            found.gpu_count(replicas),
            found.usd_per_month if found.gpu.steady_price else None,
            outside_tested=tuple(found.sizing.outside_tested),
        )

    caches = more_cache(fleet, trying)
    changes = {AS_IT_IS: {}, **caches, **other_routers(fleet)}
    options = [*on_all_cores("Sizing the changes", sized, [*changes.items()])]
    routers = [each for each in options if each.replicas and each.change not in caches]
    best = min(routers, key=lambda each: (each.replicas, -(each.hit_rate or 0)), default=None)
    more = [each for each in options if each.replicas and each.change in caches]
    router = [best] if best and best.flags else []
    combined = [
        (
            " + ".join(each.change for each in parts),
            {name: value for each in parts for name, value in each.flags.items()},
        )
        for parts in (*([*router, each] for each in more), *([[*router, *more]] if len(more) > 1 else []))
        if len(parts) > 1
    ]
    options += on_all_cores("Sizing the changes together", sized, combined)
    return [options[0], *(_against(options[0], each) for each in options[1:])]


def _against(base: Option, option: Option) -> Option:
    if not (base.replicas and option.replicas):
        return option
    is_priced = base.usd_per_month is not None
    usd = round((base.usd_per_month or 0) - (option.usd_per_month or 0), 2) if is_priced else None
    return replace(option, saves_replicas=base.replicas - option.replicas, saves_usd_per_month=usd)
