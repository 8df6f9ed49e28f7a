"""A host of the user's, over the system's ssh."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from pydantic import Field

from tracefit.replay.backends.backend import Booking
from tracefit.replay.backends.hosts import HostBackend, HostSettings
from tracefit.replay.backends.settings import Settings
from tracefit.replay.core.errors import InputError, RunError
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.remote.link import Link, Unreachable
from tracefit.replay.servers.remote.transport import checks_host_key, over_ssh

log = logging.getLogger(__name__)


class SshConfigSetting(Settings):
    ssh_config: str | None = None
    """For ssh and runpod: a config file for ssh, instead of your own."""


class SshSettings(HostSettings, SshConfigSetting):
    per_config = exclusive = ("host", "image")

    host: str | None = Field(None, pattern=r"^(ssh://)?([\w.+][\w.+-]*@)?[\w.:\[][\w.:%\[\]-]*$")
    """For ssh: a name from your ssh config, user@host, or ssh://user@host:port."""


def ssh_options(config_file: Path | None) -> list[str]:
    """Refuses at once if ssh cannot run here."""
    if not shutil.which("ssh"):
        raise InputError("There is no program ssh. Install OpenSSH's client.")
    if config_file and not config_file.exists():
        raise InputError(f"There is no file {config_file}. Correct ssh_config under [server].")
    return ["-F", str(config_file)] if config_file else []


class Ssh(HostBackend[SshSettings]):
    Settings = SshSettings
    needs = ("model", "host")

    def check_this_machine(self, configs: Sequence[Config]) -> None:
        ssh_options(self.path(self.settings.ssh_config))

    def connect(self, config: Config, booking: Booking, stack: ExitStack) -> tuple[Link, str]:
        host, python = str(config.host), self.settings.python
        transport = over_ssh(host, ssh_options(self.path(self.settings.ssh_config)), python)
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


BACKEND = Ssh
