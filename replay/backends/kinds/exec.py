"""A host behind any command that passes stdin and stdout, which the user's own commands may rent."""

import re
import shlex
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from tracefit.replay.backends.backend import Booking
from tracefit.replay.backends.hosts import HostBackend, RentalSettings
from tracefit.replay.backends.settings import Command
from tracefit.replay.errors import InputError, RunError
from tracefit.replay.rental.commands import Commands
from tracefit.replay.rental.leases import session_of
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.remote.link import Link, Unreachable
from tracefit.replay.servers.remote.transport import Transport
from tracefit.replay.workload.options import ClientOptions

_WRITTEN_SECRET = re.compile(r"(token|key|secret|password)[= ]['\"]?[\w-]{12,}(?![\w./-])", re.IGNORECASE)


class ExecSettings(RentalSettings):
    per_config = ("exec", "image")
    exclusive = ("exec", "image", "provision", "release")

    exec: Command | None = None
    """For exec: the words that run a program on the host, such as ["kubectl", "exec", "-i", "POD", "--"]."""
    provision: Command | None = None
    """For exec: creates the machine {name}, and returns when it is up. {gpu}, {gpu_count} and {deadline} are
    filled in too."""
    release: Command | None = None
    """For exec: deletes the machine {name}. It must succeed for one that is gone already."""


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
        for command in (settings.exec, settings.release) if self.rents else ():
            if _WRITTEN_SECRET.search(command if isinstance(command, str) else " ".join(command or ())):
                raise InputError(
                    "exec and release are stored with the lease, for `reap`, and one seems to hold a secret. "
                    "Have the command read it from the environment."
                )
        super().check(configs, client, max_usd)

    def check_this_machine(self, configs: Sequence[Config]) -> None:
        listed = (each for each in (self.settings.provision, self.settings.release) if isinstance(each, list))
        for command in (*(self.own(config).exec or "" for config in configs), *listed):
            if not shutil.which(program := self._words(command)[0]):
                raise InputError(
                    f"There is no program {program}. Install it, or correct its path under [server]."
                )

    def connect(self, config: Config, booking: Booking, stack: ExitStack) -> tuple[Link, str]:
        transport = Transport(
            str(config.host), self._words(self.own(config).exec or ""), self.settings.python
        )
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
            self._words(own.exec), own.python, own.release, str(self.folder), own.provision, own.boot_timeout
        )

    def _words(self, command: str | Sequence[str]) -> list[str]:
        try:
            program, *words = shlex.split(command) if isinstance(command, str) else command
        except ValueError:
            raise InputError("exec cannot be split into words. Write it as a list.") from None
        return [str(self.path(program)) if "/" in program else program, *words]


BACKEND = Exec
