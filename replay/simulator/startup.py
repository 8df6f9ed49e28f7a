"""The checks that `vllm serve` makes as it starts, each with the remedy for a line that fails it."""

from tracefit.replay.core.diagnostic import Diagnostic
from tracefit.replay.deployment.flags import release
from tracefit.replay.deployment.gpus import is_amd
from tracefit.replay.deployment.models.layer import Dense, Experts
from tracefit.replay.runs import diagnostics
from tracefit.replay.simulator.memory import GIB, expert_slice
from tracefit.replay.simulator.replica import Replica

_FP8_BLOCK = 128
_KERNEL_BLOCK = 16  # CUDA's attention kernels take blocks of a multiple of this many tokens
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_UNSTABLE_IN_FLOAT16 = ("gemma2", "gemma3", "gemma3_text")


def refusal(replica: Replica) -> str | None:
    """The first reason why vLLM would not start, with its remedy; None if it would."""
    flags = replica.flags
    only_the_cache_is_fixed = flags.num_gpu_blocks_override and not flags.max_model_len
    return (
        of_topology(replica)
        or _of_formats(replica)
        or _of_adapters(replica)
        or (None if replica.weights_fit else _of_weights(replica))
        or _of_limits(replica)
        or (None if only_the_cache_is_fixed else of_length(replica))
        or _of_states(replica)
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
    if not replica.has_hybrid_manager and "state" in kinds and len(kinds) > 1:
        culprit = "--disable-hybrid-kv-cache-manager" if not replica.offload_gib else "the offload"
        return (
            f"{model.name} keeps a state beside its KV cache, which needs the hybrid manager. Drop {culprit}."
        )
    return _of_fp8_blocks(replica) or _of_drafter(replica)


def _of_fp8_blocks(replica: Replica) -> str | None:
    """A checkpoint with a scale for each block of weights can be split only between blocks."""
    parallel = replica.parallel
    for group in replica.served.groups:
        for matrix, each in group.weights:
            layer, remedy = group.layer, "Lower --tensor-parallel-size."
            if isinstance(layer, Experts) and matrix.routed and not replica.version.splits_fp8_blocks:
                width, remedy = (
                    expert_slice(layer, parallel),
                    "Add --enable-expert-parallel, or use fewer GPUs.",
                )
            elif isinstance(layer, Dense) and parallel.tensor > 1:
                width = layer.width / parallel.tensor
            else:
                continue
            if each.by_block and width % _FP8_BLOCK:
                return (
                    f"vLLM {replica.vllm_version} cannot split the FP8 blocks of {replica.model.name}: each "
                    f"GPU would get a width of {width:g}, which is no multiple of {_FP8_BLOCK}. {remedy}"
                )
    return None


def _of_drafter(replica: Replica) -> str | None:
    draft = replica.speculation.draft_model if replica.speculation else None
    if draft and draft.vocab != replica.model.vocab:
        return (
            f"The draft model has a vocabulary of {draft.vocab:,} tokens, and {replica.model.name} one of "
            f"{replica.model.vocab:,}. Choose a draft model with the same vocabulary."
        )
    tensor = replica.parallel.tensor
    if (replica.flags.speculative_config or {}).get("draft_tensor_parallel_size") not in (None, 1, tensor):
        return f"draft_tensor_parallel_size must be 1 or the model's own, {tensor}. Change it or drop it."
    return None


def _of_formats(replica: Replica) -> str | None:
    flags, source = replica.flags, replica.model.source
    half = flags.dtype in ("float16", "half")
    if half and (source.get("model_type") in _UNSTABLE_IN_FLOAT16 or replica.weights.name == "mxfp4"):
        return f"vLLM does not run {replica.model.name} in float16. Drop --dtype."
    stored = source.get("dtype") or source.get("torch_dtype")
    dtype = "float16" if half else stored if flags.dtype in (None, "auto") else flags.dtype
    if {flags.kv_cache_dtype, dtype} == {"float16", "bfloat16"}:
        return f"A {flags.kv_cache_dtype} KV cache does not go with a {dtype} model. Drop --kv-cache-dtype."
    if flags.kv_cache_dtype == "fp8_e5m2" and str(replica.weights.name).startswith(("fp8", "modelopt")):
        return "vLLM refuses an fp8_e5m2 KV cache with an FP8 checkpoint. Set --kv-cache-dtype fp8."
    on_cuda = replica.gpu and not is_amd(replica.gpu.name) and not replica.fixed_step_time
    if on_cuda and (flags.block_size or 0) % _KERNEL_BLOCK:
        return (
            f"No attention kernel takes blocks of {flags.block_size} tokens. Set --block-size to a multiple "
            f"of {_KERNEL_BLOCK}."
        )
    return None


def _of_adapters(replica: Replica) -> str | None:
    if not replica.flags.enable_lora:
        return None
    if replica.setting("max_lora_rank") not in _LORA_RANKS:
        return f"Set --max-lora-rank to one of {', '.join(map(str, _LORA_RANKS))}."
    if (replica.flags.max_cpu_loras or replica.setting("max_loras")) < replica.setting("max_loras"):
        return "max_cpu_loras must be at least max_loras. Raise it, or drop it."
    return None


def _of_states(replica: Replica) -> str | None:
    config = replica.scheduler
    graphed = replica.graph_mode.startswith("FULL") and release(replica.vllm_version) >= (0, 17)
    has_state = any(group.kind == "state" for group in config.cache_groups)
    if has_state and graphed and not replica.fixed_step_time and config.max_num_seqs > config.num_gpu_blocks:
        return (
            f"{replica.model.name} keeps a state in one cache block for each request, and max_num_seqs "
            f"({config.max_num_seqs:,}) is above the {config.num_gpu_blocks:,} blocks. Set --max-num-seqs "
            f"to at most {config.num_gpu_blocks:,}."
        )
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
    if config.max_num_batched_tokens < replica.least_budget:
        return (
            f"{model.name} needs one step to hold its largest image or video, of {replica.least_budget:,} "
            "tokens. Raise --max-num-batched-tokens to that, or add --language-model-only."
        )
    if config.long_prefill_token_threshold > config.max_model_len:
        return "long_prefill_token_threshold cannot be above max_model_len. Lower it, or drop it."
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
