"""Usage: python -m tracefit.replay.client SCHEDULE JOURNAL

The client stops at a signal or at the schedule's end.
"""

import gc
import multiprocessing
import os
import resource
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from .loop import Client
from .messages import HEADERS_VARIABLE, Request, Settings

_START_DELAY_NS = 20_000_000  # for every process to get from the barrier into its loop
_OPEN_FILES = 65_536


def _requests(schedule: Path, process: int) -> Iterator[Request]:
    decode = msgspec.json.Decoder(Request).decode
    with schedule.open("rb") as lines:
        next(lines)
        yield from (request for request in map(decode, lines) if request.process == process)


def main(schedule: Path, journal: Path) -> int:
    with schedule.open("rb") as lines:
        settings = msgspec.json.decode(next(lines), type=Settings)
    with suppress(ValueError, OSError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES) if hard > 0 else _OPEN_FILES), hard)
        )
    context = multiprocessing.get_context("fork")
    # Plain shared memory, each slot with one writer: nothing to lock, and nothing left behind by a kill.
    ready, start_ns, stop = (context.RawArray("q", size) for size in (settings.processes, 1, 1))
    leader = os.getpid()
    for name in (signal.SIGTERM, signal.SIGINT):
        signal.signal(name, lambda *_: stop.__setitem__(0, 1))

    def stopped() -> bool:
        if os.getpid() != leader:
            return bool(stop[0]) or os.getppid() != leader
        if any(other.exitcode for other in others):
            stop[0] = 1
        return bool(stop[0])

    def work(process: int) -> None:
        descriptor = os.open(journal, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        headers = msgspec.json.decode(os.environ.get(HEADERS_VARIABLE, "{}"))
        client = Client(settings, process, _requests(schedule, process), descriptor, headers)
        client.get_ready()
        gc.freeze()  # a full collection would stall the loop
        ready[process] = 1
        while not start_ns[0] and not stopped():
            if process == 0 and all(ready):
                start_ns[0] = time.monotonic_ns() + _START_DELAY_NS
            time.sleep(0.001)
        # The leader samples the server until every process is done.
        client.run(
            start_ns[0] or time.monotonic_ns() + 10**9,
            lambda: bool(process) or not any(o.is_alive() for o in others),
            stopped,
        )

    others = [context.Process(target=work, args=(i,), daemon=True) for i in range(1, settings.processes)]
    for other in others:
        other.start()
    try:
        work(0)
    finally:
        interrupted, stop[0] = stop[0], 1
        for other in others:
            other.join()
    return int(bool(interrupted) or any(other.exitcode for other in others))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2])))
