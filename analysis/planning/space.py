"""A question with its names looked up: the traffic, and the candidates that could serve it.

A setup is a GPU × layout × precision × context. Its max_num_seqs, token budget and router are tuned.
"""

import datetime
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tracefit.analysis.metrics.slo import Slo
from tracefit.analysis.planning.lines import with_fitting_line
from tracefit.analysis.planning.question import Question, fleet_text, read_fleet
from tracefit.analysis.store import Store
from tracefit.analysis.store.loading import load_workload
from tracefit.analysis.store.traces import resolve_version
from tracefit.analysis.whatif.demand import Demand, demand_of
from tracefit.analysis.whatif.tuning import TUNED, why_not
from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment.flags import Flags
from tracefit.replay.deployment.gpus import EXAMPLE_PRICE, Gpu, gpu_named, known_gpus
from tracefit.replay.deployment.models.finding import served_model
from tracefit.replay.deployment.models.model import Model
from tracefit.replay.deployment.serve_line import ServeLine, read_line
from tracefit.replay.rental.runpod import ACCOUNTS
from tracefit.replay.simulator.calibration import Calibration
from tracefit.replay.simulator.calibration_file import read_calibration
from tracefit.replay.simulator.flags import VllmFlags, split_flags
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.simulator.replica import Replica
from tracefit.replay.workload.options import parse_period
from tracefit.replay.workload.rebuilt import logged_fleet
from tracefit.replay.workload.workload import Workload

MACHINE_GPUS = 8
WITHIN_A_MACHINE, OVER_MACHINES = (1, 2, 4, MACHINE_GPUS), (16, 32)
SEARCHED = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "enable_expert_parallel")


