"""What is simulated: pools of replicas behind a router."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from tracefit.replay.core.diagnostic import Diagnostic
from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment import shell
from tracefit.replay.deployment.flags import normal_flags
from tracefit.replay.deployment.gpus import Gpu, find_gpu
from tracefit.replay.deployment.models.finding import overridden, served_model
from tracefit.replay.deployment.models.model import Model
from tracefit.replay.deployment.serve_line import ServeLine, to_words
from tracefit.replay.simulator import hardware, validation
from tracefit.replay.simulator.calibration import Calibration, Coefficients
from tracefit.replay.simulator.calibration_file import read_calibration
from tracefit.replay.simulator.flags import MODELLED, FleetOptions, Routing, part_for, split_flags
from tracefit.replay.simulator.replica import Replica
from tracefit.replay.simulator.scheduler_config import REPORTED
from tracefit.replay.simulator.step_cost import StepCost
from tracefit.replay.simulator.step_time import step_cost

# The main pool serves whatever no other takes. Beside a prefill pool, it only decodes.
Role = Literal["main", "long prompts", "prefill"]


@dataclass(frozen=True)
class Pool:
    """Identical replicas with one role."""

    role: Role
    replica: Replica
    count: int

    @property
    def gpu_count(self) -> int:
        return self.count * self.replica.parallel.gpus


@dataclass(frozen=True)
class Fleet:
    """Pools and a router. Every pool runs `replica`. Nothing here checks that it would start."""

    replica: Replica
    options: FleetOptions = field(default_factory=FleetOptions)

    @classmethod
    def of(cls, model: Model, gpu: Gpu | None, line: ServeLine, fit: Calibration | None = None) -> "Fleet":
        """Part the flags of `line` into those that are simulated and those that are carried along."""
        line = line.harmless()
        carried = {name: value for name, value in line.flags.items() if name not in MODELLED}
        options, assumptions, flags = split_flags(line.flags)
        scaling = {"rope_scaling": flags.rope_scaling} if flags.rope_scaling else {}
        model = overridden(model, scaling | (flags.hf_overrides or {}))
        return cls(Replica(model, gpu, flags, assumptions, fit, replace(line, flags=carried)), options)

    def with_flags(self, **changes: Any) -> "Fleet":
        """The same with other options or flags of vLLM, unchecked."""
        own = part_for(FleetOptions, changes)
        replica = self.replica if len(own) == len(changes) else self.replica.with_flags(**changes)
        return Fleet(replica, self.options.model_copy(update=own))

    def with_cache(self, kv_tokens: int | None) -> "Fleet":
        """The same with the cache size that a real server reported, if any."""
        return Fleet(self.replica.with_cache(kv_tokens), self.options)

    def on(self, gpu: Gpu | None, calibration: Calibration | None) -> "Fleet":
        """The same on that GPU, under that calibration."""
        return Fleet(replace(self.replica, gpu=gpu, calibration=calibration), self.options)

    @property
    def pools(self) -> tuple[Pool, ...]:
        """The pools that have replicas, in the order in which the replicas are numbered."""
        long = self.options.long_replicas or 0
        pools = (
            Pool("main", self.replica, self.replicas - long),
            Pool("long prompts", self.replica, long),
            Pool("prefill", self.replica, self.options.prefill_replicas or 0),
        )
        return tuple(pool for pool in pools if pool.count)

    def count(self, role: Role) -> int:
        return sum(pool.count for pool in self.pools if pool.role == role)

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
        price = self.replica.gpu.price_per_hour if self.replica.gpu else None
        return price and price * self.gpu_count

    @property
    def features(self) -> tuple[str, ...]:
        """What the fleet uses besides tensor parallelism and a router."""
        return (*self.replica.features, *(["disaggregation"] if self.count("prefill") else []))

    @cached_property
    def step_cost(self) -> StepCost:
        """The price of each kind of work in a step."""
        return self.cost_with(self.replica.fit.coefficients)

    def cost_with(self, coefficients: Coefficients) -> StepCost:
        """`step_cost` under other coefficients."""
        cost = step_cost(self.replica, coefficients)
        if self.count("prefill") and not self.replica.fixed_step_time:
            return cost._replace(**hardware.transfer(self.replica, self.options.kv_transfer_gb_s))
        return cost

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
        return validation.refusal(self.replica)

    @property
    def warnings(self) -> list[Diagnostic]:
        """What to know of the description itself."""
        return validation.cautions(self.replica)

    def check_complete(self) -> None:
        """Refuse a description that leaves something unknown, or has an option without the one it needs."""
        validation.check_complete(self.replica)
        if self.options.kv_transfer_gb_s and not self.options.prefill_replicas:
            raise InputError("--kv-transfer-gb-s needs --prefill-replicas. Add it, or drop the speed.")
        if bool(self.options.long_replicas) != bool(self.options.long_prompt_tokens):
            raise InputError("A pool for long prompts needs both --long-replicas and --long-prompt-tokens.")

    def check_runnable(self) -> None:
        """Refuse what can be sized but not timed."""
        validation.check_runnable(self.replica)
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
        fleet = Fleet.of(
            served_model(model, line.model, split_flags(line.flags)[2].revision),
            find_gpu(gpu, gpu_file) if gpu else None,
            line,
            read_calibration(calibration) if calibration else None,
        )
        fleet.check_complete()
        if check and (refusal := fleet.refusal()):
            raise InputError(refusal)
        return fleet
