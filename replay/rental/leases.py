"""A lease, which records one attempt to rent a machine; and the budget that all of them must keep.

A lease's name is the machine's name at the provider and holds the owner and the deadline, so that the machine
can be judged with no store. Whoever looks after the machine holds the lease's lock.
"""

import getpass
import hashlib
import math
import os
import re
import secrets
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Protocol

from tracefit.replay.core.errors import InputError, RunError
from tracefit.replay.core.prices import seconds_bought, usd
from tracefit.replay.rental.provider import Machine

_NAME = re.compile(r"tracefit-([a-z0-9-]+)-until-(\d{8}t\d{6}z)-[0-9a-f]{8}")
_TIME = "%Y%m%dt%H%M%Sz"
_TEAR_DOWN_S = 30  # stopping the jobs and deleting the machine is paid for too


def now() -> float:
    """The Unix time by which leases are billed and judged."""
    return time.time()


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def owner_name(given: str | None = None) -> str:
    """The owner as a machine's name has it: `given`, else $TRACEFIT_OWNER, else the user's name."""
    try:
        name = given or os.environ.get("TRACEFIT_OWNER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        name = ""
    return re.sub(r"[^a-z0-9]+", "-", name.lower())[:24].strip("-") or f"uid{os.getuid()}"


def new_name(deadline: float) -> str:
    return f"tracefit-{owner_name()}-until-{moment(deadline):{_TIME}}-{secrets.token_hex(4)}"


def parse_name(name: str) -> tuple[str, datetime] | None:
    """The owner and the deadline, if this is a name of ours."""
    with suppress(ValueError):
        if match := _NAME.fullmatch(name):
            return match[1], datetime.strptime(match[2], _TIME).replace(tzinfo=UTC)
    return None


def session_of(name: str) -> str:
    """A short name for the agent's folder on a machine."""
    return hashlib.sha256(name.encode()).hexdigest()[:8]


@dataclass(frozen=True)
class LeaseRow:
    """What is known of a lease; the view `leases` explains most of it."""

    lease: str
    experiment: str | None
    execution: int | None
    provider: str
    machine_id: str | None
    gpu: str | None
    gpu_count: int | None
    image: str | None
    deadline: datetime
    ended_at: datetime | None
    price_per_hour: float | None
    usd: float | None
    holder: str | None
    provider_arguments: str | None


class Ledger(Protocol):
    """Where leases are kept: the store, which lies in a layer above."""

    def lock_file(self, subject: str) -> Path: ...

    def rows(self) -> list[LeaseRow]: ...

    def append(self, event: dict[str, Any]) -> None:
        """One row of the table `leases`."""

    def teardown_command(self) -> list[str]:
        """A process that calls `reaping.tear_down` with this ledger."""


@dataclass(frozen=True)
class Lease:
    ledger: Ledger
    name: str

    @property
    def lock_file(self) -> Path:
        return self.ledger.lock_file(self.name)

    @property
    def holder(self) -> str | None:
        """Identifies the very file that is locked, so that a copy of the store has another holder."""
        with suppress(OSError):
            status = self.lock_file.stat()
            return session_of(socket.gethostname()) + f":{status.st_dev}:{status.st_ino}"
        return None

    def row(self) -> LeaseRow | None:
        return next((row for row in self.ledger.rows() if row.lease == self.name), None)

    def note(self, event: str, at: float | None = None, **facts: Any) -> None:
        self.ledger.append({"lease": self.name, "event": event, "happened_at": moment(at or now()), **facts})

    def note_machine(self, event: str, machine: Machine) -> None:
        self.note(event, machine_id=machine.id, price_per_hour=machine.price_per_hour)

    def end(self, ending: str, at: float | None = None) -> None:
        """Record that the machine is gone. On a full disk the lock file keeps that, in its name and time."""
        try:
            self.note("ended", at, ending=ending)
            for path in self.lock_file.parent.glob(f"{self.lock_file.name}*"):
                path.unlink()
        except OSError:
            with suppress(OSError):
                os.utime(self.lock_file.rename(self.lock_file.with_suffix(f".{ending}")), (at or now(),) * 2)

    def end_unseen(self, deadline: datetime) -> None:
        """End a lease whose machine is found to be gone: at the latest time that it can have gone."""
        if kept := next(self.lock_file.parent.glob(f"{self.lock_file.name}.*"), None):
            self.end(kept.suffix[1:], kept.stat().st_mtime)
        else:
            self.end("vanished", min(now(), deadline.timestamp()))


class BudgetReached(RunError):
    """The run must stop. What it has finished is kept."""


def over_budget(planned_usd: float, spent_usd: float, max_usd: float) -> InputError:
    """The refusal of a plan, before anything is started."""
    spent = f", on top of ${spent_usd:.2f} that earlier attempts spent" if spent_usd else ""
    return InputError(
        f"The plan is likely to cost ${planned_usd:.2f}{spent}, and max_usd is {max_usd:g}, so it was not "
        "started. Raise max_usd under [budget], or choose fewer rounds or a shorter window."
    )


class Allowance:
    """A meter that runs from now on. `deadline` is a Unix time that ends it whatever has been spent."""

    def __init__(self, max_usd: float, spent_usd: float, deadline: float = math.inf) -> None:
        self.price_per_hour = 0.0  # for the time since the meter started, or since `switch`
        self._max_usd, self._spent_usd, self._deadline = max_usd, spent_usd, deadline
        self._since = now()

    def switch(self, price_per_hour: float) -> None:
        """Pay another price from now on."""
        switched_at = now()
        self._spent_usd += usd(self.price_per_hour, switched_at - self._since)
        self.price_per_hour, self._since = price_per_hour, switched_at

    def check(self) -> None:
        """Raise in time for everything to be stopped within the budget."""
        left_s = seconds_bought(self._max_usd - self._spent_usd, self.price_per_hour)
        allowed_s = min(left_s, self._deadline - self._since)
        if now() - self._since >= allowed_s - min(_TEAR_DOWN_S, allowed_s / 4):
            raise BudgetReached(
                f"The budget of ${self._max_usd:.2f} is used up, so the run stopped. Finished positions are "
                "kept: raise max_usd under [budget], and go on with --resume."
            )
