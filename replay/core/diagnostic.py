"""A warning as data: a code, a severity, values and a remedy. `diagnostics.py` lists every one."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from string import Formatter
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
    """A warning that was kept as text only, as format 1 did, under the code whose wording it has."""
    if isinstance(message, Diagnostic):
        return message
    import tracefit.replay.runs.diagnostics  # these fill RULES, and import this module
    import tracefit.replay.traces.diagnostics  # noqa: F401

    for rule in RULES.values():
        parts = list(Formatter().parse(rule.seen))
        pattern = "".join(re.escape(text) + (".*?" if name else "") for text, name, _, _ in parts)
        if parts[0][0] + parts[-1][0] and (match := re.match(pattern, message, re.DOTALL)):
            return Diagnostic(message, rule.code, rule.severity, message[match.end() :].strip())
    return Diagnostic(message)


def worst_first(messages: Iterable[str]) -> list[Diagnostic]:
    return sorted(map(as_diagnostic, messages), key=lambda each: SEVERITIES.index(each.severity))
