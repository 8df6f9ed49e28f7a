"""How many GPUs a config takes."""

from dataclasses import dataclass, replace

from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment.flags import Flags

_MOST = 4096
_FLAGS = {
    "tensor": "tensor_parallel_size",
    "pipeline": "pipeline_parallel_size",
    "data": "data_parallel_size",
    "prefill_context": "prefill_context_parallel_size",
    "replicas": "replicas",
    "prefill_replicas": "prefill_replicas",
}


@dataclass(frozen=True)
class ParallelConfig:
    """A replica is one `vllm serve`. Expert and decode context parallelism use the GPUs of the others."""

    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    prefill_context: int = 1
    replicas: int = 1
    prefill_replicas: int = 0  # a pool of their own, in front of the replicas
    expert: bool = False

    @classmethod
    def of(cls, flags: Flags, gpu_count: int | None = None) -> "ParallelConfig":
        """Where the flags give no parallel size, tensor parallelism spreads a replica over its share of
        `gpu_count`.
        """
        sizes = {part: flags[name] for part, name in _FLAGS.items() if flags.get(name) is not None}
        for part, size in sizes.items():
            if not (str(size).isdecimal() and 0 < int(size) <= _MOST):
                raise InputError(f"{_FLAGS[part]} is a whole number from 1 to {_MOST:,}. Correct it.")
        config = replace(
            cls(expert=bool(flags.get("enable_expert_parallel"))),
            **{part: int(size) for part, size in sizes.items()},  # type: ignore[arg-type]
        )
        if gpu_count and gpu_count < config.total_gpus:
            raise InputError(f"It needs {config.total_gpus} GPUs, and gpu_count is {gpu_count}. Raise it.")
        if not gpu_count or sizes.keys() - {"replicas", "prefill_replicas"}:
            return config
        if gpu_count % config.replicas:
            raise InputError(
                f"{config.replicas} replicas cannot share {gpu_count} GPUs equally. Make gpu_count a "
                "multiple of replicas, or set tensor_parallel_size."
            )
        return replace(config, tensor=gpu_count // config.replicas)

    @property
    def gpus(self) -> int:
        """The GPUs of one replica."""
        return self.tensor * self.pipeline * self.data * self.prefill_context

    @property
    def total_gpus(self) -> int:
        return self.gpus * (self.replicas + self.prefill_replicas)
