"""Sparse attention: a small indexer scores the whole context, and attention reads only the best tokens."""

from dataclasses import dataclass, replace

from tracefit.replay.deployment.models.layers.attention import Attention
from tracefit.replay.deployment.models.layers.latent import LatentAttention
from tracefit.replay.deployment.models.layers.layer import CacheSpec, Layer, Matrix, Reach, Shard, Work

_SCALED_BY = 128  # an 8-bit cache of these layers has a 4-byte scale for this many numbers


@dataclass(frozen=True)
class Indexer:
    """Every GPU runs all of it, in 8 bits."""

    heads: int
    dim: int

    @property
    def token_bytes(self) -> float:
        return self.dim * (1 + 4 / _SCALED_BY)

    def matrices(self, hidden: int, query_rank: int) -> list[Matrix]:
        return [
            Matrix("self_attn.indexer.wq_b", query_rank * self.heads * self.dim, 1),
            Matrix("self_attn.indexer.wk", hidden * self.dim, 1),
            Matrix("self_attn.indexer.weights_proj", hidden * self.heads, 1, quantizable=False),
        ]

    def scan(self, share: float = 1) -> Reach:
        flops = self.heads * self.dim * share  # two for each product, at twice the 16-bit rate
        return Reach(self.token_bytes * share, flops, flops)


@dataclass(frozen=True)
class SparseAttention(Layer):
    inner: Attention | LatentAttention
    chosen: int
    indexer: Indexer | None  # None where it reuses the choice of an earlier layer

    depth = 2.5

    @property
    def kind(self) -> str:
        return "sparse attention"

    @property
    def reach(self) -> int:
        return self.chosen

    def matrices(self, hidden: int) -> list[Matrix]:
        rank = self.inner.query_rank if isinstance(self.inner, LatentAttention) else 0
        own = self.indexer.matrices(hidden, rank or hidden) if self.indexer else []
        return self.inner.matrices(hidden) + own

    def caches(self, shard: Shard) -> list[CacheSpec]:
        return [CacheSpec("full", self._kv_bytes(shard) + (self.indexer.token_bytes if self.indexer else 0))]

    def _kv_bytes(self, shard: Shard) -> float:
        if isinstance(self.inner, LatentAttention) and shard.kv_bytes == 1:  # positions stay at 16 bits
            return self.inner.kv_rank * (1 + 4 / _SCALED_BY) + 2 * self.inner.rope_dim
        return self.inner.caches(shard)[0].token_bytes

    def work(self, shard: Shard) -> Work:
        """Each query has its own choice of tokens, so prefill works as decoding does."""
        dense = self.inner.work(shard).context
        chosen = replace(dense, read_bytes=self._kv_bytes(shard), prefill_flops=dense.decode_flops)
        return Work(context=self.indexer.scan() if self.indexer else Reach(), window=chosen)

    def splits_over(self, gpus: int) -> bool:
        return self.inner.splits_over(gpus)
