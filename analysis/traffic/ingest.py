"""The `ingest` job."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from tracefit.analysis.document.model import Document, Section, Table
from tracefit.analysis.document.result import Result
from tracefit.analysis.jobs.job import StoreOrPath
from tracefit.analysis.store import open_store, traces
from tracefit.replay.core.text import first_few
from tracefit.replay.traces.locations import find_sources
from tracefit.replay.traces.options import ReadOptions
from tracefit.replay.traces.reading import DATES, Reading, read_logs
from tracefit.replay.traces.sources import Log
from tracefit.replay.traces.staging import COLUMNS, Staging
from tracefit.replay.workload.options import duration_text

_DETECT_EVERYTHING = ReadOptions()
_SHOWN_NAMES, _SHOWN_REQUESTS = 20, 5
_DATE = "strftime(make_timestamp(t_us), '%Y-%m-%dT%H:%M:%S.%gZ') AS arrived_at"
_NOT_SHOWN = ("t_us", "jitter_us", "hash_ids", "lineage", "outcome")


@dataclass(frozen=True)
class IngestResult(traces.Ingested, Result):
    def document(self) -> Document:
        document = _totals(f"{self.trace}, version {self.version}", self)
        if self.added != self.requests:
            document.facts["New requests"] = f"{self.added:,}"
        if self.read_before:
            document.facts["Read before"] = f"{self.read_before:,} of the files or pieces"
        return document

    @property
    def exit_status(self) -> int:
        return int(bool(self.set_aside))


@dataclass(frozen=True)
class DryRun(traces.LogTotals, Result):
    """The logs' own totals, and how they were read."""

    fields: dict[str, str]  # where each came from, as --map would say it
    first_requests: list[dict[str, Any]]  # with the columns that the logs fill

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
    now: datetime | None = None,
    **more: Any,
) -> IngestResult:
    """Read logs into a stored trace. Further keywords are fields of `ReadOptions`."""
    options = ReadOptions(**dict(options) | more)
    stored = traces.ingest(open_store(store), logs, name, options, if_exists=if_exists, now=now)
    return IngestResult(**vars(stored))


def dry_run(logs: Sequence[Log], options: ReadOptions) -> DryRun:
    """Read logs to their end, and store nothing."""
    options = traces.with_dates(options)
    with tempfile.TemporaryDirectory(prefix="tracefit-") as scratch:
        staging, reading = Staging(Path(scratch), options), Reading()
        with staging.db:
            read_logs(find_sources(logs, options), staging, Path(scratch), reading)
            totals = staging.totals()
            time = _DATE if reading.clock == DATES else "t_us / 1e6 AS arrival_s"
            shown = staging.selected(name for name in COLUMNS if name not in _NOT_SHOWN)
            staging.require("outcome")
            rows = "FROM staged WHERE skip IS NULL AND outcome IS NULL ORDER BY t_us, rowid"
            first = staging.db.sql(f"SELECT {time}, {shown} {rows} LIMIT {_SHOWN_REQUESTS}").to_arrow_table()
    filled = first.select([name for name in first.column_names if first[name].null_count < len(first)])
    return DryRun.of(
        totals,
        reading,
        format="+".join(reading.formats),
        models=dict(totals.models),
        fields=reading.fields,
        first_requests=filled.to_pylist(),
    )


def _totals(title: str, read: traces.LogTotals) -> Document:
    span = "with no times" if read.span_s is None else f"over {duration_text(read.span_s)}"
    facts = {
        f"{side} tokens": f"{tokens:,} ({tokens / (read.requests or 1):,.0f} a request)"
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
