"""What tracefit needs of a provider of machines, and a client for a provider's HTTP API."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, ClassVar, Literal

import httpx
import tenacity

from tracefit.replay.core.errors import InputError, RunError
from tracefit.replay.servers.launch import MachineFault
from tracefit.replay.servers.link import Transport
from tracefit.replay.servers.process import poll

BOOT_S = 300.0  # the likely wait for a machine, most of it to pull the image
_LATE_S = 10  # for which a machine may be missing from the list after the call that created it
_PATIENCE_S = 60
_BACK_OFF = tenacity.wait_exponential(0.5, max=10)


class NotCreated(RunError):
    """The provider said no, so there is no machine."""


class NoCapacity(NotCreated):
    """The provider has no machine like this one just now; it may have another kind."""


class AnswerLost(RunError):
    """The machine may have been created, or not."""


class NeverBooted(MachineFault):
    """A machine was created and could not be used."""


@dataclass(frozen=True)
class Need:
    """One kind of machine, and how long it is likely to be needed."""

    gpus: Sequence[str]  # the first choice, then its fallbacks
    gpu_count: int
    image: str | None
    seconds: float
    price_per_hour: float | None = None  # the user's, for a provider that states none


@dataclass(frozen=True)
class Offer:
    gpu: str  # the provider's id of the type
    name: str  # ours, where we know the GPU
    price_per_hour: float  # of the whole machine
    in_stock: bool = True
    gpu_count: int = 1
    image: str | None = None
    min_cuda_version: str | None = None
    alias: str = ""  # the provider's short name


@dataclass(frozen=True)
class Machine:
    id: str
    name: str
    state: Literal["starting", "running", "dead"]
    price_per_hour: float | None = None
    address: str | None = None  # once it can be reached


class Provider(ABC):
    name: ClassVar[str]
    lists_machines: ClassVar[bool] = True  # otherwise only a lease knows of them
    patience_s: ClassVar[float] = 6 * 3600  # for which a watchdog keeps trying to delete
    going_s: ClassVar[float] = 30  # for which a machine may still be seen after it was told to go
    boot_timeout_s: float = 900

    @abstractmethod
    def offers(self, need: Need) -> list[Offer]:
        """Today's price and stock of each GPU of `need`."""

    @abstractmethod
    def create(self, name: str, offer: Offer, deadline: float, check: Callable[[], None]) -> Machine:
        """Ask once. `check` is called during a long wait. Raises NotCreated, AnswerLost or NeverBooted."""

    @abstractmethod
    def machine(self, machine_id: str) -> Machine | None:
        """The machine, or None if it is known to be gone."""

    @abstractmethod
    def machines(self) -> Iterator[Machine]:
        """Every machine of the account."""

    @abstractmethod
    def delete(self, machine_id: str) -> None:
        """Return once the machine is seen to be gone, or raise. It may have been gone before."""

    @abstractmethod
    def transport(self, machine: Machine) -> AbstractContextManager[Transport]:
        """How a running machine is reached."""

    @abstractmethod
    def arguments(self) -> list[object]:
        """The JSON arguments with which another process can make this provider. They may hold a key."""

    def stored_arguments(self, name: str) -> dict[str, Any] | None:
        """What `reap` needs from the lease to make this provider again. It holds no key."""
        return None

    def is_gone_soon(self, is_there: Callable[[], object]) -> bool:
        """Whether a machine that was told to go is seen to be gone, soon enough."""
        return poll(lambda: not is_there(), self.going_s, every_s=1)

    def last_lines(self, machine_id: str) -> str:
        """The end of the machine's own log, as a sentence to add to an error."""
        return ""

    def named(self, name: str, *, expected: bool = False) -> list[Machine]:
        """The machines of this name. If one is `expected`, wait a little for it to show."""
        timeout_s = _LATE_S if expected else 0
        return poll(lambda: [each for each in self.machines() if each.name == name], timeout_s, every_s=2)

    def delete_named(self, name: str, *, expected: bool = False) -> list[Machine]:
        """Delete the machines of this name, and return them."""
        found = self.named(name, expected=expected)
        for machine in found:
            self.delete(machine.id)
        return found


class _Transient(Exception):
    def __init__(self, problem: str, retry_after_s: float = 0) -> None:
        super().__init__(problem)
        self.retry_after_s = retry_after_s


def _wait_s(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    return max(_BACK_OFF(state), min(getattr(error, "retry_after_s", 0), _PATIENCE_S))


@dataclass(frozen=True)
class ProviderApi:
    """An HTTP API with a bearer key, which is retried with back-off and honours Retry-After."""

    name: str
    url: str
    key: str = field(repr=False)

    def client(self, timeout_s: float = 30) -> httpx.Client:
        local = httpx.URL(self.url).host == "127.0.0.1"  # no proxy would reach it
        headers = {"Authorization": f"Bearer {self.key}"}
        verify = self.url.startswith("https")  # loading the certificates takes longer than a plain call
        return httpx.Client(
            base_url=self.url, headers=headers, timeout=timeout_s, trust_env=not local, verify=verify
        )

    def request(self, method: str, path: str, **details: Any) -> httpx.Response:
        """The answer to a call, which is repeated while that is safe and could help."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Transient),
            wait=_wait_s,
            stop=tenacity.stop_after_delay(_PATIENCE_S),
            reraise=True,
        )
        try:
            return retrying(self._once, method, path, details)
        except _Transient as problem:
            failure = NotCreated if method == "POST" else RunError
            raise failure(
                f"{self.name} does not answer {method} {path} ({problem}). Try again later."
            ) from None

    def _once(self, method: str, path: str, details: dict[str, Any]) -> httpx.Response:
        try:
            with self.client() as http:
                response = http.request(method, path, **details)
        except httpx.HTTPError as error:
            problem = _Transient(type(error).__name__)
            taken = not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
        else:
            if response.status_code in (401, 403) and method != "POST":
                raise InputError(
                    f"{self.name} refused the API key ({self.problem(response)}). Give one that may read and "
                    "write machines."
                )
            if response.status_code < 500 and response.status_code != 429:
                return response
            problem = _Transient(self.problem(response), _retry_after_s(response))
            taken = response.status_code != 429
        raise AnswerLost(str(problem)) if method == "POST" and taken else problem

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
        if text.isdecimal():
            return int(text)
        return (parsedate_to_datetime(text) - datetime.now(UTC)).total_seconds()
    return 0
