"""A mixture of experts: a router picks a few for each token, and a shared one may see them all."""

from dataclasses import dataclass

from tracefit.replay.deployment.models.layers.dense import Dense
from tracefit.replay.deployment.models.layers.layer import Layer, Matrix


@dataclass(frozen=True)
class Experts(Layer):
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
            Matrix(f"{self.module}.experts.0.up_proj", self.experts * one, routed=True),
            Matrix(f"{self.module}.gate", hidden * self.experts, 1, quantizable=False),
            Matrix(f"{self.module}.fc1_latent_proj", 2 * hidden * self.latent, 1),
            *(self.shared.matrices(hidden) if self.shared else ()),
        ]
