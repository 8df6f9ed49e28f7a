"""A warning as data: a code, a severity, values and a remedy. A package's `diagnostics.py` has its rules."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, Self

# error: the figures cannot be used. warning: they may mislead. info: something was assumed.
Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")


class Diagnostic(str):
    """One finding. It is its own message too, since the public `warnings` are lists of text."""

    code: str
    severity: Severity
    remedy: str
    values: dict[str, Any]

    def __new__(
        cls,
        message: str,
        code: str = "other",
        severity: Severity = "warning",
        remedy: str = "",
        values: dict[str, Any] | None = None,
    ) -> Self:
        self = super().__new__(cls, message)
        self.code, self.severity, self.remedy, self.values = code, severity, remedy, values or {}
        return self

    @property
    def kind(self) -> tuple[str, ...]:
        """A key that is equal for findings that differ only in their figures."""
        names = (value for value in self.values.values() if isinstance(value, str))
        return (self,) if self.code == "other" else (self.code, *names)


@dataclass(frozen=True)
class Rule:
    """One kind of finding. Its two texts are templates; call it with their values."""

    code: str
    severity: Severity
    seen: str
    remedy: str

    def __post_init__(self) -> None:
        if RULES.setdefault(self.code, self) is not self:
            raise ValueError(f"Two diagnostics have the code {self.code}.")

    def __call__(self, **values: Any) -> Diagnostic:
        remedy = self.remedy.format(**values)
        message = f"{self.seen.format(**values)} {remedy}".rstrip()
        return Diagnostic(message, self.code, self.severity, remedy, values)

    def among(self, found: Iterable[str]) -> bool:
        """Whether any of these findings is of this kind."""
        return any(as_diagnostic(each).code == self.code for each in found)


RULES: dict[str, Rule] = {}


def as_diagnostic(message: str) -> Diagnostic:
    """A plain message is a warning with the code `other`."""
    return message if isinstance(message, Diagnostic) else Diagnostic(message)


def worst_first(messages: Iterable[str]) -> list[Diagnostic]:
    return sorted(map(as_diagnostic, messages), key=lambda each: SEVERITIES.index(each.severity))
