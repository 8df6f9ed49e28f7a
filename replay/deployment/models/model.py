"""A model: groups of equal layers, and the sizes that follow from them."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment.flags import flag
from tracefit.replay.deployment.models.layer import CacheSpec, Experts, Layer, Matrix, Shard
from tracefit.replay.deployment.models.precision import FORMATS, SIXTEEN_BIT, Precision, WeightFormat


@dataclass(frozen=True)
class LayerGroup:
    """Layers of one shape and precision."""

    count: int
    layer: Layer
    weights: tuple[tuple[Matrix, WeightFormat], ...]


@dataclass(frozen=True)
class VisionTower:
    """Only its memory matters here, so it is counted as a plain transformer."""

    layers: int
    hidden: int
    width: int
    patches: int  # in the largest batch of images that vLLM profiles at start-up
    # The tokens of the largest image and video, if attention looks both ways in them and so needs them whole.
    whole_tokens: Mapping[str, int] = field(default_factory=dict, hash=False)

    @property
    def params(self) -> int:
        return self.layers * self.hidden * (4 * self.hidden + 2 * self.width)


@dataclass(frozen=True)
class Model:
    """The text model. Norms and biases are left out: they are under a thousandth of it."""

    name: str
    serve_as: str  # what follows `vllm serve`
    hidden: int
    heads: int
    vocab: int
    max_len: int
    stated_len: int  # max_position_embeddings, which YaRN may extend
    tied_embeddings: bool
    stack: tuple[tuple[Layer, ...], ...]  # the parts of each decoder layer
    precision: Precision = field(default_factory=Precision)
    draft_layers: int = 0  # for multi-token prediction, loaded only when it is asked for
    vision: VisionTower | None = None
    source: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # its config.json

    @property
    def layers(self) -> int:
        return len(self.stack)

    @cached_property
    def groups(self) -> tuple[LayerGroup, ...]:
        counts = Counter(
            (
                layer,
                tuple((m, self._format(f"layers.{i}", m)) for m in layer.matrices(self.hidden) if m.params),
            )
            for i, parts in enumerate(self.stack)
            for layer in parts
        )
        return tuple(LayerGroup(count, *key) for key, count in counts.items())

    def _format(self, layer: str, matrix: Matrix) -> WeightFormat:
        return self.precision.of(f"{layer}.{matrix.name}") if matrix.quantizable else SIXTEEN_BIT

    def matrices(self) -> Iterator[tuple[int, Matrix, WeightFormat]]:
        """The layers' matrices, each with how many there are."""
        return ((group.count, *weight) for group in self.groups for weight in group.weights)

    @cached_property
    def mixture(self) -> Experts | None:
        return next((group.layer for group in self.groups if isinstance(group.layer, Experts)), None)

    @property
    def experts(self) -> int:
        return self.mixture.experts if self.mixture else 0

    @property
    def routed_share(self) -> float:
        """The share of the experts that one token visits."""
        return self.mixture.chosen / self.mixture.experts if self.mixture else 0.0

    @cached_property
    def shape(self) -> str:
        """Equal for models that do the same work, whatever their names and precisions."""
        sizes = self.hidden, self.vocab, self.layers, self.params, self.window, self.kinds
        return hashlib.sha256(repr(sizes).encode()).hexdigest()[:12]

    @cached_property
    def kinds(self) -> tuple[str, ...]:
        return tuple(sorted({group.layer.kind for group in self.groups}))

    @cached_property
    def window(self) -> int:
        """The longest reach of the layers that attend to part of the context."""
        return max(group.layer.reach for group in self.groups)

    @property
    def head_params(self) -> int:
        """In the output head; the embedding table is as large."""
        return self.vocab * self.hidden

    @cached_property
    def head_bytes(self) -> float:
        return self.head_params * self.precision.of("lm_head").bits / 8

    @property
    def embedding_bytes(self) -> float:
        return 0 if self.tied_embeddings else 2 * self.head_params

    @property
    def params(self) -> int:
        layers = sum(count * matrix.params for count, matrix, _ in self.matrices())
        return layers + self.head_params * (1 if self.tied_embeddings else 2)

    @property
    def active_params(self) -> float:
        """The parameters that one token uses, with the whole embedding table."""
        routed = sum(count * matrix.params for count, matrix, _ in self.matrices() if matrix.routed)
        return self.params - routed * (1 - self.routed_share)

    @cached_property
    def layer_bytes(self) -> float:
        return sum(count * matrix.params * each.bits / 8 for count, matrix, each in self.matrices())

    @property
    def weight_bytes(self) -> float:
        """The size of the text model's weights."""
        return self.layer_bytes + self.head_bytes + self.embedding_bytes

    @cached_property
    def weights(self) -> WeightFormat:
        """The format of most of the parameters, under the name of the checkpoint's method."""
        params = Counter[WeightFormat]()
        for count, matrix, each in self.matrices():
            params[each] += count * matrix.params
        return replace(params.most_common(1)[0][0], name=self.precision.name)

    def caches(self, shard: Shard) -> Counter[CacheSpec]:
        """How many layers keep each kind of cache."""
        counts = Counter[CacheSpec]()
        for group in self.groups:
            counts.update(dict.fromkeys(group.layer.caches(shard), group.count))
        return counts

    def splits_over(self, tensor_parallel: int) -> bool:
        """Whether vLLM can share the heads among this many GPUs."""
        return all(group.layer.splits_over(tensor_parallel) for group in self.groups)

    def quantized(self, quantization: str | None) -> "Model":
        """The model under vLLM's --quantization flag."""
        stored, same = self.precision.name, flag("quantization").canonical
        if quantization is None or (stored and same(quantization) == same(stored)):
            return self
        quantization = quantization.lower().replace("-", "_")
        if quantization not in FORMATS:
            raise InputError(
                f"The size of {quantization} weights is not known for {self.name}. Name the quantized "
                f"checkpoint or its config.json as the model, or choose one of {', '.join(FORMATS)}."
            )
        if not stored:
            return self._under(quantization)
        if int(self.weights.bits) != int(FORMATS[quantization].bits):
            raise InputError(
                f"{self.name} is already quantized as {stored}, so vLLM refuses {quantization}. "
                "Drop --quantization."
            )
        return self

    @cached_property
    def _variants(self) -> dict[str, "Model"]:
        return {}

    def _under(self, name: str) -> "Model":
        """Kept, because a plan asks for the same one hundreds of times."""
        if name not in self._variants:
            self._variants[name] = replace(self, precision=Precision.named(name, bool(self.experts)))
        return self._variants[name]
