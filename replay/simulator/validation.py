"""Checking a description: why vLLM would not start it, what the simulator lacks, and what to know of it."""

import re

from tracefit.replay.core.diagnostic import Diagnostic
from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment.flags import flag
from tracefit.replay.deployment.models.finding import looks_quantized
from tracefit.replay.runs import diagnostics
from tracefit.replay.simulator.memory import GIB
from tracefit.replay.simulator.replica import Replica

_TUNING_VARIABLE = re.compile(
    r"(?!VLLM_(LOG|NO_USAGE|SERVER_DEV|CACHE|HOST_IP|ENGINE_READY))(VLLM|NCCL|PYTORCH)_"
)


def refusal(replica: Replica) -> str | None:
    """The first reason why vLLM would not start, with its remedy; None if it would."""
    flags = replica.flags
    only_the_cache_is_fixed = flags.num_gpu_blocks_override and not flags.max_model_len
    return (
        of_topology(replica)
        or (None if replica.weights_fit else _of_weights(replica))
        or _of_limits(replica)
        or (None if only_the_cache_is_fixed else of_length(replica))
    )


def of_topology(replica: Replica) -> str | None:
    model, parallel = replica.model, replica.parallel
    draft_model = replica.speculation.draft_model if replica.speculation else None
    for each in filter(None, (model, draft_model)):
        if not each.splits_over(parallel.tensor):
            sizes = ", ".join(str(size) for size in range(1, 17) if each.splits_over(size))
            return (
                f"The {each.heads} heads of {each.name} cannot be split over {parallel.tensor} GPUs. "
                f"Set --tensor-parallel-size to one of {sizes}."
            )
    if parallel.expert and not model.experts:
        return f"{model.name} has no experts. Drop --enable-expert-parallel."
    if parallel.expert and parallel.tensor * parallel.data > model.experts:
        return (
            f"The {model.experts} experts of {model.name} cannot be spread over "
            f"{parallel.tensor * parallel.data} GPUs. Use fewer, or drop --enable-expert-parallel."
        )
    if parallel.pipeline > model.layers:
        return f"{model.name} has only {model.layers} layers. Lower --pipeline-parallel-size."
    kinds = {spec.kind for spec in model.caches(replica.shard)}
    if replica.flags.disable_hybrid_kv_cache_manager and "state" in kinds and len(kinds) > 1:
        return f"{model.name} keeps a state beside its KV cache. Drop --disable-hybrid-kv-cache-manager."
    return None


def of_length(replica: Replica) -> Diagnostic | None:
    config = replica.scheduler
    if config.blocks_to_start <= config.num_gpu_blocks:
        return None
    return diagnostics.CONTEXT_OVER_CACHE(max_model_len=config.max_model_len, room=replica.longest_context)


def _of_limits(replica: Replica) -> str | None:
    model, config = replica.model, replica.scheduler
    if config.max_model_len > model.max_len:
        return (
            f"max_model_len {config.max_model_len:,} is above the {model.max_len:,} of {model.name}. "
            "Lower it."
        )
    if config.max_num_batched_tokens < config.max_num_seqs:
        return "max_num_batched_tokens must be at least max_num_seqs. Raise the first or lower the second."
    if config.max_num_batched_tokens <= config.num_speculative_tokens + config.draft_slots:
        return "max_num_batched_tokens leaves no room for the draft tokens of one request. Raise it."
    if not config.enable_chunked_prefill and config.max_num_batched_tokens < config.max_model_len:
        return (
            f"With chunked prefill off, max_num_batched_tokens ({config.max_num_batched_tokens:,}) must "
            f"be at least max_model_len ({config.max_model_len:,}). Raise the first or lower "
            "--max-model-len."
        )
    if config.watermark and replica.version.default("watermark") is None:
        return (
            f"vLLM {replica.vllm_version} has no watermark. Drop the flag or choose a newer --vllm-version."
        )
    return None


