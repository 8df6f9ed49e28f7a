"""What describes a simulated fleet: vLLM's flags, our own options, and how each vLLM version behaves."""

import difflib
import json
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, field_validator

from tracefit.replay.core.errors import InputError
from tracefit.replay.core.options import Options, explain
from tracefit.replay.deployment.flags import Flags, flag, normal_flags, number_in, release, table
from tracefit.replay.deployment.gpus import Gpu

Routing = Literal["round-robin", "least-loaded", "prefix-aware", "sticky", "random"]


def _size_as_vllm_reads_it(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"[\d.]+[a-zA-Z]", value) and (size := number_in(value)):
        return int(size)
    return "auto" if value in (-1, "-1") else value


class FleetOptions(Options):
    """The fleet"""

    replicas: int | None = Field(default=None, gt=0, le=4096)
    """Identical servers behind one router."""
    routing: Routing | None = None
    """How the router picks a replica. Default: least-loaded. A plain Kubernetes Service picks at random."""
    prefill_replicas: int | None = Field(default=None, gt=0, le=4096)
    """Disaggregate: this many further servers prefill, and hand the cache to the replicas, which decode."""
    prefill_pool: str | None = None
    """The GPU of those servers, and the flags in which they differ, as in "H200 -tp 1". Default: the same."""
    kv_transfer_gb_s: float | None = Field(default=None, gt=0)
    """The network of each GPU between those two pools. Default: 50, which is 400 Gbit/s."""
    router_delay_s: float | None = Field(default=None, ge=0.01, le=3600)
    """The router polls the replicas this often, and knows only what the last poll said. Default: no delay."""
    long_replicas: int | None = Field(default=None, gt=0, le=4096)
    """This many of the replicas are a pool of their own, for long prompts."""
    long_prompt_tokens: int | None = Field(default=None, gt=0, le=2**26)
    """From this length on, a prompt goes to that pool."""
    long_pool: str | None = None
    """That pool's GPU, and the flags in which it differs, as in "H200 -tp 8". Default: the same."""

    _sizes = field_validator("long_prompt_tokens", mode="before")(_size_as_vllm_reads_it)

    @field_validator("routing", mode="before")
    @classmethod
    def _either_separator(cls, value: Any) -> Any:
        return value.replace("_", "-") if isinstance(value, str) else value


class Assumptions(Options):
    """What the simulator assumes"""

    kv_offloading_gb_s: float | None = Field(default=None, ge=0.1)
    """How fast each GPU loads offloaded blocks. Default: 80% of the peak of its link to the host."""
    acceptance_rate: float | None = Field(default=None, ge=0, le=1)
    """The share of drafted tokens that is accepted, as a measured run reports it."""
    vllm_version: str | None = Field(default=None, pattern=r"^v?\d+\.\d+")
    """Take the defaults and the scheduler of this vLLM version. Default: 0.35.0."""
    step_ms: float | None = Field(default=None, ge=0, le=60_000)
    """Replace the GPU model: a step lasts exactly this long, plus token-ms for each of its tokens."""
    token_ms: float | None = Field(default=None, ge=0, le=1000)
    """See step-ms."""


