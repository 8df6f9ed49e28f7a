"""What flows show in Prefect's UI: artifacts, logs and assets."""

import hashlib
import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

import httpx
from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact, create_table_artifact
from prefect.assets import Asset, AssetProperties
from prefect.exceptions import MissingContextError

from tracefit.analysis.document.markdown import to_markdown
from tracefit.analysis.document.model import Document
from tracefit.analysis.experiments.outcome import Outcome
from tracefit.flows.messages import handled_by

log = logging.getLogger(__name__)


def artifact_key(*words: str) -> str:
    """Prefect allows only lower-case letters, digits and dashes."""
    return re.sub(r"[^a-z0-9]+", "-", "-".join(("tracefit", *words)).lower()).strip("-")


@contextmanager
def unless_prefect_is_down() -> Iterator[None]:
    """Only warn if an artifact cannot be sent, since a rented machine's work must not stop for that."""
    try:
        yield
    except httpx.HTTPError as error:
        log.warning("Prefect did not take an artifact: %s", error)


def publish_table(rows: Sequence[dict[str, Any]], description: str, *key: str) -> None:
    """A table artifact, if there are rows."""
    if rows:
        with unless_prefect_is_down():
            create_table_artifact(json.loads(json.dumps(rows, default=str)), artifact_key(*key), description)


def publish_summary(summary: Document, description: str, *key: str) -> None:
    """What the report says, without its charts."""
    with unless_prefect_is_down():
        create_markdown_artifact(to_markdown(summary, whole=True), artifact_key(*key), description)


def publish_outcome(outcome: Outcome, summary: Document) -> None:
    """The verdict as a Markdown artifact, and its deciding rows as a table."""
    columns = ("config", "baseline", "workload", "load", "source", "metric")
    verdict = ("change_pct", "low_pct", "high_pct", "verdict", "decision_eligible")
    deciding = [
        {name: row[name] for name in (*columns, *verdict)} for row in outcome.comparisons if row["deciding"]
    ]
    publish_table(deciding, "Each config against the baseline", outcome.experiment, "comparisons")
    publish_summary(summary, "The verdict", outcome.experiment)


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


def asset(store: Path, kind: Literal["trace", "experiment"], name: str) -> Asset:
    """A trace or an experiment as an asset. A digest tells apart the names that a key cannot hold."""
    plain = quote(name, safe="").replace("%", "-")[:200]
    digest = hashlib.sha256(f"{store} {name if plain != name else ''}".encode()).hexdigest()[:8]
    return Asset(
        key=f"tracefit://{digest}/{kind}s/{plain}", properties=AssetProperties(name=f"{kind} {name}")
    )
