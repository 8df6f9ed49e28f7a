"""DeepSeek V4's attention: a short window of tokens, and one cached vector for every few before it."""

from dataclasses import dataclass

from tracefit.replay.deployment.models.layers.layer import CacheSpec, Layer, Matrix, Reach, Shard, Work
from tracefit.replay.deployment.models.layers.sparse import Indexer

_SCALE_BYTES = 8


@dataclass(frozen=True)
class CompressedAttention(Layer):
    heads: int
    head_dim: int
    rope_dim: int
    query_rank: int
    output_groups: int
    output_rank: int
    window: int
    ratio: int  # tokens for each compressed vector; 0 for none
    chosen: int  # of those vectors, by the indexer
    indexer: Indexer | None

    depth = 3

    @property
    def kind(self) -> str:
        return "compressed attention"

    @property
    def reach(self) -> int:
        return self.chosen * self.ratio if self.indexer else self.window

    @property
    def _vector_bytes(self) -> int:
        """Always in 8 bits, except for the positions."""
        return self.head_dim + self.rope_dim + _SCALE_BYTES

    def matrices(self, hidden: int) -> list[Matrix]:
        # Compressors have a key and a gate. Beside an indexer they overlap, and are twice as wide.
        width = 2 * (self.head_dim + self.indexer.dim) if self.indexer else self.head_dim * bool(self.ratio)
        choosing = self.indexer.heads * (self.query_rank * self.indexer.dim + hidden) if self.indexer else 0
        return [
            Matrix("attn.wq_a", hidden * (self.query_rank + self.head_dim), 1),
            Matrix("attn.wq_b", self.query_rank * self.heads * self.head_dim),
            Matrix("attn.wo_a", self.heads * self.head_dim * self.output_rank),
            Matrix("attn.wo_b", self.output_groups * self.output_rank * hidden),
            Matrix("attn.compressor", 2 * hidden * width, 1, quantizable=False),
            Matrix("attn.indexer.wq_b", choosing, 1),
        ]

    def caches(self, shard: Shard) -> list[CacheSpec]:
        recent = CacheSpec("sliding", self._vector_bytes, self.window)
        earlier = self._vector_bytes + (self.indexer.token_bytes if self.indexer else 0)
        return [recent, CacheSpec("full", earlier / self.ratio)] if self.ratio else [recent]

    def work(self, shard: Shard) -> Work:
        flops = 4 * self.heads / shard.gpus * self.head_dim

        def vectors(share: float) -> Reach:
            return Reach(self._vector_bytes * share, flops * share, flops * share)

        if self.indexer:
            return Work(self.indexer.scan(1 / self.ratio), vectors((self.chosen + self.window) / self.reach))
        return Work(vectors(1 / self.ratio if self.ratio else 0), vectors(1))

    def splits_over(self, gpus: int) -> bool:
        return self.output_groups % gpus == 0
