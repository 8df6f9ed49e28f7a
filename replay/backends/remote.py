"""Backends whose servers run on another machine, the user's or a rented one. One is held at a time.

`ssh` reaches it by the system's ssh. `exec` takes any command that passes stdin and stdout, and may rent the
machine through the user's own commands. `runpod` rents a pod.
"""

import logging
import math
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import Field

from tracefit.replay.backends.backend import (
    WEEK_S,
    BackendKeys,
    Booking,
    CommandKey,
    LiveBackend,
    S,
    SecretName,
    Session,
)
from tracefit.replay.core.errors import InputError, NotKnown, RunError
from tracefit.replay.deployment.harmless import key_like
from tracefit.replay.rental.commands import Commands
from tracefit.replay.rental.leases import session_of
from tracefit.replay.rental.provider import BOOT_S, Need, Provider
from tracefit.replay.rental.renting import MOST_BAD_MACHINES, Rented, Renter
from tracefit.replay.rental.runpod import RunPod
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.endpoint import Endpoint
from tracefit.replay.servers.launch import MachineFault, NotReady, serve
from tracefit.replay.servers.link import Link, Transport, Unreachable, checks_host_key, linked, over_ssh
from tracefit.replay.servers.process import words_of
from tracefit.replay.servers.remote import RemoteHost
from tracefit.replay.workload.options import ClientOptions

log = logging.getLogger(__name__)

_SPARE_DISK_GB = 60


class HostKeys(BackendKeys):
    image: str | None = Field(None, pattern=r"^\w[\w./:@-]*$")
    """A container image. With ssh and exec, the engine then runs in Docker. Default on runpod: vLLM's own,
    0.35.0, for the GPU's vendor."""
    python: str = "python3"
    """For ssh, exec and runpod: the Python 3.10 or later on the machine that runs the load generator."""


class RentalKeys(HostKeys):
    boot_timeout: float = Field(900, gt=0, le=WEEK_S)
    """For runpod and provision: seconds after which a machine that has not come up is deleted."""


class HostBackend(LiveBackend[S]):
    """A backend on other hosts: `connect` reaches the user's own, and `provider` rents them."""

    uses_docker = True  # for a config that names an image

    def connect(self, config: Config, booking: Booking, stack: ExitStack) -> tuple[Link, str]:
        """A link to the config's host, and the name that its runs have for it."""
        raise NotImplementedError

    def provider(self, booking: Booking) -> Provider:
        raise NotImplementedError

    def gpu_choices(self, config: Config) -> list[str]:
        return [config.gpu or ""]

    def configure(self, config: Config) -> Config:
        config = super().configure(config)
        needed = config.parallel.gpus if self.rents and config.engine.name == "vllm" else None
        return replace(config, gpu_count=config.gpu_count or needed)

    def check(self, configs: Sequence[Config], client: ClientOptions, max_usd: float | None) -> None:
        super().check(configs, client, max_usd)
        if not self.rents and len({(c.gpu, c.host) for c in configs}) > len({c.host for c in configs}):
            raise InputError("The configs name different GPUs on one host. Give each a host of its own.")

    def afford(self, booking: Booking) -> str:
        if not self.rents:
            return super().afford(booking)
        if booking.resumed:
            raise NotKnown("A resumed run may go on with its machine, so stock and price are asked then.")
        offer, cost = next(iter(self.renter(booking).offers_for([*self.needs_of(booking).values()]).items()))
        driver = f", with CUDA {offer.min_cuda_version} or later" if offer.min_cuda_version else ""
        return (
            f"{offer.gpu_count} × {offer.name} at ${offer.price_per_hour:,.2f} an hour{driver}: about "
            f"${cost:,.2f}, of ${booking.max_usd:,.2f}."
        )

    def renter(self, booking: Booking) -> Renter:
        assert booking.max_usd
        return Renter(
            booking.ledger, self.provider(booking), booking.experiment, booking.execution, booking.max_usd
        )

    def needs_of(self, booking: Booking) -> dict[object, Need]:
        """The machines for the starts, in order. Once a fallback has been measured on, only it will do."""
        settled = {c.hardware: gpu for c in booking.configs if (gpu := booking.measured_on.get(str(c.name)))}
        needs: dict[object, Need] = {}
        for config, seconds in booking.starts:
            gpus = [settled[config.hardware]] if config.hardware in settled else self.gpu_choices(config)
            first = Need(gpus, config.gpu_count or 1, config.image, BOOT_S, config.price_per_hour)
            need = needs.get(config.hardware, first)
            needs[config.hardware] = replace(need, seconds=need.seconds + seconds)
        return needs

    def link(self, transport: Transport, booking: Booking, stack: ExitStack) -> Link:
        session = session_of(str(booking.ledger.lock_file(booking.experiment)))
        return stack.enter_context(linked(transport, session, lambda: None, tidy=True))

    @contextmanager
    def acquire(self, booking: Booking) -> Iterator[Session]:
        with ExitStack() as stack:
            machines = _Machines(self, booking, stack)
            yield Session(self.starter(booking, machines.serve), machines.replace_machine)


