"""Processes on this machine: those that must not outlive us, the user's commands, and locks between runs."""

import fcntl
import logging
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar
from urllib.parse import urlsplit

import tenacity

from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment.harmless import harmless_url, masked
from tracefit.replay.servers import guardian

T = TypeVar("T")
_LAST_LINES = 25
_PROMPT = re.compile(r"\bprompt(_token_ids)?[:=] ?['\"\[]")  # as vLLM logs a request
Command = str | Sequence[str]  # as a user writes it: a line for the shell, or its words
_PIECE = re.compile(r"""\\.|['"]|(?<!\$)\{(\w+)\}""", re.DOTALL)
_INERT = re.compile(r"[\w.:+-]+", re.ASCII)  # the same to a shell, however it is quoted

log = logging.getLogger(__name__)


def poll(ask: Callable[[], T], timeout_s: float, every_s: float = 0.2) -> T:
    """Ask until the answer is true or the time is up, and return the last answer."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_not_result(bool),
        stop=tenacity.stop_after_delay(timeout_s),
        wait=tenacity.wait_fixed(every_s),
        retry_error_callback=lambda state: state.outcome and state.outcome.result(),
    )(ask)


def wait_checking(
    wait: Callable[[float], int | None], timeout_s: float, check: Callable[[], None]
) -> int | None:
    """A process's exit status, or None after the time-out. `check` is called meanwhile, and may raise."""

    def has_ended() -> bool:
        if wait(0.5) is not None:
            return True
        check()
        return False

    poll(has_ended, timeout_s, every_s=0)
    return wait(0)


def last_lines(log: str, secrets: Sequence[str] = ()) -> str:
    """The end of a server's log, fit to show. vLLM prints the cause far above the last traceback."""
    whole = masked(log, secrets).splitlines()
    lines = [line[:300] for line in whole if line.strip() and not _PROMPT.search(line)]
    causes = [line for line in lines[:-_LAST_LINES] if "Error: " in line][-2:]
    return "\n".join(f"    {line}" for line in (*causes, *lines[-_LAST_LINES:]))


@dataclass(frozen=True)
class Guarded:
    """A running command and its output."""

    process: subprocess.Popen[bytes]
    log: IO[bytes]

    def wait(self, seconds: float = 0) -> int | None:
        """The exit status, or None if the process is still running by then."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        return self.process.poll()

    def output(self) -> str:
        """The end of the command's output."""
        size = os.fstat(self.log.fileno()).st_size
        return os.pread(self.log.fileno(), 65_536, max(size - 65_536, 0)).decode(errors="replace")


@contextmanager
def guarded(
    command: Sequence[str], env: Mapping[str, str], cwd: Path | None = None, locks: Sequence[int] = ()
) -> Iterator[Guarded]:
    """Run `command`, with `env` added, for the length of the block. It holds the `locks`."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", guardian.__file__, *command],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env={**os.environ, **env},
            cwd=cwd,
            pass_fds=locks,
            start_new_session=True,
        )
        try:
            yield Guarded(process, log)
        finally:
            assert process.stdin
            process.stdin.close()
            process.wait()


def filled(
    command: Command, values: Mapping[str, str], flags: Sequence[str] | None = None
) -> tuple[list[str], dict[str, str]]:
    """The words and the variables of a user's command. A list runs as it is, and a string in the shell.

    Each value is there as {name} and as $TRACEFIT_NAME, in quotes or not, and never becomes shell code.
    {flags} is a word for each of `flags`; within a word or in quotes, it is all of them, quoted for a shell.
    """
    values = {**values, **({} if flags is None else {"flags": shlex.join(flags)})}
    env = {f"TRACEFIT_{name.upper()}": value for name, value in values.items()}
    if isinstance(command, str):
        return ["sh", "-c", _script(command, values), "sh", *(flags or ())], env
    words: list[str] = []
    for word in command:
        if word == "{flags}" and flags is not None:
            words += flags
        else:
            words.append(re.sub(r"\{(\w+)\}", lambda found: values.get(found[1], found[0]), word))
    return words, env


def _script(text: str, values: Mapping[str, str]) -> str:
    quote = ""

    def piece(found: re.Match[str]) -> str:
        nonlocal quote
        if (name := found[1]) not in values:
            mark = found[0][-1] if quote == "'" else found[0]  # in single quotes, a backslash escapes nothing
            if mark in ("'", '"') and quote in ("", mark):
                quote = "" if quote else mark
            return found[0]
        if name == "flags" and not quote:
            return '"$@"'
        if _INERT.fullmatch(values[name]):
            return values[name]
        variable = f"${{TRACEFIT_{name.upper()}}}"
        return {"": f'"{variable}"', '"': variable, "'": f"'\"{variable}\"'"}[quote]

    return _PIECE.sub(piece, text)


def words_of(command: Command, folder: Path) -> list[str]:
    """The words of `exec`, which runs in no shell. A program's relative path starts at `folder`."""
    try:
        program, *words = shlex.split(command) if isinstance(command, str) else command
    except ValueError:
        raise InputError("exec cannot be split into words. Write it as a list.") from None
    return [str(folder / Path(program).expanduser()) if "/" in program else program, *words]


@contextmanager
def locked(path: Path, waiting_for: str | None = None) -> Iterator[int | None]:
    """Hold a file lock, which goes when its holder does, and yield its descriptor.

    If it is taken, wait and log what for. Without `waiting_for`, yield None instead.
    """
    # Linux refuses O_CREAT on another user's file in /tmp, even to read it.
    descriptor = os.open(path, os.O_RDONLY | (0 if path.exists() else os.O_CREAT), 0o644)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            ours = True
        except BlockingIOError:
            ours = waiting_for is not None
            if ours:
                log.info("Waiting for %s.", waiting_for)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor if ours else None
    finally:
        os.close(descriptor)


def server_of(url: str) -> str:
    """One name for the spellings of a server's base URL."""
    parts = urlsplit(harmless_url(url))
    host = "127.0.0.1" if parts.hostname in ("localhost", "::1", "0.0.0.0") else parts.hostname
    return f"{host}:{parts.port or (443 if parts.scheme == 'https' else 80)}{parts.path}"


@contextmanager
def server_lock(lock_file: Callable[[str], Path], *servers: str) -> Iterator[None]:
    """Wait until nobody who shares this machine or this store is loading these servers, and keep them out."""
    files = {server: lock_file(f"server {server}") for server in sorted(servers)}
    machine_wide = {name: Path(tempfile.gettempdir(), f"tracefit-{f.name}.lock") for name, f in files.items()}
    with ExitStack() as stack:
        for server, path in (*machine_wide.items(), *files.items()):  # in one order, so none can deadlock
            stack.enter_context(locked(path, f"{server}, which another run of tracefit is loading"))
        yield
