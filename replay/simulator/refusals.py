"""Why vLLM would not start a deployment, with the remedy."""

from typing import TYPE_CHECKING

from tracefit.replay.core.diagnostic import Diagnostic
from tracefit.replay.runs import diagnostics
from tracefit.replay.simulator.memory import GIB

if TYPE_CHECKING:
    from tracefit.replay.simulator.deployment import Deployment


def refusal(deployment: "Deployment") -> str | None:
    """The first reason; None if it would start."""
    flags = deployment.flags
    only_the_cache_is_fixed = flags.num_gpu_blocks_override and not flags.max_model_len
    return (
        of_topology(deployment)
        or (None if deployment.weights_fit else _of_weights(deployment))
        or _of_limits(deployment)
        or (None if only_the_cache_is_fixed else of_length(deployment))
    )


def of_topology(deployment: "Deployment") -> str | None:
    model, parallel = deployment.model, deployment.parallel
    draft_model = deployment.speculation.draft_model if deployment.speculation else None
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
    kinds = {spec.kind for spec in model.caches(deployment.shard)}
    if deployment.flags.disable_hybrid_kv_cache_manager and "state" in kinds and len(kinds) > 1:
        return f"{model.name} keeps a state beside its KV cache. Drop --disable-hybrid-kv-cache-manager."
    return None


def of_length(deployment: "Deployment") -> Diagnostic | None:
    config = deployment.scheduler
    if config.blocks_to_start <= config.num_gpu_blocks:
        return None
    return diagnostics.CONTEXT_OVER_CACHE(max_model_len=config.max_model_len, room=deployment.longest_context)


def _of_limits(deployment: "Deployment") -> str | None:
    model, config = deployment.model, deployment.scheduler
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
    if config.watermark and deployment.version.default("watermark") is None:
        return (
            f"vLLM {deployment.vllm_version} has no watermark. Drop the flag or choose a newer "
            "--vllm-version."
        )
    return None


def _of_weights(deployment: "Deployment") -> str:
    gpu, memory = deployment.gpu, deployment.memory
    if gpu is None or memory is None or memory.cache > 0:
        return "The KV cache is smaller than two blocks. Give it more memory."
    smallest = deployment.smallest_tensor_parallel()
    remedy = (
        f"The smallest tensor-parallel size that fits is {smallest} (--tensor-parallel-size {smallest})."
        if smallest
        else "No tensor-parallel size fits: choose a larger GPU, smaller weights or a smaller batch."
    )
    return (
        f"The weights of {deployment.model.name} do not fit {deployment.parallel.gpus} × {gpu.name}: each "
        f"GPU needs {memory.weights / GIB:.1f} GiB for them and "
        f"{(memory.activations + memory.overhead) / GIB:.1f} GiB to run, and may use "
        f"{memory.allowed / GIB:.1f} GiB. {remedy}"
    )
