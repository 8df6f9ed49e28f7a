"""A detached process that cleans up if we cannot: Prefect does not promise that `finally` runs.

It reads a pipe whose other end only we hold, so it notices even kill -9. Its orders come down that pipe,
which keeps their secrets out of the process list. It needs only the standard library.
"""

import json
import os
import select
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

_DISMISSED = b"."


@contextmanager
def watchdog(
    command: Sequence[str],
    text: str,
    *,
    patience_s: float,
    deadline: float | None = None,
    locks: Sequence[int] = (),
) -> Iterator[Callable[[], None]]:
    """Yield a function that dismisses the watchdog. Unless that is called, it runs `command` with `text` on
    standard input when the block ends, when we die, or at the Unix time `deadline`; and again for
    `patience_s` while that fails. It shares the `locks` until then.
    """
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        pass_fds=locks,
        start_new_session=True,
    )
    orders, answers = process.stdin, process.stdout
    assert orders and answers

    def dismiss() -> None:
        with suppress(BrokenPipeError):  # it has done its work already
            os.write(orders.fileno(), _DISMISSED)
        answers.read()

    with orders, answers:
        orders.write(json.dumps([list(command), text, patience_s, deadline]).encode() + b"\n")
        orders.flush()
        process.wait()
        answers.readline()
        yield dismiss


def _watch() -> None:
    command, text, patience_s, deadline = json.loads(sys.stdin.buffer.readline())
    if os.fork():  # out of our parent's process tree, which a supervisor may kill as a whole
        os._exit(0)
    with suppress(BrokenPipeError):
        os.write(1, b"watching\n")
    # The clock is read every second, because a timer stands still while a laptop sleeps.
    while deadline is None or time.time() < deadline:
        if select.select([0], [], [], 1)[0]:
            if os.read(0, 1) == _DISMISSED:
                return
            break
    os.close(1)
    started, pause_s = time.monotonic(), 1
    while time.monotonic() - started < patience_s:
        with suppress(OSError, subprocess.SubprocessError):
            subprocess.run(command, input=text.encode(), capture_output=True, timeout=600, check=True)
            return
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, 60)


if __name__ == "__main__":
    _watch()
