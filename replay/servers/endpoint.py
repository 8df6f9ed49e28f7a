"""A server that is up, and how the timed client reaches it."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol
from urllib.parse import urlsplit

from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment.harmless import harmless_url

if TYPE_CHECKING:
    import httpx

ReadSecret = Callable[[str], str]  # from a secret's name to its value
SECRET_NAME = re.compile(r"(env:)?[A-Z_][A-Z0-9_]*|env:[A-Za-z_]\w*|prefect:[a-z0-9-]+")
_OUR_HEADERS = ("content-length", "content-type", "connection", "transfer-encoding", "accept-encoding")


class Process(Protocol):
    """A command that runs here or on another machine."""

    def wait(self, seconds: float = 0) -> int | None:
        """The exit status, or None if the command is still running by then."""

    def output(self) -> str:
        """The end of the command's output."""


# Runs the timed client on a schedule, a journal and variables. Each wait brings the journal up to date.
RunClient = Callable[[Path, Path, Mapping[str, str]], AbstractContextManager[Process]]


@dataclass(frozen=True)
class Endpoint:
    """Where a config is being served."""

    url: str  # as the client reaches it, without /v1
    name: str  # the `endpoint` column of the store
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)  # the API key among them
    metrics_urls: Sequence[str] = ()  # of the engines behind a router
    ours: bool = False  # we started it, so it is the engine itself, on loopback
    transport: "httpx.BaseTransport | None" = None  # carries our own calls there, if that is another machine
    run_client: RunClient | None = None  # if the client runs on another machine
    check: Callable[[], None] = lambda: None  # raises RunError if the server has died or the run must stop
    gpu: str | None = None  # as nvidia-smi beside the client shows it, or as its provider names it
    gpu_uuid: str | None = None
    visible_gpus: str | None = None  # its CUDA_VISIBLE_DEVICES
    machine: str | None = None
    price_per_hour: float | None = None  # the real one, which overrides the config's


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


def read_variable(name: str) -> str:
    """Read the secret of this name from the environment."""
    if not SECRET_NAME.fullmatch(name):  # it is not repeated, because it may be the secret itself
        raise InputError('Give the name of a secret, never its value: "MY_VARIABLE" or "prefect:my-block".')
    if name.startswith("prefect:"):
        raise InputError(
            f"Only a flow can read {name}. Call experiment_flow, or name an environment variable."
        )
    return checked_key(os.environ.get(name.removeprefix("env:")), name)


def checked_key(key: str | None, name: str) -> str:
    """An API key that can go in a header. `name` says where it came from."""
    if not key or not key.strip():
        raise InputError(f"The secret {name} is not set. Set it to the key; only its name belongs here.")
    if not (key.strip().isascii() and key.strip().isprintable()):
        raise InputError(
            f"The secret {name} holds a line break or another character that no header may hold."
        )
    return key.strip()


def _metrics_url(url: str) -> str:
    """The URL of an engine's metrics, given that URL or the engine's base URL."""
    base = base_url(url)
    return base if urlsplit(base).path else f"{base}/metrics"


def bearer(api_key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {api_key}"} if api_key else {}


def server_at(
    url: str,
    api_key: str | None,
    header: Sequence[str],
    header_env: Sequence[str],
    metrics_url: Sequence[str],
    read_secret: ReadSecret,
) -> Endpoint:
    """A server that is already up. `api_key` names its key; by default that is VLLM_API_KEY, if it is set."""
    url, name = base_url(url), api_key or (os.environ.get("VLLM_API_KEY") and "VLLM_API_KEY")
    headers = _headers(name and read_secret(name), header, header_env, read_secret)
    return Endpoint(url, harmless_url(url), headers, [*dict.fromkeys(map(_metrics_url, metrics_url))])


def _headers(
    api_key: str | None, plain: Sequence[str], secret: Sequence[str], read_secret: ReadSecret
) -> dict[str, str]:
    """Read NAME=VALUE and NAME=VARIABLE. A header named Authorization replaces the API key."""
    headers = bearer(api_key)
    for text, is_secret in (*((text, False) for text in plain), *((text, True) for text in secret)):
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (
            equals
            and re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII)
            and value.isprintable()
            and value.isascii()
        ):
            raise InputError(
                "Write a header as NAME=VALUE, or a secret one as NAME=VARIABLE, in plain ASCII."
            )
        if name.lower() in _OUR_HEADERS:
            raise InputError(f"tracefit sets the header {name} itself. Drop it.")
        headers = {other: each for other, each in headers.items() if other.lower() != name.lower()}
        headers[name] = read_secret(value) if is_secret else value
    return headers
