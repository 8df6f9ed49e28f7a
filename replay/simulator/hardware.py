"""How fast the hardware is: how near each operator comes to the data sheet, and what its links carry.

`python -m benchmarks.fit_operators` writes the table of efficiencies.
"""

import json
import math
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tracefit.replay.deployment.flags import ParallelConfig
from tracefit.replay.deployment.gpus import Gpu
from tracefit.replay.deployment.models.layer import Experts
from tracefit.replay.deployment.models.model import Model
from tracefit.replay.deployment.models.precision import WeightFormat
from tracefit.replay.simulator.calibration import Coefficients
from tracefit.replay.simulator.replica import Replica
from tracefit.replay.simulator.step_cost import NS_PER_MS, NS_PER_US

ANY_FAMILY = "any"  # the median of the others


class Efficiency(NamedTuple):
    launch_us: float
    memory: float  # the share of peak bandwidth; for an all-reduce, of the link's
    arithmetic: float
    passes: float  # over a token's hidden state, for each expert that it visits


@cache
def _file() -> Any:
    return json.loads(Path(__file__).with_name("efficiencies.json").read_text(encoding="utf-8"))


def is_timed(gpu: Gpu) -> bool:
    """Whether operators were timed on this very GPU."""
    return f"{gpu.name} matrix_16" in _file()


def efficiency(gpu: Gpu, operator: str) -> Efficiency:
    """The GPU's own if it was timed, else the median of its family, else that of all families."""
    family = gpu.family
    if operator.startswith("all_reduce") and gpu.link_gb_s <= _PCIE_5_GB_S:  # the link decides, not the chip
        family = "blackwell-rtx" if gpu.link_gb_s == _PCIE_5_GB_S else "ada"
    keys = (f"{owner} {operator}" for owner in (gpu.name, family, ANY_FAMILY))
    return Efficiency(*next(_file()[key] for key in keys if key in _file()))


def kernel(gpu: Gpu, weights: WeightFormat, routed: bool) -> tuple[str, float]:
    """The operator that multiplies by these weights, and the peak TFLOPS behind its efficiency."""
    native = {16: weights.bits == 16, 8: gpu.tflops_fp8, 4: gpu.tflops_fp4}[weights.arithmetic]
    is_mxfp4 = routed and weights.is_mxfp4
    if is_mxfp4 and gpu.family == "blackwell":  # it runs them on 8-bit activations
        return "experts_packed_8", gpu.tflops_at(8)
    if native:
        name = (
            f"{'experts' if routed else 'matrix'}_{weights.arithmetic}{'_block' if weights.by_block else ''}"
        )
        return name, gpu.tflops_at(weights.arithmetic)
    # The weights are unpacked to 16 bits on the way. Only Hopper has a kernel of its own for MXFP4.
    if is_mxfp4 and gpu.family == "hopper":
        return "experts_mxfp4", gpu.tflops
    return "experts_packed" if routed else "matrix_16", gpu.tflops


# Estimates: no measurement stands behind these four.
NETWORK_GB_S = 50  # for each GPU
_NETWORK_EFFICIENCY = 0.7
_HANDOVER_MS = 5  # the second request through the proxy, and the connector's handshake
_STAGE_US = 100  # to hand a batch to the next pipeline stage
# To the host, one way, from the data sheets: PCIe 4 and 5 with 16 lanes, and the link of a Grace CPU.
_PCIE_4_GB_S, _PCIE_5_GB_S, _GRACE_GB_S = 32, 64, 225
_HOST_EFFICIENCY = 0.8  # an estimate; one large copy to an H200 reached 0.86


def _collective(gpu: Gpu, gpus: int, size: float) -> tuple[float, float]:
    """The fixed time of an all-reduce, and that for `size` bytes. All-gather and reduce-scatter make one."""
    if gpus == 1:
        return 0, 0
    alone = efficiency(gpu, f"all_reduce_{min(8, 1 << (gpus - 1).bit_length())}")
    time = 2 * size * (gpus - 1) / gpus / (gpu.link_gb_s * alone.memory)
    machines = math.ceil(gpus / gpu.machine_gpus)
    # Between machines, each GPU carries its own slice over its own network card.
    network = 2 * size / gpu.machine_gpus * (machines - 1) / machines / (NETWORK_GB_S * _NETWORK_EFFICIENCY)
    return alone.launch_us * NS_PER_US * (4 if machines > 1 else 1), time + network


def within_replica(
    model: Model, gpu: Gpu, parallel: ParallelConfig, fitted: Coefficients
) -> dict[str, float]:
    """Each half of a layer ends in an all-reduce. Data-parallel ranks also pool tokens for the experts."""
    state, halves = 2 * model.hidden, sum(group.count for group in model.groups)
    mixtures = sum(group.count for group in model.groups if isinstance(group.layer, Experts))
    calls = sum(group.count * group.layer.all_reduces for group in model.groups)
    launch, token = _collective(gpu, parallel.tensor, state)
    pooling = parallel.tensor * parallel.data if parallel.data > 1 else 1
    pool_launch, pool_token = _collective(gpu, pooling, state / parallel.tensor)
    hops = parallel.pipeline - 1
    slack = fitted.all_reduce_us * NS_PER_US * math.log2(parallel.tensor)
    return {
        "link_fixed": calls * launch + 2 * mixtures * pool_launch + hops * _STAGE_US * NS_PER_US,
        "link_token": halves * token + hops * 2 * state / parallel.tensor / gpu.link_gb_s,
        "root_token": halves * math.sqrt(token * slack),
        "exchange_token": mixtures * pool_token,
    }


def transfer(replica: Replica, network_gb_s: float | None) -> dict[str, float]:
    """Each GPU sends its own part of a request's cache, all at once."""
    rate = (network_gb_s or NETWORK_GB_S) * _NETWORK_EFFICIENCY
    rate *= replica.parallel.pipeline
    caches = replica.model.caches(replica.shard).items()
    bounded = sum(count * (spec.state_bytes + spec.token_bytes * spec.window) for spec, count in caches)
    return {
        "transfer_fixed": _HANDOVER_MS * NS_PER_MS + bounded / rate,
        "transfer_token": sum(count * spec.token_bytes for spec, count in caches if not spec.window) / rate,
    }


def from_the_host(replica: Replica) -> dict[str, float]:
    """The prices of loading offloaded tokens. Each GPU loads its own part, all at once."""
    gpu, peak = replica.gpu, _PCIE_4_GB_S
    if gpu and gpu.family in ("hopper", "blackwell", "blackwell-rtx"):
        peak = _GRACE_GB_S if gpu.name.startswith("GB") else _PCIE_5_GB_S
    rate = replica.assumptions.kv_offloading_gb_s or peak * _HOST_EFFICIENCY
    layout = replica.layout
    token_ns = layout.block_bytes / layout.block_size / rate
    return {
        "load_token": token_ns * sum(1 / group.span for group in layout.groups if not group.window),
        "load_window_token": token_ns * sum(1 / group.span for group in layout.groups if group.window),
    }
