"""The flags that were asked for, against the settings that the server reports."""

import math
import re
from collections.abc import Mapping
from typing import Any

# Stored with every run, because they shape its speed whether or not the config names them.
_ALWAYS_KEPT = (
    "max_num_seqs max_num_batched_tokens enable_chunked_prefill async_scheduling "
    "long_prefill_token_threshold "
    "block_size num_gpu_blocks enable_prefix_caching gpu_memory_utilization kv_cache_dtype "
    "max_model_len dtype "
    "quantization enforce_eager tensor_parallel_size pipeline_parallel_size data_parallel_size "
    "stream_interval "
    "scheduler_reserve_full_isl watermark revision"
)
_SETTING_OF_FLAG = {"kv_cache_dtype": "cache_dtype", "scheduling_policy": "policy"}
_SPELLINGS = {"half": "float16", "float": "float32"}
# These change no timing, so not reading them back casts no doubt on a run.
_HARMLESS = re.compile(
    r".*_log_level|enable_prompt_tokens_details|download_dir|vllm_version|served_model_name"
)
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kKmMgG])")


def _setting(flag: str) -> str:
    return _SETTING_OF_FLAG.get(flag, flag)


def _number(value: Any) -> float | None:
    if isinstance(value, str) and (size := _SIZE.fullmatch(value)):  # vLLM reads 8k as 8,000 and 8K as 8,192
        return float(size[1]) * math.pow(
            1024 if size[2].isupper() else 1000, "kmg".index(size[2].lower()) + 1
        )
    try:
        return float(value)
    except (TypeError, ValueError):
        return None


def _agrees(flag: str, wanted: Any, found: Any) -> bool | None:
    """None where the two cannot be compared."""
    if wanted == found or wanted == "auto" or (flag == "max_model_len" and wanted == -1):
        return True
    if isinstance(wanted, dict) and isinstance(found, dict):
        return all(key in found and _agrees(key, value, found[key]) for key, value in wanted.items()) or None
    if isinstance(wanted, list | dict) or isinstance(found, list | dict):
        return None
    if (a := _number(wanted)) is not None and (b := _number(found)) is not None:
        return math.isclose(a, b)
    want, have = _SPELLINGS.get(str(wanted), str(wanted)).lower(), str(found).lower().removeprefix("torch.")
    return want == have or (flag == "quantization" and have == f"{want}_marlin")  # vLLM picks the kernel


def _verdicts(flags: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, bool | None]:
    return {
        flag: _agrees(flag, wanted, settings[_setting(flag)]) if _setting(flag) in settings else None
        for flag, wanted in flags.items()
        if not _HARMLESS.fullmatch(flag)
    }


def mismatches(flags: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    """Each flag that the server contradicts."""
    return [
        f"{flag} is {settings[_setting(flag)]}, not {flags[flag]}"
        for flag, agrees in _verdicts(flags, settings).items()
        if agrees is False
    ]


def unverified(flags: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    """The flags of which the server says nothing."""
    return [flag for flag, agrees in _verdicts(flags, settings).items() if agrees is None]


def effective_config(flags: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings worth storing, by flag name."""
    names = (*_ALWAYS_KEPT.split(), *flags)
    return {name: settings[_setting(name)] for name in names if _setting(name) in settings}
