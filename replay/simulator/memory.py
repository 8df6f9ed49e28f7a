"""How vLLM divides a GPU's memory, and so how large the KV cache is.

The constants were read off the start-up logs of vLLM 0.19 on H100s.
"""

from dataclasses import dataclass

from tracefit.replay.deployment.flags import ParallelConfig
from tracefit.replay.deployment.models.attention import Attention
from tracefit.replay.deployment.models.layer import Dense, Matrix
from tracefit.replay.deployment.models.model import Model
from tracefit.replay.simulator.speculation import Speculation

GIB = 2**30
_SAMPLER_BYTES_PER_LOGIT = 15.5
_RUNTIME_GIB = 0.25
_USUAL_POSITIONS = 2**18  # a rotary table up to this long is within the other constants
_RUNTIME_WITH_NCCL_GIB = 2.1
# A version that measures memory after warm-up leaves a margin of 1 GiB beside what it finds in use. That
# includes the CUDA context and graphs, which older versions keep outside their utilization: an estimate.
_MARGIN_AND_GRAPHS_GIB = 2.0


@dataclass(frozen=True)
class MemoryBudget:
    """Bytes on each GPU of a replica."""

    total: float
    allowed: float  # by gpu_memory_utilization
    weights: float
    activations: float
    overhead: float

    @property
    def cache(self) -> float:
        """What is left for the KV cache; negative when the weights do not fit."""
        return self.allowed - self.weights - self.activations - self.overhead


def activation_bytes(model: Model, tensor_parallel: int, max_num_seqs: int, budget: int) -> float:
    """The peak of vLLM's profiling run: the larger of sampling and the MLP, plus the experts' workspace."""
    sampler = _SAMPLER_BYTES_PER_LOGIT * model.vocab * max_num_seqs
    if mixture := model.mixture:
        width = mixture.width / tensor_parallel
        return sampler + 2 * budget * mixture.chosen * (max(2 * width, model.hidden) + width)
    widest = max((group.layer.width for group in model.groups if isinstance(group.layer, Dense)), default=0)
    return max(sampler, 2 * budget * (3 * widest / tensor_parallel + 4 * model.hidden))


def rotary_bytes(model: Model) -> int:
    """Every GPU holds sines and cosines for all positions of the model, whatever max_model_len is."""
    widths = (group.layer.head_dim for group in model.groups if isinstance(group.layer, Attention))
    return 2 * max(widths, default=0) * max(0, model.max_len - _USUAL_POSITIONS)


def overhead_bytes(total: float, allowed: float, peers: int, keeps_margin: bool) -> float:
    """What the runtime takes out of the allowed memory. `peers` are the GPUs that share a layer."""
    runtime = (_RUNTIME_WITH_NCCL_GIB if peers > 1 else _RUNTIME_GIB) * GIB
    return runtime + (max(0.0, _MARGIN_AND_GRAPHS_GIB * GIB - (total - allowed)) if keeps_margin else 0.0)


def share_of(matrix: Matrix, parallel: ParallelConfig) -> float:
    """The share of a matrix that one GPU holds. Experts are spread over the data-parallel ranks too."""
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
    """The drafter's weights on a GPU of the last stage. A head is one mean layer, behind a projection."""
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
