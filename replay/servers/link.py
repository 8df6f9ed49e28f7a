"""Calls to the agent on another host. A connection that drops is made again.

The host is reached by a transport: any command that runs a program there and passes stdin and stdout.
"""

import json
import logging
import os
import re
import secrets
import select
import shlex
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tracefit.replay.core.errors import RunError
from tracefit.replay.servers import agent
from tracefit.replay.servers.launch import MachineFault
from tracefit.replay.servers.process import last_lines
from tracefit.replay.servers.watchdog import watchdog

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

log = logging.getLogger(__name__)

RECONNECT_S = 300
SILENCE_S = 2 * RECONNECT_S  # after which the host stops our jobs by itself
_HURRIED_S = 5  # for reconnecting while cleaning up
_REPLY_S = 120
_PING_S = 30
# What srun, kubectl and docker say of a job, pod or container that will not come back.
_ENDED = re.compile(
    r"job \d+ has expired|Invalid job id|already completing or completed|\(NotFound\)|in a completed pod"
    r"|No such container|container \S+ is not running",
    re.IGNORECASE,
)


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
    """Whether ssh checks the host key. The configs that SkyPilot and dstack write turn that off."""
    asking = ["ssh", "-G", *ssh.prefix[1:]]
    settings = subprocess.run(asking, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    return "stricthostkeychecking false" not in settings.stdout


class Unreachable(RunError):
    """The transport did not get through to the agent."""


class Link:
    """`while_away` is called between attempts to reconnect, and may raise to give up."""

    def __init__(self, transport: Transport, session: str, while_away: Callable[[], None]) -> None:
        self.name, self.command, self._while_away = transport.name, transport.command, while_away
        self._secrets = transport.secrets
        self._identity = (session, secrets.token_hex(4), SILENCE_S)
        self._process: subprocess.Popen[bytes] | None = None
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - it lasts as long as the link
        self._unread = bytearray()
        self._turn = threading.Lock()
        self._lost: str | None = None
        self.has_ended = False  # so nothing is left to tidy there

    def opening(self, purpose: str) -> str:
        """The first line of a connection."""
        return opening(purpose, *self._identity)

    def connect(self, purpose: str) -> None:
        self._errors.seek(0)
        self._errors.truncate()
        self._process = subprocess.Popen(
            self.command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,  # Ctrl-C comes to us, and we still need the connection to clean up
        )
        with self._or_hang_up():
            self._send(self.opening(purpose))
            while not (line := self._line(_REPLY_S)).startswith(agent.GREETING):
                pass
        if line.endswith("gone"):
            self.hang_up()
            self._lost = f"{self.name} has restarted, or has ended our jobs."
            raise MachineFault(self._lost)

    def call(self, method: str, /, *, hurried: bool = False, **arguments: Any) -> Any:
        """The result of a method of the keeper. A `hurried` call does not wait long for a lost host."""
        away_since = None
        while not self._lost:
            try:
                reply = self._exchange(method, arguments)
            except Unreachable as error:
                if _ENDED.search(str(error)):
                    self.has_ended = True
                    self._lost = f"{self.name} has ended, and our jobs with it. {error}"
                    break
                if away_since is None:
                    away_since = time.monotonic()
                    log.warning("The connection to %s dropped; reconnecting. %s", self.name, error)
                    continue
                if time.monotonic() - away_since > (_HURRIED_S if hurried else RECONNECT_S):
                    self._lost = f"Lost {self.name}. {error}"
                    break
                if not hurried:
                    self._while_away()
                time.sleep(min(0.5 + (time.monotonic() - away_since) / 4, 10))
            else:
                if "error" in reply:
                    raise RunError(f"On {self.name}: {reply['error']}. Check its free disk space.")
                return reply["result"]
        raise MachineFault(self._lost)

    def keep_alive(self, over: threading.Event) -> None:
        """Let the host hear from us while we are busy with something else."""
        while not over.wait(_PING_S) and not self._lost:
            with suppress(RunError, OSError):
                self._exchange("facts", {})

    def hang_up(self) -> None:
        if process := self._process:
            self._process = None
            self._unread.clear()
            with suppress(OSError), process:
                process.kill()

    def _exchange(self, method: str, arguments: dict[str, Any]) -> dict[str, Any]:
        with self._turn, self._or_hang_up():
            if not self._process:
                self.connect("rejoin")
            self._send(json.dumps([method, arguments]) + "\n")
            reply: dict[str, Any] = json.loads(self._line(_REPLY_S + arguments.get("seconds", 0)))
            return reply

    @contextmanager
    def _or_hang_up(self) -> Iterator[None]:
        """After any break, Ctrl-C included, a reply could be taken for that of the next call."""
        try:
            yield
        except BaseException:
            self.hang_up()
            raise

    def _send(self, line: str) -> None:
        assert self._process and self._process.stdin
        with suppress(BrokenPipeError):  # the read that follows tells why
            self._process.stdin.write(line.encode())
            self._process.stdin.flush()

    def _line(self, timeout_s: float) -> str:
        assert self._process and self._process.stdout
        output = select.poll()
        output.register(self._process.stdout, select.POLLIN)
        while (end := self._unread.find(b"\n")) < 0:
            data = output.poll(timeout_s * 1000) and os.read(self._process.stdout.fileno(), 1 << 16)
            if not data:
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(1)
                said = os.pread(self._errors.fileno(), 65_536, 0).decode(errors="replace")
                program = os.path.basename(self.command[0])
                raise Unreachable(
                    f"{program} said:\n{last_lines(said, self._secrets)}"
                    if said
                    else f"{program} gave no answer."
                )
            self._unread += data
        line = self._unread[:end].decode(errors="replace")
        del self._unread[: end + 1]
        return line


@contextmanager
def linked(
    transport: Transport, session: str, while_away: Callable[[], None], *, tidy: bool
) -> Iterator[Link]:
    """A keeper on the host, for the length of the block. `tidy` is off for a machine that is then deleted."""
    link, over = Link(transport, session, while_away), threading.Event()
    with watchdog(link.command, link.opening("end"), patience_s=SILENCE_S) as dismiss:
        try:
            link.connect("begin")
        except Unreachable:
            dismiss()
            raise
        if not tidy:
            dismiss()
        pings = threading.Thread(target=link.keep_alive, args=(over,), daemon=True)
        pings.start()
        try:
            yield link
        finally:
            over.set()
            pings.join()
            link.hang_up()
            with suppress(OSError, subprocess.SubprocessError):  # the watchdog then keeps trying
                if link.has_ended:
                    dismiss()
                elif tidy:
                    ending = link.opening("end").encode()
                    subprocess.run(link.command, input=ending, capture_output=True, timeout=60, check=True)
                    dismiss()
