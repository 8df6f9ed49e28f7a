"""What flows show in Prefect's UI."""

import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import httpx
from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact, create_table_artifact
from prefect.exceptions import MissingContextError

from tracefit.analysis.comparison import wording
from tracefit.analysis.display import cell
from tracefit.analysis.experiments.outcome import Outcome, shown_columns
from tracefit.flows.messages import handled_by

log = logging.getLogger(__name__)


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


@contextmanager
def unless_prefect_is_down() -> Iterator[None]:
    """A rented machine's work does not stop for the sake of a picture."""
    try:
        yield
    except httpx.HTTPError as error:
        log.warning("Prefect did not take an artifact: %s", error)


def publish_table(rows: Sequence[dict[str, Any]], description: str, *key: str) -> None:
    """A table artifact, if there are rows."""
    if rows:
        with unless_prefect_is_down():
            create_table_artifact(json.loads(json.dumps(rows, default=str)), artifact_key(*key), description)


def publish_outcome(outcome: Outcome) -> None:
    """The verdict as a Markdown artifact, and its deciding rows as a table."""
    columns = (
        "config",
        "baseline",
        "workload",
        "load",
        "source",
        "metric",
        "change_pct",
        "low_pct",
        "high_pct",
    )
    deciding = [
        {name: row[name] for name in (*columns, "verdict", "decision_eligible")}
        for row in outcome.comparisons
        if row["deciding"]
    ]
    publish_table(deciding, "Each config against the baseline", outcome.experiment, "comparisons")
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


class _ToFlowRun(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._run_logger = get_run_logger()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            run_logger = get_run_logger()  # the task's, within one
        except MissingContextError:
            run_logger = self._run_logger
        run_logger.log(record.levelno, "%s", record.getMessage())


def logging_to_prefect() -> AbstractContextManager[None]:
    """Copy tracefit's progress and warnings into the log of the task or flow that is running."""
    return handled_by(_ToFlowRun())
