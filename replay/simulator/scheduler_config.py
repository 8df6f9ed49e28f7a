"""What the scheduler of one engine is told."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class CacheGroup:
    """One of vLLM's KV cache groups. A block of any group is one page of the pool that they share."""

    kind: Literal["full", "sliding", "chunked", "state"] = "full"
    window: int = 0  # of a sliding group, or the chunk of a chunked one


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
    cache_groups: tuple[CacheGroup, ...] = (CacheGroup(),)
    num_speculative_tokens: int = 0
    acceptance_rate: float = 0.0  # accepted tokens over drafted ones
    stream_interval: int = 1

    @property
    def longest_request(self) -> int:
        """The most prompt plus output that the cache can hold. The last output token takes no slot."""
        return (self.num_gpu_blocks - 1) * self.block_size + 1
