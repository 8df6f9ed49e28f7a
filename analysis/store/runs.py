"""Storing runs, and reading them back to simulate them again.

A run is a start record, parts as its rows come, and an end record with the figures.
While a run is written, its writer locks `live/RUN_ID/`, where the client's journal grows, and renews a
heartbeat file. A folder that nobody locks belongs to a dead writer, and the next command finishes its run.
"""

import datetime
import fcntl
import json
import logging
import os
import shutil
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import duckdb
import polars as pl

from tracefit.analysis.metrics.slo import Slo
from tracefit.analysis.metrics.summary import Summary, client_lateness, diagnose, status_of, summarize_tables
from tracefit.analysis.metrics.token_times import infer_phases, infer_preemptions, with_gaps
from tracefit.analysis.store import diagnostics
from tracefit.analysis.store.deletions import deleted_name
from tracefit.analysis.store.loading import load_trace
from tracefit.analysis.store.store import Store, in_use, unique_name
from tracefit.replay.core.errors import InputError, TracefitError
from tracefit.replay.core.sql import among
from tracefit.replay.deployment.flags import flag
from tracefit.replay.runs.diagnostics import RUN_FAILED
from tracefit.replay.runs.run import Run, Tables
from tracefit.replay.simulator.flags import MODELLED
from tracefit.replay.workload.offered import offered
from tracefit.replay.workload.workload import Workload

log = logging.getLogger(__name__)

# Each part costs a few kilobytes of footer, and the journal holds what has not been written yet.
_PART_EVERY_S = 60
_PART_TOKENS = 500_000
_HEARTBEAT_S = 10  # the `runs` view gives up on a writer after 60 s
_TENANTS = "tenants.parquet"


@dataclass(frozen=True)
class Label:
    """Where a run belongs, and what it is judged and priced by."""

    experiment: str | None = None
    execution: int | None = None
    config: str | None = None
    position: int | None = None
    block: int | None = None
    role: str = "measure"
    price_per_hour: float | None = None
    slo: Slo | None = None
    cache: str = "cold"
    machine: str | None = None
    setup_s: float = 0.0  # billed time that led up to this run, such as the server's start


class Recording:
    """One run on its way into the store. A live run keeps its journal in `folder`."""

    def __init__(self, store: Store, run_id: str) -> None:
        self.store, self.run_id, self.folder = store, run_id, store.live / run_id
        self.unfinished = False

    def save(self, run: Run, label: Label) -> str:
        """Write `run` as it goes. If it breaks off, what it had is kept and the error is raised again."""
        tenants = run.workload.requests.select("request_id", "tenant")
        tenants.write_parquet(self.folder / _TENANTS)
        self.unfinished = True
        with self.store.lock():
            record = _start_record(self.run_id, run, label) | _trace_of(self.store, run.workload)
            self.store.append_row("run_starts", record)
        try:
            _write_batches(self.store, self.run_id, run.read(), tenants)
        except BaseException as error:
            if close := getattr(run.batches, "close", None):
                close()  # stops the client, so that its journal is final
            failed = isinstance(error, TracefitError)
            notes = [*run.info.warnings, *([RUN_FAILED(error=str(error))] if failed else [])]
            with suppress(OSError):  # on a full disk the journal stays, for the next command
                _salvage(self.store, self.run_id, "failed" if failed else "interrupted", notes)
                self.unfinished = False
            raise
        _finish(self.store, self.run_id, None, run.info.warnings, run.info.clock)
        self.unfinished = False
        return self.run_id


@contextmanager
def recording(store: Store) -> Iterator[Recording]:
    """Reserve a run id and show that its writer lives."""
    this, done = Recording(store, unique_name()), threading.Event()
    with store.lock():  # recovery takes this lock too, so it never finds the folder before it is ours
        this.folder.mkdir(parents=True)
        owner = os.open(this.folder, os.O_RDONLY)
        fcntl.flock(owner, fcntl.LOCK_EX)

    def beat() -> None:
        while not done.wait(_HEARTBEAT_S):
            with suppress(OSError):
                _renew_heartbeat(store, this.run_id)

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        _renew_heartbeat(store, this.run_id)
        yield this
    finally:
        done.set()
        heart.join()
        if not this.unfinished:
            _clear(store, this.run_id)
        os.close(owner)


def save_run(store: Store, run: Run, label: Label | None = None) -> str:
    """Store a run that needs no journal, and return its id."""
    with recording(store) as this:
        return this.save(run, label or Label())


def stored_summary(store: Store, run_id: str) -> Summary:
    """The figures of a run that has ended."""
    return Summary(
        **_stored(store, "run_ends", run_id).select(*Summary.__dataclass_fields__).row(0, named=True)
    )


def recover_interrupted(store: Store) -> None:
    """Finish the runs whose writers have died, with what their journals hold."""
    with store.lock():
        for folder in store.live.iterdir():
            if folder.is_dir() and not in_use(folder):
                unended = (
                    "SELECT 1 FROM parts.run_starts ANTI JOIN parts.run_ends USING (run_id) WHERE run_id = ?"
                )
                if store.query(unended, [folder.name]).height:
                    _recover(store, folder)
                _clear(store, folder.name)


