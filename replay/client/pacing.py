"""When each request arrives, and when it may be sent. No sockets here, and no clock of its own."""

import heapq
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from .messages import Request, Settings

NEVER = 2**62
_READ_AHEAD_US = 2_000_000
_CONNECT_AHEAD_US = 250_000
_MOST_SPARE = 512
_BODY_BYTES = 64 << 20  # built ahead of their time, at most


@dataclass(slots=True, eq=False)
class Exchange:
    """A request on its way through the client."""

    request: Request
    arrival_us: int
    turns: deque[Request] = field(default_factory=deque)
    body: bytes | None = None
    due_us: int | None = None  # when it should have been sent
    sent_us: int | None = None
    reply: Any = None
    late_tokens: int = 0


class Pacer:
    """Reads the schedule a little ahead, and hands out each request when it is due."""

    def __init__(
        self, settings: Settings, process: int, requests: Iterator[Request], build: Callable[[Request], bytes]
    ) -> None:
        self.in_flight = 0
        self._settings, self._requests, self._build = settings, requests, build
        self._slots = settings.slots[process] if settings.slots else 0
        # When each free slot became free. A closed loop and a cap have slots; plain recorded timing has none.
        self._seats = deque([0] * self._slots or ([-NEVER] if settings.max_in_flight or 0 else []))
        self._idle_since_us = -NEVER
        self._next = next(requests, None)
        self._coming: list[tuple[int, int, Exchange]] = []  # a heap by arrival
        self._order = count()
        self._held: deque[Exchange] = deque()  # arrived, and not yet released
        self._unbuilt: deque[Exchange] = deque()
        self._built_bytes = 0

    @property
    def finished(self) -> bool:
        return not (self._next or self._coming or self._held or self.in_flight)

    def release(self, now_us: int) -> Iterator[Exchange]:
        """The requests to send now, each with its body."""
        while exchange := self._next_in_closed_loop(now_us) if self._slots else self._next_by_arrival(now_us):
            batch = [exchange]
            while len(batch) < (self._settings.gate or 0) and self._held:
                batch.append(self._held.popleft())
            self.in_flight += len(batch)
            for each in batch:
                each.due_us = (
                    max(exchange.due_us or 0, each.arrival_us) if each is not exchange else exchange.due_us
                )
                if each.body is None:
                    each.body = self._build(each.request)
                else:
                    self._built_bytes -= len(each.body)
                yield each

    def _next_in_closed_loop(self, now_us: int) -> Exchange | None:
        if not self._seats or self._seats[0] > now_us or not (self._coming or self._read_one()):
            return None
        exchange = heapq.heappop(self._coming)[2]
        exchange.arrival_us = exchange.due_us = self._seats.popleft()
        return exchange

    def _next_by_arrival(self, now_us: int) -> Exchange | None:
        while self._next and self._next.arrival_us <= now_us:
            self._read_one()
        while self._coming and self._coming[0][0] <= now_us:
            self._held.append(heapq.heappop(self._coming)[2])
        if (due_us := self._held_due_us()) > now_us:
            return None
        if self._seats:
            self._seats.popleft()
        exchange = self._held.popleft()
        exchange.due_us = due_us
        return exchange

    def _held_due_us(self) -> int:
        """When the oldest held request may go."""
        if not self._held:
            return NEVER
        arrival_us, gate = self._held[0].arrival_us, self._settings.gate
        if gate:
            if self.in_flight:
                return NEVER
            full_us = self._held[gate - 1].arrival_us if len(self._held) >= gate else NEVER
            return max(self._idle_since_us, min(full_us, arrival_us + self._settings.gate_timeout_us))
        if self._settings.max_in_flight:
            return max(arrival_us, self._seats[0]) if self._seats else NEVER
        return arrival_us

    def next_due_us(self) -> int:
        """When `release` may next have something, if no request ends before."""
        if self._slots:
            return self._seats[0] if self._seats and (self._coming or self._next) else NEVER
        return min(
            self._held_due_us(),
            self._coming[0][0] if self._coming else NEVER,
            self._next.arrival_us if self._next else NEVER,
        )

    def ended(self, exchange: Exchange, t_us: int) -> None:
        self.in_flight -= 1
        self._idle_since_us = max(self._idle_since_us, t_us)
        if self._slots or self._settings.max_in_flight:
            self._seats.append(t_us)
        if exchange.turns:
            turn = exchange.turns.popleft()
            self._expect(Exchange(turn, t_us + turn.think_us, exchange.turns))

    def prepare_one(self, now_us: int) -> bool:
        """Read or build one request ahead of its time. Returns whether there was any such work."""
        while self._unbuilt and self._built_bytes < _BODY_BYTES:
            exchange = self._unbuilt.popleft()
            if exchange.due_us is None:
                exchange.body = self._build(exchange.request)
                self._built_bytes += len(exchange.body)
                return True
        if self._slots:
            return len(self._coming) < 2 * self._slots and self._read_one()
        return bool(self._next and self._next.arrival_us < now_us + _READ_AHEAD_US and self._read_one())

    def connections_wanted(self, now_us: int) -> int:
        """How many requests may have to be sent at once, soon."""
        if self._slots:
            return min(self._slots, len(self._coming), _MOST_SPARE)
        soon = len(self._held) + sum(entry[0] < now_us + _CONNECT_AHEAD_US for entry in self._coming)
        return min(soon, self._settings.gate or self._settings.max_in_flight or soon, _MOST_SPARE)

    def _read_one(self) -> bool:
        if self._next is None:
            return False
        request, self._next = self._next, next(self._requests, None)
        self._expect(Exchange(request, request.arrival_us, deque(request.turns or ())))
        return True

    def _expect(self, exchange: Exchange) -> None:
        heapq.heappush(self._coming, (exchange.arrival_us, next(self._order), exchange))
        self._unbuilt.append(exchange)
