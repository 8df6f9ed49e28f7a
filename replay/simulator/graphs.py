"""Which steps vLLM runs in CUDA graphs."""

from typing import TYPE_CHECKING, Any

from tracefit.replay.deployment.flags import number_in, release

if TYPE_CHECKING:
    from tracefit.replay.simulator.deployment import Deployment

_USUAL_TOKENS = 512


def graph_tokens(deployment: "Deployment") -> float:
    """The tokens of the largest such step; 0 if there is none."""
    given = deployment.line.flags
    compilation = given.get("compilation_config")
    asked: dict[str, Any] = {**(compilation if isinstance(compilation, dict) else {}), **given}
    off = (
        str(asked.get("cudagraph_mode", "")).upper() == "NONE" or str(asked.get("optimization_level")) == "0"
    )
    if deployment.flags.enforce_eager or off:
        return 0
    for name in ("max_cudagraph_capture_size", "cudagraph_capture_sizes", "cuda_graph_sizes"):
        if sizes := asked.get(name):
            return max(number_in(size) or 0 for size in (sizes if isinstance(sizes, list) else [sizes]))
    config = deployment.scheduler
    wide = (
        deployment.gpu and deployment.gpu.family == "blackwell" and release(deployment.vllm_version) > (0, 20)
    )
    return min(
        2 * config.max_num_seqs * (1 + config.num_speculative_tokens), _USUAL_TOKENS * (2 if wide else 1)
    )
