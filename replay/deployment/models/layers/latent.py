"""Multi-head latent attention. All heads share one cached vector, so every GPU holds a whole copy."""

from dataclasses import dataclass

from tracefit.replay.deployment.models.layers.layer import CacheSpec, Layer, Matrix, Reach, Shard, Work


@dataclass(frozen=True)
class LatentAttention(Layer):
    heads: int
    query_rank: int  # 0 where queries are not compressed
    kv_rank: int
    rope_dim: int
    nope_dim: int
    value_dim: int

    depth = 1.5

    @property
    def kind(self) -> str:
        return "latent attention"

    def matrices(self, hidden: int) -> list[Matrix]:
        queries = self.heads * (self.nope_dim + self.rope_dim)
        return [
            Matrix("self_attn.q_a_proj", hidden * self.query_rank, 1),
            Matrix(f"self_attn.q{'_b' * bool(self.query_rank)}_proj", (self.query_rank or hidden) * queries),
            Matrix("self_attn.kv_a_proj_with_mqa", hidden * (self.kv_rank + self.rope_dim), 1),
            Matrix("self_attn.kv_b_proj", self.kv_rank * self.heads * (self.nope_dim + self.value_dim)),
            Matrix("self_attn.o_proj", self.heads * self.value_dim * hidden),
        ]

    def caches(self, shard: Shard) -> list[CacheSpec]:
        return [CacheSpec("full", (self.kv_rank + self.rope_dim) * shard.kv_bytes)]

    def work(self, shard: Shard) -> Work:
        """Decoding attends in the latent space. Prefill expands keys and values first, which is cheaper."""
        heads = self.heads / shard.gpus
        return Work(
            context=Reach(
                read_bytes=self.caches(shard)[0].token_bytes,
                decode_flops=2 * heads * (2 * self.kv_rank + self.rope_dim),
                prefill_flops=2 * heads * (self.nope_dim + self.rope_dim + self.value_dim),
            )
        )

    def splits_over(self, gpus: int) -> bool:
        return self.heads % gpus == 0