def _recover(store: Store, folder: Path) -> None:
    try:
        _salvage(store, folder.name, "interrupted", [])
        log.info("Run %s was interrupted; its finished requests are kept.", folder.name)
    except Exception as error:  # whatever a journal holds, the store must open
        if isinstance(error, OSError | duckdb.IOException) and not isinstance(error, FileNotFoundError):
            raise  # the disk is at fault, and the next command tries again
        (store.root / "damaged").mkdir(exist_ok=True)
        kept = folder.rename(store.root / "damaged" / folder.name)
        log.warning("The journal of run %s cannot be read (%s), and is now in %s.", folder.name, error, kept)
        _finish(store, folder.name, "interrupted", [diagnostics.JOURNAL_UNREADABLE()], None)


def _renew_heartbeat(store: Store, run_id: str) -> None:
    # The time is in the name, so that SQL can tell it from a listing, without opening a file that may go.
    old = set(store.live.glob(f"{run_id}.*.beat"))
    new = store.live / f"{run_id}.{int(time.time())}.beat"
    new.touch()
    for file in old - {new}:
        file.unlink(missing_ok=True)


def _clear(store: Store, run_id: str) -> None:
    for file in store.live.glob(f"{run_id}.*.beat"):
        file.unlink(missing_ok=True)
    shutil.rmtree(store.live / run_id, ignore_errors=True)


def _start_record(run_id: str, run: Run, label: Label) -> dict[str, Any]:
    record = vars(run.info) | vars(label)
    slo, workload = record.pop("slo"), run.workload
    for name, value in record.items():
        if isinstance(value, dict):
            record[name] = json.dumps(value, sort_keys=True, default=str)
    if slo:
        record |= slo.as_columns()
    return record | {
        "run_id": run_id,
        "started_at": datetime.datetime.now(datetime.UTC),
        "tracefit_version": version("tracefit"),
        "period_start": workload.measured["arrived_at"].min(),
        "period_end": workload.measured["arrived_at"].max(),
        "workload": workload.label,
        "workload_digest": workload.digest(),
        "planned_requests": workload.measured.height,
        "lead_in_requests": int(workload.requests["lead_in"].sum()),
        "skipped": workload.skipped,
        "clipped": workload.clipped,
        "load": run.load.label,
        "speed": None if run.load.concurrency else run.load.speed,
        "concurrency": run.load.concurrency,
        "gate": run.load.gate,
        **diagnostics.as_columns([*workload.warnings, *run.info.warnings]),
    }


def _trace_of(store: Store, workload: Workload) -> dict[str, Any]:
    """The run's trace and version. A delete or a sync may have given that number to other requests."""
    trace, number, digest = workload.trace, workload.trace_version, workload.trace_digest
    stored = "SELECT 1 FROM parts.traces WHERE trace = ? AND version = ? AND digest = ?"
    if number and digest and store.query(stored, [trace, number, digest]).is_empty():
        trace, number = deleted_name(trace, digest), None
        log.warning(
            "%s has changed since the run's requests were chosen, so the run names %r.", workload.trace, trace
        )
    return {"trace": trace, "trace_version": number}


def _write_batches(store: Store, run_id: str, batches: Iterable[Tables], tenants: pl.DataFrame) -> None:
    held: list[Tables] = []
    tokens, since = 0, time.monotonic()

    def write() -> None:
        tables = Tables.concat(held)
        held.clear()
        requests = with_gaps(tables.requests.sort("request_id"))
        for table, rows in (
            ("requests", requests.join(tenants, on="request_id", how="left", maintain_order="left")),
            ("server_metrics", tables.metrics),
            ("preemptions", tables.preemptions),
            ("phases", tables.phases),
        ):
            store.append(table, rows.with_columns(run_id=pl.lit(run_id)))

    try:
        for batch in batches:
            held.append(batch)
            tokens += int(batch.requests["output_tokens"].sum())
            if tokens >= _PART_TOKENS or time.monotonic() - since > _PART_EVERY_S:
                write()
                tokens, since = 0, time.monotonic()
    finally:
        write()


def _stored(store: Store, table: str, run_id: str, columns: str = "*") -> pl.DataFrame:
    return store.query(f"SELECT {columns} FROM parts.{table} WHERE run_id = ?", [run_id])


def stored_gaps(store: Store, run_ids: list[str]) -> pl.DataFrame:
    """The gaps between the tokens of these runs, as `count_gaps` counts them."""
    return store.query(
        "SELECT gap_us, count(*) AS count FROM ("
        "SELECT unnest(gap_high)::BIGINT * 256 + unnest(gap_low) AS gap_us FROM parts.requests "
        f"WHERE status = 'ok' AND {among('run_id', run_ids)}) WHERE gap_us > 0 GROUP BY gap_us"
    )


