"""One thing that was checked before a run, with its outcome."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from tracefit.replay.core.errors import InputError, RunError, TracefitError


class NotKnown(TracefitError):
    """A check could not be carried out, which is no failure."""


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "failed", "not checked"]
    detail: str  # of a failure, with its remedy
    error: TracefitError | None = field(default=None, compare=False)


def attempt(name: str, check: Callable[[], str]) -> Check:
    """`check` says what it found, or raises."""
    try:
        return Check(name, "ok", check())
    except TracefitError as error:
        return Check(name, "not checked" if isinstance(error, NotKnown) else "failed", str(error), error)


def refuse_failures(checks: Iterable[Check]) -> None:
    if failures := [check for check in checks if check.status == "failed"]:
        kind = RunError if all(isinstance(check.error, RunError) for check in failures) else InputError
        raise kind("\n".join(dict.fromkeys(check.detail for check in failures)))
