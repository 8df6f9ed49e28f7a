"""A question with its names looked up: the traffic, and the candidates that could serve it.

A candidate is a GPU × layout × precision × max_num_seqs × token budget × router.
"""

import datetime
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tracefit.analysis.metrics.slo import Slo
from tracefit.analysis.planning.question import Question, read_fleet
from tracefit.analysis.store import Store
from tracefit.analysis.store.traces import resolve_workload
from tracefit.analysis.whatif.demand import Demand, demand_of
from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment.flags import Flags, flag
from tracefit.replay.deployment.gpus import EXAMPLE_PRICE, Gpu, gpu_named, known_gpus
from tracefit.replay.deployment.models.finding import served_model
from tracefit.replay.deployment.models.model import Model
from tracefit.replay.deployment.serve_line import ServeLine, changes, read_line
from tracefit.replay.rental.runpod import ACCOUNTS
from tracefit.replay.simulator.calibration import Calibration
from tracefit.replay.simulator.calibration_file import read_calibration
from tracefit.replay.simulator.flags import VllmFlags, split_flags
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.simulator.prediction import is_unmeasured
from tracefit.replay.simulator.replica import Replica
from tracefit.replay.workload.options import parse_period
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


MAX_NUM_SEQS = (32, 64, 128, 256, 512)
BUDGETS = (1024, 2048, 8192, 16_384)
ROUTERS = (None, "sticky", "prefix-aware")  # the first is the default, least-loaded
_SHORTEST_MAX_MODEL_LEN = 4096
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
    given: Flags  # as the user has them today
    current: Fleet | None = None
    asked_for: frozenset[str] = frozenset()  # GPUs that the user named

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
    def usual_max_model_len(self) -> int:
        """The context that users have without the plan."""
        return self.current.replica.scheduler.max_model_len if self.current else self.max_model_len

    def fleet(self, gpu: Gpu) -> Fleet:
        own = next((each for each in self.calibrations if each.covers(self.model, gpu.name)), None)
        return self.base.on(gpu, own)

    def setups(self, gpu: Gpu, layout: Flags, demand: Demand) -> Iterator[list[Fleet]]:
        """The configs of each precision, whether or not vLLM would start them."""
        for precision in self._precisions():
            setup = self.fleet(gpu).with_flags(**layout, **precision)
            limits = [*self._limits(setup, demand.longest_request)]
            reuse = demand.whole.hash_block_size and limits[0].replica.scheduler.enable_prefix_caching
            routers = ROUTERS if reuse and not self.base.options.routing else [self.base.options.routing]
            yield [each.with_flags(routing=router) for router in routers for each in limits]

    def _limits(self, setup: Fleet, longest_request: int) -> Iterator[Fleet]:
        pinned = self.pinned
        # The next power of two leaves room for a longer request than any in the trace.
        roomy = min(max(_SHORTEST_MAX_MODEL_LEN, 1 << (longest_request - 1).bit_length()), self.model.max_len)
        length = pinned.max_model_len or roomy
        whole_prompts = self.model.max_len if length == "auto" else length
        least_budget = whole_prompts if pinned.enable_chunked_prefill is False else pinned.max_num_seqs or 1
        budgets = (
            [pinned.max_num_batched_tokens]
            if pinned.max_num_batched_tokens
            else sorted({max(budget, least_budget) for budget in BUDGETS})
        )
        for budget in budgets:
            for seqs in (
                [pinned.max_num_seqs]
                if pinned.max_num_seqs
                else sorted({min(seqs, budget) for seqs in MAX_NUM_SEQS})
            ):
                config = setup.with_flags(
                    max_num_seqs=seqs, max_num_batched_tokens=budget, max_model_len=length
                )
                tight = not pinned.max_model_len and config.refusal()
                yield config.with_flags(max_model_len=longest_request) if tight else config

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

    def holds_back(self, candidate: Fleet) -> bool:
        """Whether only a data sheet speaks for its GPU, so that it is listed but is never the answer."""
        assert candidate.replica.gpu
        alternatives = (not is_unmeasured(self.fleet(gpu)) for gpu in self.gpus)
        return (
            is_unmeasured(candidate)
            and candidate.replica.gpu.name not in self.asked_for
            and any(alternatives)
        )

    def changed_flags(self, candidate: Fleet) -> list[str]:
        """How its serve line differs from the user's own."""
        real = {name: value for name, value in self.given.items() if flag(name).effect != "unknown"}
        line = candidate.replica.serve_line
        withheld = (f"${name} (stands for a value that is not stored: set it)" for name in line.withheld)
        return [*changes(real, line.flags), *withheld]

    def lowers_precision(self, candidate: Fleet) -> bool:
        """Against today's fleet, or else the checkpoint as it is."""
        usual = self.current.replica if self.current else Replica(self.model, None)
        return (
            candidate.replica.weights.bits < usual.weights.bits
            or candidate.replica.kv_value_bytes < usual.kv_value_bytes
        )


