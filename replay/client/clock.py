"""The client's clock. Everything is timed on the monotonic clock, in microseconds."""

import socket
import struct
import sys
import time
from array import array

# Linux can say when a packet arrived, which stays true however late we read it.
KERNEL_STAMPS = sys.platform == "linux"
SO_TIMESTAMPNS = 35
STAMP_BYTES = struct.calcsize("@ll")
STAMP_SPACE = socket.CMSG_SPACE(STAMP_BYTES)

_STEP_NS = 100_000  # NTP slews both clocks alike, so a larger change between them is a step
_CLEAN_READING_NS = 20_000


def stamps_us(stamps: bytes | bytearray, wall_zero_ns: int) -> list[int]:
    """The kernel's stamps, each seconds and nanoseconds, on the run's clock."""
    numbers, (zero_s, zero_ns) = iter(array("l", stamps)), divmod(wall_zero_ns, 1_000_000_000)
    return [(s - zero_s) * 1_000_000 + (ns - zero_ns) // 1000 for s, ns in zip(numbers, numbers, strict=True)]


class Clock:
    """Turns the kernel's stamps, which are on the wall clock, into time since the run's zero."""

    def __init__(self) -> None:
        self.zero_ns = time.monotonic_ns()
        self.steps = 0
        self._wall_ahead_ns = self._read_difference()
        self._distrust = 0

    def now_us(self) -> int:
        return (time.monotonic_ns() - self.zero_ns) // 1000

    def wall_zero_ns(self) -> int | None:
        """The run's zero on the wall clock, for the reads just made; None if their stamps cannot be trusted.

        After a step, a stamp may be from either side of it. That holds for the reads before this call and
        for the next round, whose packets may have been waiting already.
        """
        if abs(time.time_ns() - time.monotonic_ns() - self._wall_ahead_ns) > _CLEAN_READING_NS:
            ahead_ns = self._read_difference()
            if abs(ahead_ns - self._wall_ahead_ns) > _STEP_NS:
                self.steps += 1
                self._distrust = 2
            if abs(ahead_ns - self._wall_ahead_ns) > _CLEAN_READING_NS:
                self._wall_ahead_ns = ahead_ns
        if self._distrust:
            self._distrust -= 1
            return None
        return self.zero_ns + self._wall_ahead_ns

    @staticmethod
    def _read_difference() -> int:
        readings = []
        for _ in range(10):  # we may be descheduled between two calls
            before, wall, after = time.monotonic_ns(), time.time_ns(), time.monotonic_ns()
            readings.append((after - before, wall - (before + after) // 2))
            if after - before < _CLEAN_READING_NS:
                break
        return min(readings)[1]
