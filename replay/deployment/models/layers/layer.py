"""What every kind of layer states."""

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


@dataclass(frozen=True)
class CacheSpec:
    """What one layer keeps on one GPU."""

    kind: Literal["full", "sliding", "chunked", "state"]
    token_bytes: float = 0
    window: int = 0
    state_bytes: int = 0  # for each request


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
