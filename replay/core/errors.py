"""The two ways a command fails, and checks that collect failures. Each message names cause and remedy."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal


class TracefitError(Exception):
    """A failure that the user can act on; shown without a traceback."""

    exit_status = 1


class InputError(TracefitError):
    """Bad input or usage."""

    exit_status = 2


class RunError(TracefitError):
    """A run could not be made, or what it measured cannot be used."""


def is_interruption(error: BaseException) -> bool:
    """Whether this stands for a signal. DuckDB swallows one within a query, and raises its own error."""
    return isinstance(error, KeyboardInterrupt) or error.args == ("Query interrupted",)


class NotKnown(TracefitError):
    """A check could not be carried out, which is no failure."""


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "failed", "not checked"]
    detail: str  # of a failure, with its remedy
    error: TracefitError | None = field(default=None, compare=False)


def attempt(name: str, check: Callable[[], str]) -> Check:
    """Run a check, which returns what it found or raises."""
    try:
        return Check(name, "ok", check())
    except TracefitError as error:
        return Check(name, "not checked" if isinstance(error, NotKnown) else "failed", str(error), error)


def refuse_failures(checks: Iterable[Check]) -> None:
    if failures := [check for check in checks if check.status == "failed"]:
        kind = RunError if all(isinstance(check.error, RunError) for check in failures) else InputError
        raise kind("\n".join(dict.fromkeys(check.detail for check in failures)))
