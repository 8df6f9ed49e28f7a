"""The `ingest` job."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tracefit.analysis.document.model import Document, Section, Table
from tracefit.analysis.document.result import Result
from tracefit.analysis.jobs.job import StoreOrPath
from tracefit.analysis.store import open_store, traces
from tracefit.replay.core.text import first_few
from tracefit.replay.traces.options import ReadOptions
from tracefit.replay.traces.reading import Preview, preview
from tracefit.replay.traces.sources import Log
from tracefit.replay.workload.options import duration_text

log = logging.getLogger(__name__)

_DETECT_EVERYTHING = ReadOptions()
_SHOWN_BAD_LINES, _SHOWN_NAMES = 20, 20


@dataclass(frozen=True)
class IngestResult(traces.Ingested, Result):
    def document(self) -> Document:
        document = _totals(f"{self.trace}, version {self.version}", self)
        if self.added != self.requests:
            document.facts["New requests"] = f"{self.added:,}"
        return document


@dataclass(frozen=True)
class DryRun(Preview, Result):
    def document(self) -> Document:
        document, first = _totals("Dry run, nothing stored", self), self.first_requests
        document.sections = [
            Section("The fields", tables=[Table(("field", "read from"), [*self.fields.items()])]),
            Section("The first requests", tables=[Table([*first[0]], [[*row.values()] for row in first])]),
        ]
        return document


def ingest(
    store: StoreOrPath,
    logs: Sequence[Log] | Log,
    name: str | None = None,
    options: ReadOptions = _DETECT_EVERYTHING,
    *,
    if_exists: traces.IfExists = "refuse",
    **more: Any,
) -> IngestResult:
    """Read logs into a stored trace. Further keywords are fields of `ReadOptions`."""
    options = ReadOptions(**dict(options) | more)
    return IngestResult(**vars(traces.ingest(open_store(store), logs, name, options, if_exists=if_exists)))


def dry_run(logs: Sequence[Log], options: ReadOptions) -> DryRun:
    """Read logs to their end, and store nothing."""
    seen = preview(logs, options)
    for note in seen.notes:
        log.info("%s", note)
    for line in seen.bad_lines[:_SHOWN_BAD_LINES]:
        log.warning("%s", line)
    return DryRun(**vars(seen))


def _totals(title: str, read: traces.Ingested | Preview) -> Document:
    span = "with no times" if read.span_s is None else f"over {duration_text(read.span_s)}"
    facts = {
        f"{side} tokens": f"{tokens:,} ({tokens / read.requests:,.0f} a request)"
        for side, tokens in (("Prompt", read.prompt_tokens), ("Output", read.output_tokens))
    }
    for label, counts in (
        ("Models", read.models),
        ("Skipped", read.skipped),
        ("Kept as demand", read.unserved),
    ):
        if counts:
            facts[label] = first_few([f"{count:,} {name}" for name, count in counts.items()], _SHOWN_NAMES)
    return Document(
        "", f"{title} ({read.format}): {read.requests:,} requests {span}", facts=facts, warnings=read.warnings
    )
