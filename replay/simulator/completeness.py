"""What the simulator must be told of a deployment, and what it cannot run though vLLM would."""

from typing import TYPE_CHECKING

from tracefit.replay.core.errors import InputError
from tracefit.replay.simulator.scheduler_config import CacheGroup

if TYPE_CHECKING:
    from tracefit.replay.simulator.deployment import Deployment


def check_complete(deployment: "Deployment") -> None:
    flags = deployment.flags
    sized = flags.num_gpu_blocks_override or flags.kv_cache_memory_bytes
    if deployment.gpu is None and not (deployment.fixed_step_time and sized):
        raise InputError(
            "Name a GPU, such as --gpu H100-SXM. It can be left out only when --step-ms gives the step "
            "time and --num-gpu-blocks-override the cache size."
        )
    if deployment.fixed_step_time and not (flags.step_ms or flags.token_ms):
        raise InputError("A step cannot take no time. Set --step-ms or --token-ms above 0.")
    if flags.acceptance_rate is not None and not deployment.speculation:
        raise InputError("An acceptance rate needs --speculative-config. Add it, or drop the rate.")
    if flags.kv_transfer_gb_s and not deployment.parallel.prefill_replicas:
        raise InputError("--kv-transfer-gb-s needs --prefill-replicas. Add it, or drop the speed.")
    if flags.kv_offloading_gb_s and not flags.kv_offloading_size:
        raise InputError("--kv-offloading-gb-s needs --kv-offloading-size. Add it, or drop the speed.")
    if bool(flags.long_replicas) != bool(flags.long_prompt_tokens):
        raise InputError("A pool for long prompts needs both --long-replicas and --long-prompt-tokens.")


def check_runnable(deployment: "Deployment") -> None:
    flags = deployment.flags
    if deployment.speculation and flags.acceptance_rate is None:
        raise InputError(
            "How many draft tokens are accepted depends on your traffic. Give --acceptance-rate, such as "
            "the acceptance_rate of a measured run; `simulate --acceptance-from RUN` reads it for you."
        )
    if (flags.long_replicas or 0) >= deployment.replicas:
        raise InputError("--long-replicas are some of --replicas, and must leave one. Raise --replicas.")
    if flags.long_replicas and flags.prefill_replicas:
        raise InputError("A pool for long prompts beside a prefill pool is not simulated. Drop one of them.")
    if reason := flags.kv_offloading_size and why_no_offload(deployment):
        raise InputError(f"{reason} Drop --kv-offloading-size, or measure it on a real server.")


def why_no_offload(deployment: "Deployment") -> str | None:
    """None if CPU offload can be simulated for it."""
    config = deployment.scheduler
    if config.cache_groups != (CacheGroup(),):
        return "CPU offload is not simulated for a model whose layers have a window or a state."
    if not config.enable_prefix_caching:
        return "CPU offload is not simulated without prefix caching."
    return None
