"""The timed client's two files: the schedule that it reads, and the journal that becomes a run's tables."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa

from tracefit.replay.client.messages import Ended, GpuSample, Metrics, Record, Result, Settings, Started
from tracefit.replay.core.errors import InputError
from tracefit.replay.runs.run import METRIC_SCHEMA, OK, REQUEST_SCHEMA, Tables, conform
from tracefit.replay.runs.server_metrics import parse_gpus, parse_metrics
from tracefit.replay.workload.options import Load
from tracefit.replay.workload.workload import Workload

_TURN_FIELDS = ("request_id", "prompt_tokens", "output_tokens", "lead_in", "hash_ids", "think_us", "priority")
JOURNAL = "journal"
_BATCH_BYTES = 2 << 20
_RESULT_COLUMNS = [name for name in Result.__struct_fields__ if name in REQUEST_SCHEMA and name != "token_us"]
_decode = msgspec.msgpack.Decoder(Record).decode


def check_processes(load: Load, processes: int) -> None:
    """Refuse a load that cannot be split."""
    if processes > 1 and (load.gate or load.max_in_flight):
        raise InputError(
            "A gate or max_in_flight is one queue, which processes cannot share. Use --processes 1."
        )


def write_schedule(path: Path, workload: Workload, load: Load, settings: Settings) -> None:
    """`settings` says how to reach the server; the rest comes from the workload and the load."""

    def microseconds(column: str) -> pl.Expr:
        return (pl.col(column).fill_null(0) * 1e6 / load.speed).round().cast(pl.Int64)

    requests = workload.requests.with_columns(
        arrival_us=0 if load.concurrency else microseconds("arrival_s"),
        think_us=microseconds("think_s"),
        priority=pl.col("priority") if "priority" in workload.requests.columns else 0,
    )
    requests = _with_turns(requests) if load.wait_for_turns else requests.select(*_TURN_FIELDS, "arrival_us")
    processes = min(settings.processes, load.concurrency or settings.processes)
    slots = [len(range(i, load.concurrency, processes)) for i in range(processes)] if load.concurrency else []
    settings = msgspec.structs.replace(
        settings,
        seed=workload.seed,
        hash_block_size=workload.hash_block_size or 0,
        first_us=min(requests["arrival_us"][0], 0),
        slots=slots,
        processes=processes,
        max_in_flight=load.max_in_flight,
        gate=load.gate,
        gate_timeout_us=round(load.gate_timeout_s * 1e6),
    )
    if processes > 1:
        requests = requests.with_columns(process=_shares(requests["output_tokens"], slots or [1] * processes))
    with path.open("wb") as file:
        file.write(msgspec.json.encode(settings) + b"\n")
        for rows in requests.iter_slices(10_000):
            file.write(rows.write_ndjson().encode())


def _with_turns(requests: pl.DataFrame) -> pl.DataFrame:
    """One row a session: its first turn, holding the later ones."""
    alone = pl.when(pl.col("session").is_null()).then("request_id").alias("alone")
    return (
        requests.group_by("session", alone, maintain_order=True)
        .agg(pl.col(*_TURN_FIELDS, "arrival_us").first(), turns=pl.struct(*_TURN_FIELDS).slice(1))
        .drop("session", "alone")
    )


def _shares(output_tokens: pl.Series, slots: list[int]) -> pl.Series:
    """Give each request to the process with the least work per slot, so that all end together."""
    work, chosen = [0.0] * len(slots), []
    for tokens in output_tokens:
        process = work.index(min(work))
        work[process] += tokens / slots[process]
        chosen.append(process)
    return pl.Series(chosen)


class JournalReader:
    """Reads a journal while it grows or after its writer has died. `batches` gives what is new."""

    def __init__(self, path: Path) -> None:
        self.clock: str | None = None
        self.endings: list[Ended] = []
        self.first_errors: dict[str, str] = {}  # by status
        self.uncounted = 0  # ok replies without the server's own counts
        self.buffered = 0  # ok replies whose events came in bursts
        self._counters: dict[tuple[int, str], float] = {}  # by replica, since the first measured arrival
        self.restarted = False
        self._path, self._offset = path, 0
        self._previous: dict[tuple[int, str], float] = {}
        self._gpus: dict[str, float] = {}
        self._has_metrics = False

    def batches(self) -> Iterator[Tables]:
        while records := self._read():
            results = [record for record in records if isinstance(record, Result)]
            rows = [row for record in records if (row := self._note(record))]
            # Behind a router, nothing says which replica served a request.
            yield Tables(
                _requests(results, None if any(each for each, _ in self._counters) else 0),
                pl.DataFrame(rows, schema=METRIC_SCHEMA, strict=False),
            )

    def total(self, counter: str) -> float:
        """A counter's sum over all replicas."""
        return sum(value for (_, name), value in self._counters.items() if name == counter)

    def _read(self) -> list[Record]:
        """Whole records. What follows them is still being written, or was cut off."""
        records: list[Record] = []
        if not self._path.exists():
            return records
        with self._path.open("rb") as file:
            start = file.seek(self._offset)
            while self._offset - start < _BATCH_BYTES and len(head := file.read(4)) == 4:
                try:
                    records.append(_checked(_decode(file.read(int.from_bytes(head, "little")))))
                except msgspec.DecodeError:
                    break
                self._offset = file.tell()
        return records

    def _note(self, record: Record) -> dict[str, float] | None:
        """Keep what a record says of the run, and return its sample if it is one."""
        match record:
            case Started():
                self.clock = record.clock
            case Ended():
                self.endings.append(record)
            case Result():
                self.uncounted += record.status == OK and not record.counted
                self.buffered += record.status == OK and record.buffered
                if record.status != OK and record.detail:
                    self.first_errors.setdefault(record.status, record.detail)
            case GpuSample():
                self._gpus = parse_gpus(record.text)
                if not self._has_metrics and record.t_us >= 0:
                    return {"t_us": record.t_us, "replica": 0, **self._gpus}
            case Metrics():
                return self._sample(record)
        return None

    def _sample(self, record: Metrics) -> dict[str, float] | None:
        figures = parse_metrics(record.text)
        self._has_metrics |= bool(figures)
        for name in [name for name in figures if name.endswith("_total")]:
            key = record.replica, name
            rise = figures[name] - self._previous.get(key, figures[name])
            self.restarted |= rise < 0
            self._previous[key] = figures[name]
            self._counters[key] = self._counters.get(key, 0) + (max(rise, 0) if record.t_us > 0 else 0)
            figures[name] = int(self._counters[key])
        if not figures or record.t_us < 0:
            return None
        return {"t_us": record.t_us, "replica": record.replica, **figures, **self._gpus}


