"""The nightly flow under Prefect's own server, scheduler and worker."""

import os
import signal
import subprocess
import sys
import sysconfig
import time
from datetime import UTC, datetime
from pathlib import Path

import httpx
import pytest
import yaml

from tests.flows.conftest import NIGHTLY, hours_ago, write_log
from tests.rental.conftest import RENTED, assert_counted_once
from tests.waiting import wait_for
from tracefit.replay.servers.agent import free_port
from tracefit.replay.servers.process import guarded

pytestmark = pytest.mark.system

ROOT = Path(__file__).resolve().parents[2]


def install_wheel(venv):
    """A venv with the wheel in it. Its dependencies are this one's, whose own tracefit it does not see."""
    assert os.environ.get("TRACEFIT_WHEEL"), "run this with `make test-system`, which builds the wheel"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    python = venv / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", python, "--disable-pip-version-check", "install", "-q"]
    subprocess.run([*pip, "--no-deps", "--no-index", os.environ["TRACEFIT_WHEEL"]], check=True)
    (next(venv.glob("lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    where = subprocess.check_output(
        [python, "-c", "import tracefit.flows as f; print(f.__file__)"], text=True
    )
    assert Path(where).is_relative_to(venv)
    return python


@pytest.fixture
def api(tmp_path_factory, monkeypatch):
    """A server as `prefect server start` gives it, with its scheduler."""
    port, home = free_port(), tmp_path_factory.mktemp("prefect")
    url = f"http://127.0.0.1:{port}/api"
    command = [sys.executable, "-m", "prefect", "server", "start", "--host", "127.0.0.1", "--port", str(port)]

    def healthy():
        try:
            return httpx.get(f"{url}/health").is_success
        except httpx.HTTPError:
            return False

    env = {"PREFECT_HOME": str(home), "PREFECT_UI_ENABLED": "0", "TRACEFIT_STORE": ""}
    with guarded(command, env) as server:
        wait_for(lambda: healthy() or server.wait(0.2) is not None, 300)
        assert healthy(), server.output()
        monkeypatch.setenv("PREFECT_API_URL", url)
        yield (
            lambda path, **body: httpx.post(f"{url}/{path}", json=body, timeout=60).raise_for_status().json()
        )


def test_a_worker_runs_the_scheduled_night_from_a_wheel_and_a_reschedule_keeps_its_machine(
    api, trial, runpod, sql, monkeypatch, tmp_path_factory
):
    project, python = trial.folder, install_wheel(tmp_path_factory.mktemp("venv"))
    for folder in ("flows", "replay", "analysis"):
        (project / folder).mkdir()
        (project / folder / "__init__.py").write_text("raise ImportError('this is the project of the user')")
    trial.write(RENTED, workload=NIGHTLY).rename(project / "nightly.toml")
    write_log(project / "logs" / "yesterday.csv", hours_ago(5))
    # Later than the scheduled time, so not the night's, whenever the run starts.
    write_log(project / "logs" / "later.csv", hours_ago(-1), prompt_tokens=500)

    api("work_pools/", name="tracefit", type="process", base_job_template=process_template())
    deployments = yaml.safe_load((ROOT / "prefect.yaml").read_text())
    nightly, reap, _, watch = deployments["deployments"]
    assert nightly["schedules"][0]["cron"] == "0 2 * * *"
    nightly["schedules"][0]["cron"] = "* * * * * */10"  # every ten seconds, until the first run has begun
    reap["schedules"][0]["active"] = watch["schedules"][0]["active"] = False
    (project / "prefect.yaml").write_text(yaml.safe_dump(deployments))
    monkeypatch.chdir(project)
    monkeypatch.setenv("PATH", f"{python.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("PREFECT_WORKER_QUERY_SECONDS", "1")
    prefect = [python, "-m", "prefect"]
    subprocess.run([*prefect, "--no-prompt", "deploy", "--all"], check=True, stdin=subprocess.DEVNULL)
    assert {each["name"] for each in api("deployments/filter")} == {"nightly", "reap", "experiment", "watch"}

    def start_worker():
        words = ["worker", "start", "--pool", "tracefit", "--limit", "1"]
        return subprocess.Popen([*prefect, *words], stdin=subprocess.DEVNULL)

    def runs(**wanted):
        time.sleep(0.5)
        return api("flow_runs/filter", flow_runs=wanted)

    def flow_run():
        return runs(id={"any_": [night["id"]]})[0]

    trial.hold()
    worker = start_worker()
    (night,) = wait_for(lambda: runs(state={"type": {"not_any_": ["SCHEDULED"]}}), 150)
    api(f"deployments/{night['deployment_id']}/pause_deployment")
    wait_for(lambda: (project / "holding").exists() or flow_run()["end_time"], 200)
    assert night["auto_scheduled"] and flow_run()["state_type"] == "RUNNING"

    trial.kill_everything()  # the worker is evicted, and the watchdog with it
    worker.wait()
    trial.release()
    write_log(project / "logs" / "late.csv", hours_ago(2), prompt_tokens=300)  # the requests must not change
    again = {"type": "SCHEDULED", "state_details": {"scheduled_time": datetime.now(UTC).isoformat()}}
    api(f"flow_runs/{night['id']}/set_state", state=again, force=True)
    worker = start_worker()
    wait_for(lambda: flow_run()["state_type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED"), 200)
    worker.send_signal(signal.SIGINT)
    worker.wait(60)

    assert (flow_run()["state_type"], flow_run()["run_count"]) == ("COMPLETED", 2), flow_run()["state"]
    assert (len(runpod.orders), runpod.pods) == (1, {})
    assert_counted_once(sql)
    assert sql("SELECT DISTINCT prompt_tokens FROM requests") == [{"prompt_tokens": 20}]
    assert sql("SELECT count(DISTINCT run_id) AS n FROM checks") == [{"n": 1}]
    pinned = sql("SELECT DISTINCT execution, epoch(as_of) AS as_of FROM parts.experiments")
    assert pinned == [
        {"execution": 1, "as_of": datetime.fromisoformat(flow_run()["expected_start_time"]).timestamp()}
    ]
    assert (project / "published" / "tracefit.duckdb").exists()
    wait_for(lambda: not trial.processes())


def process_template():
    """`prefect work-pool create` would fetch this from GitHub."""
    from prefect.workers.process import ProcessWorker

    return ProcessWorker.get_default_base_job_template()
