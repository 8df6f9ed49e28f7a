"""What every job returns, and how its document is rendered as terminal text and as Markdown."""

import decimal
import re
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from tracefit.analysis.document.model import HEADINGS, Document, Table, cell

if TYPE_CHECKING:
    import polars as pl


class Result(ABC):
    """A job's answer, as data and as one document. Printed or shown in a notebook, it gives the document."""

    @abstractmethod
    def document(self) -> Document:
        """The answer in words, for any renderer."""

    def as_json(self) -> dict[str, Any]:
        """What the command prints with --json. By default, the fields of a dataclass."""
        return asdict(self)  # type: ignore[call-overload, no-any-return]

    @property
    def frames(self) -> dict[str, "pl.DataFrame"]:
        """Each list of rows in the JSON, as a Polars frame."""
        import polars as pl  # `--help` does without it

        return {
            name: pl.DataFrame(rows, infer_schema_length=None)
            for name, rows in self.as_json().items()
            if isinstance(rows, list) and rows and isinstance(rows[0], dict)
        }

    @property
    def exit_status(self) -> int:
        """1 if the job ran and its subject failed, as an invalid run does."""
        return 0

    def __str__(self) -> str:
        return to_text(self.document())

    def _repr_markdown_(self) -> str:
        return to_markdown(self.document(), whole=True)


WIDTH, _NARROWEST_COLUMN = 100, 16  # of a terminal
_SHELL_WORDS = re.compile(r"""([^'"]|'[^']*'|"[^"]*")*""")  # with every quote closed
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escape control characters, so that users' text cannot steer the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def table_text(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Aligned columns. Nothing is cut or wrapped, because a shortened number misleads."""
    values = list(rows)
    texts = [list(columns), *([printable(cell(v)).replace("\n", " ") for v in row] for row in values)]
    widths = [max(len(row[i]) for row in texts) for i in range(len(columns))]
    numeric = [
        any(type(row[i]) in (int, float, decimal.Decimal) for row in values) for i in range(len(columns))
    ]
    texts.insert(1, ["─" * min(width, 60) for width in widths])
    return "\n".join(
        "  ".join(
            text.rjust(width) if right else text.ljust(width)
            for text, width, right in zip(row, widths, numeric, strict=True)
        ).rstrip()
        for row in texts
    )


def _fitted(table: Table) -> str:
    """A table whose widest column of text is wrapped, as far as that makes it fit a terminal."""
    excess = max(map(len, table_text(table.columns, table.rows).splitlines())) - WIDTH
    widths = [
        max((len(row[i]) for row in table.rows if isinstance(row[i], str)), default=0)
        for i in range(len(table.columns))
    ]
    widest = widths.index(max(widths))
    if excess <= 0 or widths[widest] - excess < _NARROWEST_COLUMN:
        return table_text(table.columns, table.rows)
    rows: list[list[Any]] = []
    for row in table.rows:
        first, *rest = _wrapped(cell(row[widest]), widths[widest] - excess).split("\n")
        rows.append([*row[:widest], first, *row[widest + 1 :]])
        rows += [[line if i == widest else "" for i in range(len(row))] for line in rest]
    return table_text(table.columns, rows)


def _wrapped(text: str, width: int = WIDTH, indent: str = "") -> str:
    return textwrap.fill(
        text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _folded(command: str) -> str:
    """A command in lines that fit a terminal, and that a shell reads as it did the one."""
    first, *lines = command.split("\n")
    if first.startswith("#"):
        return "\n".join([_wrapped(first, indent="#   "), *([_folded("\n".join(lines))] if lines else [])])
    if lines and not lines[0].startswith("#"):  # a quoted value has a line break in it
        return command
    folded = [""]
    for flag in re.split(r" (?=--[a-z])", first):
        is_quoted = not _SHELL_WORDS.fullmatch(folded[-1])
        if folded[-1] and not is_quoted and len(folded[-1]) + len(flag) + 3 > WIDTH:
            folded[-1:] = [f"{folded[-1]} \\", f"  {flag}"]
        else:
            folded[-1] += f" {flag}" if folded[-1] else flag
    return "\n".join([*folded, *([_folded("\n".join(lines))] if lines else [])])


def to_text(document: Document, *, whole: bool = True) -> str:
    """The answer and its table; if `whole`, the facts and the sections too. A command logs the warnings."""
    source = f"{document.source.upper()}: " if document.source in ("simulated", "emulated") else ""
    caution = f" [{document.caution}]" if document.caution else ""
    blocks = [[f"{source}{document.decision}{caution}", *document.evidence]]
    if document.key_figures:  # such a first screen is meant to be taken in at a glance
        decision, *evidence = map(_wrapped, blocks[0])
        blocks = [[decision], [_wrapped(str(each), indent="  ") for each in document.key_figures], evidence]
    blocks += ([_folded(command)] for command in document.commands)
    if document.table:
        blocks.append([_fitted(document.table)])
    if whole:
        blocks = [[document.title], *blocks, [f"{name}: {fact}" for name, fact in document.facts.items()]]
        for section in document.sections:
            tables = ([table_text(table.columns, table.rows)] for table in section.tables)
            blocks += [[f"{section.title}:", *(f"  {line}" for line in section.lines)], *tables]
            blocks += ([command] for command in section.commands)
        if document.trust:
            blocks.append(["How far to trust it:", *(f"  {line}" for line in document.trust)])
    return printable("\n\n".join(filter(None, map("\n".join, blocks))))


def escaped(text: object) -> str:
    """Escape users' text, so that Markdown shows it as it is."""
    plain = re.sub(r"([\\`*\[\]|#~!$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(str(text).split()))
    return plain.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def markdown_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [map(escaped, columns), ["---"] * len(columns), *(map(escaped, map(cell, row)) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {escaped(line)}" for line in lines)


def _code(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def to_markdown(summary: Document, *, whole: bool = False) -> str:
    """The first screen and the diagnostics; if `whole`, the further sections too."""
    parts = [
        f"## {escaped(summary.decision)}",
        " · ".join([*(f"**{escaped(label)}**" for label in summary.labels), escaped(summary.heading)]),
        _bullets(map(str, summary.key_figures)),
        *map(escaped, summary.evidence),
        markdown_table(summary.table.columns, summary.table.rows) if summary.table else "",
        "\n".join(f"- **{name}:** {escaped(fact)}" for name, fact in summary.facts.items()),
    ]
    groups = {HEADINGS[severity]: found for severity, found in summary.diagnostics.items()}
    for heading, lines in {"How far to trust it": summary.trust, **groups}.items():
        parts += [f"### {heading}", _bullets(lines)] if lines else []
    for section in summary.sections if whole else ():
        parts += [f"### {escaped(section.title)}", _bullets(section.lines)]
        parts += [markdown_table(table.columns, table.rows) for table in section.tables]
        parts += map(_code, section.commands)
    return "\n\n".join(filter(None, parts)) + "\n"
