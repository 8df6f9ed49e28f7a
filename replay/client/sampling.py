"""Samples of `/metrics` and of the GPUs. They are journalled as text and parsed elsewhere, later."""

import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import httptools

from .clock import Clock
from .messages import GpuSample, Record

_LONGEST_PAGE = 32 << 20


class MetricsPage:
    """One reply of `/metrics`, read on the same loop as the streams."""

    def __init__(self, asked_us: int, replica: int) -> None:
        self.asked_us, self.replica = asked_us, replica
        self.done = self.whole = False
        self._body = bytearray(b"\n")
        self._parser: Any = httptools.HttpResponseParser(self)

    def feed(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.done = True

    def on_body(self, chunk: bytes) -> None:
        self._body += chunk
        self.done = len(self._body) > _LONGEST_PAGE

    def on_message_complete(self) -> None:
        self.done = self.whole = True

    def lines(self, names: list[str]) -> str:
        """The lines of the named metrics: a few hundred bytes of a page of 75 kB."""
        found, body = [], self._body + b"\n"
        for name in names if self._parser.get_status_code() == 200 else ():
            end = 0
            while (start := body.find(b"\n" + name.encode(), end)) >= 0:
                end = body.find(b"\n", start + 1)
                found.append(body[start + 1 : end + 1])
        self._parser, self._body = None, bytearray()
        return b"".join(found).decode(errors="replace")


def sample_gpus(
    command: list[str], every_s: float, clock: Clock, write: Callable[[Record], None]
) -> threading.Event:
    """Run `command` again and again on a thread, which only waits for it. Set the event to stop."""
    stop = threading.Event()

    def work() -> None:
        with suppress(OSError):  # no such program: no samples
            while not stop.is_set():
                with suppress(subprocess.SubprocessError):
                    done = subprocess.run(
                        command,
                        stdin=subprocess.DEVNULL,
                        capture_output=True,
                        text=True,
                        timeout=10,
                        check=True,
                    )
                    write(GpuSample(clock.now_us(), done.stdout))
                stop.wait(every_s)

    threading.Thread(target=work, daemon=True).start()
    return stop
