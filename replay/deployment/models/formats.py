"""The formats in which weights are stored, by vLLM's names for them."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class WeightFormat:
    name: str | None
    bits: float  # with the scales
    arithmetic: Literal[16, 8, 4] = 16  # the bits of the activations that it meets, on a GPU that can
    by_block: bool = False  # FP8 with a scale for each block of weights, which takes other kernels


SIXTEEN_BIT = WeightFormat(None, 16)
FP8 = WeightFormat("fp8", 8, 8)
BLOCK_FP8 = WeightFormat("fp8", 8, 8, by_block=True)
INT4 = WeightFormat("int4", 4.25)
NVFP4 = WeightFormat("nvfp4", 4.5, 4)
MXFP4 = WeightFormat("mxfp4", 4.25)
_NAMES = {
    SIXTEEN_BIT: "none",
    FP8: "fp8 fbgemm_fp8 modelopt fp8_per_tensor fp8_per_channel int8 w8a8 "
    "modelopt_int8 int8_sq fp8_per_channel_per_token",
    BLOCK_FP8: "fp8_per_block deepseek_v4_fp8 fp8_pb_wo",
    WeightFormat(None, 8.25, 8): "mxfp8 modelopt_mxfp8",
    WeightFormat(None, 8): "experts_int8 int8_per_channel_weight_only w8a16",
    INT4: "awq awq_marlin auto_awq gptq gptq_marlin auto_gptq bitsandbytes moe_wna16 int4 w4a16 w4a16_awq",
    WeightFormat(None, 4.25, 8): "w4afp8 w4a8_awq",
    NVFP4: "nvfp4 modelopt_fp4 nvfp4_per_token",
    WeightFormat(None, 4.5): "w4a16_nvfp4 nvfp4_weight_only",
    MXFP4: "mxfp4 gpt_oss_mxfp4",
}
FORMATS = {
    name: replace(each, name=name if each.bits < 16 else None)
    for each, names in _NAMES.items()
    for name in names.split()
}
FOR_EXPERTS_ONLY = ("mxfp4", "gpt_oss_mxfp4", "experts_int8")
