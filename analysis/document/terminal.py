"""A document as text for a terminal."""

import decimal
import re
from collections.abc import Iterable, Sequence
from typing import Any

from tracefit.analysis.document.model import Document, cell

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


def to_text(document: Document, *, whole: bool = True) -> str:
    """The answer and its table; if `whole`, the facts and the sections too. A command logs the warnings."""
    source = f"{document.source.upper()}: " if document.source in ("simulated", "emulated") else ""
    caution = f" [{document.caution}]" if document.caution else ""
    blocks = [[f"{source}{document.decision}{caution}", *document.evidence]]
    if document.table:
        blocks.append([table_text(document.table.columns, document.table.rows)])
    if whole:
        blocks = [[document.title], *blocks, [f"{name}: {fact}" for name, fact in document.facts.items()]]
        for section in document.sections:
            tables = ([table_text(table.columns, table.rows)] for table in section.tables)
            blocks += [[f"{section.title}:", *(f"  {line}" for line in section.lines)], *tables]
            blocks += ([command] for command in section.commands)
        if document.trust:
            blocks.append(["How far to trust it:", *(f"  {line}" for line in document.trust)])
    return printable("\n\n".join(filter(None, map("\n".join, blocks))))
