import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from tracefit.flows.cli import main

os.environ.update(
    DO_NOT_TRACK="1",
    VLLM_NO_USAGE_STATS="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    AWS_EC2_METADATA_DISABLED="true",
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
