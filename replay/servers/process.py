"""A server process on this machine that cannot outlive us."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

from tracefit.replay.servers import guardian

_LAST_LINES = 25


def free_port() -> int:
    """A port on 127.0.0.1 that nothing listens on just now."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return int(sock.getsockname()[1])


def last_lines(log: str, secrets: Sequence[str] = ()) -> str:
    """The end of a server's log, fit to show. vLLM prints the cause far above the last traceback."""
    for secret in filter(None, secrets):
        log = log.replace(secret, "***")
    lines = [line[:300] for line in log.splitlines() if line.strip()]
    causes = [line for line in lines[:-_LAST_LINES] if "Error: " in line][-2:]
    return "\n".join(f"    {line}" for line in (*causes, *lines[-_LAST_LINES:]))


@dataclass(frozen=True)
class Guarded:
    """A running command and its output."""

    process: subprocess.Popen[bytes]
    log: IO[bytes]
    secrets: Sequence[str]

    def last_lines(self) -> str:
        size = os.fstat(self.log.fileno()).st_size
        return last_lines(
            os.pread(self.log.fileno(), 65_536, max(size - 65_536, 0)).decode(errors="replace"), self.secrets
        )

    def death(self) -> str | None:
        """What to tell the user, if the command has ended."""
        if self.process.poll() is None:
            return None
        return f"exited with status {self.process.returncode}. Its last lines:\n{self.last_lines()}"

    def wait_until(self, ready: Callable[[], bool], timeout_s: float) -> str | None:
        """Wait for `ready`, and return None; or say why it did not come."""
        deadline = time.monotonic() + timeout_s
        while not (death := self.death()):
            if ready():
                return None
            if time.monotonic() > deadline:
                return f"was not ready within {timeout_s:g} s. Its last lines:\n{self.last_lines()}"
            time.sleep(0.2)
        return death


@contextmanager
def guarded(command: Sequence[str], env: Mapping[str, str], secrets: Sequence[str] = ()) -> Iterator[Guarded]:
    """Run `command`, with `env` added, for the length of the block."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", guardian.__file__, *command],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env={**os.environ, **env},
            start_new_session=True,
        )
        try:
            yield Guarded(process, log, secrets)
        finally:
            assert process.stdin
            process.stdin.close()
            process.wait()