class VllmFlags(Options):
    """The flags that are simulated. One that is left out takes the default of that version on that GPU."""

    max_num_seqs: int | None = Field(default=None, gt=0, le=65_536)
    """The most requests that run at once."""
    max_num_batched_tokens: int | None = Field(default=None, gt=0, le=2**30)
    """The token budget of a step."""
    max_model_len: Annotated[int, Field(gt=0, le=2**26)] | Literal["auto"] | None = None
    """The longest prompt plus output, or auto for the longest that fits. Default: the model's own limit."""
    gpu_memory_utilization: float | None = Field(default=None, gt=0, le=1)
    """The share of each GPU's memory that vLLM may use."""
    tensor_parallel_size: int | None = Field(default=None, gt=0, le=64)
    """GPUs that share each layer."""
    pipeline_parallel_size: int | None = Field(default=None, gt=0, le=64)
    """Stages, each with some of the layers."""
    data_parallel_size: int | None = Field(default=None, gt=0, le=256)
    """Engines in one replica. Each has its own attention and cache, and they share the experts."""
    enable_expert_parallel: bool | None = None
    """Give each GPU whole experts instead of a slice of every one."""
    speculative_config: dict[str, Any] | None = None
    """Speculative decoding, as in {"method": "mtp", "num_speculative_tokens": 2}."""
    enforce_eager: bool | None = None
    """Run without CUDA graphs."""
    stream_interval: int | None = Field(default=None, gt=0, le=4096)
    """Send this many tokens at a time, after the first."""
    hf_overrides: dict[str, Any] | None = None
    """Keys that replace those of the model's config.json."""
    rope_scaling: dict[str, Any] | None = None
    """What older versions of vLLM take instead of rope_scaling in hf-overrides."""
    quantization: str | None = None
    """The weights' format, such as fp8 or awq. Default: the checkpoint's."""
    dtype: Literal["auto", "bfloat16", "float16", "half"] | None = None
    """The 16-bit format of activations; all take the same time and memory."""
    kv_cache_dtype: Literal["auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2"] | None = None
    """The KV cache's format. fp8 halves its size."""
    block_size: int | None = Field(default=None, gt=0, le=4096)
    """Tokens in a KV block."""
    num_gpu_blocks_override: int | None = Field(default=None, ge=2, le=2**24)
    """Fix the number of KV blocks, for instance to what a real server reports."""
    kv_cache_memory_bytes: int | None = Field(default=None, gt=0)
    """Fix the KV cache's size on each GPU."""
    mamba_ssm_cache_dtype: Literal["auto", "float32", "float16", "bfloat16"] | None = None
    """The format of recurrent state."""
    disable_hybrid_kv_cache_manager: bool | None = None
    """Keep every token in the layers with a window too."""
    enable_prefix_caching: bool | None = None
    """Reuse the blocks of prompts that begin alike."""
    enable_chunked_prefill: bool | None = None
    """Split a long prompt over several steps."""
    async_scheduling: bool | None = None
    """Plan each step while the one before it runs."""
    long_prefill_token_threshold: int | None = Field(default=None, ge=0, le=2**30)
    """The most tokens that one request takes in a step; 0 for no limit."""
    scheduler_reserve_full_isl: bool | None = None
    """Admit a request only when its whole prompt fits."""
    watermark: float | None = Field(default=None, ge=0, lt=1)
    """The share of blocks that admission leaves free."""
    scheduling_policy: Literal["fcfs", "priority"] | None = None
    """Serve in order of arrival, or by the priority that the SLO's classes give."""
    kv_offloading_size: float | None = Field(default=None, gt=0, le=65_536)
    """GiB of CPU memory, for each engine, that keep the blocks of prompts after the GPU has dropped them."""
    kv_offloading_backend: Literal["native", "lmcache"] | None = None
    """LMCache is simulated as vLLM's own offloading is."""
    enable_lora: bool | None = None
    """Serve LoRA adapters. Every request is taken to use one."""
    max_loras: int | None = Field(default=None, gt=0, le=4096)
    """The adapters that each GPU holds."""
    max_lora_rank: int | None = Field(default=None, gt=0, le=4096)
    """The rank for which each of them has room."""
    max_cpu_loras: int | None = Field(default=None, gt=0)
    """The adapters that the host holds."""
    fully_sharded_loras: bool | None = None
    """Split both matrices of an adapter over the GPUs, instead of one."""
    revision: str | None = None
    """The revision of a Hugging Face model."""

    _sizes = field_validator(
        "max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes", mode="before"
    )(_size_as_vllm_reads_it)

    @field_validator("speculative_config", "hf_overrides", "rope_scaling", mode="before")
    @classmethod
    def _json(cls, value: Any) -> Any:
        return json.loads(value) if isinstance(value, str) else value

    @field_validator("kv_cache_dtype", mode="before")
    @classmethod
    def _with_underscores(cls, value: Any) -> Any:
        return value.replace("-", "_") if isinstance(value, str) else value


MODELLED = (*FleetOptions.model_fields, *Assumptions.model_fields, *VllmFlags.model_fields)


