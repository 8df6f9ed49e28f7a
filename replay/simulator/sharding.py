"""What one GPU holds of a model, under a ParallelConfig."""

from tracefit.replay.config.topology import ParallelConfig
from tracefit.replay.models.layers.layer import Matrix
from tracefit.replay.models.model import Model


def share_of(matrix: Matrix, parallel: ParallelConfig) -> float:
    """On one GPU of its stage. Experts are spread over the data-parallel ranks too, whole or in slices."""
    return 1 / (
        parallel.tensor * parallel.data if matrix.routed else min(parallel.tensor, matrix.most_shards)
    )


def weight_bytes(model: Model, parallel: ParallelConfig) -> float:
    """Of the text model, on the fullest GPU. The first stage has the embeddings, and the last the head."""
    layers = sum(n * m.params * each.bits / 8 * share_of(m, parallel) for n, m, each in model.matrices())
    ends = (sum if parallel.pipeline == 1 else max)((model.head_bytes, model.embedding_bytes))
    return layers * fullest_stage(model, parallel) + ends / parallel.tensor


def fullest_stage(model: Model, parallel: ParallelConfig) -> float:
    """Its share of the layers."""
    return -(-model.layers // parallel.pipeline) / model.layers
