"""Each kind of `[server]` as a function from a config to something that can be measured."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tracefit.analysis.experiments.estimate import position_seconds
from tracefit.analysis.experiments.file import ExperimentFile
from tracefit.analysis.experiments.machines import Machines, needs_of, renter_of, ssh_config_of
from tracefit.analysis.experiments.schedule import Experiment, hardware_of
from tracefit.analysis.experiments.targets import LiveTarget, SimulatedTarget, Target
from tracefit.analysis.locks import server_of, sole_load
from tracefit.analysis.rental.money import Allowance, over_budget
from tracefit.analysis.store import Store
from tracefit.replay.errors import InputError
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.endpoint import CannotStart, Endpoint, Server, base_url
from tracefit.replay.servers.local import LocalServer
from tracefit.replay.servers.providers import PROVIDERS
from tracefit.replay.servers.providers.catalogue import built_in_name
from tracefit.replay.servers.url import UrlServer, check_switchable

if TYPE_CHECKING:
    from tracefit.replay.simulator.deployment import Deployment

Place = Callable[[Config], AbstractContextManager[Target]]
ReadSecret = Callable[[str], str]

_PRICED_BY_THE_USER = ("url", "local", "ssh")
# An interrupted run's end was recorded when it was found, which may have been days later.
_SPENT = """
SELECT coalesce(sum(r.price_per_hour / 3600 * (r.setup_s + CASE WHEN r.status = 'interrupted'
    THEN coalesce(e.duration_s, 0) ELSE coalesce(epoch(r.ended_at) - epoch(r.started_at), 0) END)), 0)
