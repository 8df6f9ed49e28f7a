"""What ingesting logs would give, without a store."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracefit.replay.traces.options import ReadOptions
from tracefit.replay.traces.reading import DATES, BadLine, Reading, read_logs
from tracefit.replay.traces.sources import Log
from tracefit.replay.traces.staging import COLUMNS, Staging

_SHOWN = 5
_DATE = "strftime(make_timestamp(t_us), '%Y-%m-%dT%H:%M:%S.%gZ') AS arrived_at"
_NOT_SHOWN = ("t_us", "jitter_us", "hash_ids", "lineage", "outcome")


@dataclass(frozen=True)
class Preview:
    """The logs' own totals, and how they were read."""

    format: str
    requests: int
    prompt_tokens: int
    output_tokens: int
    span_s: float | None
    models: dict[str, int]
    fields: dict[str, str]  # where each came from, as --map would say it
    first_requests: list[dict[str, Any]]  # with the columns that the logs fill
    skipped: dict[str, int]
    unserved: dict[str, int]
    bad_lines: list[BadLine]
    notes: list[str]
    warnings: list[str]


def preview(logs: Sequence[Log], options: ReadOptions) -> Preview:
    """Read logs to their end, as ingest does, and keep nothing."""
    with tempfile.TemporaryDirectory(prefix="tracefit-") as scratch:
        staging, reading = Staging(Path(scratch), options), Reading()
        with staging.db:
            read_logs(logs, staging, Path(scratch), reading)
            totals = staging.totals()
            time = _DATE if reading.clock == DATES else "t_us / 1e6 AS arrival_s"
            shown = staging.selected(name for name in COLUMNS if name not in _NOT_SHOWN)
            staging.require("outcome")
            rows = f"FROM staged WHERE skip IS NULL AND outcome IS NULL ORDER BY t_us, rowid LIMIT {_SHOWN}"
            first = staging.db.sql(f"SELECT {time}, {shown} {rows}").to_arrow_table()
    return Preview(
        format="+".join(reading.formats),
        requests=totals.served,
        prompt_tokens=totals.prompt_tokens,
        output_tokens=totals.output_tokens,
        span_s=totals.span_s,
        models=dict(totals.models),
        unserved=reading.unserved,
        fields=reading.fields,
        first_requests=first.select(
            [n for n in first.column_names if first[n].null_count < len(first)]
        ).to_pylist(),
        skipped=dict(reading.skipped.most_common()),
        bad_lines=reading.bad_lines,
        notes=reading.notes,
        warnings=reading.warnings,
    )
