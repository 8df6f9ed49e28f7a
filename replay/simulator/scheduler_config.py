"""What the scheduler of one engine is told, how its KV cache is laid out, and the blocks a request takes."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tracefit.replay.deployment.models.layer import CacheSpec, Shard
from tracefit.replay.deployment.models.model import Model
from tracefit.replay.simulator.speculation import Speculation

# The fields that a real server reports too.
REPORTED = (
    "block_size", "num_gpu_blocks", "max_model_len", "max_num_seqs", "max_num_batched_tokens",
    "enable_chunked_prefill", "enable_prefix_caching", "async_scheduling", "long_prefill_token_threshold",
    "scheduler_reserve_full_isl", "watermark", "stream_interval",
)  # fmt: skip


@dataclass(frozen=True)
class CacheGroup:
    """One of vLLM's KV cache groups. A block of any group is one page of the pool that they share."""

    kind: Literal["full", "sliding", "chunked", "state"] = "full"
    window: int = 0  # of a sliding group, or the chunk of a chunked one
    span: int = 1  # its block size over the config's: layers with fewer bytes a token get longer blocks


@dataclass(frozen=True)
class SchedulerConfig:
    """All that the scheduler of one engine needs, under vLLM's names."""

    block_size: int
    num_gpu_blocks: int  # with the null block, which holds no tokens
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    enable_chunked_prefill: bool = True
    enable_prefix_caching: bool = True
    async_scheduling: bool = True
    long_prefill_token_threshold: int = 0
    scheduler_reserve_full_isl: bool = True
    watermark: float = 0.0
    reuses_uncached_first: bool = True
    cache_groups: tuple[CacheGroup, ...] = (CacheGroup(),)  # the full ones first
    sparse_retention: bool = True  # windows and states are cached only where a prompt ends or forks
    pipeline_parallel_size: int = 1
    pp_microbatch_min_tokens: int = 0  # above 0, a light prefill load is spread over the stages
    num_speculative_tokens: int = 0
    num_lookahead_tokens: int = 0  # slots that the drafter writes, beyond those of the step
    draft_slots: int = 0  # of the token budget, for each request
    acceptance_rate: float = 0.0  # accepted tokens over drafted ones
    stream_interval: int = 1
    priority_scheduling: bool = False
    num_cpu_blocks: int = 0  # of the offloading buffer
    reserves_every_batch: bool = True  # the tokens in flight are those of all concurrent steps, not of one
    scratch_tokens: int = 0  # as in CacheSpec, for all layers

    @property
    def max_concurrent_batches(self) -> int:
        return self.pipeline_parallel_size + self.async_scheduling

    @property
    def _tokens_in_flight(self) -> int:
        return self.max_num_batched_tokens * (self.max_concurrent_batches if self.reserves_every_batch else 1)

    def most_blocks(self, group: CacheGroup, tokens: int, in_flight: int | None = None) -> int:
        """vLLM's bound for a request of this length. A window keeps the tokens in flight too."""
        size = self.block_size * group.span
        if in_flight is None:
            in_flight = self._tokens_in_flight
        match group.kind:
            case "sliding":
                return -(-min(group.window - 1 + in_flight, tokens) // size) + 1
            case "chunked":
                return -(-min(group.window + in_flight, tokens) // size)
            case "state":
                return 1 + self.num_speculative_tokens + self.enable_prefix_caching
        return -(-tokens // size)

    def blocks_reserved(self, length: int) -> int:
        """The blocks that vLLM's start-up check sets aside for one request of this length."""
        scratch = self.most_blocks(
            self.cache_groups[0], self.scratch_tokens * min(self._tokens_in_flight, length)
        )
        return sum(self.most_blocks(group, length) for group in self.cache_groups) + (
            scratch if self.scratch_tokens else 0
        )

    @property
    def blocks_to_start(self) -> int:
        return self.blocks_reserved(self.max_model_len)

    def blocks_held(self, length: int, *, decoding: bool = True) -> int:
        """The most that a request of this prompt plus output holds. The last output token takes no slot."""
        a_step = 1 + self.num_speculative_tokens if decoding else self.max_num_batched_tokens
        in_flight = self.max_concurrent_batches * a_step + self.num_lookahead_tokens
        tokens = length - 1
        if drafts := self.num_speculative_tokens:
            ahead = drafts * (1 + self.async_scheduling) + self.num_lookahead_tokens
            tokens = min(tokens + ahead, max(tokens, self.max_model_len))
        return sum(
            1 + drafts
            if group.kind == "state"
            else min(self.most_blocks(group, tokens, in_flight), -(-tokens // (self.block_size * group.span)))
            for group in self.cache_groups
        )

    def longest_of(self, requests: int, *, decoding: bool = True) -> int:
        """The most prompt plus output of which the cache holds this many; 0 if of none."""
        share = max(0, self.num_gpu_blocks - 1) // requests
        if self.cache_groups == (CacheGroup(),) and not self.num_speculative_tokens:
            return share * self.block_size + 1
        spans = [group.span for group in self.cache_groups if group.kind == "full"]
        lengths = range(1, share * self.block_size * min(spans) + 2 if spans else self.max_model_len + 1)
        return bisect_right(lengths, share, key=lambda length: self.blocks_held(length, decoding=decoding))

    @cached_property
    def longest_request(self) -> int:
        """The most prompt plus output that the cache is sure to hold."""
        return self.longest_of(1, decoding=False)


_PADS_UP_TO = 1.5  # kinds whose numbers of layers are closer than this get one group each
_LATENT_BLOCKS = 128  # beside a state, the kernels of latent attention take multiples of this


@dataclass(frozen=True)
class CacheLayout:
    groups: tuple[CacheGroup, ...]
    block_size: int
    block_bytes: float  # on the fullest GPU, with the padding


def cached_layers(model: Model, shard: Shard, speculation: Speculation | None) -> Counter[CacheSpec]:
    """The layers that keep a cache, in the model and in what drafts for it."""
    caches = model.caches(shard)
    if speculation and speculation.draft_model:
        caches += speculation.draft_model.caches(shard)
    elif speculation and speculation.head:
        attention = [spec for spec in caches if spec.token_bytes]
        caches[min(attention or caches, key=lambda spec: spec.kind != "full")] += 1
    return caches


def cache_layout(
    caches: Counter[CacheSpec], block_size: int, *, stages: int, hybrid: bool, latent: bool
) -> CacheLayout:
    """Put layers in groups over one pool of equal pages, as vLLM's hybrid KV cache manager does.

    Without `hybrid`, layers with a window keep every token, unless all layers have the same one.
    """
    promote = not hybrid and len({(spec.kind, spec.window) for spec in caches}) > 1
    kinds = defaultdict[CacheGroup, list[CacheSpec]](list)
    for spec in sorted(caches, key=lambda spec: spec.kind != "full"):
        whole = spec.kind == "full" or (promote and spec.kind != "state")
        kinds[CacheGroup() if whole else CacheGroup(spec.kind, spec.window)] += [spec] * caches[spec]
    token_bytes = {kind: sum(s.token_bytes for s in specs) / len(specs) for kind, specs in kinds.items()}
    widest, state = max(token_bytes.values()), max(spec.state_bytes for spec in caches)
    if state and widest:  # the block grows until a page of attention holds one state
        unit = max(block_size, _LATENT_BLOCKS) if latent else block_size
        block_size = unit * math.ceil(state / (unit * widest))

    fewest, most = (pick(map(len, kinds.values())) for pick in (min, max))
    layers = most if most < fewest * _PADS_UP_TO else fewest
    groups = tuple(
        CacheGroup(kind.kind, kind.window, int(widest / (token_bytes[kind] or widest or 1)) or 1)
        for kind, specs in kinds.items()
        for _ in range(math.ceil(len(specs) / layers))
    )
    return CacheLayout(groups, block_size, math.ceil(layers / stages) * max(block_size * widest, state))
