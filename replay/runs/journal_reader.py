"""Turns the client's journal into a run's tables, while it grows or after its writer has died."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa

from tracefit.replay.client.messages import Ended, GpuSample, Metrics, Record, Result, Started
from tracefit.replay.runs.run import METRIC_SCHEMA, OK, REQUEST_SCHEMA, Tables, conform
from tracefit.replay.runs.server_metrics import parse_gpus, parse_metrics

JOURNAL = "journal"
_BATCH_BYTES = 2 << 20
_RESULT_COLUMNS = [name for name in Result.__struct_fields__ if name in REQUEST_SCHEMA and name != "token_us"]
_decode = msgspec.msgpack.Decoder(Record).decode


class JournalReader:
    """Each call of `batches` gives what is new since the last."""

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
        """Over all replicas."""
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
