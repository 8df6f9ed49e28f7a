"""What tracefit needs of whoever rents out machines."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from tracefit.replay.core.errors import RunError
from tracefit.replay.servers.remote.transport import Transport
from tracefit.replay.servers.startup import MachineFault

_LATE_S = 10  # for which a machine may be missing from the list after the call that created it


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
        """None if it is known to be gone."""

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
        """As JSON, what its class needs in another process to delete a machine. It may hold a key."""

    def stored_arguments(self, name: str) -> dict[str, Any] | None:
        """What `reap` needs from the lease to make this provider again. It holds no key."""
        return None

    def goes(self, is_there: Callable[[], object]) -> bool:
        """Whether a machine that was told to go is seen to be gone, soon enough."""
        deadline = time.monotonic() + self.going_s
        while (there := is_there()) and time.monotonic() < deadline:
            time.sleep(1)
        return not there

    def last_lines(self, machine_id: str) -> str:
        """The end of the machine's own log, as a sentence to add to an error."""
        return ""

    def named(self, name: str, *, expected: bool = False) -> list[Machine]:
        """The machines of this name. If one is `expected`, wait a little for it to show."""
        deadline = time.monotonic() + _LATE_S * expected
        while not (found := [m for m in self.machines() if m.name == name]) and time.monotonic() < deadline:
            time.sleep(2)
        return found

    def delete_named(self, name: str, *, expected: bool = False) -> list[Machine]:
        """Delete the machines of this name, and return them."""
        found = self.named(name, expected=expected)
        for machine in found:
            self.delete(machine.id)
        return found
