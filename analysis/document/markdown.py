"""A Document as Markdown, for a pull request, a chat or Prefect."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from tracefit.analysis.document.model import HEADINGS, Document, cell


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
