"""The flows as a data team calls them, on a real Prefect server."""

import shutil
import subprocess
import time
from functools import partial
from importlib.resources import files

import duckdb
import pytest

from tests.flows.conftest import NIGHTLY, hours_ago, table, write_log
from tests.rental.conftest import RENTED
from tests.waiting import TRACEFIT, wait_for
from tracefit.analysis.experiments.ledger import lock_file
from tracefit.analysis.store import open_store
from tracefit.flows import tasks, traffic
from tracefit.flows.check import check_flow
from tracefit.flows.experiment import ExperimentFailed, experiment_flow
from tracefit.flows.nightly import nightly_flow
from tracefit.flows.reap import reap_flow
from tracefit.flows.tasks import asset
from tracefit.flows.traffic import fit_flow, ingest_flow
from tracefit.replay.core.errors import InputError, RunError
from tracefit.replay.rental import leases
from tracefit.replay.servers.process import server_lock, server_of

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("prefect", "no_report")]


def test_ingest_appends_and_fit_shows_the_drift(tmp_path, api):
    write_log(tmp_path / "logs" / "a.csv", hours_ago(30), prompt_tokens=100, requests=40)
    assert ingest_flow([str(tmp_path / "logs")], "drifting")["added"] == 40
    write_log(tmp_path / "logs" / "b.csv", hours_ago(6), prompt_tokens=150, requests=50)
    assert ingest_flow([str(tmp_path / "logs")], "drifting")["added"] == 50
    fitted = fit_flow("drifting", since="1d")
    assert (fitted["requests"], fitted["drift"]["moved"]) == (50, True)
    (artifact,) = api("artifacts/filter", artifacts={"key": {"any_": ["tracefit-drifting-drift"]}})
    assert table(artifact)[0]["prompt_mean_change_pct"] == pytest.approx(50)
    key = asset(open_store().root, "trace", "drifting").key
    wanted = {"event": {"name": ["prefect.asset.materialization.succeeded"]}, "resource": {"id": [key]}}
    assert wait_for(lambda: len(api("events/filter", filter=wanted)["events"]) == 2)


@pytest.mark.parametrize(("error", "attempts"), [(OSError("a passing fault"), 3), (InputError("bad log"), 1)])
def test_reading_logs_is_tried_again_unless_they_are_at_fault(monkeypatch, error, attempts):
    calls = []

    def failing(*words, **_):
        calls.append(words)
        raise error

    monkeypatch.setattr(tasks, "DELAYS_S", [0.01, 0.01])
    monkeypatch.setattr(traffic, "ingest", failing)
    with pytest.raises(type(error)):
        ingest_flow(["log.csv"], "prod")
    assert len(calls) == attempts


def test_a_regression_fails_the_check_and_emits_an_event(server, trace_file, api):
    trace = str(trace_file([(0, 20, 10)] * 4, "regressing"))
    for _ in range(3):
        assert check_flow(trace, server.url, load={"concurrency": 2})["verdict"] == "learning"
    server.fault = lambda body: "500" if len(server.bodies) % 7 == 0 else None
    with pytest.raises(RunError, match=r"Regression: .*failed is 1"):
        check_flow(trace, server.url, load={"concurrency": 2})
    wanted = {"event": {"name": ["tracefit.check.regression"]}}
    (event,) = wait_for(lambda: api("events/filter", filter=wanted)["events"])
    assert event["resource"]["prefect.resource.name"] == "regressing"
    assert "failed is 1" in event["payload"]["summary"]
    (artifact,) = api("artifacts/filter", artifacts={"key": {"any_": ["tracefit-regressing-explained"]}})
    assert "1 failed" in artifact["data"] and "Cause: unexplained" in artifact["data"]


def test_an_experiment_that_does_not_succeed_fails_its_flow_run(trial, server):
    server.fault = lambda body: "500" if len(server.bodies) % 2 else None
    state = experiment_flow(trial.write(f'kind = "url"\nurl = "{server.url}"', "", None), return_state=True)
    assert state.is_failed() and isinstance(state.result(raise_on_failure=False), ExperimentFailed)
    assert len(server.bodies) == 8  # and it was not measured again


def test_the_budget_holds_on_a_server_of_ones_own_too(trial, cli, sql, monkeypatch):
    own = 'kind = "local"\nprice_per_hour = 3.6'
    assert "likely to cost $0.24" in cli("run", trial.write(own, max_usd=0.2), status=2).err
    assert not sql("FROM experiments")
    trial.hold()
    monkeypatch.setattr(leases, "now", lambda: time.time() + 1000 * (trial.folder / "holding").exists())
    assert "is used up" in cli("run", trial.write(own, max_usd=1), status=1).err
    assert [run["status"] for run in sql("FROM runs ORDER BY position")] == ["complete", "failed"]


