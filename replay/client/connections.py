"""Non-blocking connections, opened ahead of their requests so that no handshake is timed; and their clock.

Everything is timed on the monotonic clock, in microseconds.
"""

import errno
import select
import socket
import ssl
import struct
import sys
import time
from array import array
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

READ, WRITE = select.POLLIN, select.POLLOUT  # epoll's flags have the same values
_LONGEST_IDLE_S = 3.0  # servers close idle connections after 5 s; never race them
_RETRY_AHEAD_S = 0.25
_OPENED_A_ROUND = 8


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


class Poller:
    """epoll on Linux, and poll elsewhere."""

    def __init__(self) -> None:
        self._poll: Any = select.epoll() if sys.platform == "linux" else select.poll()
        self.register, self.modify, self.unregister = (
            self._poll.register,
            self._poll.modify,
            self._poll.unregister,
        )

    def wait(self, timeout_us: int) -> list[tuple[int, int]]:
        """The ready descriptors. Time-outs count in whole milliseconds, so the last one is slept instead."""
        whole_ms = max(timeout_us, 0) // 1000
        ready: list[tuple[int, int]] = self._poll.poll(
            whole_ms / 1000 if sys.platform == "linux" else whole_ms
        )
        if not ready and 0 < timeout_us < 1000:
            time.sleep(timeout_us / 1e6)
        return ready


class Connection:
    """One socket. TLS goes through memory buffers, so that reads keep their kernel stamps."""

    __slots__ = (
        "_from_tls",
        "_plain",
        "_to_tls",
        "_unsent",
        "_writing",
        "endings",
        "fd",
        "last_read",
        "opened",
        "poller",
        "ready",
        "sock",
        "stamps",
        "tls",
        "user",
    )

    def __init__(
        self, sock: socket.socket, poller: Poller, context: ssl.SSLContext | None, host: str
    ) -> None:
        self.sock, self.fd, self.poller = sock, sock.fileno(), poller
        self.opened = time.monotonic()
        self.ready = False  # connected, and through its handshake
        self.user: Any = None  # what its reply belongs to
        # Of reads that end as expected, only the stamps and the last are kept, to be dealt with together.
        self.endings: Iterator[bytes] = iter(())
        self.stamps, self.last_read = bytearray(), b""
        self.tls: ssl.SSLObject | None = None
        self._plain, self._unsent, self._writing = b"", memoryview(b""), True
        if context:
            self._to_tls, self._from_tls = ssl.MemoryBIO(), ssl.MemoryBIO()
            self.tls = context.wrap_bio(self._to_tls, self._from_tls, server_hostname=host)
        poller.register(self.fd, READ | WRITE)

    @property
    def sent(self) -> bool:
        """Whether the request has started on its way."""
        return self.ready and not self._plain

    def send(self, data: bytes) -> None:
        """Send now, or as soon as the connection is ready."""
        self._plain = data
        if self.ready:
            self._flush()

    def on_writable(self) -> None:
        if not self.ready:
            if code := self.sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(code, errno.errorcode.get(code, "cannot connect"))
            self._shake_hands()
        self._flush()

    def decrypt(self, data: bytes) -> bytes:
        """The reply's bytes within a read of TLS records."""
        assert self.tls
        self._to_tls.write(data)
        if not self.ready:
            self._shake_hands()
            self._flush()
        pieces = []
        with suppress(ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            while self.ready and (piece := self.tls.read(65_536)):
                pieces.append(piece)
        return b"".join(pieces)

    def _shake_hands(self) -> None:
        with suppress(ssl.SSLWantReadError):
            if self.tls:
                self.tls.do_handshake()
            self.ready = True

    def _flush(self) -> None:
        data = b""
        if self.ready:
            data, self._plain = self._plain, b""
        if self.tls:
            if data:
                self.tls.write(data)
            data = self._from_tls.read()
        if data:
            self._unsent = memoryview(bytes(self._unsent) + data if self._unsent else data)
        if self._unsent:
            with suppress(BlockingIOError):
                self._unsent = self._unsent[self.sock.send(self._unsent) :]
        if not self._unsent:
            self._unsent = memoryview(b"")  # an empty slice would keep the whole body alive
        if self._writing != bool(self._unsent):
            self._writing = not self._writing
            self.poller.modify(self.fd, READ | WRITE if self._writing else READ)

    def still_open(self) -> bool:
        """Whether an idle connection has not been closed by the server since the last poll."""
        try:
            return bool(self.sock.recv(1, socket.MSG_PEEK)) and self.tls is not None
        except BlockingIOError:
            return True
        except OSError:
            return False


class Origin:
    """Where connections go. Its name is looked up once, before the run."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.host = parts.hostname or ""
        self.tls = ssl.create_default_context() if parts.scheme == "https" else None
        self.family, self.address = _reachable(self.host, parts.port or (443 if self.tls else 80))


class ConnectionPool:
    """Every open connection by descriptor, and the spare ones."""

    def __init__(self, url: str, poller: Poller, kernel_stamps: bool) -> None:
        self._origin = Origin(url)
        self.open: dict[int, Connection] = {}
        self._spare: deque[Connection] = deque()
        self._poller, self._kernel_stamps = poller, kernel_stamps
        self._not_before = 0.0

    def connect(self, origin: Origin | None = None) -> Connection:
        origin = origin or self._origin
        sock = socket.socket(origin.family, socket.SOCK_STREAM)
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._kernel_stamps:
            sock.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        if (code := sock.connect_ex(origin.address)) not in (0, errno.EINPROGRESS):
            sock.close()
            raise OSError(code, errno.errorcode.get(code, "cannot connect"))
        connection = self.open[sock.fileno()] = Connection(sock, self._poller, origin.tls, origin.host)
        return connection

    def take(self) -> Connection:
        """A spare connection that is still good, or a new one."""
        while self._spare:
            connection = self._spare.popleft()
            young = time.monotonic() - connection.opened < _LONGEST_IDLE_S + 1
            if young and (not connection.ready or connection.still_open()):
                return connection
            self.close(connection)
        return self.connect()

    def keep_spare(self, wanted: int) -> bool:
        """Open a few more, up to `wanted`. Returns whether there is no more to wait for."""
        now = time.monotonic()
        for _ in range(_OPENED_A_ROUND):
            if self._spare and now - self._spare[0].opened > _LONGEST_IDLE_S:
                self.close(self._spare.popleft())
            if len(self._spare) >= wanted or now < self._not_before:
                return not self._spare or self._spare[-1].ready
            try:
                self._spare.append(self.connect())
            except OSError:  # the request that needs it will try again, and report why
                self._not_before = now + _RETRY_AHEAD_S
        return False

    def discard_spare(self, connection: Connection) -> None:
        self._spare.remove(connection)
        self.close(connection)
        self._not_before = time.monotonic() + _RETRY_AHEAD_S

    def close(self, connection: Connection) -> None:
        del self.open[connection.fd]
        self._poller.unregister(connection.fd)
        connection.sock.close()
        connection.user = None


def _reachable(host: str, port: int) -> tuple[int, Any]:
    """The first of the host's addresses that answers: localhost has two, and a server may use either."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for family, kind, _, _, address in found if len(found) > 1 else ():
        with suppress(OSError), socket.socket(family, kind) as trial:
            trial.settimeout(3)
            trial.connect(address)
            return family, address
    return found[0][0], found[0][4]
