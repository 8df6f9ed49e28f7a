"""Locks between flows. Each is a file lock, so it goes when its holder does, however that happens."""

import fcntl
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from tracefit.replay.deployment.harmless import harmless_url

log = logging.getLogger(__name__)


@contextmanager
def locked(path: Path, waiting_for: str | None = None) -> Iterator[int | None]:
    """Yield the lock's descriptor. If it is taken: wait, saying for what; or without that, yield None."""
    # Linux refuses O_CREAT on another user's file in /tmp, even to read it.
    descriptor = os.open(path, os.O_RDONLY | (0 if path.exists() else os.O_CREAT), 0o644)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            ours = True
        except BlockingIOError:
            ours = waiting_for is not None
            if ours:
                log.info("Waiting for %s.", waiting_for)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor if ours else None
    finally:
        os.close(descriptor)


def server_of(url: str) -> str:
    """One name for the spellings of a server's base URL."""
    parts = urlsplit(harmless_url(url))
    host = "127.0.0.1" if parts.hostname in ("localhost", "::1", "0.0.0.0") else parts.hostname
    return f"{host}:{parts.port or (443 if parts.scheme == 'https' else 80)}{parts.path}"


@contextmanager
def server_lock(lock_file: Callable[[str], Path], *servers: str) -> Iterator[None]:
    """Wait until nobody who shares this machine or this store is loading these servers, and keep them out."""
    files = {server: lock_file(f"server {server}") for server in sorted(servers)}
    machine_wide = {name: Path(tempfile.gettempdir(), f"tracefit-{f.name}.lock") for name, f in files.items()}
    with ExitStack() as stack:
        for server, path in (*machine_wide.items(), *files.items()):  # in one order, so none can deadlock
            stack.enter_context(locked(path, f"{server}, which another run of tracefit is loading"))
        yield
