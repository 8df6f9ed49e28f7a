"""What a result says, apart from its charts, and how values are worded in it. Every renderer shows this."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from tracefit.replay.core.diagnostic import SEVERITIES, Severity, as_diagnostic

Row = dict[str, Any]

HEADINGS: dict[Severity, str] = {
    "error": "These make the figures unusable",
    "warning": "These may mislead",
    "info": "Notes",
}
_SOURCES = {
    "simulated": "Simulated, not measured on a GPU",
    "emulated": "Emulated, not measured on a GPU",
}


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]

    def without_empty_columns(self) -> "Table":
        kept = [i for i in range(len(self.columns)) if any(row[i] not in (None, "") for row in self.rows)]
        return Table([self.columns[i] for i in kept], [[row[i] for i in kept] for row in self.rows])


@dataclass(frozen=True)
class KeyFigure:
    """One of the few figures that stand under the decision."""

    name: str
    value: str
    note: str

    def __str__(self) -> str:
        return f"{self.name}: {self.value}{'.' if self.note.endswith('.') else ','} {self.note}"


@dataclass(frozen=True)
class Section:
    title: str
    lines: Sequence[str] = ()
    tables: Sequence[Table] = ()
    commands: Sequence[str] = ()


@dataclass
class Document:
    """A result in words. The fields up to `trust` make the first screen."""

    title: str
    decision: str
    source: str | None = None
    dated: datetime | None = None
    caution: str | None = None  # why not to act on the decision, in a few words
    key_figures: Sequence[KeyFigure] = ()
    evidence: list[str] = field(default_factory=list)
    table: Table | None = None
    commands: Sequence[str] = ()  # that carry the decision out
    facts: dict[str, str] = field(default_factory=dict)
    trust: list[str] = field(default_factory=list)
    warnings: Sequence[str] = ()
    sections: list[Section] = field(default_factory=list)
    limits: Sequence[str] = ()

    @property
    def heading(self) -> str:
        return f"{self.title} · {day(self.dated)}" if self.dated else self.title

    @property
    def labels(self) -> list[str]:
        """What must be read before the decision."""
        return [label for label in (self.caution, _SOURCES.get(self.source or "")) if label]

    @property
    def diagnostics(self) -> dict[Severity, list[str]]:
        """The warnings by severity, the worst first. Those that differ only in figures are given once."""
        alike: dict[tuple[str, ...], list[str]] = {}
        for warning in dict.fromkeys(self.warnings):
            alike.setdefault(as_diagnostic(warning).kind, []).append(warning)
        groups: dict[Severity, list[str]] = {severity: [] for severity in SEVERITIES}
        for first, *others in alike.values():
            more = f" ({len(others):,} more like it.)" if others else ""
            groups[as_diagnostic(first).severity].append(first + more)
        return {severity: found for severity, found in groups.items() if found}


def day(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d}"


def period(start: datetime, end: datetime) -> str:
    """A period in words, such as `2026-03-02 14:00:00 to 14:10:00 UTC`."""
    first, last = (f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S}" for moment in (start, end))
    return f"{first} to {last.removeprefix(first[:11])} UTC"


def share(value: float | None) -> str | None:
    """A share as a percentage. One miss in ten thousand is not rounded up to 100%."""
    return None if value is None else f"{value if value == 1 else min(value, 0.999):.1%}"


def cell(value: Any) -> str:
    """A value as a person reads it: four significant digits, and no exponent for ordinary sizes."""
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}"
    if isinstance(value, list | tuple):
        return "; ".join(map(cell, value))
    return str(value)


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as `1 replica` or `1,200 replicas`."""
    return f"{count:,} {noun}{'s' if count != 1 else ''}"


_LABEL_WORDS = {
    "all": "all requests",
    "capacity": "at capacity",
    "speed=1": "at recorded timing",
    "speed=": "at {}× speed",
    "concurrency=": "with {} in flight",
    "window=busiest:": "the busiest {}",
    "window=": "the window {}",
    "since=": "the log from {}",
    "until=": "up to {}",
    "lead_in=": "after a lead-in of {}",
    "fraction=": "a share of {} of the sessions",
    "prefix_reuse=": "assuming a prefix reuse of {}",
    "limit=": "the first {} requests",
    "tenant=": "tenant {}",
    "growth=": "{}× the users",
}


def label_words(label: str) -> str:
    """A `workload` or a `load` of the store: `window=busiest:10m` as "the busiest 10m"."""

    def words(part: str) -> str:
        for start, text in _LABEL_WORDS.items():
            if part == start or ("{}" in text and part.startswith(start)):
                return text.format(part.removeprefix(start))
        return part

    text = ", ".join(map(words, re.split(r" (?=[a-z_]+=)", label))).replace(", up to ", " up to ")
    return re.sub(r"^up to", "the log up to", re.sub(r"(\d{4}-\d\d-\d\d)T(?=\d\d:)", r"\1 ", text))


def cell_words(workload: str, load: str) -> str:
    """A workload and a load in words, such as `the busiest 10m, at recorded timing`."""
    return f"{label_words(workload)}, {label_words(load)}"


def dollars(amount: float | None) -> str:
    if amount is None:
        return "an unknown price"
    return f"{'-' if amount < 0 else ''}${abs(amount):,.{0 if abs(amount) >= 100 or not amount else 2}f}"


def small_dollars(amount: float) -> str:
    """A price such as that of a million tokens."""
    return f"${amount:,.3f}" if amount >= 0.01 else f"${amount:.2g}"
