"""Usage: python guardian.py COMMAND...

Runs COMMAND, and ends its whole process group when it exits, at a signal, or when standard input closes.
The parent holds the other end of that pipe, so not even kill -9 of the parent leaves a server behind.
It needs only the standard library.
"""

import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

_PATIENCE_S = 15


def main(command: list[str]) -> int:
    signals: list[int] = []
    for name in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(name, lambda number, _: signals.append(number))
    # As activating its venv would: vLLM looks on PATH for the tools beside it, such as ninja.
    folder, path = os.path.dirname(command[0]), os.environ.get("PATH", os.defpath)
    if os.path.isabs(folder) and os.path.basename(folder) == "bin" and folder not in path.split(os.pathsep):
        os.environ["PATH"] = folder + os.pathsep + path
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    while child.poll() is None and not signals and not select.select([0], [], [], 0.1)[0]:
        pass
    with suppress(ProcessLookupError, PermissionError):  # the group is empty
        os.killpg(child.pid, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            child.wait(_PATIENCE_S)
        # Its children get a moment too: they hold the GPU's memory, which the next server needs.
        for step in range(40):
            os.killpg(child.pid, signal.SIGKILL if step >= 20 else 0)
            child.poll()
            time.sleep(0.1)
    status = child.wait()
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