FROM runs AS r LEFT JOIN parts.run_ends AS e USING (run_id)
WHERE r.experiment = ? AND r.execution = ?
"""


def check_place(experiment: Experiment) -> None:
    """Refuse at once what would fail only after a server had started. It sends nothing and reads no key."""
    kind = experiment.file.server.kind
    for config in experiment.configs:
        if kind == "url":
            base_url(config.url or "")
        elif kind in ("emulator", "simulator"):
            deployment_of(experiment, config)
    check_rules(experiment.file, experiment.configs)
    if kind == "simulator" and experiment.file.protocol.cache == "warm":
        raise InputError(
            'The simulator starts with an empty cache. Use cache = "cold" with a lead_in, or the emulator.'
        )


def check_rules(file: ExperimentFile, configs: Sequence[Config]) -> None:
    """Refuse a budget or a set of machines that cannot work, whatever the traffic."""
    kind, budget = file.server.kind, file.budget
    if kind in PROVIDERS and not budget:
        raise InputError("Renting needs a limit. Add [budget] with max_usd, the most that it may cost.")
    if kind in _PRICED_BY_THE_USER and budget and not all(config.price_per_hour for config in configs):
        raise InputError("[budget] cannot be kept without a price. Add price_per_hour under [server].")
    machines = {hardware_of(config) for config in configs}
    if kind in PROVIDERS and len({(hardware_of(config), config.image) for config in configs}) > len(machines):
        raise InputError(
            "A rented pod has one image, so configs that share its GPU cannot differ in image. Compare "
            'images with kind = "ssh", on a host that has Docker.'
        )
    if kind == "ssh" and len({(c.gpu, c.host) for c in configs}) > len({c.host for c in configs}):
        raise InputError("The configs name different GPUs on one host. Give each a host of its own.")


def check_startable(experiment: Experiment) -> None:
    """Refuse at once if this machine cannot bring the configs up."""
    if experiment.file.server.kind == "url":
        check_switchable(experiment.configs)
    if experiment.file.server.kind in ("ssh", *PROVIDERS):
        if not shutil.which("ssh"):
            raise InputError("There is no program ssh. Install OpenSSH's client.")
        if (ssh_config := ssh_config_of(experiment)) and not ssh_config.exists():
            raise InputError(f"There is no file {ssh_config}. Correct ssh_config under [server].")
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


def check_affordable(
    store: Store, experiment: Experiment, execution: int, starts: Sequence[Config], read_secret: ReadSecret
) -> None:
    """Refuse to begin `starts` if a secret is missing, if nothing is in stock, or if they cost too much."""
    _secrets(experiment, read_secret)
    if key := _provider_key(experiment, read_secret):
        needs = needs_of(store, experiment, execution, starts)
        renter_of(store, experiment, execution, key).offers_for(list(needs.values()))
    else:
        _allowance(store, experiment, execution, starts)


@contextmanager
def open_place(
    store: Store, experiment: Experiment, execution: int, starts: Sequence[Config], read_secret: ReadSecret
) -> Iterator[Place]:
    """The experiment's server, for as long as the block lasts, and with no other load of ours on it.

    `starts` are the configs that will be asked for, in order. `read_secret` turns a name into its value.
    """
    section = experiment.file.server
    if section.kind == "simulator":
        yield lambda config: _simulated(experiment, config)
        return
    secrets = _secrets(experiment, read_secret)
    with ExitStack() as stack:
        server_for: Callable[[Config], Server]
        if section.kind in ("ssh", *PROVIDERS):
            key = _provider_key(experiment, read_secret)
            machines = Machines(store, experiment, execution, starts, secrets, key)
            server_for = stack.enter_context(machines).server_for
        else:
            server = _nearby_server(experiment, secrets, read_secret)
            server_for = lambda _: server  # noqa: E731
            stack.enter_context(sole_load(store, *_shared_servers(experiment)))
        allowance = _allowance(store, experiment, execution, starts)
        yield lambda config: _live(experiment, server_for(config), config, allowance)


def _secrets(experiment: Experiment, read_secret: ReadSecret) -> dict[str, str]:
    section = experiment.file.server
    names = {"VLLM_API_KEY": section.api_key, "HF_TOKEN": section.hf_token}
    needed = not experiment.simulated
    return {variable: read_secret(name) for variable, name in names.items() if name and needed}


def _provider_key(experiment: Experiment, read_secret: ReadSecret) -> str | None:
    section = experiment.file.server
    if section.kind not in PROVIDERS:
        return None
    return read_secret(section.provider_key or PROVIDERS[section.kind].key_variable)


def _nearby_server(experiment: Experiment, secrets: dict[str, str], read_secret: ReadSecret) -> Server:
    section = experiment.file.server
    if section.kind != "url":
        return LocalServer(section.kind, section.startup_timeout, secrets)
    key = secrets.get("VLLM_API_KEY") or (os.environ.get("VLLM_API_KEY") and read_secret("VLLM_API_KEY"))
    return UrlServer(experiment.configs, section.startup_timeout, key or None)


def _shared_servers(experiment: Experiment) -> set[str]:
    """What another run could load as well. A remote host has a lock of its own."""
    if experiment.file.server.kind == "url":
        return {server_of(base_url(config.url or "")) for config in experiment.configs}
    if experiment.file.server.kind != "local" or not shutil.which("nvidia-smi"):
        return set()
    visible = (
        {**os.environ, **config.env}.get("CUDA_VISIBLE_DEVICES") or "0" for config in experiment.configs
    )
    return {f"GPU {index}" for indexes in visible for index in indexes.split(",")}


def _allowance(
    store: Store, experiment: Experiment, execution: int, starts: Sequence[Config]
) -> Allowance | None:
    """The budget of a server that is not rented here. Its time is priced while the experiment uses it."""
    budget = experiment.file.budget
    if not budget or experiment.file.server.kind not in _PRICED_BY_THE_USER:
        return None
    spent = store.query(_SPENT, [experiment.file.name, execution]).item()
    planned = sum((c.price_per_hour or 0) * position_seconds(experiment, c) / 3600 for c in starts)
    if starts and spent + planned > budget.max_usd:
        raise over_budget(planned, spent, budget.max_usd)
    return Allowance(budget.max_usd, spent)


@contextmanager
def _simulated(experiment: Experiment, config: Config) -> Iterator[Target]:
    deployment = deployment_of(experiment, config)
    if refusal := deployment.refusal():
        raise CannotStart(f"{config.name} would not start. {refusal}")
    yield SimulatedTarget(deployment)


@contextmanager
def _live(
    experiment: Experiment, server: Server, config: Config, allowance: Allowance | None
) -> Iterator[Target]:
    emulated = experiment.file.server.kind == "emulator"
    if allowance:
        allowance.switch(config.price_per_hour or 0)
        allowance.check()
    with server.serve(_as_emulator(experiment, config) if emulated else config) as endpoint:
        # On another machine the driver's word counts: it may be a fallback, or not what the file says.
        found = endpoint.gpu if endpoint.transport else None
        seen = replace(config, model=None if emulated else config.model, gpu=found or config.gpu)
        target = LiveTarget(_within(allowance, endpoint), seen, experiment.file.protocol)
        names = {built_in_name(gpu or "") for gpu in (found, config.gpu)} if found else set()
        if len(names - {None}) > 1:
            target.warnings.append(f"The GPU is {found}, and not {config.gpu}. The figures are for {found}.")
        revision = str(config.flags.get("revision") or target.facts.settings.get("revision"))
        is_file = Path(target.facts.weights).is_absolute()
        if not (target.facts.emulated or is_file or re.fullmatch(r"[0-9a-f]{7,64}", revision)):
            target.warnings.append(
                "The model's revision is not pinned, so a new upload could change it between runs. Set "
                "revision "
                "under [server] to a commit."
            )
        yield target


def _within(allowance: Allowance | None, endpoint: Endpoint) -> Endpoint:
    def check() -> None:
        endpoint.check()
        if allowance:
            allowance.check()

    return replace(endpoint, check=check)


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