def split_flags(flags: Flags) -> tuple[FleetOptions, Assumptions, VllmFlags]:
    """Keep the flags that are modelled. Any other that changes what the server does is refused."""
    given = normal_flags(flags)
    for name in sorted(given.keys() - MODELLED):
        row, value = flag(name), given[name]
        unchanged = row.effect != "unknown" and row.canonical(value) == row.canonical(row.default)
        if row.effect in ("harmless", "kernel_tuning") or unchanged or is_lmcache(value):
            continue
        near = difflib.get_close_matches(name, [*MODELLED, *table()], n=1, cutoff=0.85)
        remedy = "Drop it, or measure it on a real server."
        if name == "kv_transfer_config":
            remedy = (
                "Of its connectors only LMCache's are simulated. Describe disaggregation with "
                "prefill_replicas and kv_transfer_gb_s, and CPU offload with kv_offloading_size."
            )
        elif row.effect == "unknown" and near:
            remedy = f"Did you mean {near[0]}?"
        spelled = ", ".join(filter(None, (f"--{name.replace('_', '-')}", row.also)))
        raise InputError(f"The simulator does not model the flag {name} ({spelled}). {remedy}")
    try:
        return (
            FleetOptions(**part_for(FleetOptions, given)),
            Assumptions(**part_for(Assumptions, given)),
            VllmFlags(**part_for(VllmFlags, given)),
        )
    except ValidationError as error:
        raise InputError(explain(error)) from None


def is_lmcache(config: object) -> bool:
    """Whether this --kv-transfer-config keeps a server's own prefixes in LMCache."""
    if not isinstance(config, dict):
        return False
    return str(config.get("kv_connector")).startswith("LMCache") and config.get("kv_role") == "kv_both"


def part_for(group: type[Options], flags: Flags) -> dict[str, Any]:
    """The flags that belong to one of the three groups."""
    return {name: value for name, value in flags.items() if name in group.model_fields}


@dataclass(frozen=True)
class Version:
    """How one vLLM version behaves, beyond the defaults of its flags."""

    name: str
    reuses_uncached_first: bool  # released blocks with nothing cached join the front of the free list
    states_size_by_group: bool  # its cache size allows for the layers that forget
    keeps_margin: bool  # measures memory after warm-up, and leaves a margin instead of a utilization
    counts_graphs: bool  # CUDA graphs and kernel workspaces come out of gpu_memory_utilization
    counts_compiling: bool  # torch.compile's own peak falls within the profiling run
    sorts_logits: bool  # without FlashInfer, top-p sampling sorts the vocabulary, which takes far more memory
    reserves_every_batch: bool  # a window has room for the tokens of all concurrent steps
    splits_fp8_blocks: bool  # a GPU's slice of an expert need not be whole blocks of 128
    sparse_retention: bool  # caches windows and states only where a prompt ends or forks
    offloads_windows: bool  # with CPU offload it keeps the hybrid KV cache manager
    caches_states: bool  # prefix caching is on by default for models with a recurrent state too
    pp_microbatch_min_tokens: int
    yarn_extends: bool  # max_model_len may be YaRN's factor times the original length

    @classmethod
    def named(cls, name: str) -> "Version":
        """The behaviour of a version such as 0.10.2."""
        number = release(name)
        if number < (0, 8):
            raise InputError(f"vLLM {name} has the V0 scheduler, which is not modelled. Use 0.8 or later.")
        newest = number >= (0, 35)
        return cls(
            name,
            reuses_uncached_first=number > (0, 20),
            states_size_by_group=number > (0, 20),
            keeps_margin=newest,
            counts_graphs=number >= (0, 20),
            counts_compiling=number >= (0, 12) and not newest,
            sorts_logits=(0, 9) <= number < (0, 17),
            reserves_every_batch=number > (0, 25),
            splits_fp8_blocks=newest,
            sparse_retention=newest,
            offloads_windows=number > (0, 20),
            caches_states=newest,
            pp_microbatch_min_tokens=4096 if newest else 0,
            yarn_extends=not newest,
        )

    def default(self, name: str, gpu: Gpu | None = None) -> Any:
        value = flag(name).default_in(self.name)
        if not isinstance(value, list):
            return value
        slow = "GB10" if release(self.name) < (0, 9) else "A100|GB10"
        small = gpu is None or gpu.memory_gib < 70 or re.search(slow, gpu.name, re.IGNORECASE)
        return value[0 if small else 2 if gpu and gpu.memory_gib >= 160 else 1]
