import itertools
import json

import polars as pl
import pytest

from tracefit.analysis.store import open_store
from tracefit.analysis.store.loading import load_trace
from tracefit.analysis.store.traces import ingest
from tracefit.replay.traces.locations import find_sources
from tracefit.replay.traces.options import ReadOptions
from tracefit.replay.traces.reading import Reading, read_logs
from tracefit.replay.traces.staging import Staging

START = 1_773_493_200  # date -u -d '2026-03-14 13:00' +%s


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def counts(frame):
    return frame.select("prompt_tokens", "output_tokens").rows()


def codes(reading):
    return [warning.code.removeprefix("trace_") for warning in reading.warnings]


@pytest.fixture
def write(tmp_path):
    """Save text or bytes as a log, and give its path."""
    numbers = itertools.count()

    def save(content, name=None):
        path = tmp_path / (name or f"log{next(numbers)}")
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def read(write, tmp_path):
    """Read logs (paths, or their content) without a store: the requests, and the account of the reading."""

    def run(*logs, **options):
        staging, reading = Staging(tmp_path, ReadOptions(**options)), Reading()
        with staging.db:
            paths = [write(log) if isinstance(log, str | bytes) else log for log in logs]
            read_logs(find_sources(paths, staging.options), staging, tmp_path, reading)
            rows = pl.concat(map(pl.from_arrow, staging.requests()))
            return rows.filter(pl.col("outcome").is_null()) if "outcome" in rows else rows, reading

    return run


@pytest.fixture
def stored():
    """Ingest logs, and give the trace."""

    def run(*logs, name="t", if_exists="append", **options):
        store = open_store()
        ingest(store, logs, name, ReadOptions(**options), if_exists=if_exists)
        return load_trace(store, name)

    return run
