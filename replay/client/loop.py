"""The event loop: send what is due, read what has come, and journal each request as it ends.

It also samples `/metrics` and the GPUs. Those samples are journalled as text, and parsed elsewhere.
"""

import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import httptools

from .connections import (
    KERNEL_STAMPS,
    READ,
    STAMP_BYTES,
    STAMP_SPACE,
    WRITE,
    Clock,
    Connection,
    ConnectionPool,
    Origin,
    Poller,
    stamps_us,
)
from .messages import Ended, GpuSample, Metrics, Record, Request, Result, Settings, Started, framed
from .pacing import NEVER, Exchange, Pacer
from .prompts import Bodies, headers_for, redacted, request_head
from .reply import Reply

# The loop never waits longer than a round, so a longer absence shows that it was busy or descheduled.
_ROUND_US = 4_000
_ABSENT_US = 8_000
# Waking for every packet costs more than reading it. With kernel stamps, a nap between rounds loses nothing.
_NAP_US = 1_000
_NAP_FROM_STREAMS = 32
_PREPARE_US = 300  # of each round, at most
_CHORES_EVERY_US = 20_000
_STALLS_EVERY_US = 200_000
# Samples close together show a short peak, but the server renders each on the loop that sends its tokens.
_OFTEN_US, _PAGES_APART = 200_000, 20
_GIVE_UP_AFTER = 50  # connections in a row that failed
_READY_WITHIN_US = 3_000_000
_COUNTERS_LAG_US = 100_000  # a server may count a token a little after it has sent it
_READ_BYTES = 65_536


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


