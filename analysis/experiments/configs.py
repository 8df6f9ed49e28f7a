"""From an experiment file's `[server]`, `[configs]` and `[grid]` to the configs that are run."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tracefit.analysis.experiments.file import ConfigKeys, ExperimentFile
from tracefit.replay.errors import InputError
from tracefit.replay.servers.config import Config, normal_flags
from tracefit.replay.servers.engines import ENGINES
from tracefit.replay.servers.providers import PROVIDERS
from tracefit.replay.workload.options import explain

MOST_CONFIGS = 1000
_OWN_KEYS = set(ConfigKeys.model_fields)
_SECRET_VARIABLE = re.compile(r".*(_TOKEN|_KEY|SECRET|PASSWORD)", re.IGNORECASE)


def configs_of(file: ExperimentFile, folder: Path) -> list[Config]:
    """The baseline first. `folder` holds the file, and is where its relative paths start."""
    listed = file.configs or {"" if file.grid else "default": {}}
    if (count := len(listed) * math.prod(map(len, file.grid.values()))) > MOST_CONFIGS:
        raise InputError(
            f"The grid makes {count:,} configs, and the limit is {MOST_CONFIGS:,}. List fewer values."
        )
    configs: dict[str, Config] = {}
    for (name, own), values in itertools.product(listed.items(), itertools.product(*file.grid.values())):
        point = dict(zip(file.grid, values, strict=True))
        words = (
            f"{flag}={str(value).lower() if isinstance(value, bool) else value}"
            for flag, value in point.items()
        )
        full_name = " ".join(filter(None, (name, *words)))
        own = dict(own)
        nested = own.pop("flags") if isinstance(own.get("flags"), dict) else {}
        own |= point
        host = {"host": own.pop("host")} if "host" in own else {}  # our key, and not vLLM's flag
        configs[full_name] = _config(file, folder, full_name, normal_flags(nested | own) | host)
    return list(configs.values())


def _config(file: ExperimentFile, folder: Path, name: str, own: Mapping[str, Any]) -> Config:
    server = file.server
    shared = server.model_dump(include=_OWN_KEYS)
    shared_flags = normal_flags(server.flags)
    if own.get("engine", server.engine) != server.engine:  # they are written for the other engine
        shared |= dict.fromkeys(("command", "api", "force"))
        shared_flags = {}
    if "gpu" in own:  # it is there to be compared, so the server's fallbacks could make it the baseline's
        shared["gpu_fallbacks"] = []
    try:
        keys = ConfigKeys(**shared | {key: value for key, value in own.items() if key in _OWN_KEYS})
    except ValidationError as error:
        raise InputError(f"Config {name}: {explain(error)}") from None
    if not (keys.url if server.kind == "url" else keys.model):
        raise InputError(
            f'kind = "{server.kind}" needs {"url" if server.kind == "url" else "model"} under [server].'
        )
    _check_kind(server.kind, keys)
    if secret := next(filter(_SECRET_VARIABLE.fullmatch, keys.env), None):
        raise InputError(
            f"Remove {secret} from env. Secrets are named in api_key or hf_token, never written here."
        )
    flags = shared_flags | {key: value for key, value in own.items() if key not in _OWN_KEYS}
    engine, model = ENGINES[keys.engine], keys.model
    if keys.revision and keys.engine == "vllm":
        flags["revision"] = keys.revision
    if file.protocol.cache == "disabled" and keys.engine == "vllm":
        flags["enable_prefix_caching"] = False
    gpu_count = keys.gpu_count
    if server.kind in ("ssh", *PROVIDERS) and keys.engine == "vllm":
        gpu_count = _gpu_count(name, gpu_count, flags, rented=server.kind != "ssh")
    command = keys.command or engine.command
    if server.kind in ("local", "emulator", "simulator"):
        model = _beside(folder, model)
        command = [_beside(folder, command[0]) or "", *command[1:]] if "/" in command[0] else command
    force = engine.force if keys.force is None else keys.force
    if file.protocol.cache == "disabled" and keys.engine == "llama.cpp":
        force = force | {"cache_prompt": False}
    return Config(
        name=name,
        model=model,
        flags=flags,
        engine=replace(engine, command=tuple(command), api=keys.api or engine.api, force=force),
        env=server.env | keys.env,
        tokenizer=_beside(folder, keys.tokenizer),
        gpu_count=gpu_count,
        **keys.model_dump(
            include={"gpu", "gpu_fallbacks", "price_per_hour", "url", "switch_command", "host", "image"}
        ),
    )


def _check_kind(kind: str, keys: ConfigKeys) -> None:
    needed = "host" if kind == "ssh" else "gpu" if kind in PROVIDERS else None
    if needed and not getattr(keys, needed):
        raise InputError(f'kind = "{kind}" needs {needed} under [server].')
    # The simulator and the emulator ignore these, so that a file can be tried on them as it is.
    homes = {"host": ["ssh"], "image": ["ssh", *PROVIDERS], "gpu_fallbacks": list(PROVIDERS)}
    for key, kinds in homes.items():
        if getattr(keys, key) and kind not in (*kinds, "simulator", "emulator"):
            raise InputError(
                f'{key} has no effect with kind = "{kind}". Remove it, or use {" or ".join(kinds)}.'
            )


def _gpu_count(name: str, given: int | None, flags: dict[str, Any], *, rented: bool) -> int | None:
    """The machine's GPUs. `flags` is made to use them all, unless it says how many to use."""
    sizes = [
        flags[flag] for kind in ("tensor", "pipeline", "data") if (flag := f"{kind}_parallel_size") in flags
    ]
    if not all(isinstance(size, int) for size in sizes):
        raise InputError(f"Config {name}: a parallel size is a whole number, as in tensor_parallel_size = 2.")
    if given and given < math.prod(sizes):
        raise InputError(f"Config {name} needs {math.prod(sizes)} GPUs, and gpu_count is {given}. Raise it.")
    if given and given > 1 and not sizes:
        flags["tensor_parallel_size"] = given
    return given or (math.prod(sizes) if rented else None)


def _beside(folder: Path, name: str | None) -> str | None:
    """`name` as a full path if it is a file or folder beside the experiment file."""
    return str((folder / name).absolute()) if name and (folder / name).exists() else name


def varied(configs: Sequence[Config]) -> list[str]:
    """What the configs differ in on purpose."""
    described = [
        {**config.flags, "engine": config.engine.name, "command": config.engine.command}
        | {key: getattr(config, key) for key in ("model", "gpu", "gpu_count", "url", "host", "image", "env")}
        for config in configs
    ]
    keys = {key for each in described for key in each}
    return sorted(key for key in keys if any(each.get(key) != described[0].get(key) for each in described))
