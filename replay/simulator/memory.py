"""How vLLM divides a GPU's memory, and so how large the KV cache is.

The constants were read off vLLM's start-up logs, most of them of 0.19 on H100s.
"""

from dataclasses import dataclass

from tracefit.replay.deployment.flags import ParallelConfig
from tracefit.replay.deployment.gpus import Gpu
from tracefit.replay.deployment.models.attention import Attention
from tracefit.replay.deployment.models.layer import Dense, Experts, Matrix
from tracefit.replay.deployment.models.model import Model, VisionTower
from tracefit.replay.simulator.flags import Version
from tracefit.replay.simulator.speculation import Speculation

GIB = 2**30
_SAMPLER_BYTES_PER_LOGIT, _SORTING_SAMPLER_BYTES_PER_LOGIT = 15.5, 37.5
_RUNTIME_GIB = 0.25
_USUAL_POSITIONS = 2**18  # a rotary table up to this long is within the other constants
# NCCL's buffers are large only where NVSwitch does the all-reduce, from Hopper on. The other is an estimate.
_RUNTIME_WITH_NCCL_GIB, _RUNTIME_WITH_NVSWITCH_GIB, _NVSWITCH_GB_S = 0.7, 2.1, 400
# A version that measures memory after warm-up leaves a margin of 1 GiB beside what it finds in use. That
# includes the CUDA context and graphs, which older versions keep outside their utilization: an estimate.
_MARGIN_AND_GRAPHS_GIB = 2.0
_GRAPHS_GIB = 0.6  # with the attention kernels' workspace
_MXFP4_HIDDEN_TILE, _MXFP4_WIDTH_TILE = 256, 128  # the kernels pad each GPU's experts to these
_LORA_BYTES = 2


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


def activation_bytes(
    model: Model, tensor_parallel: int, max_num_seqs: int, budget: int, sorts_logits: bool
) -> float:
    """The peak of vLLM's profiling run: the larger of sampling and the MLP, plus the experts' workspace."""
    logit_bytes = _SORTING_SAMPLER_BYTES_PER_LOGIT if sorts_logits else _SAMPLER_BYTES_PER_LOGIT
    sampler = logit_bytes * model.vocab * max_num_seqs
    if mixture := model.mixture:
        width = mixture.width / tensor_parallel
        return sampler + 2 * budget * mixture.chosen * (max(2 * width, model.hidden) + width)
    widest = max((group.layer.width for group in model.groups if isinstance(group.layer, Dense)), default=0)
    return max(sampler, 2 * budget * (3 * widest / tensor_parallel + 4 * model.hidden))


def rotary_bytes(model: Model) -> int:
    """Every GPU holds sines and cosines for all positions of the model, whatever max_model_len is."""
    widths = (group.layer.head_dim for group in model.groups if isinstance(group.layer, Attention))
    return 2 * max(widths, default=0) * max(0, model.max_len - _USUAL_POSITIONS)


def compile_bytes(model: Model, tensor_parallel: int) -> float:
    """On a first start, torch.compile times its kernels on a copy of the embeddings."""
    return 2 * model.head_params / tensor_parallel


def encoder_bytes(tower: VisionTower, tensor_parallel: int) -> float:
    """The peak of the vision tower in the profiling run: both sides of its MLP, and a few hidden states."""
    return 2 * tower.patches * (2 * tower.width / tensor_parallel + 4 * tower.hidden)


def overhead_bytes(gpu: Gpu, allowed: float, peers: int, version: Version, graphs: bool) -> float:
    """What the runtime takes out of the allowed memory. `peers` are the GPUs that share a layer."""
    shared = _RUNTIME_WITH_NVSWITCH_GIB if gpu.link_gb_s >= _NVSWITCH_GB_S else _RUNTIME_WITH_NCCL_GIB
    runtime = (shared if peers > 1 else _RUNTIME_GIB) * GIB
    margin = (_MARGIN_AND_GRAPHS_GIB - gpu.memory_gib) * GIB + allowed if version.keeps_margin else 0.0
    return runtime + max(margin, _GRAPHS_GIB * GIB if graphs and version.counts_graphs else 0.0)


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


def lora_bytes(model: Model, parallel: ParallelConfig, ranks: int, fully_sharded: bool) -> float:
    """The room for adapters whose ranks add up to `ranks`, beside every matrix that can be quantized.

    An adapter has a vector for each of a matrix's rows and columns. By default, those on the side of the
    hidden state are copied to every GPU.
    """
    numbers = 0.0
    for count, matrix, _ in model.matrices():
        if matrix.quantizable:
            share = share_of(matrix, parallel)
            copies: float = matrix.fused * (share if matrix.routed and parallel.expert else 1)
            hidden_side = copies * model.hidden / (parallel.tensor if fully_sharded else 1)
            numbers += count * (hidden_side + matrix.params / model.hidden * share)
    return _LORA_BYTES * ranks * numbers * fullest_stage(model, parallel)


def expert_slice(experts: Experts, parallel: ParallelConfig) -> float:
    """The part of an expert's width that one GPU holds."""
    return experts.width / (1 if parallel.expert else parallel.tensor * parallel.data)


def padding_bytes(model: Model, parallel: ParallelConfig) -> float:
    """What the kernels for MXFP4 add to the experts on the fullest GPU."""
    if not model.mixture:
        return 0.0
    packed = sum(
        n * m.params * each.bits / 8 * share_of(m, parallel)
        for n, m, each in model.matrices()
        if m.routed and each.is_mxfp4
    )
    width = expert_slice(model.mixture, parallel)
    growth = _padding(model.hidden, _MXFP4_HIDDEN_TILE) * _padding(width, _MXFP4_WIDTH_TILE) - 1
    return packed * growth * fullest_stage(model, parallel)


def _layer_bytes(model: Model, parallel: ParallelConfig) -> float:
    return sum(n * m.params * each.bits / 8 * share_of(m, parallel) for n, m, each in model.matrices())


def _padding(size: float, tile: int) -> float:
    return -(-size // tile) * tile / size