def layouts(base: Fleet, gpus: int) -> list[Flags]:
    """The layouts of `gpus` GPUs that agree with the flags that `base` pins.

    Layers are split within a machine and piped between machines. Experts may also be spread whole, under
    tensor-parallel or data-parallel attention.
    """
    flags = base.replica.flags
    found: list[Flags] = []
    tensors = [flags.tensor_parallel_size] if flags.tensor_parallel_size else [*reversed(WITHIN_A_MACHINE)]
    for tensor in tensors:
        rest = gpus // tensor
        piped = flags.pipeline_parallel_size or max(
            1, gpus // (flags.data_parallel_size or 1) // max(MACHINE_GPUS, tensor)
        )
        options = [(piped, flags.data_parallel_size or 1, bool(flags.enable_expert_parallel))]
        if base.replica.model.experts and flags.enable_expert_parallel is not False:
            options.append((piped, flags.data_parallel_size or 1, True))
            if not flags.data_parallel_size and (tensor == 1 or flags.tensor_parallel_size):
                stages = flags.pipeline_parallel_size or 1
                options.append((stages, rest // stages, True))
        for stages, ranks, expert in dict.fromkeys(options):
            if tensor * stages * ranks == gpus and (
                tensor * ranks > 1 or expert == bool(flags.enable_expert_parallel)
            ):
                more = zip(SEARCHED[1:], (stages > 1 and stages, ranks > 1 and ranks, expert), strict=True)
                found.append(
                    {"tensor_parallel_size": tensor} | {name: value for name, value in more if value}
                )
    return found


def replica_sizes(base: Fleet) -> list[int]:
    """The GPUs of a replica to try, in order."""
    return sorted({base.replica.parallel.gpus * size for size in (*WITHIN_A_MACHINE, *OVER_MACHINES)})


ROUTERS = ("sticky", "prefix-aware", None)  # the most promising first; None is the default, least-loaded
_USUAL_LIMITS = ((256, 8192), (128, 2048), (32, 512), (8, 128))  # each takes less memory than the one before
_MOST_HOURS = 24 * 92  # of a plan with autoscaling
# Candidates take today's other flags, so that only the search tells them from today's fleet.
_NOT_INHERITED = (
    "replicas", "prefill_replicas", *SEARCHED, "max_num_seqs", "max_num_batched_tokens",
    "num_gpu_blocks_override", "kv_cache_memory_bytes", "routing", "long_replicas", "long_prompt_tokens",
    "prefill_pool", "long_pool",
)  # fmt: skip


@dataclass(frozen=True)
class Space:
    """What a question leaves open, with its names looked up."""

    gpus: list[Gpu]
    base: Fleet  # what every candidate shares
    calibrations: list[Calibration]
    lower_precision: bool
    given: ServeLine  # as the user has it today
    current: Fleet | None = None
    asked_for: frozenset[str] = frozenset()  # GPUs that the user named
    pins_context: bool = False  # so that no shorter one is tried

    @property
    def model(self) -> Model:
        return self.base.replica.model

    @property
    def pinned(self) -> VllmFlags:
        return self.base.replica.flags

    @property
    def max_model_len(self) -> int:
        """The longest request that any candidate could take."""
        asked = self.pinned.max_model_len
        return min(asked, self.model.max_len) if isinstance(asked, int) else self.model.max_len

    @property
    def tuned(self) -> tuple[str, ...]:
        """The scheduler's limits that no flag pins."""
        return tuple(name for name in TUNED if not getattr(self.pinned, name))

    def fleet(self, gpu: Gpu) -> Fleet:
        own = next((each for each in self.calibrations if each.covers(self.model, gpu.name)), None)
        return self.base.on(gpu, own)

    def setups(self, gpu: Gpu, layout: Flags, demand: Demand) -> Iterator[list[Fleet]]:
        """For each precision and context, a config behind each router. vLLM starts it if it starts any."""
        written_for = (self.current or self.base).replica
        for precision in self._precisions():
            setup = self.fleet(gpu).with_flags(**layout, **precision)
            setup = replace(setup, replica=with_fitting_line(setup.replica, written_for.parallel.gpus))
            for config in self._contexts(setup, demand.longest_request):
                reuse = demand.whole.hash_block_size and config.replica.scheduler.enable_prefix_caching
                routers = ROUTERS if reuse and not self.base.options.routing else [self.base.options.routing]
                yield [config.with_flags(routing=router) for router in routers]

    def _contexts(self, setup: Fleet, longest_request: int) -> Iterator[Fleet]:
        """The setup with the user's context. If that leaves it no room, also with the longest that does."""
        usual, *leaner = self._limited(setup)
        yield next((each for each in (usual, *leaner) if not why_not(each, longest_request)), leaner[-1])
        if self.pins_context or not why_not(usual, longest_request):
            return
        powers = (1 << bits for bits in reversed(range((self.max_model_len - 1).bit_length())))
        lengths = [*(each for each in powers if each > longest_request), longest_request]
        shorter = [self._limited(setup.with_flags(max_model_len=length)) for length in lengths]
        starting = (
            each for same in zip(*shorter, strict=True) for each in same if not why_not(each, longest_request)
        )
        yield from (each for each in itertools.islice(starting, 1) if self.shortens_context(each))

    def _limited(self, setup: Fleet) -> list[Fleet]:
        """The setup under each of the usual limits, as far as its flags leave them open."""
        pinned, found = self.pinned, []
        unchunked = setup.replica.scheduler.max_model_len if pinned.enable_chunked_prefill is False else 0
        for seqs, budget in _USUAL_LIMITS:
            budget = pinned.max_num_batched_tokens or max(budget, unchunked, pinned.max_num_seqs or 0)
            seqs = pinned.max_num_seqs or min(seqs, budget)
            found.append(setup.with_flags(max_num_seqs=seqs, max_num_batched_tokens=budget))
        return found

    def shortens_context(self, candidate: Fleet) -> bool:
        return not self.pins_context and candidate.replica.scheduler.max_model_len < self.max_model_len

    def _precisions(self) -> list[dict[str, str]]:
        options: list[dict[str, str]] = [{}]
        if (
            self.lower_precision
            and self.pinned.kv_cache_dtype is None
            and self.base.replica.kv_value_bytes > 1
        ):
            options.append({"kv_cache_dtype": "fp8"})
        if self.lower_precision and self.pinned.quantization is None and not self.model.precision.name:
            options += [option | {"quantization": "fp8"} for option in options]
        return options

    def lowers_precision(self, candidate: Fleet) -> bool:
        """Against today's fleet, or else the checkpoint as it is."""
        usual = self.current.replica if self.current else Replica(self.model, None)
        return (
            candidate.replica.weights.bits < usual.weights.bits
            or candidate.replica.kv_value_bytes < usual.kv_value_bytes
        )


def space_of(question: Question, slo: Slo, catalogue: Mapping[str, Gpu] | None = None) -> Space:
    """`catalogue` has the built-in GPUs that a provider prices."""
    known = known_gpus(question.gpu_file, catalogue)
    gpus = [*{gpu.name: gpu for gpu in (gpu_named(name, known) for name in question.gpu)}.values()]
    # An example price would compete with real ones, so it does so only where the user asks for that GPU.
    gpus = gpus or [
        gpu for gpu in known.values() if gpu.owned or gpu.price_source not in (EXAMPLE_PRICE, None)
    ]
    gpus = gpus or [gpu for gpu in known.values() if gpu.price_per_hour]
    asked = read_line(question.serve or "")
    asked = replace(asked, flags={**asked.flags, **question.flags})
    fleet = None if question.current is None else read_fleet(question.current)
    today = fleet[2] if fleet else ServeLine()
    if asked.model and today.model and asked.model != today.model:
        raise InputError(f"--serve has {asked.model}, and --current {today.model}. A plan is for one model.")
    revision = split_flags({**today.flags, **asked.flags})[2].revision
    model = served_model(question.model, asked.model or today.model, revision)
    inherited = {name: value for name, value in today.flags.items() if name not in _NOT_INHERITED}
    given = {**inherited, **asked.flags}
    policy = {"scheduling_policy": "priority"} if any(each.priority for each in slo.classes) else {}
    line = replace(
        asked if question.serve else today, flags={**policy, **given}, env={**today.env, **asked.env}
    )
    calibrations = [*map(read_calibration, question.calibration)]
    base = Fleet.of(model, None, line, gpus=known)
    space = Space(gpus, base, calibrations, question.lower_precision, replace(line, flags=given))
    named = (*question.gpu, *fleet[1:2]) if fleet else question.gpu
    space = replace(space, asked_for=frozenset(gpu_named(name, known).name for name in named))
    space = replace(space, pins_context="max_model_len" in asked.flags)
    if fleet:
        flags = {**asked.flags, **today.flags}
        current = _current(
            space, gpu_named(fleet[1], known), replace(today, flags=flags | {"replicas": fleet[0]})
        )
        if current.replica.flags.max_model_len == "auto" and not space.pins_context:
            base = base.with_flags(max_model_len=current.replica.scheduler.max_model_len)
        space = replace(space, base=base, current=current, given=replace(line, flags=flags))
    for gpu in (*gpus, space.current.replica.gpu if space.current else None):
        if gpu and not gpu.price_per_hour:
            raise InputError(f"{gpu.name} has no price. Give it a price_per_hour in the GPU file.")
    space.fleet(gpus[0]).check_complete()
    if question.search_speculation and not space.base.replica.speculation:
        raise InputError("--search-speculation needs --speculative-config and --acceptance-rate. Add them.")
    if question.disaggregate and space.pinned.kv_offloading_size:
        raise InputError(
            "--kv-offloading-size takes vLLM's one KV connector, which --disaggregate needs. Drop one of "
            "them."
        )
    return space


def _current(space: Space, gpu: Gpu, line: ServeLine) -> Fleet:
    current = Fleet.of(space.model, gpu, line, space.fleet(gpu).replica.calibration, space.base.gpus)
    if current.replicas > 1 and not current.options.routing:  # as a plain Kubernetes Service does
        current = current.with_flags(routing="random")
    current.check_complete()
    if (
        not current.replica.flags.max_model_len and current.refusal()
    ):  # it does run, so its limit is one that fits
        current = current.with_flags(max_model_len="auto")
    if refusal := current.refusal():
        raise InputError(f"Today's fleet, as --current describes it, would not start. {refusal}")
    return current


@dataclass(frozen=True)
class Problem:
    """A question with its files read and its names looked up."""

    question: Question
    catalogue: Mapping[str, Gpu] | None
    space: Space
    demand: Demand
    slo: Slo
    logged_peak: Workload  # without growth, as today's fleet served it
    with_users: Callable[[float], Demand]  # the demand of a plan with that --growth
    period: tuple[datetime.datetime | None, datetime.datetime | None] = None, None  # since and until

    def with_calibrations(self, paths: Sequence[Path]) -> "Problem":
        """The same traffic and prices. The new calibrations go before any that it had."""
        question = self.question.model_copy(update={"calibration": (*paths, *self.question.calibration)})
        return replace(self, question=question, space=space_of(question, self.slo, self.catalogue))


def read_problem(
    store: Store, question: Question, read_secret: Callable[[str], str], now: datetime.datetime | None = None
) -> Problem:
    """Refuse whatever can be refused before the search. Ages count back from `now`."""
    now = now or datetime.datetime.now(datetime.UTC)
    catalogue = _catalogue(question.prices, read_secret) if question.prices else None
    slo = question.slo
    space = space_of(question, slo, catalogue)
    served, (name, version) = space.base.replica.log_names, resolve_version(store, question.trace)

    def demand_with(users: float, speed: float) -> Demand:
        selection = question.selection.model_copy(update={"growth": None if users == 1 else users})
        whole = load_workload(store, name, version, selection, now=now, served=served)
        is_peak = bool(selection.window)
        return demand_of(whole, space.max_model_len, speed=speed, too_long=question.too_long, is_peak=is_peak)

    demand = demand_with(question.users, question.speed)
    if question.hourly and (hours := math.ceil(demand.hours / min(1, demand.speed))) > _MOST_HOURS:
        raise InputError(
            f"--hourly takes up to {_MOST_HOURS:,} hours, not {hours:,}. Choose fewer with --since."
        )
    logged = demand_with(1, 1) if space.current and question.users != 1 else demand
    if space.current and not read_fleet(question.current or "")[0]:
        question = question.model_copy(update={"current": _as_logged(question, space.current, logged.peak)})
        space = space_of(question, slo, catalogue)
    period = parse_period(question.selection.since, question.selection.until, now)
    return Problem(
        question,
        catalogue,
        space,
        demand,
        slo,
        logged.peak,
        partial(demand_with, speed=question.speed),
        period,
    )


def _as_logged(question: Question, current: Fleet, peak: Workload) -> str:
    """--current, with the replicas and the cache that served the peak."""
    if not (logged := logged_fleet(peak)):
        raise InputError(
            f"{peak.trace} does not say how many replicas served it. Write --current as REPLICASxGPU and its "
            'flags, such as "12xH100 -tp 4".'
        )
    _, gpu, line = read_fleet(question.current or "")
    blocks = current.with_cache(logged.kv_tokens).replica.flags.num_gpu_blocks_override
    cache = {"num_gpu_blocks_override": blocks} if blocks else {}
    return fleet_text(logged.replicas, gpu, replace(line, flags={**cache, **line.flags}))


def _catalogue(name: str, read_secret: Callable[[str], str]) -> dict[str, Gpu]:
    """The built-in GPUs that a provider rents, at today's prices."""
    account, known = ACCOUNTS[name], known_gpus()
    source = f"{name} catalogue, {datetime.datetime.now(datetime.UTC):%Y-%m-%d}"
    return {
        offer.name: known[offer.name].model_copy(
            update={
                "price_per_hour": offer.price_per_hour,
                "price_source": source + (", out of stock" if not offer.in_stock else ""),
            }
        )
        for offer in account(read_secret(account.key_variable)).catalogue()
        if offer.name in known
    }
