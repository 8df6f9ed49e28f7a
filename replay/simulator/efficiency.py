"""How near each operator comes to the data sheet. `python -m benchmarks.fit_operators` writes the table."""

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tracefit.replay.deployment.gpus import Gpu
from tracefit.replay.deployment.models.formats import WeightFormat

ANY_FAMILY = "any"  # the median of the others
_PCIE_5_GB_S = 64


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


def kernel(gpu: Gpu, weights: WeightFormat, routed: bool) -> tuple[Efficiency, float]:
    """The efficiency of a product with these weights, and the peak TFLOPS that it is a share of."""
    native = {16: weights.bits == 16, 8: gpu.tflops_fp8, 4: gpu.tflops_fp4}[weights.arithmetic]
    if routed and weights.bits == 4.25 and "fp4" in str(weights.name) and gpu.family == "blackwell":
        return efficiency(gpu, "experts_packed_8"), gpu.tflops_at(8)  # it runs MXFP4 on 8-bit activations
    if native:
        name = f"{'experts' if routed else 'matrix'}_{weights.arithmetic}{'_block' * weights.by_block}"
        return efficiency(gpu, name), gpu.tflops_at(weights.arithmetic)
    # The weights are unpacked to 16 bits on the way.
    return efficiency(gpu, "experts_packed" if routed else "matrix_16"), gpu.tflops
