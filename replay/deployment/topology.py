"""How a replica is laid out over its GPUs."""

from dataclasses import dataclass, replace

from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment.flags import Flags

_MOST = 4096
_SIZES = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "data_parallel_size",
    "prefill_context_parallel_size",
)


@dataclass(frozen=True)
class ParallelConfig:
    """The GPUs of one `vllm serve`. Expert and decode context parallelism use the GPUs of the others."""

    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    prefill_context: int = 1
    expert: bool = False

    @classmethod
    def of(cls, flags: Flags, gpu_count: int | None = None) -> "ParallelConfig":
        """If the flags give no parallel size, each replica takes an equal share of `gpu_count` as TP."""
        tensor, pipeline, data, context = (_count(flags, name) or 1 for name in _SIZES)
        config = cls(tensor, pipeline, data, context, bool(flags.get("enable_expert_parallel")))
        replicas = _count(flags, "replicas") or 1
        needed = config.gpus * (replicas + _count(flags, "prefill_replicas"))
        if gpu_count and gpu_count < needed:
            raise InputError(f"It needs {needed} GPUs, and gpu_count is {gpu_count}. Raise it.")
        if not gpu_count or any(_count(flags, name) for name in _SIZES):
            return config
        if gpu_count % replicas:
            raise InputError(
                f"{replicas} replicas cannot share {gpu_count} GPUs equally. Make gpu_count a "
                "multiple of replicas, or set tensor_parallel_size."
            )
        return replace(config, tensor=gpu_count // replicas)

    @property
    def gpus(self) -> int:
        return self.tensor * self.pipeline * self.data * self.prefill_context


def _count(flags: Flags, name: str) -> int:
    """The flag's value, or 0 if it is not set."""
    if (value := flags.get(name)) is None:
        return 0
    if not (str(value).isdecimal() and 0 < int(value) <= _MOST):
        raise InputError(f"{name} is a whole number from 1 to {_MOST:,}. Correct it.")
    return int(value)
