"""Servers on 127.0.0.1 for remote logs, and a proxy that makes any of them fail."""

import socket
import struct
import threading
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import fsspec
import httpx


@contextmanager
def serving(handler):
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


class _Proxy(BaseHTTPRequestHandler):
    def do_GET(self):
        fault = self.server.fault(self.command, self.path)
        self.server.faults += bool(fault)
        if isinstance(fault, int):
            return self.send_error(fault)
        upstream = HTTPConnection(self.server.upstream)
        upstream.request(self.command, self.path, headers=dict(self.headers))
        reply = upstream.getresponse()
        body = reply.read()
        upstream.close()
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault else body)
        if fault:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return None

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def proxy(upstream):
    """Passes reads on, unless `.fault(method, path)` gives a status to answer with, or "reset"."""
    with serving(_Proxy) as server:
        server.upstream, server.fault, server.faults = urlsplit(upstream).netloc, lambda *_: None, 0
        yield server


@contextmanager
def gcs_emulator(monkeypatch, bucket):
    """The emulator's URL, and a function that puts an object. tracefit reaches it with no credentials."""
    from gcp_storage_emulator.server import create_server

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", url)
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # it would ask a gRPC service
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    for scheme in ("gs", "gcs"):
        monkeypatch.setitem(fsspec.config.conf, scheme, {"token": "anon"})

    def put(key, body):
        query = {"uploadType": "media", "name": key}
        upload = f"{url}/upload/storage/v1/b/{bucket}/o"
        httpx.post(
            upload, params=query, content=body, headers={"content-type": "text/csv"}
        ).raise_for_status()

    with create_server("127.0.0.1", port, in_memory=True, default_bucket=bucket):
        yield url, put
