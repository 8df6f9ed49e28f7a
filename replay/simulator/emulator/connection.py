"""A small HTTP/1.1 server connection. A token costs one write, which a web framework would multiply."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, cast

import httptools
import msgspec

LARGEST_REQUEST_BYTES = 64 * 2**20


class HttpError(Exception):
    """A request that is answered with vLLM's error object."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class HttpRequest:
    method: str = ""
    url: bytes = b""
    headers: dict[bytes, bytes] = field(default_factory=dict)  # names in lower case
    body: bytearray = field(default_factory=bytearray)


class Connection(asyncio.Protocol):
    """Calls `handle` for each request, which must `respond`, or `start_stream` and later `end_stream`."""

    def __init__(self, handle: Callable[["Connection", HttpRequest], None]) -> None:
        self.on_hang_up: Callable[[], None] | None = None  # set while a reply is being generated
        self._handle = handle
        self._parser = httptools.HttpRequestParser(cast(Any, self))
        self._request, self._bytes_read = HttpRequest(), 0
        self._keep_alive = self._chunked = True

    def respond(self, status: int, body: bytes = b"", content_type: str = "application/json") -> None:
        self._write(self._head(status, content_type, f"content-length: {len(body)}") + body)
        self._finish()

    def respond_json(self, value: Any, status: int = 200) -> None:
        self.respond(status, msgspec.json.encode(value))

    def start_stream(self) -> None:
        self._keep_alive &= self._chunked
        framing = "transfer-encoding: chunked" if self._chunked else "cache-control: no-cache"
        self._write(self._head(200, "text/event-stream; charset=utf-8", framing))

    def stream(self, data: bytes) -> None:
        self._write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)

    def end_stream(self, data: bytes) -> None:
        self._write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(data), data) if self._chunked else data)
        self._finish()

    def _head(self, status: int, content_type: str, framing: str) -> bytes:
        closing = "" if self._keep_alive else "connection: close\r\n"
        return (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nserver: tracefit-emulator\r\n"
            f"content-type: {content_type}\r\n{closing}{framing}\r\n\r\n"
        ).encode()

    def _write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def _finish(self) -> None:
        self.on_hang_up = None
        if not self._keep_alive:
            self._transport.close()

    def _refuse(self, error: HttpError) -> None:
        kind = HTTPStatus(error.status).phrase.replace(" ", "") + "Error"
        body = {"message": str(error), "type": kind, "param": None, "code": error.status}
        self.respond_json({"error": body}, error.status)

    # Called by asyncio.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.on_hang_up:
            self.on_hang_up()

    def data_received(self, data: bytes) -> None:
        self._bytes_read += len(data)
        try:
            if self._bytes_read > LARGEST_REQUEST_BYTES:
                self._keep_alive = False
                self._refuse(HttpError(413, f"A request may have up to {LARGEST_REQUEST_BYTES:,} bytes."))
            else:
                self._parser.feed_data(data)
        except httptools.HttpParserCallbackError:
            raise  # our own fault: asyncio logs it and closes the connection
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._keep_alive = False
            self._refuse(HttpError(400, "This is not a plain HTTP/1.1 request."))

    # Called by httptools.

    def on_url(self, url: bytes) -> None:
        self._request.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._request.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if self._request.headers.get(b"expect", b"").lower() == b"100-continue":
            self._write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, body: bytes) -> None:
        self._request.body += body

    def on_message_complete(self) -> None:
        request, self._request, self._bytes_read = self._request, HttpRequest(), 0
        if self.on_hang_up:  # pipelined behind a generation: the client must send it again
            self._keep_alive = False
            return
        request.method = self._parser.get_method().decode()
        self._keep_alive = self._parser.should_keep_alive()
        self._chunked = self._parser.get_http_version() != "1.0"
        try:
            self._handle(self, request)
        except HttpError as error:
            self._refuse(error)
