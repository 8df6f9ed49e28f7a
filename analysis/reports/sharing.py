"""The jobs that hand a store's content to other machines: `export` and `sync`."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from tracefit.analysis.document.model import Document
from tracefit.analysis.document.result import Result
from tracefit.analysis.jobs.job import StoreOrPath, job
from tracefit.analysis.jobs.requests import ExportRequest, SyncRequest
from tracefit.analysis.store import open_store, syncing
from tracefit.analysis.store.query import export_views
from tracefit.analysis.store.traces import resolve_trace
from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload.select import verbatim


@dataclass(frozen=True)
class ExportResult(Result):
    out: str
    requests: int | None = None  # of a trace
    tables: list[str] | None = None  # of the store

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def document(self) -> Document:
        return Document("", f"Wrote {self.out}")


@dataclass(frozen=True)
class SyncResult(syncing.Synced, Result):
    @property
    def exit_status(self) -> int:
        return int(self.lost > 0)

    def document(self) -> Document:
        if not self.snapshot:
            return Document("", f"Nothing to sync: this store is empty, and there is none at {self.remote}.")
        return Document(
            "",
            f"{self.remote}, snapshot {self.snapshot}: {self.received:,} parts received, {self.sent:,} sent.",
        )


@job(ExportRequest)
def export(store: StoreOrPath, request: ExportRequest) -> ExportResult:
    """Copy the store's views for analysts on other machines, or write a trace for other tools."""
    out, kind = request.out, request.format
    if request.trace and kind in (None, "mooncake"):
        trace = resolve_trace(open_store(store), request.trace)
        write_mooncake(trace, Path(out))
        return ExportResult(out, requests=trace.requests.height)
    if request.trace or kind == "mooncake":
        raise InputError(
            "A trace is written as Mooncake JSON Lines, and the store as duckdb, parquet or csv. Choose one."
        )
    if kind is None and not out.endswith((".duckdb", ".db")):
        raise InputError("End --out in .duckdb, or give a folder and --format parquet or --format csv.")
    views = export_views(open_store(store, create=False), out, kind or "duckdb", tokens=not request.no_tokens)
    return ExportResult(out, tables=views)


@job(SyncRequest)
def sync(store: StoreOrPath, request: SyncRequest) -> SyncResult:
    """Exchange changes with a store on object storage, which other machines may sync with too."""
    done = syncing.sync(open_store(store, create=bool(request.url)), request.url, push=not request.pull)
    return SyncResult(**vars(done))


MOONCAKE_BLOCK = 512
_ROWS_AT_ONCE = 100_000

log = logging.getLogger(__name__)


def write_mooncake(trace: Trace, path: Path | str) -> None:
    """Write Mooncake JSON Lines: milliseconds, lengths, and a hash for every 512 prompt tokens begun.

    Sharing of any origin is carried over, in whole blocks. Tenants, models and sessions are left out.
    """
    if not trace.timed:
        raise InputError(f"{trace.name} has no arrival times, which Mooncake needs. Use synth with --rate.")
    workload = verbatim(trace)
    for warning in workload.warnings:
        log.warning("%s", warning)
    requests = workload.requests.select(
        timestamp=(pl.col("arrival_s") * 1000).round(3),
        input_length="prompt_tokens",
        output_length="output_tokens",
        hash_ids=_mooncake_hashes(workload.requests, workload.hash_block_size or MOONCAKE_BLOCK),
    )
    if (requests["timestamp"] % 1 == 0).all():
        requests = requests.cast({"timestamp": pl.Int64})
    with Path(path).open("wb") as file:
        for rows in requests.iter_slices(_ROWS_AT_ONCE):
            rows.write_ndjson(file)


def _mooncake_hashes(requests: pl.DataFrame, block_size: int) -> pl.Series:
    """Blocks get one id when their prompts are equal up to the block's end; ids count up from zero."""
    ids: dict[tuple[int, bytes], int] = {}
    count = 0
    rows = []
    for tokens, logged in requests.select("prompt_tokens", "hash_ids").iter_rows():
        hashes = np.array(logged or [], dtype=np.int64)
        row: list[int] = []
        for start in range(0, tokens, MOONCAKE_BLOCK):
            last = -(-min(start + MOONCAKE_BLOCK, tokens) // block_size)
            key = (row[-1] if row else -1, hashes[start // block_size : last].tobytes())
            row.append(ids.setdefault(key, count) if last <= len(hashes) else count)
            count += row[-1] == count
        rows.append(row)
    return pl.Series(rows, dtype=pl.List(pl.Int64))
