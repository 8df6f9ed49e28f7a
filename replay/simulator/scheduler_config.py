"""What the scheduler of one engine is told, and the blocks that a request takes under it."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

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

    @property
    def max_concurrent_batches(self) -> int:
        return self.pipeline_parallel_size + self.async_scheduling

    def most_blocks(self, group: CacheGroup, tokens: int, in_flight: int | None = None) -> int:
        """vLLM's bound for a request of this length. A window keeps the tokens in flight too."""
        size = self.block_size * group.span
        if in_flight is None:
            in_flight = self.max_concurrent_batches * self.max_num_batched_tokens
        match group.kind:
            case "sliding":
                return -(-min(group.window - 1 + in_flight, tokens) // size) + 1
            case "chunked":
                return -(-min(group.window + in_flight, tokens) // size)
            case "state":
                return 1 + self.num_speculative_tokens + self.enable_prefix_caching
        return -(-tokens // size)

    @property
    def blocks_to_start(self) -> int:
        """What vLLM sets aside for one request of max_model_len."""
        return sum(self.most_blocks(group, self.max_model_len) for group in self.cache_groups)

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
