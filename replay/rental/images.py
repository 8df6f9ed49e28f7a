"""vLLM's container images, and the GPUs and drivers that each runs on."""

import re

from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment.flags import NEWEST_VLLM, release
from tracefit.replay.deployment.gpus import is_amd

_OFFICIAL = re.compile(r"(?:.*/)?vllm/vllm-openai(?::(?P<tag>[\w.-]+))?(?:@.*)?")


def image_for(gpu: str | None, named: str | None) -> str:
    """The image that the user named, if it suits this GPU's vendor; by default vLLM's own."""
    default = f"vllm/vllm-openai{'-rocm' * is_amd(gpu)}:v{NEWEST_VLLM}"
    for_amd = "rocm" in (named or "")
    if named and gpu and for_amd != is_amd(gpu) and (for_amd or _OFFICIAL.fullmatch(named)):
        vendor = "AMD" if for_amd else "NVIDIA"
        raise InputError(f"{named} is built for {vendor}'s GPUs, and {gpu} is none. Set image to {default}.")
    return named or default


def has_newest_vllm(image: str) -> bool:
    tag = re.search(r"vllm-openai(?:-rocm)?:v(\d+\.\d+)", image)
    return bool(tag and release(tag[1]) == release(NEWEST_VLLM))


def cuda_floor(image: str, gpu: str, asked: str | None) -> str | None:
    """The oldest CUDA that the machine's driver may have. GeForce cards lack forward compatibility."""
    needed, official = None, _OFFICIAL.fullmatch(image)
    tag = (official["tag"] or "latest") if official else ""
    if built_for := re.search(r"cu(\d\d)(\d)", tag):
        needed = f"{built_for[1]}.{built_for[2]}"
    elif tag.startswith(("latest", "nightly")) or release(tag) >= release(NEWEST_VLLM):
        needed = "13.2" if re.search(r"GeForce|RTX.?[345]0[6-9]0", gpu) else "13.0"
    if asked and needed and release(asked) < release(needed):
        raise InputError(f"{image} needs CUDA {needed} on {gpu}. Raise min_cuda_version, or drop it.")
    return None if is_amd(gpu) else asked or needed
