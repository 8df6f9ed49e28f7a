"""A feed-forward part that every token passes through."""

from dataclasses import dataclass

from tracefit.replay.deployment.models.layers.layer import Layer, Matrix


@dataclass(frozen=True)
class Dense(Layer):
    width: int
    gated: bool = True
    module: str = "mlp"

    depth = 0.5

    @property
    def kind(self) -> str:
        return "dense feed-forward"

    def matrices(self, hidden: int) -> list[Matrix]:
        return [
            Matrix(f"{self.module}.up_proj", hidden * self.width * (1 + self.gated)),
            Matrix(f"{self.module}.down_proj", hidden * self.width),
        ]
