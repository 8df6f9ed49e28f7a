"""The configs that are run, made from an experiment file's `[server]`, `[configs]` and `[grid]`."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tracefit.analysis.experiments.file import ExperimentFile, ServerSection
from tracefit.replay.backends import backends
from tracefit.replay.backends.backend import Backend, ConfigKeys
from tracefit.replay.core.errors import InputError
from tracefit.replay.core.options import explain
from tracefit.replay.deployment import shell
from tracefit.replay.deployment.flags import Flags, flag, normal_flags
from tracefit.replay.deployment.harmless import (
    KEY_VARIABLES,
    harmless_command,
    harmless_env,
    harmless_flags,
    harmless_url,
)
from tracefit.replay.deployment.serve_line import ServeLine, read_line, read_line_to_run
from tracefit.replay.servers.config import ENGINES, Config
from tracefit.replay.servers.endpoint import base_url

MOST_CONFIGS = 1000
_ADDRESS_FLAGS = (
    "host",
    "port",
    "uds",
    "root_path",
    "ssl_keyfile",
    "ssl_certfile",
    "ssl_ca_certs",
    "ssl_cert_reqs",
)


def backend_of(file: ExperimentFile, folder: Path) -> Backend[Any]:
    return backends()[file.server.kind](file.server, folder)


def configs_of(file: ExperimentFile, backend: Backend[Any]) -> list[Config]:
    """The baseline first."""
    listed = file.configs or {"" if file.grid else "default": {}}
    if (count := len(listed) * math.prod(map(len, file.grid.values()))) > MOST_CONFIGS:
        raise InputError(
            f"The grid makes {count:,} configs, and the limit is {MOST_CONFIGS:,}. List fewer values."
        )
    configs: dict[str, Config] = {}
    axes = [
        zip(values, _labels(key, values, backend.folder), strict=True) for key, values in file.grid.items()
    ]
    for (name, own), chosen in itertools.product(listed.items(), itertools.product(*axes)):
        point = {key: value for key, (value, _) in zip(file.grid, chosen, strict=True)}
        full_name = " ".join(filter(None, (name, *(label for _, label in chosen))))
        own = dict(own)
        nested = own.pop("flags") if isinstance(own.get("flags"), dict) else {}
        try:
            configs[full_name] = _config(file, backend, full_name, nested | own | point)
        except (InputError, ValidationError) as error:
            problem = explain(error) if isinstance(error, ValidationError) else error
            raise InputError(f"Config {full_name}: {problem}") from None
    backend.check([*configs.values()], file.protocol, file.budget.max_usd if file.budget else None)
    return [*configs.values()]


def _labels(key: str, values: Sequence[Any], folder: Path) -> list[str]:
    """The grid's values as they stand in the configs' names. If those would be alike, they are numbered."""
    shown = [_harmless(key.replace("-", "_"), value, folder) for value in values]
    texts = [str(each).lower() if isinstance(each, bool) else str(each) for each in shown]
    if len(set(texts)) < len(set(map(str, values))):
        texts = [f"#{number}" for number in range(1, len(values) + 1)]
    return [f"{key}={text}" for text in texts]


def _harmless(key: str, value: Any, folder: Path) -> Any:
    match key, value:
        case "serve", _:
            return read_line(str(value), folder)
        case "url", str():
            return harmless_url(base_url(value))
        case "env", dict():
            return harmless_env({name: str(each) for name, each in value.items()})
        case "command", str():
            return " ".join(harmless_command(tuple(value.split())))
        case "gpu" | "host" | "image" | "engine" | "api", str():
            return value
    name = next(iter(normal_flags({key: 0}))) if "." not in key else key
    return harmless_flags({name: value})[name]


def _config(file: ExperimentFile, backend: Backend[Any], name: str, written: Flags) -> Config:
    """Later ones override earlier ones: the line of `[server]`, its keys, the config's line, and its keys."""
    server, folder = file.server, backend.folder
    settable = {
        *ConfigKeys.model_fields,
        *(key for each in backends().values() for key in each.Keys.per_config),
    }
    own = {
        key.replace("-", "_"): value for key, value in written.items() if key.replace("-", "_") in settable
    }
    own_flags = {key: value for key, value in written.items() if key.replace("-", "_") not in settable}
    shared = server.model_dump()
    if own.get("engine", server.engine) != server.engine:  # they are written for the other engine
        shared |= dict.fromkeys(("command", "api", "force", "serve")) | {"flags": {}}
    if "gpu" in own:  # it is there to be compared, so the server's fallbacks could make it the baseline's
        shared.pop("gpu_fallbacks")
    keys = ServerSection(**shared | own)
    line = _line(keys.serve, backend)
    if "serve" in own and line.model and "model" not in own:
        keys = keys.model_copy(update={"model": line.model})
    values = {**dict(keys), "model": keys.model or line.model}
    _check_keys(backend, values)

    is_vllm = keys.engine == "vllm"
    layers = [
        line.flags,
        _flags(keys.flags, is_vllm) | ({"revision": keys.revision} if keys.revision else {}),
    ]
    layers = [*(layers[::-1] if "serve" in own else layers), _flags(own_flags, is_vllm)]
    flags = {key: value for layer in layers for key, value in layer.items()}
    if "revision" in own:
        flags["revision"] = keys.revision

    engine = ENGINES[keys.engine]
    if keys.revision and not engine.takes_revision:
        raise InputError(
            f"{engine.name} has no flag for a revision. Download that commit and give its path as the model, "
            "and set revision only in the other engines' configs."
        )
    command, env = _command(keys.command or (line.command if keys.serve else engine.command))
    env |= {**line.env, **server.env, **(line.env if "serve" in own else {}), **own.get("env", {})}
    for key, variable in KEY_VARIABLES.items():
        if variable in env:
            raise InputError(f"Remove {variable} from env. Name the secret in {key} under [server].")
    if backend.source == "measured":
        flags, env = shell.fill(flags), shell.fill(env)
    model = values["model"]
    if backend.runs_here:
        model = _beside(folder, model)
        command = [_beside(folder, command[0]) or "", *command[1:]] if "/" in command[0] else command
    force = engine.force if keys.force is None else keys.force
    model_flag = ("--model",) if command[-1].startswith("vllm.entrypoints.") else engine.model_flag
    config = Config(
        name=name,
        model=model,
        flags=flags,
        engine=replace(
            engine, command=tuple(command), model_flag=model_flag, api=keys.api or engine.api, force=force
        ),
        env=env,
        tokenizer=_beside(folder, keys.tokenizer),
        prompts=backend.path(file.workload.prompts),
        backend_keys=backend.Keys(**{key: values[key] for key in backend.Keys.model_fields}),
        **{key: values[key] for key in ("gpu", "gpu_count", "price_per_hour", "url", "host", "image")},
    )
    config.parallel  # noqa: B018  # it refuses a size that is no count
    return backend.configure(config.without_prefix_cache() if file.protocol.cache == "disabled" else config)