def _checked(record: Record) -> Record:
    """The client of an earlier release wrote down whatever count the server gave."""
    if not isinstance(record, Result) or 0 <= (record.cached_tokens or 0) <= record.prompt_tokens:
        return record
    detail = f"the server counted {record.cached_tokens} cached tokens in a prompt of {record.prompt_tokens}"
    failure = {"status": "bad_usage", "detail": detail} if record.status == OK else {}
    return msgspec.structs.replace(record, cached_tokens=None, **failure)


def _requests(results: list[Result], replica: int | None) -> pl.DataFrame:
    if not results:
        return Tables().requests
    times = np.frombuffer(b"".join(result.token_us for result in results), dtype=np.int64)
    offsets = np.cumsum([0, *(len(result.token_us) // 8 for result in results)])
    columns = {name: [getattr(result, name) for result in results] for name in _RESULT_COLUMNS}
    tokens = pl.col("token_us").list
    rows = pl.DataFrame(columns, schema={name: REQUEST_SCHEMA[name] for name in columns}).with_columns(
        token_us=pl.Series(pa.LargeListArray.from_arrays(offsets, times)), replica=replica
    )
    return conform(
        rows.with_columns(
            output_tokens=tokens.len(),
            first_us=tokens.first(),
            last_us=tokens.last(),
            worst_gap_us=tokens.diff().list.max(),
        ),
        REQUEST_SCHEMA,
    )
