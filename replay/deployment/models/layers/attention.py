"""Softmax attention with grouped queries: over all tokens, a sliding window or a chunk."""

from dataclasses import dataclass
from typing import Literal

from tracefit.replay.deployment.models.layers.layer import CacheSpec, Layer, Matrix, Reach, Shard, Work


@dataclass(frozen=True)
class Attention(Layer):
    heads: int
    kv_heads: int
    head_dim: int
    span: Literal["full", "sliding", "chunked"] = "full"
    window: int = 0
    value_dim: int = 0  # where it is not head_dim
    gated: bool = False  # the query's matrix also gives a gate for the output
    values_are_keys: bool = False  # one matrix gives both; the cache still holds two
    norms: Literal["none", "head", "layer"] = "none"  # of queries and keys: each head's, or all together
    module: str = "self_attn"

    @property
    def depth(self) -> float:
        return 1 if self.norms == "none" else 1.5

    @property
    def all_reduces(self) -> int:
        return 1 + (self.norms == "layer")

    @property
    def kind(self) -> str:
        return f"{self.span} attention"

    @property
    def reach(self) -> int:
        return self.window

    @property
    def _values(self) -> int:
        return self.value_dim or self.head_dim

    def matrices(self, hidden: int) -> list[Matrix]:
        values = 0 if self.values_are_keys else self._values
        return [
            Matrix(f"{self.module}.q_proj", hidden * self.heads * self.head_dim * (1 + self.gated)),
            Matrix(f"{self.module}.k_proj", hidden * self.kv_heads * self.head_dim, self.kv_heads),
            Matrix(f"{self.module}.v_proj", hidden * self.kv_heads * values, self.kv_heads),
            Matrix(f"{self.module}.o_proj", hidden * self.heads * self._values),
        ]

    def caches(self, shard: Shard) -> list[CacheSpec]:
        numbers = max(1, self.kv_heads // shard.gpus) * (self.head_dim + self._values)
        return [CacheSpec(self.span, numbers * shard.kv_bytes, self.window)]

    def work(self, shard: Shard) -> Work:
        flops = 2 * self.heads / shard.gpus * (self.head_dim + self._values)
        reach = Reach(self.caches(shard)[0].token_bytes, flops, flops)
        return Work(window=reach) if self.window else Work(context=reach)

    def splits_over(self, gpus: int) -> bool:
        few, many = sorted((self.kv_heads, gpus))
        return self.heads % gpus == 0 and many % few == 0
