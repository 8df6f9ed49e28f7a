"""What tracefit needs of a provider, and the HTTP manners that all of them expect."""

import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, ClassVar, Literal

import httpx

from tracefit.replay.errors import InputError, RunError

_PATIENCE_S = 60


class NotCreated(RunError):
    """The provider said no, so there is no machine."""


class NoCapacity(NotCreated):
    """It has no machine like this one just now; it may have another kind."""


class AnswerLost(RunError):
    """The machine may have been created, or not."""


@dataclass(frozen=True)
class Offer:
    gpu: str  # the provider's id of the type
    names: Sequence[str]  # what else it is called, our built-in name among them
    price_per_hour: float  # of the whole machine
    in_stock: bool


@dataclass(frozen=True)
class Order:
    name: str
    gpu: str
    gpu_count: int
    image: str
    disk_gb: int
    min_cuda_version: str | None
    command: Sequence[str]  # in place of the image's own
    env: Mapping[str, str] = field(repr=False)


@dataclass(frozen=True)
class Machine:
    id: str
    name: str
    state: Literal["starting", "running", "dead"]
    price_per_hour: float | None = None
    ssh: str | None = None  # as ssh://user@host:port


class Provider(ABC):
    """An account at a provider. $TRACEFIT_<NAME>_URL replaces the address of its API."""

    name: ClassVar[str]
    default_url: ClassVar[str]
    key_variable: ClassVar[str]  # where users keep the account's key

    def __init__(self, key: str, url: str | None = None) -> None:
        self.key = key
        self.url = (url or os.environ.get(f"TRACEFIT_{self.name.upper()}_URL") or self.default_url).rstrip(
            "/"
        )

    @abstractmethod
    def offers(self, gpu_count: int = 1) -> list[Offer]:
        """The price and stock of each type of GPU."""

    @abstractmethod
    def create(self, order: Order) -> Machine:
        """Ask once. Raises NotCreated or AnswerLost."""

    @abstractmethod
    def machine(self, machine_id: str) -> Machine | None:
        """None if it has been deleted."""

    @abstractmethod
    def machines(self) -> Iterator[Machine]:
        """Every machine of the account."""

    @abstractmethod
    def delete(self, machine_id: str) -> None:
        """Deleting a machine that is gone is no error."""

    @abstractmethod
    def self_deletion(self) -> tuple[str, str]:
        """The URL that a machine deletes itself at, and its key: both in terms of its own $VARIABLES."""

    def request(self, method: str, path: str, **details: Any) -> httpx.Response:
        """The answer to a call, which is repeated while that is safe and could help."""
        started, pause_s = time.monotonic(), 0.5
        local = httpx.URL(self.url).host == "127.0.0.1"  # no proxy would reach it
        while True:
            try:
                response = httpx.request(
                    method,
                    self.url + path,
                    headers={"Authorization": f"Bearer {self.key}"},
                    timeout=30,
                    trust_env=not local,
                    **details,
                )
            except httpx.HTTPError as error:
                problem, wait_s = type(error).__name__, pause_s
                taken = not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            else:
                if response.status_code in (401, 403) and method != "POST":
                    raise InputError(
                        f"{self.name} refused the API key ({self.problem(response)}). Give one that may "
                        "read and write machines."
                    )
                if response.status_code < 500 and response.status_code != 429:
                    return response
                problem, wait_s = self.problem(response), max(_retry_after_s(response), pause_s)
                taken = response.status_code != 429
            if method == "POST" and taken:
                raise AnswerLost(problem)
            if time.monotonic() - started + wait_s > _PATIENCE_S + (_PATIENCE_S if wait_s > pause_s else 0):
                failure = NotCreated if method == "POST" else RunError
                raise failure(f"{self.name} does not answer {method} {path} ({problem}). Try again later.")
            time.sleep(wait_s)
            pause_s = min(2 * pause_s, 10)

    def body(self, response: httpx.Response) -> Any:
        """The JSON of an answer that must be a success."""
        with suppress(ValueError):
            if response.is_success:
                return response.json()
        raise RunError(f"{self.name} answered {response.url.path} with {self.problem(response)}.")

    def problem(self, response: httpx.Response) -> str:
        """An error's status and text, fit for a log."""
        text = response.text
        with suppress(ValueError, KeyError, TypeError):
            text = " ".join([response.json()["detail"], *(response.json().get("errors") or ())])
        if response.is_success:  # a machine's record holds its environment
            text = "not the expected JSON"
        text = re.sub(r"\s+", " ", text.replace(self.key, "***"))
        return f"HTTP {response.status_code}: {text[:300]}"


def _retry_after_s(response: httpx.Response) -> float:
    text = response.headers.get("Retry-After", "")
    with suppress(ValueError, TypeError):
        return (
            int(text)
            if text.isdecimal()
            else (parsedate_to_datetime(text) - datetime.now(UTC)).total_seconds()
        )
    return 0
