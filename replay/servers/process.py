"""A server process on this machine that cannot outlive us."""

import os
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from tracefit.replay.deployment.harmless import masked
from tracefit.replay.servers import guardian

_LAST_LINES = 25
_PROMPT = re.compile(r"\bprompt(_token_ids)?[:=] ?['\"\[]")  # as vLLM logs a request


def free_port() -> int:
    """A port on 127.0.0.1 that nothing listens on just now."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return int(sock.getsockname()[1])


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
        """The end of what it printed."""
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