def _line(text: str | None, backend: Backend[Any]) -> ServeLine:
    read = read_line_to_run if backend.source == "measured" else read_line
    return for_an_experiment(read(text or "", backend.folder))


def for_an_experiment(line: ServeLine) -> ServeLine:
    """tracefit chooses where a server listens, and takes its keys by name under [server]."""
    flags = {name: v for name, v in line.flags.items() if name not in (*_ADDRESS_FLAGS, *KEY_VARIABLES)}
    env = {name: value for name, value in line.env.items() if name not in KEY_VARIABLES.values()}
    return replace(line, flags=flags, env=env)


def _flags(written: Flags, is_vllm: bool) -> dict[str, Any]:
    plain = {key.removeprefix("--").replace("-", "_"): value for key, value in written.items()}
    flags = normal_flags(written) if is_vllm else plain
    for name in flags:
        if flag(name).secret:
            raise InputError(
                f"Remove the flag {name}: secrets are named under [server], never written in the file."
            )
        if name in ("host", "port"):
            raise InputError(f"Remove the flag {name}: tracefit chooses the address.")
    return flags


def _command(command: str | Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """A command's words, and the variables in front of them."""
    if not isinstance(command, str):
        return list(command), {}
    words, env = [shell.expand(word, {}) for word in shell.split(command)], {}
    while words and (assignment := shell.ASSIGNMENT.fullmatch(words[0])):
        env[assignment[1]], words = assignment[2], words[1:]
    if not words or shell.END in words:
        raise InputError(
            "command is one program and its first words, with no shell. Put anything more in a script."
        )
    return words, env


def _check_keys(backend: Backend[Any], values: Mapping[str, Any]) -> None:
    if missing := [key for key in backend.needs if not values[key]]:
        raise InputError(f'kind = "{backend.kind}" needs {missing[0]} under [server].')
    # The simulator and the emulator ignore the others' keys, so that a file can be tried on them as it is.
    for key in values.keys() - backend.Keys.model_fields.keys() if backend.source == "measured" else ():
        if values[key] and (
            kinds := [kind for kind, each in backends().items() if key in each.Keys.exclusive]
        ):
            raise InputError(
                f'{key} has no effect with kind = "{backend.kind}". Remove it, or use {" or ".join(kinds)}.'
            )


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
