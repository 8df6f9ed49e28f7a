"""Linear attention and Mamba: a state of fixed size for each request, in place of a growing cache."""

from dataclasses import dataclass

from tracefit.replay.deployment.models.layers.layer import CacheSpec, Layer, Matrix, Shard, Work

_FLOPS_A_STATE_NUMBER = 16  # of a chunked scan: several products with the state, and as much within a chunk


@dataclass(frozen=True)
class Recurrent(Layer):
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
