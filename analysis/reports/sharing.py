"""The jobs that hand a store's content to other machines: `export` and `sync`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracefit.analysis.document.model import Document
from tracefit.analysis.document.result import Result
from tracefit.analysis.jobs.job import StoreOrPath, job
from tracefit.analysis.jobs.requests import ExportRequest, SyncRequest
from tracefit.analysis.store import exporting, open_store, syncing
from tracefit.analysis.store.traces import resolve_trace
from tracefit.replay.core.errors import InputError
from tracefit.replay.workload.export import write_mooncake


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
    views = exporting.export(
        open_store(store, create=False), out, kind or "duckdb", tokens=not request.no_tokens
    )
    return ExportResult(out, tables=views)


@job(SyncRequest)
def sync(store: StoreOrPath, request: SyncRequest) -> SyncResult:
    """Exchange changes with a store on object storage, which other machines may sync with too."""
    done = syncing.sync(open_store(store, create=bool(request.url)), request.url, push=not request.pull)
    return SyncResult(**vars(done))
