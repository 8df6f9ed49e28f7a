"""The formats of weights, and which a checkpoint has in each module, from its quantization config."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from tracefit.replay.deployment.models.families import NotModelled


@dataclass(frozen=True)
class WeightFormat:
    """How weights are stored, under vLLM's name for it."""

    name: str | None
    bits: float  # with the scales
    arithmetic: Literal[16, 8, 4] = 16  # the bits of the activations that it meets, on a GPU that can
    by_block: bool = False  # FP8 with a scale for each block of weights, which takes other kernels

    @property
    def is_mxfp4(self) -> bool:
        return self.bits == 4.25 and "fp4" in str(self.name)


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


_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "language_model.", "backbone.", "")
_PREFIX = re.compile(r"^((model|language_model|backbone)\.)+")
_LEFT_OUT = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules")
_EXPERTS = ("*.experts",)


class Modules:
    """Some modules and all within them, named outright, by a shell pattern, or after `re:`."""

    def __init__(self, patterns: Iterable[str]) -> None:
        patterns = list(patterns)
        self._expressions = [re.compile(each[3:]) for each in patterns if each.startswith("re:")]
        names = {_PREFIX.sub("", each) for each in patterns if not each.startswith("re:")}
        self._names = {name for name in names if "*" not in name}
        self._globs = re.compile("|".join(map(fnmatch.translate, names - self._names)) or "$^")

    def __contains__(self, module: str) -> bool:
        parts = module.split(".")
        for end in range(1, len(parts) + 1):
            if self._globs.match(".".join(parts[:end])):
                return True
            if any(".".join(parts[start:end]) in self._names for start in range(end)):
                return True
        return any(each.match(prefix + module) for each in self._expressions for prefix in _PREFIXES)


@dataclass(frozen=True)
class Precision:
    """The first rule that names a module gives its format."""

    name: str | None = None  # as vLLM calls the method
    usual: WeightFormat = SIXTEEN_BIT  # of the layers' matrices that no rule names
    rules: tuple[tuple[Modules, WeightFormat], ...] = ()
    kv_cache_dtype: str = "auto"

    def of(self, module: str) -> WeightFormat:
        usual = self.usual if module.startswith("layers.") else SIXTEEN_BIT
        return next((each for modules, each in self.rules if module in modules), usual)

    @classmethod
    def named(cls, name: str, has_experts: bool) -> "Precision":
        """What --quantization makes of a 16-bit checkpoint."""
        each = FORMATS[name]
        if name in FOR_EXPERTS_ONLY and has_experts:
            return cls(name, SIXTEEN_BIT, ((Modules(_EXPERTS), each),))
        return cls(each.name, each)


def read_precision(config: Mapping[str, Any], model_opt: Mapping[str, Any], fp4_experts: bool) -> Precision:
    """`config` is quantization_config. hf_quant_config.json, in `model_opt`, fills in and overrides it."""
    model_opt = model_opt.get("quantization") or model_opt
    both = {**config, **{key: value for key, value in model_opt.items() if value is not None}}
    if not both:
        return Precision()
    method = str(both.get("quant_method") or ("modelopt" if "quant_algo" in both else "an unnamed method"))
    algorithm = str(both.get("quant_algo") or "").lower()
    left_out = Modules(name for key in _LEFT_OUT for name in both.get(key) or ())
    rules, usual = [(left_out, SIXTEEN_BIT)], SIXTEEN_BIT
    if algorithm == "mixed_precision":
        by_format: dict[WeightFormat, list[str]] = {}
        for module, entry in both["quantized_layers"].items():
            by_format.setdefault(_known(entry["quant_algo"]), []).append(module)
        rules = [(Modules(modules), each) for each, modules in by_format.items()]
        usual = BLOCK_FP8 if method == "fp8" else usual  # what it was before ModelOpt saw it
    elif algorithm:
        usual = _known(algorithm)
    elif groups := both.get("config_groups"):
        for group in groups.values():
            if "Linear" in (targets := group.get("targets") or ["Linear"]):
                usual = _of_group(group)
            else:
                rules.append((Modules(targets), _of_group(group)))
    elif bits := both.get("bits") or (8 if both.get("load_in_8bit") else None):
        if bits not in (4, 8):
            raise NotModelled(f"{bits}-bit {method} weights")
        usual = FORMATS["int4" if bits == 4 else "w8a16"]
    elif method in FOR_EXPERTS_ONLY:
        rules.append((Modules(_EXPERTS), FORMATS[method]))
    elif "quant_method" in both:
        usual = BLOCK_FP8 if both.get("weight_block_size") else _known(method)
        rules += [(Modules(_EXPERTS), MXFP4)] * fp4_experts
    if method == "modelopt":
        method += {"nvfp4": "_fp4", "mixed_precision": "_mixed", "mxfp8": "_mxfp8"}.get(algorithm, "")
    return Precision(method, usual, tuple(rules), _kv_cache_dtype(both))


def _known(name: str) -> WeightFormat:
    if name.lower() not in FORMATS:
        raise NotModelled(f"{name} weights")
    return FORMATS[name.lower()]


def _of_group(group: Mapping[str, Any]) -> WeightFormat:
    """One of the groups of compressed-tensors."""
    weights, inputs = group["weights"], group.get("input_activations") or {}
    bits, size = weights["num_bits"], weights.get("group_size") or 0
    if bits not in (4, 8):
        raise NotModelled(f"{bits}-bit weights")
    scale_bits = 8 if weights.get("type") == "float" else 16
    stored = WeightFormat(
        f"{weights.get('type', 'int')}{bits}", bits + (scale_bits / size if size > 0 else 0)
    )
    stored = replace(stored, by_block=weights.get("strategy") == "block")
    return replace(stored, arithmetic=inputs["num_bits"]) if inputs.get("num_bits") in (4, 8) else stored


def _kv_cache_dtype(config: Mapping[str, Any]) -> str:
    scheme = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
    if not scheme:
        return "auto"
    if str(scheme).upper() == "FP8" or (isinstance(scheme, dict) and scheme.get("num_bits") == 8):
        return "fp8"
    raise NotModelled("a KV cache format other than FP8")
