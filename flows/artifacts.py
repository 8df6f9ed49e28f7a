"""What flows show in Prefect's UI."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact

from tracefit.analysis.comparison import wording
from tracefit.analysis.display import cell
from tracefit.analysis.experiments.outcome import Outcome, shown_columns


def artifact_key(*words: str) -> str:
    """Prefect allows only lower-case letters, digits and dashes."""
    return re.sub(r"[^a-z0-9]+", "-", "-".join(("tracefit", *words)).lower()).strip("-")


def escaped(text: object) -> str:
    """Users' text stays text in Markdown."""
    plain = re.sub(r"([\\`*\[\]|#~!])", r"\\\1", " ".join(str(text).split()))
    return plain.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def markdown_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [columns, ["---"] * len(columns), *([escaped(cell(value)) for value in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def publish_outcome(outcome: Outcome) -> None:
    """The verdict as a Markdown artifact."""
    parts = [f"# {escaped(outcome.experiment)}", *map(escaped, wording.headline(outcome.tables))]
    for title, rows in wording.cells_of(outcome.comparisons).items():
        parts += [f"## {escaped(title)}", *map(escaped, wording.answers(rows))]
        parts.append(markdown_table(wording.TABLE_COLUMNS, wording.table(rows)))
    for view, table in outcome.tables.items():
        shown = shown_columns(view, table)
        parts += [f"## {view} ({table['source'][0]})", markdown_table(shown.columns, shown.iter_rows())]
    for title, items in (
        ("Not decision-eligible", wording.cautions(outcome.comparisons)),
        ("Warnings", outcome.warnings),
    ):
        if items:
            parts += [f"## {title}", "\n".join(f"- {escaped(item)}" for item in items)]
    create_markdown_artifact(
        "\n\n".join(parts), key=artifact_key(outcome.experiment), description="The verdict"
    )


@contextmanager
def logging_to_prefect() -> Iterator[None]:
    """Copy tracefit's progress and warnings into the flow run's log."""
    logger, run_logger = logging.getLogger("tracefit"), get_run_logger()

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            run_logger.log(record.levelno, "%s", record.getMessage())

    if any(type(handler).__name__ == Forward.__name__ for handler in logger.handlers):  # a parent flow does
        yield
        return
    handler, level, propagate = Forward(), logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
