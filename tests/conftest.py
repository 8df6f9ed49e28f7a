import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from tests.fake_server import FakeServer
from tracefit.flows.cli import main

_prefect_home = tempfile.TemporaryDirectory(prefix="tracefit-prefect-")
for name in ("PREFECT_API_URL", "PREFECT_API_KEY", "PREFECT_PROFILE", "VLLM_API_KEY", "RUNPOD_API_KEY"):
    os.environ.pop(name, None)
os.environ.update(
    DO_NOT_TRACK="1",
    PREFECT_HOME=_prefect_home.name,
    PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL="CRITICAL",
    VLLM_NO_USAGE_STATS="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    AWS_EC2_METADATA_DISABLED="true",
    TRACEFIT_RUNPOD_URL="http://127.0.0.1:9",  # a test that forgets its stand-in reaches nobody
)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """Other people's traces and GPU measurements, which are kept beside the checkout and not in it."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "traces").is_dir():
        pytest.skip("needs the public data in ../shared, which is not ours to ship")
    return folder


@pytest.fixture(autouse=True)
def store_path(tmp_path, monkeypatch):
    """Each test has a store of its own."""
    monkeypatch.setenv("TRACEFIT_STORE", str(tmp_path / "store"))
    return tmp_path / "store"


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Run `tracefit ...` in this process, and check its exit status."""

    def run(*words, status=0):
        capsys.readouterr()
        result = Result(main([str(word) for word in words]), *capsys.readouterr())
        assert result.status == status, result.out + result.err
        return result

    return run


@pytest.fixture
def sql(cli):
    """The rows of a query on the test's store."""
    return lambda query: cli("sql", query, "--json").json


@pytest.fixture(scope="session")
def prefect_url():
    """One real Prefect server for all tests, since it takes 15 s to start."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    from tracefit.flows.prefect_server import temporary_server

    with temporary_server() as url:
        yield url
        APILogWorker.drain_all(timeout=10)
        EventsWorker.drain_all(timeout=10)


@pytest.fixture
def prefect(prefect_url, monkeypatch):
    """Flows, in this process or a child, use the shared server."""
    from prefect.settings import PREFECT_API_URL, temporary_settings

    monkeypatch.setenv("PREFECT_API_URL", prefect_url)
    with temporary_settings({PREFECT_API_URL: prefect_url}):
        yield prefect_url


@pytest.fixture
def server():
    """A stand-in for vLLM that can be told to misbehave."""
    with FakeServer() as fake:
        yield fake


@pytest.fixture
def trace_file(tmp_path):
    """Write rows of (arrival in seconds, prompt tokens, output tokens[, hash ids]) as a Mooncake log."""

    def write(rows, name="trace"):
        keys = ("timestamp", "input_length", "output_length", "hash_ids")
        lines = (
            json.dumps({"hash_ids": []} | dict(zip(keys, (t * 1000, *rest), strict=False)))
            for t, *rest in rows
        )
        path = tmp_path / f"{name}.jsonl"
        path.write_text("\n".join(lines) + "\n")
        return path

    return write