def _of_weights(replica: Replica) -> str:
    gpu, memory = replica.gpu, replica.memory
    if gpu is None or memory is None or memory.cache > 0:
        return "The KV cache is smaller than two blocks. Give it more memory."
    smallest = replica.smallest_tensor_parallel()
    remedy = (
        f"The smallest tensor-parallel size that fits is {smallest} (--tensor-parallel-size {smallest})."
        if smallest
        else "No tensor-parallel size fits: choose a larger GPU, smaller weights or a smaller batch."
    )
    return (
        f"The weights of {replica.model.name} do not fit {replica.parallel.gpus} × {gpu.name}: each "
        f"GPU needs {memory.weights / GIB:.1f} GiB for them and "
        f"{(memory.activations + memory.overhead) / GIB:.1f} GiB to run, and may use "
        f"{memory.allowed / GIB:.1f} GiB. {remedy}"
    )


def check_complete(replica: Replica) -> None:
    """Refuse a description that leaves the step time or the cache size unknown."""
    flags, assumed = replica.flags, replica.assumptions
    sized = flags.num_gpu_blocks_override or flags.kv_cache_memory_bytes
    if replica.gpu is None and not (replica.fixed_step_time and sized):
        raise InputError(
            "Name a GPU, such as --gpu H100-SXM. It can be left out only when --step-ms gives the step "
            "time and --num-gpu-blocks-override the cache size."
        )
    if replica.fixed_step_time and not (assumed.step_ms or assumed.token_ms):
        raise InputError("A step cannot take no time. Set --step-ms or --token-ms above 0.")
    if assumed.acceptance_rate is not None and not replica.speculation:
        raise InputError("An acceptance rate needs --speculative-config. Add it, or drop the rate.")
    if assumed.kv_offloading_gb_s and not flags.kv_offloading_size:
        raise InputError("--kv-offloading-gb-s needs --kv-offloading-size. Add it, or drop the speed.")


def check_runnable(replica: Replica) -> None:
    """Refuse what can be sized but not timed."""
    if replica.speculation and replica.assumptions.acceptance_rate is None:
        raise InputError(
            "How many draft tokens are accepted depends on your traffic. Give --acceptance-rate, such as "
            "the acceptance_rate of a measured run; `simulate --acceptance-from RUN` reads it for you."
        )
    if reason := replica.flags.kv_offloading_size and why_no_offload(replica):
        raise InputError(f"{reason} Drop --kv-offloading-size, or measure it on a real server.")


def why_no_offload(replica: Replica) -> str | None:
    """None if CPU offload can be simulated for it."""
    config = replica.scheduler
    if any(spec.kind == "state" for spec in replica.model.caches(replica.shard)):
        return "CPU offload is not simulated for a model with a recurrent state."
    if not config.enable_prefix_caching:
        return "CPU offload is not simulated without prefix caching."
    return None


def cautions(replica: Replica) -> list[Diagnostic]:
    """What to know of a replica that vLLM would start."""
    found, longest = [of_length(replica)], replica.scheduler.max_model_len
    if replica.model.max_len >= longest > replica.model.stated_len and not replica.version.yarn_extends:
        found.append(diagnostics.YARN_NEEDS_LENGTH(stated=replica.model.stated_len, max_model_len=longest))
    if replica.calibration and not replica.calibrated and not replica.fixed_step_time:
        pairs = ", ".join(f"{tested.model} on {tested.gpu}" for tested in replica.calibration.tested)
        if unpriced := replica.calibration.coefficients.cannot_price(replica.features):
            pairs += f", without {' or '.join(unpriced)}"
        found.append(diagnostics.CALIBRATION_FOR_OTHERS(covered=pairs))
    if replica.calibrated and not replica.fit.measured:
        found.append(diagnostics.CALIBRATION_NOT_MEASURED(calibration="The calibration"))
    if looks_quantized(replica.model) and not replica.flags.quantization:
        found.append(diagnostics.QUANTIZATION_ASSUMED(model=replica.model.name))
    tuning = [f"--{n.replace('_', '-')}" for n in replica.line.flags if flag(n).effect == "kernel_tuning"]
    if tuning := tuning + [name for name in replica.line.env if _TUNING_VARIABLE.match(name)]:
        found.append(diagnostics.KERNEL_TUNING(flags=", ".join(tuning)))
    return [warning for warning in found if warning]
