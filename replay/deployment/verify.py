"""The flags that were asked for, against the settings that the server reports."""

import re
from typing import Any

from tracefit.replay.deployment.flags import Flag, Flags, ParallelConfig, flag, table
from tracefit.replay.deployment.harmless import harmless_flags

_ABSENT = object()


def _reported(row: Flag, settings: Flags) -> Any:
    found: Any = settings
    for key in (row.reported_as or row.name).split("."):
        found = found.get(key, _ABSENT) if isinstance(found, dict) else _ABSENT
    return settings.get(row.name, _ABSENT) if found is _ABSENT else found


def _same(row: Flag, wanted: Any, found: Any) -> bool:
    if isinstance(wanted, dict) and isinstance(found, dict):
        return all(key in found and _same(row, value, found[key]) for key, value in wanted.items())
    return wanted == "auto" or row.canonical(wanted) == row.canonical(found)


def _agrees(row: Flag, wanted: Any, settings: Flags) -> bool | None:
    """None where the two cannot be compared."""
    if (found := _reported(row, settings)) is _ABSENT:
        return None
    worked_out = {
        "max_model_len": str(wanted) == "-1",
        "block_size": bool(settings.get("mamba_block_size")),  # it is raised to hold a recurrent state
        "revision": bool(
            re.fullmatch("[0-9a-f]{40}", str(found)) and not re.fullmatch("[0-9a-f]{40}", str(wanted))
        ),
    }
    if _same(row, wanted, found) or worked_out.get(row.name):
        return True
    # vLLM rewrites these as it sees fit, so a difference proves nothing.
    loose = row.effect == "kernel_tuning" or isinstance(wanted, list | dict) or isinstance(found, list | dict)
    return None if loose else False


def _verdicts(flags: Flags, settings: Flags) -> dict[str, bool | None]:
    # A version is for the simulator, and llama.cpp and transformers have log levels of their own.
    checked = (flag(name) for name in flags if name != "vllm_version" and not name.endswith("log_level"))
    return {row.name: _agrees(row, flags[row.name], settings) for row in checked if row.effect != "harmless"}


def mismatches(flags: Flags, settings: Flags) -> list[str]:
    """Each flag that the server contradicts."""
    wrong = [name for name, agrees in _verdicts(flags, settings).items() if agrees is False]
    found = harmless_flags({name: _reported(flag(name), settings) for name in wrong})
    return [f"{name} is {found[name]}, not {harmless_flags(flags)[name]}" for name in wrong]


def unverified(flags: Flags, settings: Flags) -> list[str]:
    """The flags of which the server says nothing."""
    return [name for name, agrees in _verdicts(flags, settings).items() if agrees is None]


def effective_config(flags: Flags, settings: Flags) -> dict[str, Any]:
    """The settings worth storing, by flag name."""
    names = (*(name for name, row in table().items() if row.stored), "num_gpu_blocks", *flags)
    found = {name: _reported(flag(name), settings) for name in names if not flag(name).secret}
    if isinstance(speculation := found.get("speculative_config"), dict):  # it embeds whole model configs
        kept = ("method", "model", "num_speculative_tokens", *flags.get("speculative_config", ()))
        found["speculative_config"] = {key: speculation[key] for key in kept if key in speculation}
    return harmless_flags({name: value for name, value in found.items() if value is not _ABSENT})


def stated_kv_tokens(settings: Flags) -> int | None:
    """The cache size of one engine. Older versions give only the blocks, summed over data-parallel ranks."""
    if stated := settings.get("kv_cache_size_tokens"):
        return int(stated)
    blocks, block_size = settings.get("num_gpu_blocks"), settings.get("block_size")
    return blocks * block_size // ParallelConfig.of(settings).data if blocks and block_size else None
