"""One replica: a model on its GPUs under vLLM's flags, with the memory and the scheduler that follow."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field, replace
from functools import cached_property, singledispatch
from typing import Any, Self

from tracefit.replay.deployment.flags import NEWEST_VLLM, ParallelConfig, number_in, release
from tracefit.replay.deployment.gpus import Gpu
from tracefit.replay.deployment.models.layer import Shard
from tracefit.replay.deployment.models.model import Model, VisionTower
from tracefit.replay.deployment.models.precision import WeightFormat
from tracefit.replay.deployment.serve_line import ServeLine
from tracefit.replay.simulator import memory
from tracefit.replay.simulator.calibration import Calibration, Coefficients, built_in
from tracefit.replay.simulator.flags import Assumptions, Version, VllmFlags, is_lmcache, part_for
from tracefit.replay.simulator.memory import GIB, MemoryBudget
from tracefit.replay.simulator.scheduler_config import (
    CacheLayout,
    SchedulerConfig,
    cache_layout,
    cached_layers,
)
from tracefit.replay.simulator.speculation import Speculation
from tracefit.replay.workload.workload import Served

TENSOR_PARALLEL_SIZES = (1, 2, 4, 8)  # within one machine
FLASHINFER_SAMPLER = "VLLM_USE_FLASHINFER_SAMPLER"
_LMCACHE_GIB = 5  # what LMCache takes of the host for each GPU, unless it is told


@dataclass(frozen=True)
class Replica:
    """What one `vllm serve` would be. Nothing here checks that it would start."""

    model: Model
    gpu: Gpu | None
    flags: VllmFlags = field(default_factory=VllmFlags)
    assumptions: Assumptions = field(default_factory=Assumptions)
    calibration: Calibration | None = None  # the user's; it applies only to what it covers
    line: ServeLine = field(default_factory=ServeLine)  # its flags are those that are only carried along

    @property
    def serve_line(self) -> ServeLine:
        """What starts one replica on a real server."""
        flags = {**self.flags.model_dump(exclude_none=True), **self.line.flags}
        return replace(self.line, model=self.model.serve_as, flags=flags)

    @property
    def log_names(self) -> Served:
        """The names under which a log may have this model's requests."""
        return Served.of(self.model.name, self.model.serve_as, flags=self.line.flags)

    def with_flags(self, **changes: Any) -> Self:
        """The same with other flags, unchecked. Those that override the model's config are not read again."""
        return replace(
            self,
            flags=self.flags.model_copy(update=part_for(VllmFlags, changes)),
            assumptions=self.assumptions.model_copy(update=part_for(Assumptions, changes)),
        )

    def with_cache(self, kv_tokens: int | None) -> Self:
        """The same with the cache size that a real server reported, if any."""
        if not kv_tokens:
            return self
        config = self.scheduler
        if self.version.states_size_by_group:
            blocks = math.ceil(kv_tokens * config.blocks_to_start / config.max_model_len)
        else:
            blocks = kv_tokens // config.block_size * len(config.cache_groups)
        return self.with_flags(num_gpu_blocks_override=max(2, blocks))

    @property
    def vllm_version(self) -> str:
        return (self.assumptions.vllm_version or NEWEST_VLLM).removeprefix("v")

    @cached_property
    def parallel(self) -> ParallelConfig:
        return ParallelConfig.of(dict(self.flags))

    @property
    def lockstep(self) -> int:
        """How many engines step together: data-parallel ranks do if they share experts."""
        return self.parallel.data if self.model.experts else 1

    @cached_property
    def served(self) -> Model:
        """The model as it is loaded, under --quantization."""
        return self.model.quantized(self.flags.quantization)

    @property
    def weights(self) -> WeightFormat:
        return self.served.weights

    @cached_property
    def speculation(self) -> Speculation | None:
        config = self.flags.speculative_config
        return Speculation.read(config, self.model) if config else None

    @property
    def shard(self) -> Shard:
        asked = self.flags.mamba_ssm_cache_dtype or "auto"
        return Shard(self.parallel.tensor, self.kv_value_bytes, {"auto": None, "float32": 4}.get(asked, 2))

    @property
    def kv_value_bytes(self) -> int:
        return 1 if self.kv_cache_dtype.startswith("fp8") else 2

    @property
    def kv_cache_dtype(self) -> str:
        """Under auto, a checkpoint may bring a format of its own."""
        asked = self.flags.kv_cache_dtype or "auto"
        return self.model.precision.kv_cache_dtype if asked == "auto" else asked

    @property
    def kv_bytes_per_token(self) -> int:
        """Over all GPUs of one engine, while the token is in every window."""
        caches = cached_layers(self.model, self.shard, self.speculation).items()
        return round(sum(spec.token_bytes * count for spec, count in caches) * self.parallel.tensor)

    @property
    def uses_lmcache(self) -> bool:
        by_flag = self.flags.kv_offloading_size and self.flags.kv_offloading_backend == "lmcache"
        return bool(by_flag) or is_lmcache(self.line.flags.get("kv_transfer_config"))

    @property
    def offload_gib(self) -> float:
        """The host memory that keeps one engine's prefixes; 0 if there is none."""
        return (
            self.flags.kv_offloading_size
            or lmcache_gib(self.line) * self.parallel.tensor * self.parallel.pipeline
        )

    @property
    def has_hybrid_manager(self) -> bool:
        """Whether layers with a window may forget. vLLM turns that off for a connector that lacks it."""
        connector_lacks_it = self.uses_lmcache or (self.offload_gib and not self.version.offloads_windows)
        return not (self.flags.disable_hybrid_kv_cache_manager or connector_lacks_it)

    @property
    def compilation(self) -> dict[str, Any]:
        """The flags that are carried along, with the keys of --compilation-config among them."""
        config = self.line.flags.get("compilation_config")
        return {**(config if isinstance(config, dict) else {}), **self.line.flags}

    @property
    def graph_mode(self) -> str:
        """vLLM's cudagraph_mode. In one that starts with FULL, a step that only decodes is one graph."""
        if self.flags.enforce_eager or str(self.compilation.get("optimization_level")) == "0":
            return "NONE"
        usual = "FULL_AND_PIECEWISE" if release(self.vllm_version) >= (0, 11) else "PIECEWISE"
        return str(self.compilation.get("cudagraph_mode") or usual).upper()

    @property
    def modalities(self) -> list[str]:
        """The inputs besides text for which the server keeps room."""
        limits = self.line.flags.get("limit_mm_per_prompt")
        limits = limits if isinstance(limits, dict) else {}
        if not self.model.vision or self.line.flags.get("language_model_only"):
            return []
        return [name for name in ("image", "video") if number_in(limits.get(name)) != 0]

    @property
    def vision(self) -> VisionTower | None:
        """The vision tower, if it is loaded."""
        return self.model.vision if self.modalities else None

    @property
    def least_budget(self) -> int:
        """The tokens of the largest image or video that cannot be split over steps."""
        whole = self.vision.whole_tokens if self.vision else {}
        return max((whole.get(name, 0) for name in self.modalities), default=0)

    @cached_property
    def layout(self) -> CacheLayout:
        return cache_layout(
            cached_layers(self.model, self.shard, self.speculation),
            self.setting("block_size"),
            stages=self.parallel.pipeline,
            hybrid=self.has_hybrid_manager,
            latent=any("latent" in kind for kind in self.model.kinds),
        )

    @property
    def block_size(self) -> int:
        return self.layout.block_size

    @property
    def kv_tokens(self) -> int:
        """The cache size of one engine, as this version of vLLM states it at start-up."""
        config = self.scheduler
        if self.version.states_size_by_group:  # the requests of max_model_len that fit, times that length
            return self._blocks * config.max_model_len // config.blocks_to_start
        return self._blocks // len(config.cache_groups) * config.block_size

    @property
    def kv_bytes(self) -> float:
        """What the cache takes of each GPU."""
        return self._blocks * self.layout.block_bytes

    @property
    def longest_context(self) -> int:
        """The largest max_model_len that the cache allows."""
        config = self._scheduler_under(self.model.max_len)
        return bisect_right(
            range(1, max(self.model.max_len, self._blocks * self.block_size) + 1),
            self._blocks - 1,
            key=config.blocks_reserved,
        )

    @property
    def fixed_step_time(self) -> bool:
        """Whether step_ms and token_ms replace the GPU model."""
        return self.assumptions.step_ms is not None or self.assumptions.token_ms is not None

    @property
    def features(self) -> tuple[str, ...]:
        """What the replica uses besides tensor parallelism."""
        parallel = self.parallel
        used = {
            "expert parallelism": parallel.expert and parallel.gpus > parallel.pipeline,
            "data parallelism": parallel.data > 1,
            "pipeline parallelism": parallel.pipeline > 1,
            "speculative decoding": self.speculation,
            "eager mode": self.flags.enforce_eager,
            "LoRA adapters": self.flags.enable_lora,
            "more than one machine": self.gpu and parallel.gpus > self.gpu.machine_gpus,
        }
        return tuple(name for name, on in used.items() if on)

    @property
    def calibrated(self) -> bool:
        """Whether the user's calibration was made for this model and GPU, and can price all that it uses."""
        if self.calibration and self.calibration.coefficients.cannot_price(self.features):
            return False
        return bool(self.calibration and self.gpu and self.calibration.covers(self.model, self.gpu.name))

    @property
    def fit(self) -> Calibration:
        """The coefficients in force."""
        return self.calibration if self.calibration and self.calibrated else built_in()

    @cached_property
    def memory(self) -> MemoryBudget | None:
        """The budget of each GPU; None if no GPU is named."""
        if self.gpu is None:
            return None
        budget, seqs = self.batch_limits
        total = self.gpu.memory_gib * GIB
        allowed = total * self.setting("gpu_memory_utilization")
        measured = (
            size.extra_bytes
            for size in self.fit.cache_sizes
            if (size.model, size.gpu, size.tensor_parallel)
            == (self.model.name, self.gpu.name, self.parallel.tensor)
        )
        model, parallel, tensor = self.served, self.parallel, self.parallel.tensor
        graphs = self.graph_mode != "NONE"
        overhead = memory.overhead_bytes(self.gpu, allowed, tensor * self.lockstep, self.version, graphs)
        weights = memory.weight_bytes(model, parallel) + memory.rotary_bytes(model)
        weights += memory.padding_bytes(model, parallel) + memory.drafter_bytes(
            model, parallel, self.speculation
        )
        sorts_logits = self.version.sorts_logits and self.line.env.get(FLASHINFER_SAMPLER) != "1"
        peaks = [memory.activation_bytes(model, tensor, seqs, budget, sorts_logits)]
        if self.version.counts_compiling and not self.flags.enforce_eager:
            peaks.append(memory.compile_bytes(model, tensor))
        if tower := self.vision:
            weights += 2 * tower.params / tensor  # it stays at 16 bits
            peaks.append(memory.encoder_bytes(tower, tensor))
        if self.flags.enable_lora:
            ranks = self.setting("max_loras") * self.setting("max_lora_rank")
            weights += memory.lora_bytes(model, parallel, ranks, bool(self.flags.fully_sharded_loras))
        estimate = MemoryBudget(total, allowed, weights, max(peaks), overhead)
        if (extra := next(measured, None)) is None:
            return estimate
        return replace(
            estimate, overhead=overhead - extra - fitted_excess(self.fit.coefficients, self, estimate)
        )

    @cached_property
    def scheduler(self) -> SchedulerConfig:
        """The effective config of each engine."""
        longest = self.flags.max_model_len or self.model.max_len
        if longest == "auto":
            longest = max(1, min(self.model.max_len, self.longest_context))
        return self._scheduler_under(longest)

    def _scheduler_under(self, longest: int) -> SchedulerConfig:
        flags, version, speculation = self.flags, self.version, self.speculation or Speculation(0)
        budget, seqs = self.batch_limits
        caching = self.setting("enable_prefix_caching")
        if not version.caches_states and any(group.kind == "state" for group in self.layout.groups):
            caching = bool(flags.enable_prefix_caching)
        return SchedulerConfig(
            block_size=self.block_size,
            num_gpu_blocks=self._blocks,
            max_model_len=longest,
            max_num_seqs=seqs,
            max_num_batched_tokens=budget,
            enable_chunked_prefill=self.setting("enable_chunked_prefill"),
            enable_prefix_caching=caching,
            async_scheduling=self.setting("async_scheduling"),
            long_prefill_token_threshold=self.setting("long_prefill_token_threshold"),
            scheduler_reserve_full_isl=self.setting("scheduler_reserve_full_isl"),
            watermark=flags.watermark or 0.0,
            reuses_uncached_first=version.reuses_uncached_first,
            cache_groups=self.layout.groups,
            sparse_retention=version.sparse_retention,
            pipeline_parallel_size=self.parallel.pipeline,
            pp_microbatch_min_tokens=version.pp_microbatch_min_tokens,
            num_speculative_tokens=speculation.tokens,
            num_lookahead_tokens=speculation.tokens if speculation.head or speculation.draft_model else 0,
            draft_slots=int(speculation.draft_model is not None),
            acceptance_rate=self.assumptions.acceptance_rate or 0.0,
            stream_interval=flags.stream_interval or 1,
            priority_scheduling=flags.scheduling_policy == "priority",
            num_cpu_blocks=self._cpu_blocks,
            reserves_every_batch=version.reserves_every_batch,
            scratch_tokens=sum(spec.scratch_tokens for spec in self.model.caches(self.shard)),
        )

    @property
    def weights_fit(self) -> bool:
        """Whether the weights leave room for any cache at all."""
        return self._blocks >= 2 and (self.memory is None or self.memory.cache > 0)

    def smallest_tensor_parallel(self) -> int | None:
        """The fewest GPUs that hold the weights and some cache."""
        sizes = (size for size in (*TENSOR_PARALLEL_SIZES, 16, 32, 64) if self.model.splits_over(size))
        return next((size for size in sizes if self.with_flags(tensor_parallel_size=size).weights_fit), None)

    @cached_property
    def version(self) -> Version:
        return Version.named(self.vllm_version)

    def setting(self, name: str) -> Any:
        """A flag's value, or else its default in this version and on this GPU."""
        given = getattr(self.flags, name)
        return self.version.default(name, self.gpu) if given is None else given

    @property
    def batch_limits(self) -> tuple[int, int]:
        budget, seqs = (self.version.default(n, self.gpu) for n in ("max_num_batched_tokens", "max_num_seqs"))
        asked = self.flags.max_model_len
        longest = asked if isinstance(asked, int) else self.model.max_len
        budget = max(budget, self.least_budget, longest if self.flags.enable_chunked_prefill is False else 0)
        budget = self.flags.max_num_batched_tokens or min(budget, (self.flags.max_num_seqs or seqs) * longest)
        return budget, self.flags.max_num_seqs or min(seqs, budget)

    @cached_property
    def _blocks(self) -> int:
        if self.flags.num_gpu_blocks_override:
            return self.flags.num_gpu_blocks_override
        cache = self.flags.kv_cache_memory_bytes or (self.memory.cache if self.memory else 0)
        return max(0, int(cache // self.layout.block_bytes))

    @property
    def _cpu_blocks(self) -> int:
        """The offload buffer has each GPU's part of a block. Latent attention's are alike, and kept once."""
        alike = self.parallel.pipeline == 1 and any("latent" in kind for kind in self.model.kinds)
        parts = 1 if alike else self.parallel.tensor * self.parallel.pipeline
        return int(self.offload_gib * GIB // (self.layout.block_bytes * parts))


def lmcache_gib(line: ServeLine) -> float:
    """The host memory that the line's LMCache connector takes for each GPU; 0 if it has none."""
    if not is_lmcache(config := line.flags.get("kv_transfer_config", {})):
        return 0
    extra = config.get("kv_connector_extra_config") or {}
    asked = number_in(extra.get("lmcache.max_local_cpu_size", line.env.get("LMCACHE_MAX_LOCAL_CPU_SIZE")))
    return _LMCACHE_GIB if asked is None else asked


@singledispatch
def fitted_excess(fitted: Coefficients, replica: Replica, estimate: MemoryBudget) -> float:
    """How much more cache than `estimate` the formula gave against which a calibration measured its own."""
    return 0.0