def why_not(fleet: Fleet, demand: Demand) -> str | None:
    """Why vLLM would not start it, or it could not take the log's longest request."""
    if refusal := fleet.refusal():
        return refusal
    room = min(fleet.replica.scheduler.max_model_len, fleet.replica.scheduler.longest_request)
    if room < demand.longest_request:
        return (
            f"It holds requests of up to {room:,} tokens, and the log's longest has "
            f"{demand.longest_request:,}. Give it more memory, or set --max-model-len and --too-long."
        )
    return None


def space_of(question: Question, slo: Slo, catalogue: Mapping[str, Gpu] | None = None) -> Space:
    """`catalogue` has the built-in GPUs that a provider prices."""
    known = known_gpus(question.gpu_file, catalogue)
    gpus = [*{gpu.name: gpu for gpu in (gpu_named(name, known) for name in question.gpu)}.values()]
    # An example price would compete with real ones, so it does so only where the user asks for that GPU.
    gpus = gpus or [gpu for gpu in known.values() if gpu.price_source not in (EXAMPLE_PRICE, None)]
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
    space = Space(
        gpus, Fleet.of(model, None, line, gpus=known), calibrations, question.lower_precision, given
    )
    named = (*question.gpu, *fleet[1:2]) if fleet else question.gpu
    space = replace(space, asked_for=frozenset(gpu_named(name, known).name for name in named))
    if fleet:
        flags = {**asked.flags, **today.flags}
        current = _current(
            space, gpu_named(fleet[1], known), replace(today, flags=flags | {"replicas": fleet[0]})
        )
        space = replace(space, current=current, given=flags)
    for gpu in (*gpus, space.current.replica.gpu if space.current else None):
        if gpu and not gpu.price_per_hour:
            raise InputError(f"{gpu.name} has no price. Give it a price_per_hour in the GPU file.")
    space.fleet(gpus[0]).check_complete()
    if question.search_speculation and not space.base.replica.speculation:
        raise InputError("--search-speculation needs --speculative-config and --acceptance-rate. Add them.")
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
    served = space.base.replica.log_names

    def demand_with(users: float, speed: float) -> Demand:
        selection = question.selection.model_copy(update={"growth": None if users == 1 else users})
        whole, is_peak = (
            resolve_workload(store, question.trace, selection, now=now, served=served),
            bool(selection.window),
        )
        return demand_of(whole, space.max_model_len, speed=speed, too_long=question.too_long, is_peak=is_peak)

    demand = demand_with(question.users, question.speed)
    if question.hourly and (hours := math.ceil(demand.hours / min(1, demand.speed))) > _MOST_HOURS:
        raise InputError(
            f"--hourly takes up to {_MOST_HOURS:,} hours, not {hours:,}. Choose fewer with --since."
        )
    logged = demand_with(1, 1) if space.current and question.users != 1 else demand
    period = parse_period(question.selection.since, question.selection.until, now)
    return Problem(question, catalogue, space, demand, slo, logged.peak, period)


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