class _Machines:
    """The machine that is held just now. A config on other hardware, or a fault, replaces it."""

    def __init__(self, backend: HostBackend[S], booking: Booking, stack: ExitStack) -> None:
        self._backend, self._booking, self._secrets = backend, booking, backend.secret_env(booking)
        self._stack = stack.enter_context(ExitStack())
        self._renter = backend.renter(booking) if backend.rents else None
        self._needs = backend.needs_of(booking) if backend.rents else {}
        self._kind: object = next(iter(self._needs), None)
        self._rented = self._renter.settle(self._needs.get(self._kind), self._stack) if self._renter else None
        self._host = self._named(self._rented) if self._rented else None
        self._proven = False  # a config has come up on this machine

    @contextmanager
    def serve(self, config: Config) -> Iterator[Endpoint]:
        host, name = self._host if self._host and self._kind == config.hardware else self._open(config)
        host.uses_docker = self._backend.uses_docker
        try:
            with serve(host, config, name, self._backend.server.startup_timeout, self._secrets) as endpoint:
                self._proven = True
                if self._rented:  # any machine that replaces it has the same GPU
                    self._needs[self._kind] = replace(self._needs[self._kind], gpus=[self._rented.offer.gpu])
                yield endpoint
        except NotReady as error:
            if self._rented and not self._proven:
                raise MachineFault(str(error)) from None
            raise
        if need := self._needs.get(self._kind):
            done_s = next(seconds for each, seconds in self._booking.starts if each.name == config.name)
            self._needs[self._kind] = replace(need, seconds=need.seconds - done_s)

    def replace_machine(self, fault: MachineFault) -> bool:
        if not (self._renter and self._rented):
            return False
        self._renter.bad_machines += 1
        if self._renter.bad_machines >= MOST_BAD_MACHINES:
            return False
        log.warning("%s%s", fault, self._renter.provider.last_lines(self._rented.machine_id))
        log.warning("That is the machine's fault, so the position runs again on another.")
        self._host = self._rented = None
        self._stack.__exit__(type(fault), fault, None)
        return not self._renter.unended()

    def _open(self, config: Config) -> tuple[RemoteHost, str]:
        """Leave the present machine, and return the config's host with the name that its runs have for it."""
        self._host, self._rented, self._kind, self._proven = None, None, config.hardware, False
        self._stack.close()
        if self._renter:
            to_come = list(self._needs.values())[list(self._needs).index(self._kind) :]
            self._rented = self._renter.rent(to_come, self._stack)
            self._host = self._named(self._rented)
        else:
            link, name = self._backend.connect(config, self._booking, self._stack)
            self._host = RemoteHost(link, lambda: None), name
        return self._host

    def _named(self, rented: Rented) -> tuple[RemoteHost, str]:
        return rented.host, f"{self._backend.kind}:{rented.offer.gpu_count}x{rented.offer.name}"


