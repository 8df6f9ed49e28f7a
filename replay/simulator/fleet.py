"""What is simulated: pools of replicas behind a router."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracefit.replay.core.diagnostic import Diagnostic
from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment import shell
from tracefit.replay.deployment.flags import normal_flags
from tracefit.replay.deployment.gpus import Gpu, gpu_named, known_gpus
from tracefit.replay.deployment.harmless import VARIABLE
from tracefit.replay.deployment.models.finding import overridden, served_model
from tracefit.replay.deployment.models.model import Model
from tracefit.replay.deployment.serve_line import ServeLine, from_words, to_words
from tracefit.replay.simulator import hardware, startup, validation
from tracefit.replay.simulator.calibration import Calibration, Coefficients
from tracefit.replay.simulator.calibration_file import read_calibration
from tracefit.replay.simulator.flags import MODELLED, FleetOptions, Routing, VllmFlags, part_for, split_flags
from tracefit.replay.simulator.replica import Replica
from tracefit.replay.simulator.scheduler_config import REPORTED
from tracefit.replay.simulator.step_cost import StepCost
from tracefit.replay.simulator.step_time import step_cost

# The main pool serves whatever no other takes. Beside a prefill pool, it only decodes.
Role = Literal["main", "long prompts", "prefill"]


class Pool(NamedTuple):
    """Identical replicas with one role."""

    role: Role
    replica: Replica
    size: int

    @property
    def gpu_count(self) -> int:
        return self.size * self.replica.parallel.gpus

    @property
    def price_per_hour(self) -> float | None:
        price = self.replica.gpu.price_per_hour if self.replica.gpu else None
        return price and price * self.gpu_count


@dataclass(frozen=True)
class Fleet:
    """Pools and a router. `replica` is that of the main pool. Nothing here checks that it would start."""

    replica: Replica
    options: FleetOptions = field(default_factory=FleetOptions)
    gpus: Mapping[str, Gpu] = field(
        default_factory=known_gpus, compare=False, repr=False
    )  # that a pool may name

    @classmethod
    def of(
        cls,
        model: Model,
        gpu: Gpu | None,
        line: ServeLine,
        fit: Calibration | None = None,
        gpus: Mapping[str, Gpu] | None = None,
    ) -> "Fleet":
        """Part the flags of `line` into those that are simulated and those that are carried along."""
        line = line.harmless()
        carried = {name: value for name, value in line.flags.items() if name not in MODELLED}
        options, assumptions, flags = split_flags(line.flags)
        scaling = {"rope_scaling": flags.rope_scaling} if flags.rope_scaling else {}
        model = overridden(model, scaling | (flags.hf_overrides or {}))
        return cls(
            Replica(model, gpu, flags, assumptions, fit, replace(line, flags=carried)),
            options,
            gpus or known_gpus(),
        )

    def with_flags(self, **changes: Any) -> "Fleet":
        """The same with other options or flags of vLLM, unchecked."""
        own = part_for(FleetOptions, changes)
        replica = self.replica if len(own) == len(changes) else self.replica.with_flags(**changes)
        return Fleet(replica, self.options.model_copy(update=own), self.gpus)

    def with_cache(self, kv_tokens: int | None) -> "Fleet":
        """The same with the cache size that a real server reported, if any."""
        return replace(self, replica=self.replica.with_cache(kv_tokens))

    def on(self, gpu: Gpu | None, calibration: Calibration | None) -> "Fleet":
        """The same on that GPU, under that calibration."""
        return replace(self, replica=replace(self.replica, gpu=gpu, calibration=calibration))

    @cached_property
    def pools(self) -> tuple[Pool, ...]:
        """The pools that have replicas, in the order in which the replicas are numbered."""
        long = self.options.long_replicas or 0
        pools = (
            Pool("main", self.replica, self.replicas - long),
            Pool("long prompts", self._varied("long_pool"), long),
            Pool("prefill", self._varied("prefill_pool"), self.options.prefill_replicas or 0),
        )
        return tuple(pool for pool in pools if pool.size)

    def _varied(self, option: str) -> Replica:
        """The main pool's replica, on the GPU and with the flags that this option names."""
        if not (text := getattr(self.options, option)):
            return self.replica
        flags = {} if VARIABLE.search(text) else from_words(shell.split(text))
        if not (gpu := flags.pop("model", None)) or flags.keys() - VllmFlags.model_fields.keys():
            raise InputError(
                f"Write --{option.replace('_', '-')} as a GPU and then the simulated flags in which the pool "
                'differs, such as "H200 -tp 1 --max-num-batched-tokens 16384".'
            )
        changes = split_flags(flags)[2].model_dump(exclude_unset=True)
        return replace(self.replica, gpu=gpu_named(gpu, self.gpus)).with_flags(**changes)

    @property
    def is_uniform(self) -> bool:
        """Whether every pool runs the same replica."""
        return all(pool.replica is self.replica for pool in self.pools)

    @property
    def has_one_layout(self) -> bool:
        return len({(pool.replica.layout.groups, pool.replica.block_size) for pool in self.pools}) == 1

    @property
    def max_model_len(self) -> int:
        """The longest request that some pool accepts."""
        lengths = [pool.replica.scheduler.max_model_len for pool in self.pools]
        return min(lengths) if self.count("prefill") else max(lengths)

    def room_for(self, prompts: NDArray[np.int64]) -> NDArray[np.int64]:
        """The most prompt plus output that the pools can take which these prompts go to."""
        room = {role: replica.scheduler.longest_request for role, replica, _ in self.pools}
        is_long = prompts >= (self.options.long_prompt_tokens or 0)
        return np.where(is_long, room.get("long prompts", min(room.values())), room["main"])

    def count(self, role: Role) -> int:
        return sum(pool.size for pool in self.pools if pool.role == role)

    @property
    def replicas(self) -> int:
        """How many replicas send tokens to clients: all but those that only prefill."""
        return self.options.replicas or 1

    @property
    def routing(self) -> Routing:
        return self.options.routing or "least-loaded"

    @property
    def gpu_count(self) -> int:
        return sum(pool.gpu_count for pool in self.pools)

    @property
    def price_per_hour(self) -> float | None:
        """The price of all replicas, where the GPU has one; `gpu.price_source` says whose it is."""
        prices = [pool.price_per_hour for pool in self.pools]
        return sum(filter(None, prices)) if all(prices) else None

    @property
    def features(self) -> tuple[str, ...]:
        """What the fleet uses besides tensor parallelism and a router."""
        used = dict.fromkeys(name for pool in self.pools for name in pool.replica.features)
        return (*used, *(["disaggregation"] if self.count("prefill") else []))

    def step_costs(self, slowdown: float = 1.0, coefficients: Coefficients | None = None) -> list[StepCost]:
        """The price of each kind of work in a step, for each pool, under its own coefficients or these."""
        costs = []
        for role, replica, _ in self.pools:
            cost = step_cost(replica, coefficients)
            if role == "prefill" and not replica.fixed_step_time:  # the side with fewer GPUs sets the speed
                narrower = min(replica, self.replica, key=lambda each: each.parallel.tensor)
                cost = cost._replace(**hardware.transfer(narrower, self.options.kv_transfer_gb_s))
            costs.append(cost.scaled(slowdown))
        return costs

    @property
    def given(self) -> dict[str, Any]:
        """The options and the simulated flags that were set."""
        groups = (self.options, self.replica.assumptions, self.replica.flags)
        return {name: value for group in groups for name, value in group if value is not None}

    @property
    def effective_config(self) -> dict[str, Any]:
        """Every flag's value, as a real server would report it."""
        replica = self.replica
        return {
            **self.given,
            **{name: getattr(replica.scheduler, name) for name in REPORTED},
            "gpu_memory_utilization": replica.setting("gpu_memory_utilization"),
            "tensor_parallel_size": replica.parallel.tensor,
            "quantization": replica.weights.name,
            "kv_cache_dtype": replica.kv_cache_dtype,
            **({"routing": self.routing} if self.replicas > 1 else {}),
        }

    @property
    def words(self) -> str:
        """The fleet as --current takes it."""
        assert self.replica.gpu
        flags = {**self.with_flags(replicas=None).given, **self.replica.line.flags}
        return shell.join([f"{self.replicas}x{self.replica.gpu.name}", *to_words(flags)])

    def refusal(self) -> str | None:
        """Why vLLM would not start, with the remedy; None if it would."""
        for role, replica, _ in self.pools:
            if refusal := startup.refusal(replica):
                return refusal if replica is self.replica else f"In the pool for {role}: {refusal}"
        return None

    @property
    def warnings(self) -> list[Diagnostic]:
        """What to know of the description itself."""
        return [*dict.fromkeys(each for pool in self.pools for each in validation.cautions(pool.replica))]

    def check_complete(self) -> None:
        """Refuse a description that leaves something unknown, or has an option without the one it needs."""
        validation.check_complete(self.replica)
        if self.options.kv_transfer_gb_s and not self.options.prefill_replicas:
            raise InputError("--kv-transfer-gb-s needs --prefill-replicas. Add it, or drop the speed.")
        for name in ("prefill", "long"):
            if getattr(self.options, f"{name}_pool") and not getattr(self.options, f"{name}_replicas"):
                raise InputError(f"--{name}-pool needs --{name}-replicas, the number of its servers. Add it.")
        if bool(self.options.long_replicas) != bool(self.options.long_prompt_tokens):
            raise InputError("A pool for long prompts needs both --long-replicas and --long-prompt-tokens.")

    def check_runnable(self) -> None:
        """Refuse what can be sized but not timed."""
        for pool in self.pools:
            validation.check_runnable(pool.replica)
        if not self.has_one_layout:
            raise InputError(
                "The pools have KV blocks of different sizes or groups, which is not simulated. Give all of "
                "them the same --block-size, --kv-cache-dtype and hybrid KV cache manager."
            )
        if self.count("main") < 1:
            raise InputError("--long-replicas are some of --replicas, and must leave one. Raise --replicas.")
        if self.count("long prompts") and self.count("prefill"):
            raise InputError(
                "A pool for long prompts beside a prefill pool is not simulated. Drop one of them."
            )


class Deployment:
    """The way from what a user writes to a `Fleet`."""

    @staticmethod
    def from_flags(
        model: str | None,
        gpu: str | None,
        flags: Mapping[str, Any],
        *,
        calibration: Path | None = None,
        gpu_file: Path | None = None,
        check: bool = True,
        serve: ServeLine | None = None,
    ) -> Fleet:
        """Look up the names. With `check`, a config that vLLM would refuse to start is an `InputError`.

        `flags` override those of `serve`.
        """
        serve = serve or ServeLine()
        line = replace(serve, flags={**serve.flags, **normal_flags(flags)})
        gpus = known_gpus(gpu_file)
        fleet = Fleet.of(
            served_model(model, line.model, split_flags(line.flags)[2].revision),
            gpu_named(gpu, gpus) if gpu else None,
            line,
            read_calibration(calibration) if calibration else None,
            gpus,
        )
        fleet.check_complete()
        if check and (refusal := fleet.refusal()):
            raise InputError(refusal)
        return fleet