def _salvage(store: Store, run_id: str, status: str, notes: list[str]) -> None:
    """End a broken run, first adding the rows that are only in its journal."""
    from tracefit.replay.runs.journal import JOURNAL, JournalReader

    folder = store.live / run_id
    requests = _stored(store, "requests", run_id, "request_id")
    samples = _stored(store, "server_metrics", run_id, "t_us")
    reader = JournalReader(folder / JOURNAL)
    missing = (
        Tables(
            batch.requests.join(requests, on="request_id", how="anti"),
            batch.metrics.join(samples, on="t_us", how="anti"),
        )
        for batch in reader.batches()
    )
    _write_batches(store, run_id, missing, pl.read_parquet((folder / _TENANTS).read_bytes()))
    _finish(store, run_id, status, notes, reader.clock)


def _finish(store: Store, run_id: str, status: str | None, notes: list[str], clock: str | None) -> None:
    start = _stored(store, "run_starts", run_id).row(0, named=True)
    tables = Tables(
        _stored(store, "requests", run_id, "* EXCLUDE (run_id, gap_high, gap_low)"),
        _stored(store, "server_metrics", run_id),
        _stored(store, "preemptions", run_id),
    )
    timed = start["concurrency"] is None
    summary = summarize_tables(tables, stored_gaps(store, [run_id]), timed=timed, slo=Slo.from_columns(start))
    if summary.preemptions and start["source"] != "simulated" and tables.preemptions.is_empty():
        victims = infer_preemptions(_stored(store, "requests", run_id), tables.metrics)
        store.append("preemptions", victims.with_columns(run_id=pl.lit(run_id)))
        tables = replace(tables, preemptions=victims)
    if start["source"] != "simulated":
        config = json.loads(start["effective_config"] or "{}")
        slots, budget = config.get("max_num_seqs"), config.get("max_num_batched_tokens")
        phases = infer_phases(tables, slots, start["kv_tokens"], budget)
        store.append("phases", phases.with_columns(run_id=pl.lit(run_id)))
    asked = {"lead_in": start["lead_in_requests"] > 0, "planned": start["planned_requests"]}
    found = [
        *diagnostics.from_columns(start),
        *notes,
        *diagnose(summary, tables.requests["status"], timed=timed, **asked),
    ]
    ending = {
        "run_id": run_id,
        "ended_at": datetime.datetime.now(datetime.UTC),
        "status": status or status_of(summary, found),
        "clock": clock,
        "client_late": any(client_lateness(summary)),
        **diagnostics.as_columns(found),
    }
    store.append_row("run_ends", ending | asdict(summary))


_DRAFTING = ("method", "model", "num_speculative_tokens")
_NOT_THE_SERVERS = ("step_ms", "token_ms", "revision", "dtype")


def stored_runs(store: Store, condition: str, params: list[str]) -> pl.DataFrame:
    """Rows of `runs`, with all that `server_flags` and `with_trace` need to simulate them again."""
    rates = "(SELECT run_id, acceptance_rate FROM parts.run_ends)"
    runs = store.query(
        f"SELECT * FROM runs LEFT JOIN {rates} USING (run_id) WHERE {condition} ORDER BY run_id", params
    )
    erased = store.query("SELECT run_id FROM parts.diagnostics WHERE code = 'run_rows_erased'")["run_id"]
    if partial := set(erased) & set(runs["run_id"]):
        raise InputError(
            f"Requests of run {min(partial)} were erased, so its load is not known. Run it again."
        )
    return runs


def server_flags(run: Mapping[str, Any]) -> dict[str, Any]:
    """A stored run's flags: those that it asked for, overridden by those that its server reported."""
    requested, effective = (json.loads(run[key] or "{}") for key in ("requested_config", "effective_config"))
    # What the server reported goes through the table too, so that a run is never taken for a plainer one.
    flags = requested | {
        name: value
        for name, value in effective.items()
        if value is not None and (name in MODELLED or flag(name).effect == "not_simulated")
    }
    flags |= {"replicas": run["replicas"]}
    if isinstance(drafting := flags.get("speculative_config"), dict):  # a server fills in dozens of keys
        flags["speculative_config"] = {key: drafting[key] for key in _DRAFTING if drafting.get(key)}
        flags["acceptance_rate"] = run["acceptance_rate"]
    flags = {key: value for key, value in flags.items() if key not in _NOT_THE_SERVERS}
    return flags | {"vllm_version": run["engine_version"], "max_model_len": run["max_model_len"] or "auto"}


def with_trace(
    store: Store, run: Mapping[str, Any], rows: pl.DataFrame, *columns: str
) -> tuple[pl.DataFrame, int | None]:
    """The run's `rows` with these columns of its trace, if it ran stored requests; and the hashes' size."""
    if not run["trace_version"]:
        return rows, None
    trace = offered(load_trace(store, run["trace"], run["trace_version"]))
    logged = trace.requests.select("request_id", *columns)
    return rows.join(logged, "request_id", "left", maintain_order="left"), trace.hash_block_size
