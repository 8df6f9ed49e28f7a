import json
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from tests.rental.hosts import processes_of, running_sshd
from tests.rental.runpod import StandIn
from tests.waiting import TRACEFIT, wait_for

FAKE_VLLM = [sys.executable, str(Path(__file__).with_name("fake_vllm.py"))]
REQUESTS, TOKENS = 8, 10
RENTED = 'kind = "runpod"\ngpu = "H100"\nssh_config = "/dev/null"'
CONFIGS = "[configs.one]\nmax_num_seqs = 1\n[configs.two]\nmax_num_seqs = 2\n"


@pytest.fixture
def runpod(tmp_path, monkeypatch):
    with StandIn(tmp_path / "pods") as stand_in:
        monkeypatch.setenv("TRACEFIT_RUNPOD_URL", stand_in.url)
        monkeypatch.setenv("RUNPOD_API_KEY", stand_in.key)
        monkeypatch.setenv("TRACEFIT_OWNER", "Data Team")
        monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
        yield stand_in


@pytest.fixture
def sshd(tmp_path):
    with running_sshd(tmp_path / "host") as host:
        yield host


@dataclass
class Trial:
    """An experiment of two positions on fake_vllm.py, and the files that steer it."""

    folder: Path

    def write(self, server=RENTED, configs=CONFIGS, max_usd=5, workload="concurrency = 1", model="fake"):
        (self.folder / "trial.toml").write_text(f"""
[workload]
{workload if "trace =" in workload else f'trace = "trace.jsonl"{chr(10)}{workload}'}
[server]
model = "{model}"
command = {json.dumps(FAKE_VLLM)}
env = {{ FAKE_FOLDER = "{self.folder}/" }}
{server}
{configs}
[protocol]
rounds = 1
warmup = 0
{f"[budget]{chr(10)}max_usd = {max_usd}" if max_usd else ""}
""")
        return self.folder / "trial.toml"

    def starts(self):
        path = self.folder / "starts"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def hold(self):
        (self.folder / "hold").touch()

    def wait_until_held(self, process=None):
        """The first position is done, and half of the second."""
        wait_for(lambda: (self.folder / "holding").exists() or (process and process.poll() is not None), 180)
        assert (self.folder / "holding").exists(), process.communicate()[1]

    def release(self):
        for name in ("hold", "holding", "die"):
            (self.folder / name).unlink(missing_ok=True)

    def start_held(self, path):
        """Run `path` in another process, until it is in the middle of its second position."""
        self.hold()
        process = subprocess.Popen([*TRACEFIT, "run", path], stderr=subprocess.PIPE, text=True)
        self.wait_until_held(process)
        return process

    def processes(self, but=()):
        return [process for process in processes_of(self.folder) if process.pid not in but]

    def kill_everything(self, but=()):
        """As when the worker's machine is lost: nothing gets the chance to clean up."""
        doomed = [p for p in self.processes(but) if not any("/pods/" in w for w in _words(p))]
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for process in doomed:
                with suppress(psutil.NoSuchProcess):
                    action(process)


def _words(process):
    return [*(process.info["cmdline"] or ()), (process.info["environ"] or {}).get("TMPDIR", "")]


@pytest.fixture
def trial(tmp_path, trace_file):
    trace_file([(0, 20, TOKENS)] * REQUESTS)
    this = Trial(tmp_path)
    yield this
    this.kill_everything()


def assert_counted_once(sql, positions=2):
    rows = sql("""
        SELECT position, count(*) AS n, count(DISTINCT request_id) AS different, bool_and(status = 'ok') AS ok
        FROM requests JOIN counted_runs USING (run_id) GROUP BY position ORDER BY position""")
    assert [tuple(row.values()) for row in rows] == [
        (i + 1, REQUESTS, REQUESTS, True) for i in range(positions)
    ]
