import gc
import json
import os
import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import duckdb
import pytest
from hypothesis import settings

from tests.fake_server import FakeServer
from tests.plan_lines import TABLES, PlanLines
from tracefit.analysis.store import Store, open_store, rewriting
from tracefit.flows.cli import main

_prefect_home = tempfile.TemporaryDirectory(prefix="tracefit-prefect-")
for name in ("PREFECT_API_URL", "PREFECT_API_KEY", "PREFECT_PROFILE", "VLLM_API_KEY", "RUNPOD_API_KEY"):
    os.environ.pop(name, None)
os.environ.update(
    DO_NOT_TRACK="1",
    PREFECT_HOME=_prefect_home.name,
    XDG_STATE_HOME=f"{_prefect_home.name}/state",
    PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL="CRITICAL",
    VLLM_NO_USAGE_STATS="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    HF_HUB_OFFLINE="1",  # what the tests need of it is fetched when vLLM is installed
    AWS_EC2_METADATA_DISABLED="true",
    TRACEFIT_RUNPOD_URL="http://127.0.0.1:9",  # a test that forgets its stand-in reaches nobody
)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")
gc.set_threshold(100_000, 20, 100)  # as the command does: imports make most objects, and those live on


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def plan_lines(tmp_path_factory):
    """The lines of this session's plans. They are left in the folder that the Makefile names, if it does."""
    gathered, append = PlanLines(), Store.append

    def noting(store, table, rows):
        append(store, table, rows)
        if table in TABLES:
            gathered.add(rows)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Store, "append", noting)
        yield gathered
    if folder := os.environ.get("TRACEFIT_PLAN_LINES"):
        gathered.add_stores_under(tmp_path_factory.getbasetemp())
        Path(folder, f"{os.getpid()}.json").write_text(json.dumps(gathered.by_model()))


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


@pytest.fixture
def no_readers(monkeypatch):
    """No analyst is about to open the store, so a rewrite need not wait for one."""
    monkeypatch.setattr(rewriting, "_OPENING_S", 0)


@pytest.fixture
def no_views_file(monkeypatch, no_readers):
    """Only analysts read that file, and defining its views takes a second or two for each new store."""

    def write_empty(store, _generation):
        if not (file := store.root / "tracefit.duckdb").exists():
            duckdb.connect(file).close()
        return True

    monkeypatch.setattr(rewriting, "_write_views", write_empty)


@pytest.fixture(autouse=True)
def views_file_only_where_it_is_read(request):
    """The system tests of the store and of the releases write it, and so does any command in a child."""
    if not (request.node.get_closest_marker("system") and request.path.parent.name in ("store", "release")):
        request.getfixturevalue("no_views_file")


@pytest.fixture
def no_report(monkeypatch):
    """Drawing the report takes a quarter of a small experiment's time. Runs in other processes still do."""
    monkeypatch.setattr("tracefit.analysis.reports.writing.Report.write", lambda *_, **__: "no report")


@pytest.fixture(scope="session")
def released_original(tmp_path_factory):
    """The store of format 1, opened once, for tests that only read it."""
    folder = tmp_path_factory.mktemp("released") / "store"
    return open_store(shutil.copytree(Path(__file__).parent / "data" / "format-1" / "store", folder)).root


@pytest.fixture
def released_store(tmp_path):
    """A copy of it as it was written, never yet opened."""
    return shutil.copytree(Path(__file__).parent / "data" / "format-1" / "store", tmp_path / "released")


@pytest.fixture
def s3(monkeypatch):
    """A client of an S3 server on 127.0.0.1, which tracefit uses too."""
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    settings = {"ENDPOINT_URL_S3": endpoint, "ACCESS_KEY_ID": "x", "SECRET_ACCESS_KEY": "x"}
    for name, value in (settings | {"REGION": "us-east-1", "DEFAULT_REGION": "us-east-1"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    yield boto3.client("s3", endpoint_url=endpoint)
    server.stop()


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

    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:  # or it would pass for a process of the first test to ask
            patch.delenv("TRACEFIT_STORE", raising=False)
            url = stack.enter_context(temporary_server())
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
