"""The kinds of layer that mix tokens: attention, and the recurrent layers that stand in its place."""

from dataclasses import dataclass, replace
from typing import Literal

from tracefit.replay.deployment.models.layer import CacheSpec, Layer, Matrix, Reach, Shard, Work


@dataclass(frozen=True)
class Attention(Layer):
    """Softmax attention with grouped queries: over all tokens, a sliding window or a chunk."""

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


@dataclass(frozen=True)
class LatentAttention(Layer):
    """Multi-head latent attention. All heads share one cached vector, so every GPU holds a whole copy."""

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
            Matrix(
                f"self_attn.q{'_b' if self.query_rank else ''}_proj", (self.query_rank or hidden) * queries
            ),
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
    """A small indexer scores the whole context, and attention reads only the best tokens."""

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


_SCALE_BYTES = 8
# A page holds 256 tokens of compressed cache, but a compressor's inputs for only 8, or 4 beside an indexer.
_COMPRESSOR_SCRATCH_TOKENS = {False: 256 // 8, True: 256 // 4}


@dataclass(frozen=True)
class CompressedAttention(Layer):
    """DeepSeek V4 attends to a short window of tokens, and to one cached vector for every few before it."""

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
        if not self.ratio:
            return [recent]
        scratch_tokens = _COMPRESSOR_SCRATCH_TOKENS[bool(self.indexer)]
        return [recent, CacheSpec("full", earlier / self.ratio, scratch_tokens=scratch_tokens)]

    def work(self, shard: Shard) -> Work:
        flops = 4 * self.heads / shard.gpus * self.head_dim

        def vectors(share: float) -> Reach:
            return Reach(self._vector_bytes * share, flops * share, flops * share)

        if self.indexer:
            return Work(self.indexer.scan(1 / self.ratio), vectors((self.chosen + self.window) / self.reach))
        return Work(vectors(1 / self.ratio if self.ratio else 0), vectors(1))

    def splits_over(self, gpus: int) -> bool:
        return self.output_groups % gpus == 0


_FLOPS_A_STATE_NUMBER = 16  # of a chunked scan: several products with the state, and as much within a chunk


@dataclass(frozen=True)
class Recurrent(Layer):
    """Linear attention and Mamba: a state of fixed size for each request, in place of a growing cache."""

    heads: int
    head_dim: int
    key_heads: int  # Mamba's groups
    key_dim: int  # Mamba's state size
    kernel: int  # of the convolution in front
    state_bytes: int = 2
    module: str = "linear_attn"
    inputs: str = "in_proj_qkv"

    depth = 1.5

    @property
    def kind(self) -> str:
        return "recurrent state"

    @property
    def _convolved(self) -> int:
        return self.heads * self.head_dim + 2 * self.key_heads * self.key_dim

    def matrices(self, hidden: int) -> list[Matrix]:
        values = self.heads * self.head_dim
        small = self._convolved * self.kernel + 2 * hidden * self.heads
        return [
            Matrix(f"{self.module}.{self.inputs}", hidden * (self._convolved + values)),  # with the gate
            Matrix(f"{self.module}.conv1d", small, quantizable=False),
            Matrix(f"{self.module}.out_proj", values * hidden),
        ]

    def caches(self, shard: Shard) -> list[CacheSpec]:
        state = self.heads * self.head_dim * self.key_dim * (shard.state_bytes or self.state_bytes)
        return [
            CacheSpec("state", state_bytes=(state + 2 * self._convolved * (self.kernel - 1)) // shard.gpus)
        ]

    def work(self, shard: Shard) -> Work:
        numbers = self.heads * self.head_dim * self.key_dim / shard.gpus
        return Work(
            state_bytes=2 * self.caches(shard)[0].state_bytes, token_flops=_FLOPS_A_STATE_NUMBER * numbers
        )

    def splits_over(self, gpus: int) -> bool:
        return self.heads % gpus == 0
