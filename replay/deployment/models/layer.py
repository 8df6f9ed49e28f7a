"""What every kind of layer states, and the two feed-forward kinds."""

from dataclasses import dataclass
from typing import Literal

ANY_SPLIT = 1 << 20


@dataclass(frozen=True)
class Matrix:
    """A weight, under its name in the checkpoint."""

    name: str
    params: int
    most_shards: int = ANY_SPLIT  # tensor parallelism copies it beyond this
    routed: bool = False  # it stands for that matrix of every expert
    quantizable: bool = True
    fused: int = 1  # the checkpoint's matrices that it stands for


@dataclass(frozen=True)
class CacheSpec:
    """What one layer keeps on one GPU."""

    kind: Literal["full", "sliding", "chunked", "state"]
    token_bytes: float = 0
    window: int = 0
    state_bytes: int = 0  # for each request
    scratch_tokens: int = 0  # while a token is in a step, it also takes the room of this many in a full group


@dataclass(frozen=True)
class Shard:
    """How a layer is run: the GPUs that share it, and the bytes of a cached number."""

    gpus: int = 1
    kv_bytes: int = 2
    state_bytes: int | None = None  # None leaves it to the model


@dataclass(frozen=True)
class Reach:
    """Attention over some of the context, on one GPU: for each token there, and each query of it."""

    read_bytes: float = 0
    decode_flops: float = 0
    prefill_flops: float = 0


@dataclass(frozen=True)
class Work:
    """What one layer does on one GPU, besides its matrix products."""

    context: Reach = Reach()
    window: Reach = Reach()  # over the latest `Layer.reach` tokens only
    state_bytes: float = 0  # read and written for each request in a step
    token_flops: float = 0


class Layer:
    """One half of a decoder layer: attention or what replaces it, or the feed-forward part."""

    @property
    def depth(self) -> float:
        """The layer's small kernels, as a multiple of plain attention's norm, RoPE and cache write."""
        return 1

    @property
    def all_reduces(self) -> int:
        """Under tensor parallelism. One carries the hidden state, and any other a few numbers."""
        return 1

    @property
    def kind(self) -> str:
        """In the words of docs/simulator.md."""
        raise NotImplementedError

    @property
    def reach(self) -> int:
        """The most tokens that `Work.window` covers."""
        return 0

    def matrices(self, hidden: int) -> list[Matrix]:
        raise NotImplementedError

    def caches(self, shard: Shard) -> list[CacheSpec]:
        return []

    def work(self, shard: Shard) -> Work:
        return Work()

    def splits_over(self, gpus: int) -> bool:
        return True


@dataclass(frozen=True)
class Dense(Layer):
    """A feed-forward part that every token passes through."""

    width: int
    gated: bool = True
    module: str = "mlp"

    depth = 0.5

    @property
    def kind(self) -> str:
        return "dense feed-forward"

    def matrices(self, hidden: int) -> list[Matrix]:
        return [
            Matrix(f"{self.module}.up_proj", hidden * self.width * (1 + self.gated), fused=1 + self.gated),
            Matrix(f"{self.module}.down_proj", hidden * self.width),
        ]


@dataclass(frozen=True)
class Experts(Layer):
    """A mixture of experts: a router picks a few for each token, and a shared one may see them all."""

    experts: int
    chosen: int
    width: int
    shared: Dense | None = None
    gated: bool = True
    latent: int = 0  # the experts' input and output, where it is narrower than the hidden state
    module: str = "mlp"

    @property
    def depth(self) -> float:
        """A norm, the choice of experts, and the sum of their results."""
        return 1.5 + (self.shared.depth if self.shared else 0)

    @property
    def kind(self) -> str:
        return "experts"

    def matrices(self, hidden: int) -> list[Matrix]:
        one = (self.latent or hidden) * self.width * (2 + self.gated)
        return [
            Matrix(
                f"{self.module}.experts.0.up_proj",
                self.experts * one,
                routed=True,
                fused=self.experts * (2 + self.gated),
            ),
            Matrix(f"{self.module}.gate", hidden * self.experts, 1, quantizable=False),
            Matrix(f"{self.module}.fc1_latent_proj", 2 * hidden * self.latent, 1),
            *(self.shared.matrices(hidden) if self.shared else ()),
        ]