class SshConfigKeys(BackendKeys):
    ssh_config: str | None = None
    """For ssh and runpod: a config file for ssh, instead of your own."""


class SshKeys(HostKeys, SshConfigKeys):
    per_config = exclusive = ("host", "image")

    host: str | None = Field(None, pattern=r"^(ssh://)?([\w.+][\w.+-]*@)?[\w.:\[][\w.:%\[\]-]*$")
    """For ssh: a name from your ssh config, user@host, or ssh://user@host:port."""


def ssh_options(config_file: Path | None) -> list[str]:
    """The options for a config file. It is an error if ssh cannot run here."""
    if not shutil.which("ssh"):
        raise InputError("There is no program ssh. Install OpenSSH's client.")
    if config_file and not config_file.exists():
        raise InputError(f"There is no file {config_file}. Correct ssh_config under [server].")
    return ["-F", str(config_file)] if config_file else []


class SshBackend(HostBackend[SshKeys]):
    Keys = SshKeys
    needs = ("model", "host")

    def check_this_machine(self, configs: Sequence[Config]) -> None:
        ssh_options(self.path(self.keys.ssh_config))

    def connect(self, config: Config, booking: Booking, stack: ExitStack) -> tuple[Link, str]:
        host, python = str(config.host), self.keys.python
        transport = over_ssh(host, ssh_options(self.path(self.keys.ssh_config)), python)
        try:
            link = self.link(transport, booking, stack)
        except Unreachable as error:
            raise RunError(
                f"Cannot run {python} on {host}. `ssh {host}` must work with no question asked: log in once, "
                f"to check and accept its host key. {error}"
            ) from None
        if not checks_host_key(transport):
            log.warning("Your ssh config turns off the check of %s's host key.", host)
        return link, f"ssh:{host.removeprefix('ssh://')}"


class ExecKeys(RentalKeys):
    per_config = ("exec", "image")
    exclusive = ("exec", "image", "provision", "release", "list_machines")

    exec: CommandKey | None = None
    """For exec: the words that run a program on the host, such as ["kubectl", "exec", "-i", "POD", "--"]."""
    provision: CommandKey | None = None
    """For exec: creates the machine {name}, and returns when it is up. {gpu}, {gpu_count} and {deadline} are
    filled in too."""
    release: CommandKey | None = None
    """For exec: deletes the machine {name}. tracefit then checks that it is gone."""
    list_machines: CommandKey | None = None
    """For exec: prints the names of the machines that exist. One is gone when it is not among them and exec
    no longer reaches it. Without this key, release must have succeeded too."""


