"""A host behind any command that passes stdin and stdout, which the user's own commands may rent."""

import shlex
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from tracefit.replay.backends.backend import Booking
from tracefit.replay.backends.hosts import HostBackend, RentalSettings
from tracefit.replay.backends.settings import Command
from tracefit.replay.core.errors import InputError, RunError
from tracefit.replay.deployment.harmless import key_like
from tracefit.replay.rental.commands import Commands
from tracefit.replay.rental.leases import session_of
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.remote.link import Link, Unreachable
from tracefit.replay.servers.remote.transport import Transport
from tracefit.replay.servers.user_command import words_of
from tracefit.replay.workload.options import ClientOptions


class ExecSettings(RentalSettings):
    per_config = ("exec", "image")
    exclusive = ("exec", "image", "provision", "release", "list_machines")

    exec: Command | None = None
    """For exec: the words that run a program on the host, such as ["kubectl", "exec", "-i", "POD", "--"]."""
    provision: Command | None = None
    """For exec: creates the machine {name}, and returns when it is up. {gpu}, {gpu_count} and {deadline} are
    filled in too."""
    release: Command | None = None
    """For exec: deletes the machine {name}. tracefit then checks that it is gone."""
    list_machines: Command | None = None
    """For exec: prints the names of the machines that exist. One is gone when it is not among them and exec
    no longer reaches it. Without this key, release must have succeeded too."""


class Exec(HostBackend[ExecSettings]):
    Settings = ExecSettings
    needs = ("model", "exec")

    @property
    def rents(self) -> bool:
        return bool(self.settings.provision)

    def configure(self, config: Config) -> Config:
        # The command may hold a key, so only its program names the host.
        words = self._words(self.own(config).exec or "")
        return replace(
            super().configure(config), host=f"{Path(words[0]).name}-{session_of(shlex.join(words))}"
        )

    def check(self, configs: Sequence[Config], client: ClientOptions, max_usd: float | None) -> None:
        settings = self.settings
        if bool(settings.provision) != bool(settings.release):
            raise InputError("provision and release go together. Add the other under [server].")
        if self.rents and any(self.own(config).exec != settings.exec for config in configs):
            raise InputError(
                "With provision, there is one exec, under [server]. Write {name} for the machine."
            )
        super().check(configs, client, max_usd)

    def check_this_machine(self, configs: Sequence[Config]) -> None:
        renting = (self.settings.provision, self.settings.release, self.settings.list_machines)
        listed = (each for each in renting if isinstance(each, list))
        for command in (*(self.own(config).exec or "" for config in configs), *listed):
            if not shutil.which(program := self._words(command)[0]):
                raise InputError(
                    f"There is no program {program}. Install it, or correct its path under [server]."
                )

    def connect(self, config: Config, booking: Booking, stack: ExitStack) -> tuple[Link, str]:
        words = self._words(self.own(config).exec or "")
        transport = Transport(str(config.host), words, self.settings.python, key_like(words))
        try:
            return self.link(transport, booking, stack), f"exec:{config.host}"
        except Unreachable as error:
            raise RunError(
                f"Cannot run {transport.python} through exec. The command must pass stdin and stdout with no "
                f"terminal: give kubectl and docker -i, and not -t. {error}"
            ) from None

    def provider(self, booking: Booking) -> Commands:
        own = self.settings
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


BACKEND = Exec
