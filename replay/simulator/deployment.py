"""What is simulated: replicas behind a router, with the price of their steps."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tracefit.replay.core.diagnostic import Diagnostic
from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment.flags import normal_flags
from tracefit.replay.deployment.gpus import Gpu, find_gpu
from tracefit.replay.deployment.models.finding import served_model
from tracefit.replay.deployment.models.model import Model
from tracefit.replay.deployment.models.reading import overridden
from tracefit.replay.deployment.serve_line import ServeLine
from tracefit.replay.simulator import links, validation
from tracefit.replay.simulator.calibration import Calibration, read_calibration
from tracefit.replay.simulator.coefficients import Coefficients
from tracefit.replay.simulator.flags import EngineFlags, Routing
from tracefit.replay.simulator.replica import Replica
from tracefit.replay.simulator.scheduler_config import REPORTED
from tracefit.replay.simulator.step_cost import StepCost, linear_cost
from tracefit.replay.simulator.step_time import step_cost


@dataclass(frozen=True)
class Deployment(Replica):
    """`from_flags` builds one that vLLM would start; the constructor does not check."""

    @classmethod
    def from_flags(
        cls,
        model: str | None,
        gpu: str | None,
        flags: Mapping[str, Any],
        *,
        calibration: Path | None = None,
        gpu_file: Path | None = None,
        check: bool = True,
        serve: ServeLine | None = None,
    ) -> "Deployment":
        """Look up the names. With `check`, a config that vLLM would refuse to start is an `InputError`.

        `flags` override those of `serve`.
        """
        serve = serve or ServeLine()
        line = replace(serve, flags={**serve.flags, **normal_flags(flags)})
        deployment = cls.of(
            served_model(model, line.model, EngineFlags.read(line.flags).revision),
            find_gpu(gpu, gpu_file) if gpu else None,
            line,
            read_calibration(calibration) if calibration else None,
        )
        deployment.check_complete()
        if check and (refusal := deployment.refusal()):
            raise InputError(refusal)
        return deployment

    @classmethod
    def of(
        cls, model: Model, gpu: Gpu | None, line: ServeLine, fit: Calibration | None = None
    ) -> "Deployment":
        """Part the flags of `line` into those that are simulated and those that are carried along."""
        line = line.harmless()
        carried = {name: value for name, value in line.flags.items() if name not in EngineFlags.model_fields}
        flags = EngineFlags.read(line.flags)
        scaling = {"rope_scaling": flags.rope_scaling} if flags.rope_scaling else {}
        model = overridden(model, scaling | (flags.hf_overrides or {}))
        return cls(model, gpu, flags, fit, replace(line, flags=carried))

    @property
    def routing(self) -> Routing:
        return self.flags.routing or "least-loaded"

    tensor_parallel = property(lambda self: self.parallel.tensor)
    replicas = property(lambda self: self.parallel.replicas)
    gpu_count = property(lambda self: self.parallel.total_gpus)

    @property
    def price_per_hour(self) -> float | None:
        """The price of all replicas, where the GPU has one; `gpu.price_source` says whose it is."""
        price = self.gpu.price_per_hour if self.gpu else None
        return price and price * self.parallel.total_gpus

    @cached_property
    def step_cost(self) -> StepCost:
        """The price of each kind of work in a step."""
        return self.cost_with(self.fit.coefficients)

    def cost_with(self, coefficients: Coefficients) -> StepCost:
        """`step_cost` under other coefficients."""
        if self.fixed_step_time or self.gpu is None:
            cost = linear_cost(self.flags.step_ms or 0.0, self.flags.token_ms or 0.0)
        else:
            cost = step_cost(self, coefficients)
        return cost._replace(load_token=links.load_token_ns(self)) if self.flags.kv_offloading_size else cost

    @property
    def effective_config(self) -> dict[str, Any]:
        """Every flag's value, as a real server would report it."""
        return {
            **self.flags.given,
            **{name: getattr(self.scheduler, name) for name in REPORTED},
            "gpu_memory_utilization": self.setting("gpu_memory_utilization"),
            "tensor_parallel_size": self.parallel.tensor,
            "quantization": self.weights.name,
            "kv_cache_dtype": self.kv_cache_dtype,
            **({"routing": self.routing} if self.parallel.replicas > 1 else {}),
        }

    def refusal(self) -> str | None:
        """Why vLLM would not start, with the remedy; None if it would."""
        return validation.refusal(self)

    @property
    def warnings(self) -> list[Diagnostic]:
        """What to know of the description itself."""
        return validation.cautions(self)

    def check_complete(self) -> None:
        """Refuse a description that leaves the step time or the cache size unknown."""
        validation.check_complete(self)

    def check_runnable(self) -> None:
        """Refuse what can be sized but not timed."""
        validation.check_runnable(self)