def test_two_flows_write_one_store_at_once_and_load_one_server_in_turn(trial, server, sql):
    url = server.url.replace("127.0.0.1", "localhost")
    path, log = trial.write(f'kind = "url"\nurl = "{server.url}"', "", None), trial.folder / "trace.jsonl"
    with server_lock(partial(lock_file, open_store(trial.folder / "another store")), server_of(server.url)):
        commands = (["run", path], ["check", log, "--url", url], ["replay", log, "--url", f"{server.url}/v1"])
        processes = [
            subprocess.Popen([*TRACEFIT, *words], stderr=subprocess.PIPE, text=True) for words in commands
        ]
        for process in processes:
            assert any("Waiting for 127.0.0.1" in line for line in process.stderr)
        write_log(trial.folder / "new.csv", hours_ago(1))
        assert ingest_flow([str(trial.folder / "new.csv")], "new")["added"] == 8
        assert not server.bodies
    assert [process.communicate() and process.returncode for process in processes] == [0] * 3
    runs = sql("SELECT epoch(started_at) AS since, epoch(ended_at) AS until, status FROM runs ORDER BY 1")
    assert [run["status"] for run in runs] == ["complete"] * 3
    assert runs[0]["until"] < runs[1]["since"] and runs[1]["until"] < runs[2]["since"]


def test_nights_replay_their_own_peak_and_check_the_same_pinned_requests(trial, runpod, sql, api):
    path, logs = trial.write(RENTED, "", workload=NIGHTLY), trial.folder / "logs"
    write_log(logs / "1.csv", hours_ago(30), prompt_tokens=10)
    write_log(logs / "2.csv", hours_ago(5), prompt_tokens=20)
    first = nightly_flow(path, [str(logs)])
    assert first["drift"]["prompt_mean_change_pct"] == pytest.approx(100)
    write_log(logs / "3.csv", hours_ago(1), prompt_tokens=90, requests=12)
    second = nightly_flow(path, [str(logs)], publish=str(trial.folder / "published"))
    assert second["ingest"]["added"] == 12
    # On a busy machine the client may be late, which keeps a run out of the history.
    assert second["check"]["findings"][0]["history"] == (0 if first["check"]["client_late"] else 1)
    assert sql(
        "SELECT count(DISTINCT (endpoint, workload_digest)) AS n FROM runs WHERE experiment IS NULL"
    ) == [{"n": 1}]
    runs = sql("SELECT trace, requests, prompt_tokens FROM run_summary ORDER BY started_at")
    assert [tuple(run.values()) for run in runs] == [
        ("trial-reference", 8, 160),
        ("prod", 8, 160),
        ("trial-reference", 8, 160),
        ("prod", 12, 1080),
    ]
    assert (len(runpod.orders), runpod.pods) == (2, {})  # one machine a night
    with duckdb.connect(trial.folder / "published" / "tracefit.duckdb", read_only=True) as copy:
        assert copy.sql("SELECT ending FROM leases").fetchall() == [("finished",)] * 2
    ours = {"id": {"any_": [sql("FROM experiments WHERE execution = 2")[0]["flow_run_id"]]}}
    artifacts = api("artifacts/filter", flow_runs=ours)
    assert [a["data"] for a in artifacts if a["type"] == "progress"] == [100]
    assert {a["key"] for a in artifacts if a["type"] == "table"} == {
        f"tracefit-{key}" for key in ("prod-ingest", "prod-drift", "trial-reference-check", "trial-leases")
    }


def test_a_night_that_fails_is_published_all_the_same(trial, server, s3):
    s3.create_bucket(Bucket="analytics")
    write_log(trial.folder / "logs" / "1.csv", hours_ago(5))
    server.fault = lambda body: "500" if len(server.bodies) > 3 + 8 + 4 else None  # after warm-up and check
    path = trial.write(f'kind = "url"\nurl = "{server.url}"', "", None, NIGHTLY)
    with pytest.raises(InputError, match="outside the store"):
        nightly_flow(path, publish=str(trial.folder / "store" / "copy"))
    with pytest.raises(ExperimentFailed):
        nightly_flow(path, [str(trial.folder / "logs")], publish="s3://analytics/gpu/")
    assert [file["Key"] for file in s3.list_objects_v2(Bucket="analytics")["Contents"]] == [
        "gpu/tracefit.duckdb"
    ]


def test_a_night_whose_check_regresses_says_why(trial, server, api):
    write_log(trial.folder / "logs" / "1.csv", hours_ago(5))
    server.fault = lambda body: "500" if len(server.bodies) == 3 + 4 else None  # within the check
    path = trial.write(f'kind = "url"\nurl = "{server.url}"', "", None, NIGHTLY)
    with pytest.raises(RunError, match=r"Regression: .*failed is 1"):
        nightly_flow(path, [str(trial.folder / "logs")])
    (artifact,) = api("artifacts/filter", artifacts={"key": {"any_": ["tracefit-trial-reference-explained"]}})
    assert "Cause: unexplained" in artifact["data"]


def test_the_nightly_example_is_valid(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    shutil.copy(files("tracefit.sample_traces") / "nightly.toml", tmp_path)
    write_log(tmp_path / "today.csv", hours_ago(3), requests=600)
    cli("ingest", tmp_path / "today.csv", "--name", "prod")
    assert 1 < cli("run", tmp_path / "nightly.toml", "--dry-run", "--json").json["usd"] < 5


def test_the_reap_flow(runpod):
    runpod.add(leases.new_name(time.time() - 1))
    assert [row["action"] for row in reap_flow()] == ["deleted"] and not runpod.pods
