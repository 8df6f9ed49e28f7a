"""Each kind of `[server]` as a function from a config to something that can be measured."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tracefit.analysis.experiments.schedule import Experiment
from tracefit.analysis.experiments.targets import LiveTarget, SimulatedTarget, Target
from tracefit.replay.errors import InputError
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.endpoint import CannotStart, Server, base_url
from tracefit.replay.servers.local import LocalServer
from tracefit.replay.servers.url import UrlServer, check_switchable

if TYPE_CHECKING:
    from tracefit.replay.simulator.deployment import Deployment

Place = Callable[[Config], AbstractContextManager[Target]]
ReadSecret = Callable[[str], str]


def check_place(experiment: Experiment) -> None:
    """Refuse at once what would fail only after a server had started. It sends nothing and reads no key."""
    kind = experiment.file.server.kind
    for config in experiment.configs:
        if kind == "url":
            base_url(config.url or "")
        elif kind in ("emulator", "simulator"):
            deployment_of(experiment, config)
    if kind == "simulator" and experiment.file.protocol.cache == "warm":
        raise InputError(
            'The simulator starts with an empty cache. Use cache = "cold" with a lead_in, or the emulator.'
        )


def check_startable(experiment: Experiment) -> None:
    """Refuse at once if this machine cannot bring the configs up."""
    if experiment.file.server.kind == "url":
        check_switchable(experiment.configs)
    if experiment.file.server.kind == "local":
        for config in experiment.configs:
            if not shutil.which(program := config.engine.command[0], path=config.env.get("PATH")):
                raise InputError(
                    f"There is no program {program}. Install it, or give its path in command under [server]."
                )


def deployment_of(experiment: Experiment, config: Config) -> "Deployment":
    """A config as the simulator sees it, whether or not vLLM would start it."""
    from tracefit.replay.simulator.deployment import Deployment

    server, flags = experiment.file.server, dict(config.flags)
    if config.engine.name != "vllm":
        raise InputError(f'The simulator models only vLLM. Run {config.name} with kind = "local".')
    if config.gpu_count:
        flags.setdefault("tensor_parallel_size", config.gpu_count // flags.get("replicas", 1))
    calibration, gpu_file = (
        experiment.folder / name if name else None for name in (server.calibration, server.gpu_file)
    )
    return Deployment.from_flags(
        config.model or "", config.gpu, flags, calibration=calibration, gpu_file=gpu_file, check=False
    )


@contextmanager
def open_place(experiment: Experiment, read_secret: ReadSecret) -> Iterator[Place]:
    """The experiment's server, for as long as the block lasts. `read_secret` turns a name into its value."""
    section = experiment.file.server
    if section.kind == "simulator":
        yield lambda config: _simulated(experiment, config)
        return
    names = {"VLLM_API_KEY": section.api_key, "HF_TOKEN": section.hf_token}
    secrets = {variable: read_secret(name) for variable, name in names.items() if name}
    server: Server
    if section.kind == "url":
        key = secrets.get("VLLM_API_KEY") or (
            read_secret("VLLM_API_KEY") if os.environ.get("VLLM_API_KEY") else None
        )
        server = UrlServer(experiment.configs, section.startup_timeout, key)
    else:
        server = LocalServer(section.kind, section.startup_timeout, secrets)
    yield lambda config: _live(experiment, server, config)


@contextmanager
def _simulated(experiment: Experiment, config: Config) -> Iterator[Target]:
    deployment = deployment_of(experiment, config)
    if refusal := deployment.refusal():
        raise CannotStart(f"{config.name} would not start. {refusal}")
    yield SimulatedTarget(deployment)


@contextmanager
def _live(experiment: Experiment, server: Server, config: Config) -> Iterator[Target]:
    emulated = experiment.file.server.kind == "emulator"
    with server.serve(_as_emulator(experiment, config) if emulated else config) as endpoint:
        target = LiveTarget(
            endpoint, replace(config, model=None) if emulated else config, experiment.file.protocol
        )
        revision = str(config.flags.get("revision") or target.facts.settings.get("revision"))
        is_file = Path(target.facts.weights).is_absolute()
        if not (target.facts.emulated or is_file or re.fullmatch(r"[0-9a-f]{7,64}", revision)):
            target.warnings.append(
                "The model's revision is not pinned, so a new upload could change it between runs. Set "
                "revision "
                "under [server] to a commit."
            )
        yield target


def _as_emulator(experiment: Experiment, config: Config) -> Config:
    section = experiment.file.server
    files = {
        name: str(experiment.folder / path)
        for name in ("calibration", "gpu_file")
        if (path := getattr(section, name))
    }
    flags = {**config.flags, **files, **({"gpu": config.gpu} if config.gpu else {})}
    if config.gpu_count:
        flags.setdefault("tensor_parallel_size", config.gpu_count)
    command = (sys.executable, "-P", "-m", "tracefit.flows.cli", "emulate")
    return replace(
        config, flags=flags, engine=replace(config.engine, command=command, model_flag=("--model",))
    )
