"""The ways to lay a replica out over GPUs."""

from tracefit.replay.deployment.flags import Flags
from tracefit.replay.simulator.fleet import Fleet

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
