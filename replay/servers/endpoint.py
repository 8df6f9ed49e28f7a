"""A server that is up, and the seams behind which every kind of server hides."""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol
from urllib.parse import urlsplit

from tracefit.replay.client.messages import API_KEY_VARIABLE
from tracefit.replay.errors import InputError, RunError
from tracefit.replay.servers.config import Config

if TYPE_CHECKING:
    import httpx


class CannotStart(RunError):
    """A config did not come up. That is a result, and an experiment goes on with its other configs."""


class ClientProcess(Protocol):
    """The timed client, wherever it runs."""

    def wait(self, timeout_s: float) -> bool:
        """Wait a while, bring the journal on this machine up to date, and say whether the client has
        ended.
        """

    def stop(self) -> str:
        """End the client if it still runs, and return what it printed."""


class LocalClient:
    """The client as a child process. It ends when this process does, however that happens."""

    def __init__(self, schedule: Path, journal: Path, api_key: str | None) -> None:
        self._log = journal.with_suffix(".log")
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tracefit.replay.client", schedule, journal],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | {API_KEY_VARIABLE: api_key or ""},
                start_new_session=True,  # Ctrl-C comes to us, and we stop it in good order
            )

    def wait(self, timeout_s: float) -> bool:
        try:
            self._process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            return False
        return True

    def stop(self) -> str:
        assert self._process.stdin
        self._process.stdin.close()
        if not self.wait(10):
            self._process.kill()
            self._process.wait()
        return self._log.read_text(errors="replace")


@dataclass(frozen=True)
class Endpoint:
    """Where a config is being served."""

    url: str  # as the client reaches it, without /v1
    name: str  # the `endpoint` column of the store
    api_key: str | None = field(default=None, repr=False)
    transport: "httpx.BaseTransport | None" = None  # carries our own calls there, if that is another machine
    start_client: Callable[[Path, Path, str | None], ClientProcess] = LocalClient
    check: Callable[[], None] = lambda: None  # raises RunError if the server has died or the run must stop
    samples_gpus: bool = False  # whether nvidia-smi, beside the client, shows this server's GPUs
    gpu: str | None = None
    gpu_count: int | None = None
    gpu_uuid: str | None = None
    machine: str | None = None
    price_per_hour: float | None = None  # the real one, which overrides the config's


class Server(Protocol):
    """A place where configs run, one at a time."""

    def serve(self, config: Config) -> AbstractContextManager[Endpoint]:
        """Bring `config` up, or raise CannotStart."""


def base_url(url: str) -> str:
    """A user's URL, checked, and without the route that they may have pasted with it."""
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if usable and (parts.username or parts.password or parts.query):
        raise InputError(
            "The URL must hold no password, key or query. Name the key's variable in --api-key-env."
        )
    if not usable or not url.strip().isascii() or any(c.isspace() for c in url.strip()):
        raise InputError("The URL must be the server's base URL, such as http://127.0.0.1:8000.")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc}{path}"


def checked_key(key: str | None, name: str) -> str:
    """An API key that can go in a header. `name` says where it came from."""
    if not key or not key.strip():
        raise InputError(f"The secret {name} is not set. Set it to the key; only its name belongs here.")
    if not (key.strip().isascii() and key.strip().isprintable()):
        raise InputError(
            f"The secret {name} holds a line break or another character that no header may hold."
        )
    return key.strip()