class ExecBackend(HostBackend[ExecKeys]):
    Keys = ExecKeys
    needs = ("model", "exec")

    @property
    def rents(self) -> bool:
        return bool(self.keys.provision)

    def configure(self, config: Config) -> Config:
        # The command may hold a key, so only its program names the host.
        words = self._words(self.keys_of(config).exec or "")
        return replace(
            super().configure(config), host=f"{Path(words[0]).name}-{session_of(shlex.join(words))}"
        )

    def check(self, configs: Sequence[Config], client: ClientOptions, max_usd: float | None) -> None:
        settings = self.keys
        if bool(settings.provision) != bool(settings.release):
            raise InputError("provision and release go together. Add the other under [server].")
        if self.rents and any(self.keys_of(config).exec != settings.exec for config in configs):
            raise InputError(
                "With provision, there is one exec, under [server]. Write {name} for the machine."
            )
        super().check(configs, client, max_usd)

    def check_this_machine(self, configs: Sequence[Config]) -> None:
        renting = (self.keys.provision, self.keys.release, self.keys.list_machines)
        listed = (each for each in renting if isinstance(each, list))
        for command in (*(self.keys_of(config).exec or "" for config in configs), *listed):
            if not shutil.which(program := self._words(command)[0]):
                raise InputError(
                    f"There is no program {program}. Install it, or correct its path under [server]."
                )

    def connect(self, config: Config, booking: Booking, stack: ExitStack) -> tuple[Link, str]:
        words = self._words(self.keys_of(config).exec or "")
        transport = Transport(str(config.host), words, self.keys.python, key_like(words))
        try:
            return self.link(transport, booking, stack), f"exec:{config.host}"
        except Unreachable as error:
            raise RunError(
                f"Cannot run {transport.python} through exec. The command must pass stdin and stdout with no "
                f"terminal: give kubectl and docker -i, and not -t. {error}"
            ) from None

    def provider(self, booking: Booking) -> Commands:
        own = self.keys
        assert own.exec and own.release and own.provision
        return Commands(
            own.exec,
            own.python,
            own.release,
            str(self.folder),
            own.list_machines,
            own.provision,
            own.boot_timeout,
        )

    def _words(self, command: str | Sequence[str]) -> list[str]:
        return words_of(command, self.folder)


class RunPodKeys(RentalKeys, SshConfigKeys):
    per_config = exclusive = ("gpu_fallbacks", "image")

    gpu_fallbacks: list[str] = []
    """For runpod: the kinds of GPU to take, in order, when gpu cannot be had."""
    provider_key: SecretName | None = None
    """For runpod: the name of the account's API key, written like api_key. Default: RUNPOD_API_KEY."""
    share_provider_key: bool = False
    """For runpod: give the machine that key, so that it can surely delete itself at its deadline."""
    disk_gb: int = Field(100, gt=0, le=100_000)
    """For runpod: the disk, which must hold the model. 70B parameters at 16 bits need 200."""
    min_cuda_version: str | None = Field(None, pattern=r"^\d+\.\d+$")
    """For runpod: the oldest CUDA, such as "13.0", that the driver may have. Default: what vLLM's image
    needs."""


class RunPodBackend(HostBackend[RunPodKeys]):
    Keys = RunPodKeys
    needs = ("model", "gpu")
    states_prices = True
    uses_docker = False  # the pod is the image
    lacks_gpus = ("A100-40GB", "A10G")

    @property
    def rents(self) -> bool:
        return True

    @property
    def new_disk_gb(self) -> int:
        return self.keys.disk_gb

    def for_a_plan(self, checkpoint_gb: float) -> dict[str, Any]:
        return {"disk_gb": math.ceil(checkpoint_gb) + _SPARE_DISK_GB}

    def secret_names(self) -> list[str]:
        return [*super().secret_names(), self._key_name]

    @property
    def _key_name(self) -> str:
        return self.keys.provider_key or RunPod.key_variable

    def gpu_choices(self, config: Config) -> list[str]:
        return [str(config.gpu), *self.keys_of(config).gpu_fallbacks]

    def check(self, configs: Sequence[Config], client: ClientOptions, max_usd: float | None) -> None:
        super().check(configs, client, max_usd)
        if len({(c.hardware, c.image) for c in configs}) > len({c.hardware for c in configs}):
            raise InputError(
                "A rented pod has one image, so configs that share its GPU cannot differ in image. Compare "
                'images with kind = "ssh", on a host that has Docker.'
            )

    def check_this_machine(self, configs: Sequence[Config]) -> None:
        ssh_options(self.path(self.keys.ssh_config))

    def provider(self, booking: Booking) -> RunPod:
        own = self.keys
        return RunPod(
            booking.read_secret(self._key_name),
            disk_gb=own.disk_gb,
            boot_timeout_s=own.boot_timeout,
            min_cuda_version=own.min_cuda_version,
            share_key=own.share_provider_key,
            ssh_options=ssh_options(self.path(own.ssh_config)),
            python=own.python,
        )