class Client:
    """One process's share of a run."""

    def __init__(
        self,
        settings: Settings,
        process: int,
        requests: Iterator[Request],
        journal: int,
        headers: Mapping[str, str],
    ) -> None:
        self.clock = Clock()
        self._settings, self._journal, self._headers = settings, journal, headers
        self._kernel_stamps = KERNEL_STAMPS and settings.kernel_stamps
        self._poller = Poller()
        self._pool = ConnectionPool(settings.url, self._poller, self._kernel_stamps)
        self._pacer = Pacer(settings, process, requests, Bodies(settings, headers).build)
        self._samples, self._returned, self._has_read = process == 0, False, False
        self._held_zero_ns: int | None = None
        self._pages: dict[int, Connection] = {}  # those being read, by replica
        self._metrics = [
            (Origin(url), request_head("GET", url, headers_for(url, settings.url, headers)) + b"\r\n")
            for url in (settings.metrics_urls if self._samples else ())
        ]
        self._last_round_us = self._page_us = self._spare_wanted = self._failed_connections = 0
        self._lead_in_prompt_tokens = self._lead_in_output_tokens = 0

    def get_ready(self) -> None:
        """Build the first bodies, open the first connections, and read the server's counters."""
        first_us = self._settings.first_us
        while self._pacer.prepare_one(first_us):
            pass
        self._sample_and_wait(first_us - 1)
        wanted = self._pacer.connections_wanted(first_us) if self._settings.connect_ahead else 0
        deadline_us = self.clock.now_us() + _READY_WITHIN_US
        while not self._pool.keep_spare(wanted) and self.clock.now_us() < deadline_us:
            self._read_round(1000)

    def run(self, start_ns: int, all_done: Callable[[], bool], stopped: Callable[[], bool]) -> None:
        """Send the first request at `start_ns` on the monotonic clock, and go on to the last reply."""
        settings, clock, pacer = self._settings, self.clock, self._pacer
        clock.zero_ns = start_ns - settings.first_us * 1000
        self._write(Started("kernel" if self._kernel_stamps else "monotonic"))
        gpus = None
        if self._samples and settings.gpu_command:
            gpus = sample_gpus(settings.gpu_command, settings.sample_every_s, clock, self._write)
        seldom_us = int(settings.sample_every_s * 1e6)
        # With a lead-in, the counters are read again as it ends.
        sample_us = (0 if settings.first_us else min(seldom_us, _OFTEN_US)) if self._samples else NEVER
        self._last_round_us = chores_us = stalls_us = clock.now_us()
        while not (pacer.finished and all_done()) and self._failed_connections < _GIVE_UP_AFTER:
            now_us = clock.now_us()
            if now_us >= sample_us:
                self._sample(max(sample_us, now_us) if sample_us else 0)
                sample_us = now_us + min(seldom_us, max(_OFTEN_US, _PAGES_APART * self._page_us))
            for exchange in pacer.release(now_us):
                self._send(exchange)
            if now_us >= chores_us:
                if stopped():
                    return
                self._spare_wanted = pacer.connections_wanted(now_us) if settings.connect_ahead else 0
                chores_us = now_us + _CHORES_EVERY_US
            if now_us >= stalls_us:
                self._time_out(now_us)
                stalls_us = now_us + _STALLS_EVERY_US
            self._read_round(self._use_slack(min(pacer.next_due_us(), sample_us)))
        if gpus:
            gpus.set()
        self._sample_and_wait(None)
        self._write(
            Ended(clock.steps, not pacer.finished, self._lead_in_prompt_tokens, self._lead_in_output_tokens)
        )

    def _use_slack(self, due_us: int) -> int:
        """Work ahead while nothing is due, and return how long the loop may then wait."""
        now_us = self.clock.now_us()
        until_us = min(now_us + _PREPARE_US, due_us - _PREPARE_US)
        if now_us < until_us:
            self._pool.keep_spare(self._spare_wanted)
            while self._pacer.prepare_one(now_us):
                if (now_us := self.clock.now_us()) >= until_us:
                    return 0
        if (
            self._kernel_stamps
            and self._has_read
            and self._pacer.in_flight >= _NAP_FROM_STREAMS
            and due_us - now_us > 2 * _NAP_US
        ):
            time.sleep(_NAP_US / 1e6)
        return min(due_us - self.clock.now_us(), _ROUND_US)

    def _send(self, exchange: Exchange) -> None:
        exchange.reply = Reply(exchange.request.prompt_tokens, exchange.request.output_tokens)
        body, exchange.body = exchange.body or b"", None
        exchange.sent_us = self.clock.now_us()
        try:
            connection = self._pool.take()
        except OSError as error:
            exchange.reply.fail("connect_failed", str(error))
            self._end(exchange, exchange.sent_us)
            return
        connection.user = exchange
        exchange.sent_us = self.clock.now_us()
        try:
            connection.send(body)
        except OSError as error:
            self._closed(connection, exchange.sent_us, error)

    def _read_round(self, timeout_us: int) -> None:
        """Read every ready socket first, so that one look at the clock covers them.

        Of a read that just brings the next token, only the stamp is needed.
        """
        connections, reads = self._pool.open, []
        for fd, events in (ready := self._poller.wait(timeout_us)):
            connection = connections[fd]
            try:
                if events != READ and events & WRITE:
                    self._progress(connection, connection.on_writable)
                    if events == WRITE:
                        continue
                data, stamps, _, _ = connection.sock.recvmsg(_READ_BYTES, STAMP_SPACE)
                if stamps and data.endswith(next(connection.endings, ())):
                    connection.stamps += stamps[0][2]
                    connection.last_read = data
                else:
                    reads.append((connection, data, stamps))
            except BlockingIOError:
                pass
            except OSError as error:
                self._closed(connection, self.clock.now_us(), error)
        now_us, self._has_read = self.clock.now_us(), bool(ready)
        wall_zero_ns = self.clock.wall_zero_ns()
        # An absence that began after the wait leaves its backlog to the next round.
        returned = now_us - self._last_round_us > _ABSENT_US
        absent, self._returned, self._last_round_us = returned or self._returned, returned, now_us
        if wall_zero_ns != self._held_zero_ns:  # the stamps that are held are from before the clock moved
            just_held = {fd for fd, _ in ready} - {connection.fd for connection, _, _ in reads}
            for fd, connection in connections.items():
                self._parse_held(connection, now_us if wall_zero_ns is None and fd in just_held else None)
            self._held_zero_ns = wall_zero_ns
        for connection, data, stamps in reads:
            if stamps and wall_zero_ns is not None:
                t_us = min(stamps_us(stamps[0][2], wall_zero_ns)[0], now_us)
                self._parse(connection, data, t_us, absent, stamped=t_us != now_us)
            else:
                self._parse(connection, data, now_us, absent, stamped=False)

    def _parse_held(self, connection: Connection, last_us: int | None = None) -> None:
        """`last_us` stands in for a last stamp that cannot be trusted."""
        connection.endings = iter(())
        if connection.stamps:
            assert self._held_zero_ns is not None
            *times, stamp_us = stamps_us(connection.stamps, self._held_zero_ns)
            connection.stamps.clear()
            connection.user.reply.skipped(times)
            connection.user.reply.feed(connection.last_read, stamp_us if last_us is None else last_us)

    def _close_if_done(self, connection: Connection) -> None:
        if (reply := connection.user.reply).done:
            self._closed(connection, reply.read_us, None)

    def _parse(self, connection: Connection, data: bytes, t_us: int, absent: bool, *, stamped: bool) -> None:
        self._parse_held(connection)
        exchange = connection.user
        if (not data or connection.tls or type(exchange) is not Exchange) and not (
            data := self._unusual_read(connection, data, t_us)
        ):
            return
        # A stamp is that of a read's last packet, so a late read blurs the events before it.
        reply = exchange.reply
        events, tokens = reply.events, len(reply.token_us)
        if not reply.done:
            reply.feed(data, max(t_us, (exchange.sent_us or 0) + 1))
        if absent and reply.events - events > stamped:
            exchange.late_tokens += len(reply.token_us) - tokens - stamped
        if stamped and not (reply.done or connection.tls):
            connection.endings = reply.next_endings(data)
        self._close_if_done(connection)

    def _unusual_read(self, connection: Connection, data: bytes, t_us: int) -> bytes:
        """Deal with an end of file, TLS, `/metrics` or a spare connection. Returns any bytes of a stream."""
        user = connection.user
        try:
            if not data or (user is None and not connection.tls):
                self._closed(connection, t_us, None)
                return b""
            if connection.tls:
                data = self._progress(connection, lambda: connection.decrypt(data))
        except OSError as error:
            self._closed(connection, t_us, error)
            return b""
        if isinstance(user, MetricsPage):
            user.feed(data)
        if (user is None and data) or (isinstance(user, MetricsPage) and user.done):
            self._closed(connection, t_us, None)
        return data if isinstance(user, Exchange) else b""

    def _progress(self, connection: Connection, step: Callable[[], Any]) -> Any:
        """A request that had to wait for its connection counts as sent when it really goes."""
        waiting, now_us = not connection.sent, self.clock.now_us()
        result = step()
        if waiting and connection.sent and isinstance(connection.user, Exchange):
            connection.user.sent_us = now_us
        return result

    def _closed(self, connection: Connection, t_us: int, error: OSError | None) -> None:
        user = connection.user
        if user is None:
            self._pool.discard_spare(connection)
            return
        self._parse_held(connection)
        self._pool.close(connection)
        if isinstance(user, MetricsPage):
            del self._pages[user.replica]
            self._page_us = int((time.monotonic() - connection.opened) * 1e6)
            if (
                text := user.lines(self._settings.metric_names)
                if user.whole or not (error or user.done)
                else ""
            ):
                self._write(Metrics(user.asked_us, text, user.replica))
            return
        if not connection.ready:
            user.reply.fail("connect_failed", str(error or "closed during the handshake"))
        self._end(user, t_us)

    def _end(self, exchange: Exchange, t_us: int) -> None:
        reply, request = exchange.reply, exchange.request
        status, exchange.reply = reply.outcome(), None
        self._failed_connections = self._failed_connections + 1 if status == "connect_failed" else 0
        self._pacer.ended(exchange, t_us)
        if request.lead_in:
            if status != "ok" or t_us > -_COUNTERS_LAG_US:
                self._lead_in_prompt_tokens += request.prompt_tokens
                self._lead_in_output_tokens += max(request.output_tokens, len(reply.token_us))
            return
        assert exchange.sent_us is not None and exchange.due_us is not None
        # An error may quote the prompt, and that of a corpus is the user's own text.
        quoted = self._settings.corpus and status.startswith(("http_", "error_"))
        detail = "" if quoted else redacted(reply.detail, self._headers, self._settings.url)
        self._write(
            Result(
                request_id=request.request_id,
                status=status,
                prompt_tokens=request.prompt_tokens,
                cached_tokens=reply.cached_tokens,
                arrival_us=exchange.arrival_us,
                sent_us=exchange.sent_us,
                late_us=exchange.sent_us - exchange.due_us,
                late_tokens=exchange.late_tokens,
                token_us=reply.token_us.tobytes(),
                counted=reply.usage is not None,
                detail=detail[:200],
                buffered=not exchange.late_tokens and reply.came_in_bursts(),
                ended_us=None if status == "ok" else t_us,
            )
        )

    def _time_out(self, now_us: int) -> None:
        limit_s = self._settings.stall_timeout_s
        for connection in list(self._pool.open.values()):
            exchange = connection.user
            if isinstance(exchange, Exchange):
                if latest := connection.stamps[-STAMP_BYTES:]:
                    if now_us - stamps_us(latest, self._held_zero_ns or 0)[0] < _STALLS_EVERY_US:
                        continue
                    self._parse_held(connection)
                times = exchange.reply.token_us
                if exchange.reply.done:
                    self._close_if_done(connection)
                elif now_us - (times[-1] if times else exchange.sent_us or 0) > limit_s * 1e6:
                    exchange.reply.fail("timeout", f"no token for {limit_s:g} s")
                    self._closed(connection, now_us, None)
            elif isinstance(exchange, MetricsPage) and time.monotonic() - connection.opened > 10:
                self._closed(connection, now_us, TimeoutError())

    def _sample(self, t_us: int) -> None:
        for replica, (origin, head) in enumerate(self._metrics):
            if replica not in self._pages:
                with suppress(OSError):
                    page = self._pages[replica] = self._pool.connect(origin)
                    page.user = MetricsPage(t_us, replica)
                    page.send(head)

    def _sample_and_wait(self, t_us: int | None) -> None:
        """Take a sample of its own: one that is under way may be from before the last token."""
        deadline_us = self.clock.now_us() + _READY_WITHIN_US
        for last in (False, True):
            if last:
                self._sample(self.clock.now_us() if t_us is None else t_us)
            while self._pages and self.clock.now_us() < deadline_us:
                self._read_round(_ROUND_US)
        for page in list(self._pages.values()):
            self._closed(page, 0, TimeoutError())

    def _write(self, record: Record) -> None:
        data = framed(record)
        if os.write(self._journal, data) != len(data):
            raise OSError("the disk is full")
