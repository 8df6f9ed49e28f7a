"""The ENGINE flags: the vLLM flags that the simulator models, and each vLLM version's defaults for them."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, field_validator

from tracefit.replay.errors import InputError
from tracefit.replay.simulator.gpus import Gpu
from tracefit.replay.workload.options import Options, explain

NEWEST_VLLM = "0.35.0"
Routing = Literal["round-robin", "least-loaded", "prefix-aware"]

# These change neither timing nor memory.
_HARMLESS = frozenset(
    """aggregate_engine_logging allowed_origins chat_template code_revision config_format
    disable_log_requests disable_log_stats disable_uvicorn_access_log download_dir enable_auto_tool_choice
    enable_force_include_usage enable_log_requests enable_per_request_metrics enable_prompt_tokens_details
    enable_request_id_headers generation_config host load_format max_log_len port reasoning_parser seed
    served_model_name skip_tokenizer_init swap_space tokenizer tokenizer_mode tokenizer_revision
    tool_call_parser trust_remote_code uvicorn_log_level""".split()  # noqa: SIM905
)
# Flags that are not modelled, with the one value at which they change nothing.
_NEUTRAL = {
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
    "enable_expert_parallel": False,
    "enforce_eager": False,
    "scheduling_policy": "fcfs",
    "stream_interval": 1,
    "cpu_offload_gb": 0,
}
_SIZE_SUFFIXES = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20, "g": 10**9, "G": 2**30}


class EngineFlags(Options):
    """What was asked for. A flag that is left out takes the default of `vllm_version` on that GPU."""

    max_num_seqs: int | None = Field(default=None, gt=0, le=65_536)
    """The most requests that run at once."""
    max_num_batched_tokens: int | None = Field(default=None, gt=0, le=2**30)
    """The token budget of a step."""
    max_model_len: Annotated[int, Field(gt=0, le=2**26)] | Literal["auto"] | None = None
    """The longest prompt plus output, or auto for the longest that fits. Default: the model's own limit."""
    gpu_memory_utilization: float | None = Field(default=None, gt=0, le=1)
    """The share of each GPU's memory that vLLM may use."""
    tensor_parallel_size: int | None = Field(default=None, gt=0, le=64)
    """GPUs in one replica."""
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
    revision: str | None = None
    """The revision of a Hugging Face model."""
    vllm_version: str | None = Field(default=None, pattern=r"^v?\d+\.\d+")
    """Take the defaults and the scheduler of this vLLM version. Default: 0.35.0."""
    step_ms: float | None = Field(default=None, ge=0, le=60_000)
    """Replace the GPU model: a step lasts exactly this long, plus token-ms for each of its tokens."""
    token_ms: float | None = Field(default=None, ge=0, le=1000)
    """See step-ms."""
    replicas: int | None = Field(default=None, gt=0, le=4096)
    """Identical servers behind one router."""
    routing: Routing | None = None
    """How the router picks a replica. Default: least-loaded."""

    @field_validator("max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes", mode="before")
    @classmethod
    def _sizes_as_vllm_reads_them(cls, value: Any) -> Any:
        if isinstance(value, str) and (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmMgG])", value)):
            return int(float(match[1]) * _SIZE_SUFFIXES[match[2]])
        return "auto" if value in (-1, "-1") else value

    @field_validator("routing", mode="before")
    @classmethod
    def _either_separator(cls, value: Any) -> Any:
        return value.replace("_", "-") if isinstance(value, str) else value

    @classmethod
    def read(cls, flags: Mapping[str, Any]) -> "EngineFlags":
        """Check flags named as in an experiment file. Those that the simulator cannot honour are refused."""
        given = {name.replace("-", "_"): value for name, value in flags.items() if value is not None}
        if "step_ms" in given or "token_ms" in given:
            given.pop("enforce_eager", None)  # its only effect is on the step time, which is given
        for name in sorted(given.keys() - cls.model_fields.keys()):
            value = given.pop(name)
            if name in _HARMLESS or (name in _NEUTRAL and str(value) == str(_NEUTRAL[name])):
                continue
            near = difflib.get_close_matches(name, cls.model_fields, n=1, cutoff=0.85)
            cure = f"Did you mean {near[0]}?" if near else "Drop it, or measure it on a real server."
            if name == "data_parallel_size":
                cure = "Use replicas for independent copies of the model."
            raise InputError(f"The simulator does not model the flag {name}. {cure}")
        try:
            return cls(**given)
        except ValidationError as error:
            raise InputError(explain(error)) from None

    @property
    def given(self) -> dict[str, Any]:
        """The flags that were set."""
        return self.model_dump(exclude_none=True)


def to_words(flags: Mapping[str, Any]) -> list[str]:
    """Flags as they are typed on a command line."""
    words = []
    for name, value in flags.items():
        dashed = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{dashed}" if value else f"--no-{dashed}")
        else:
            words += [f"--{dashed}", str(value)]
    return words


def from_words(words: Sequence[str]) -> dict[str, Any]:
    """The reverse of `to_words`, with the values left as text."""
    flags: dict[str, Any] = {}
    name = None
    for word in words:
        if word.startswith("--") or word == "-tp":
            name, equals, value = ("tensor-parallel-size" if word == "-tp" else word[2:]).partition("=")
            negated = name.startswith("no-")
            name = name.removeprefix("no-").replace("-", "_")
            flags[name] = value if equals else not negated
        elif name is None:
            raise InputError(f"{word!r} follows no flag. Write flags as in --max-num-seqs 256.")
        elif flags[name] is True:
            flags[name] = word
    return flags


@dataclass(frozen=True)
class Version:
    """How one vLLM version behaves when no flag says otherwise.

    The changes are placed between the versions that were read or run: 0.13, 0.19, 0.20, 0.32 and 0.35.
    """

    block_size: int
    gpu_memory_utilization: float
    async_scheduling: bool
    scheduler_reserve_full_isl: bool
    has_watermark: bool
    reuses_uncached_first: bool  # released blocks with nothing cached join the front of the free list
    keeps_margin: bool  # measures memory after warm-up, and leaves a margin in place of a utilization
    largest_budget: int

    @classmethod
    def named(cls, name: str) -> "Version":
        """The behaviour of a version such as 0.10.2."""
        number = tuple(map(int, re.findall(r"\d+", name)[:2]))
        if number < (0, 8):
            raise InputError(f"vLLM {name} has the V0 scheduler, which is not modelled. Use 0.8 or later.")
        return cls(
            block_size=64 if number >= (0, 35) else 16,
            gpu_memory_utilization=1.0 if number >= (0, 35) else 0.92 if number >= (0, 20) else 0.9,
            async_scheduling=number >= (0, 14),
            scheduler_reserve_full_isl=number >= (0, 19),
            has_watermark=number > (0, 20),
            reuses_uncached_first=number > (0, 20),
            keeps_margin=number >= (0, 35),
            largest_budget=16_384 if number > (0, 20) else 8192,
        )

    def batch_limits(self, gpu: Gpu | None) -> tuple[int, int]:
        """The default max_num_batched_tokens and max_num_seqs."""
        if gpu is None or gpu.memory_gib < 70 or re.search("A100|GB10", gpu.name, re.IGNORECASE):
            return 2048, 256
        return (self.largest_budget if gpu.memory_gib >= 160 else 8192), 1024
