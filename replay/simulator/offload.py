"""CPU offload of KV blocks: how many the buffer holds, and what it costs to load one."""

from typing import TYPE_CHECKING

from tracefit.replay.simulator.memory import GIB

if TYPE_CHECKING:
    from tracefit.replay.simulator.deployment import Deployment

# One way, from the data sheets: PCIe 4 and 5 with 16 lanes, and the link of a Grace CPU.
_PCIE_4_GB_S, _PCIE_5_GB_S, _GRACE_GB_S = 32, 64, 225
_EFFICIENCY = 0.8  # an estimate; one large copy to an H200 reached 0.86


def cpu_blocks(deployment: "Deployment") -> int:
    """The buffer has each GPU's part of a block. Latent attention's parts are alike, and kept once."""
    if not deployment.flags.kv_offloading_size:
        return 0
    parallel = deployment.parallel
    alike = parallel.pipeline == 1 and any("latent" in kind for kind in deployment.model.kinds)
    parts = 1 if alike else parallel.tensor * parallel.pipeline
    return int(deployment.flags.kv_offloading_size * GIB // (deployment.layout.block_bytes * parts))


def load_token_ns(deployment: "Deployment") -> float:
    """Each GPU loads its own part, all at once."""
    gpu, peak = deployment.gpu, _PCIE_4_GB_S
    if gpu and gpu.family in ("hopper", "blackwell", "blackwell-rtx"):
        peak = _GRACE_GB_S if gpu.name.startswith("GB") else _PCIE_5_GB_S
    rate = deployment.flags.kv_offloading_gb_s or peak * _EFFICIENCY
    return deployment.layout.block_bytes / deployment.block_size / rate
