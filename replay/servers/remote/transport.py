"""How a host is reached: by any command that runs a program there and passes stdin and stdout."""

import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tracefit.replay.servers.remote import agent

# Some commands hand their words to a shell, as ssh does, and others run them as they are. This word is
# `exec(input())` either way: the shell strips its quotes, and Python alone reads them as a string before it.
_BOOTSTRAP = '''"""exec(input())#"'""";exec(input())#\''''
_SSH_OPTIONS = {
    "BatchMode": "yes",  # nobody is there to answer, so a host key that is not known is refused
    "ConnectTimeout": "20",
    "ServerAliveInterval": "5",
    "ServerAliveCountMax": "4",
    "ControlMaster": "no",
    "ForwardAgent": "no",
    "ClearAllForwardings": "yes",
    "RemoteCommand": "none",
}


@dataclass(frozen=True)
class Transport:
    name: str  # for messages
    prefix: Sequence[str]  # such as kubectl exec -i POD --
    python: str = "python3"
    secrets: Sequence[str] = field(default=(), repr=False)  # in the prefix; its errors may repeat them

    @property
    def command(self) -> list[str]:
        """The only words that the host sees. All else goes on standard input."""
        return [*self.prefix, self.python, "-I", "-c", _BOOTSTRAP]


def opening(purpose: str, session: str, token: str, silence_s: float) -> str:
    """The first line of a connection: the agent's source, and the call of `attach`."""
    source = Path(agent.__file__).read_text("utf-8")
    return f"exec({source!a}); attach(*{[purpose, session, token, silence_s]!a})\n"


def over_ssh(destination: str, options: Sequence[str] = (), python: str = "python3") -> Transport:
    fixed = [f"-o{name}={value}" for name, value in _SSH_OPTIONS.items()]
    python = shlex.quote(python.removeprefix("~/"))  # ssh starts in the home folder
    return Transport(destination, ["ssh", "-T", *fixed, *options, "--", destination], python)


def checks_host_key(ssh: Transport) -> bool:
    """The user's config has the last word, and those that SkyPilot and dstack write turn it off."""
    asking = ["ssh", "-G", *ssh.prefix[1:]]
    settings = subprocess.run(asking, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    return "stricthostkeychecking false" not in settings.stdout
