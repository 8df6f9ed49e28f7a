"""What one GPU holds of a model, under a ParallelConfig."""

from tracefit.replay.deployment.models.layers.layer import Matrix
from tracefit.replay.deployment.models.model import Model
from tracefit.replay.deployment.topology import ParallelConfig
from tracefit.replay.simulator.speculation import Speculation


def share_of(matrix: Matrix, parallel: ParallelConfig) -> float:
    """On one GPU of its stage. Experts are spread over the data-parallel ranks too, whole or in slices."""
    return 1 / (
        parallel.tensor * parallel.data if matrix.routed else min(parallel.tensor, matrix.most_shards)
    )


def weight_bytes(model: Model, parallel: ParallelConfig) -> float:
    """The text model's weights on the fullest GPU. The first stage has the embeddings, the last the head."""
    ends = (sum if parallel.pipeline == 1 else max)((model.head_bytes, model.embedding_bytes))
    return _layer_bytes(model, parallel) * fullest_stage(model, parallel) + ends / parallel.tensor


def fullest_stage(model: Model, parallel: ParallelConfig) -> float:
    """The share of the layers that the fullest pipeline stage has."""
    return -(-model.layers // parallel.pipeline) / model.layers


def drafter_bytes(model: Model, parallel: ParallelConfig, speculation: Speculation | None) -> float:
    """On a GPU of the last stage. A head is one mean layer, behind a projection of two hidden states."""
    if speculation and speculation.draft_model:
        return weight_bytes(speculation.draft_model, ParallelConfig(tensor=parallel.tensor))
    if speculation and speculation.head:
        return _layer_bytes(model, parallel) / model.layers + 2 * 2 * model.hidden**2
    return 0.0


def vision_bytes(model: Model, parallel: ParallelConfig) -> float:
    """The tower stays at 16 bits."""
    return 2 * model.vision_params / parallel.tensor


def _layer_bytes(model: Model, parallel: ParallelConfig) -> float:
    return sum(n * m.params * each.bits / 8 * share_of(m, parallel) for n, m, each in model.matrices())
