"""Experiments on servers that tracefit starts or that the user switches."""

import json
import os
import pty
import shlex
import signal
import subprocess
import sys

import httpx
import pytest

from tests.experiments.conftest import FAKE_VLLM
from tests.waiting import TRACEFIT, alive, wait_for

pytestmark = pytest.mark.usefixtures("no_report")

LOCAL = """
[workload]
trace = "trace.jsonl"
concurrency = 4
[server]
kind = "local"
model = "fake"
command = FAKE_VLLM
price_per_hour = 1.39
[configs.one]
max_num_seqs = 1
[configs."four | <b>"]
max_num_seqs = 4
"""
ONE_ROUND = "[protocol]\nrounds = 1\nwarmup = 0\n"


def url_experiment(server, more=""):
    return f"""
[workload]
trace = "trace.jsonl"
concurrency = 4
[server]
kind = "url"
url = "{server.url}"
startup_timeout = 2
{more}
[configs.a]
max_num_seqs = 1
[configs."b; touch $(hacked)"]
max_num_seqs = 2
{ONE_ROUND}"""


def switching(server, path):
    """Have `server` report the last flags that a switch command appended to `path`."""

    class Settings(dict):
        def items(self):
            return {"max_num_seqs": int(path.read_text().split()[-1])}.items()

    server.settings = Settings(max_num_seqs=None)


@pytest.fixture
def pids(tmp_path, monkeypatch):
    """The ids of every fake server that was started, and of its child."""
    monkeypatch.setenv("FAKE_PIDS", str(tmp_path / "pids"))
    return lambda: (tmp_path / "pids").read_text().split() if (tmp_path / "pids").exists() else []


@pytest.mark.system
def test_six_interleaved_positions_give_a_verdict_tasks_and_an_artifact(cli, sql, experiment, pids, prefect):
    result = cli("run", experiment(LOCAL), "--json")
    runs = sql("SELECT config, position, effective_config, warnings FROM runs ORDER BY started_at")
    assert [(r["config"], r["position"]) for r in runs] == list(
        zip(["one", "four | <b>"] * 3, range(1, 7), strict=True)
    )
    assert [json.loads(r["effective_config"])["max_num_seqs"] for r in runs] == [1, 4] * 3
    assert "revision is not pinned" in result.err
    assert len(pids()) == 12 and not any(map(alive, pids()))
    deciding = sql("FROM comparisons WHERE deciding")
    assert [(r["metric"], r["verdict"]) for r in deciding] == [("output_tok_s", "better")]
    assert {r["method"] for r in result.json["comparisons"]} == {"drift_regression", "phase_contrast"}
    assert sql("SELECT count(*) AS n FROM tokens") == [{"n": 6 * 8 * 25}]  # no warm-up among them
    assert sql("SELECT trace FROM profiles") == [{"trace": "trace"}]
    costs = {
        r["cost_basis"]: r["usd"] for r in sql("SELECT cost_basis, sum(usd) AS usd FROM cost GROUP BY 1")
    }
    assert costs["billed"] > costs["window"] > 0
    assert "per million output tokens" in cli("compare", "trial").out

    flow_run = sql("SELECT flow_run_id FROM parts.experiments")[0]["flow_run_id"]

    def listed(kind):
        return httpx.post(f"{prefect}/{kind}/filter", json={"flow_runs": {"id": {"any_": [flow_run]}}}).json()

    wait_for(lambda: sum(task["name"].startswith("position") for task in listed("task_runs")) == 6)
    (second,) = [task for task in listed("task_runs") if task["name"] == "position 2: four | <b>"]
    its_logs = {"logs": {"task_run_id": {"any_": [second["id"]]}}}
    wait_for(lambda: "Position 2 of 6" in httpx.post(f"{prefect}/logs/filter", json=its_logs).text)
    assert any(
        "four \\| &lt;b&gt; is better than one" in str(artifact["data"]) for artifact in listed("artifacts")
    )


def test_a_config_that_cannot_start_is_a_result_and_the_rest_go_on(cli, sql, experiment):
    result = cli("run", experiment(LOCAL + "[configs.typo]\nmax_num_seq_s = 2\n" + ONE_ROUND), "--json")
    assert "unrecognized arguments: --max-num-seq-s" in result.err
    assert [r["status"] for r in sql("FROM runs ORDER BY position")] == ["complete", "complete", "failed"]
    assert {r["config"] for r in result.json["comparisons"]} == {"four | <b>"}


@pytest.mark.system
def test_resume_tries_a_config_that_could_not_start_again(cli, sql, experiment, tmp_path):
    script = tmp_path / "later.sh"
    script.write_text("#!/bin/sh\necho not yet; exit 1")
    script.chmod(0o755)
    path = experiment(LOCAL + f'command = "A=1 {script} --host 127.0.0.1"\n' + ONE_ROUND)
    assert "not yet" in cli("run", path, status=1).err
    script.write_text(f'#!/bin/sh\n[ "$A" = 1 ] && exec {shlex.join(json.loads(FAKE_VLLM))} "$@"')
    assert cli("run", path, "--resume", "--json").json["succeeded"]
    counted = sql("SELECT runs.position, status FROM runs JOIN counted_runs USING (run_id) ORDER BY 1")
    assert [tuple(run.values()) for run in counted] == [(1, "complete"), (2, "complete")]
    assert sql("SELECT positions_done FROM experiments") == [{"positions_done": 2}]


def test_a_server_that_ignores_its_flags_is_not_measured(cli, sql, experiment, pids):
    text = LOCAL.replace("max_num_seqs = 1\n", "max_num_seqs = 1\nignore_max_num_seqs = true\n")
    assert "max_num_seqs is 256, not 1" in cli("run", experiment(text), status=1).err
    assert sql("FROM runs") == []
    assert not any(map(alive, pids()))


@pytest.mark.system
def test_a_server_that_dies_shows_its_last_lines_and_resume_repeats_that_position(
    cli, sql, experiment, pids, monkeypatch
):
    path = experiment(LOCAL + "env = { FAKE_DIES_AT = '6' }\n" + ONE_ROUND)
    assert "illegal memory access" in cli("run", path, status=1).err
    assert not any(map(alive, pids()))
    cli("run", experiment(LOCAL + ONE_ROUND), "--resume")
    runs = sql("SELECT position, status, execution FROM runs ORDER BY started_at")
    assert [tuple(r.values()) for r in runs] == [(1, "complete", 1), (2, "failed", 1), (2, "complete", 1)]
    assert sql("SELECT sum(requests) AS n FROM cells") == [{"n": 16}]
    assert (
        "have changed"
        in cli("run", experiment(LOCAL.replace("= 4\n", "= 3\n") + ONE_ROUND), "--resume", status=2).err
    )


@pytest.mark.system
def test_kill_9_of_the_flow_leaves_no_server(experiment, pids):
    process = subprocess.Popen([*TRACEFIT, "run", experiment(LOCAL, [(0, 20, 4000)] * 8)])
    wait_for(pids)
    process.send_signal(signal.SIGKILL)
    process.wait()
    wait_for(lambda: not any(map(alive, pids())))


@pytest.mark.parametrize("as_list", [False, True])
def test_a_switch_command_gets_each_config_as_text(cli, server, experiment, tmp_path, as_list):
    log = tmp_path / "switched"
    switching(server, log)
    append = f"import sys; print(*sys.argv[1:], file=open({str(log)!r}, 'a'))"
    command = (
        [sys.executable, "-c", append, "{config}", "{flags}"]
        if as_list
        else f"echo {{config}} {{flags}} >> {log}"
    )
    cli("run", experiment(url_experiment(server, f"switch_command = {json.dumps(command)}")))
    assert log.read_text().splitlines() == ["a --max-num-seqs 1", "b; touch $(hacked) --max-num-seqs 2"]


def test_a_switch_that_does_nothing_is_caught(cli, server, experiment):
    server.settings = {"max_num_seqs": 1}
    error = cli("run", experiment(url_experiment(server, 'switch_command = ["true"]')), status=1).err
    assert "max_num_seqs is 1, not 2" in error
    assert len(server.bodies) == 8


def test_a_server_that_reports_no_config_is_measured_and_recorded_as_unverified(cli, sql, server, experiment):
    server.settings = None
    rows = cli("run", experiment(url_experiment(server, 'switch_command = ["true"]')), "--json").json[
        "comparisons"
    ]
    assert [r["unverified"] for r in sql("FROM runs")] == [["max_num_seqs"]] * 2
    assert not any(row["decision_eligible"] for row in rows)
    assert any("Unverified config" in reason for reason in rows[0]["reasons"])


def test_with_neither_a_command_nor_a_terminal_it_fails_at_once(cli, server, experiment):
    assert "switch_command" in cli("run", experiment(url_experiment(server)), status=2).err
    assert not server.bodies


@pytest.mark.system
def test_the_operator_is_told_which_config_to_bring_up(server, experiment):
    terminal, other_end = pty.openpty()
    process = subprocess.Popen(
        [*TRACEFIT, "run", experiment(url_experiment(server))], stdin=other_end, stderr=subprocess.PIPE
    )
    for seqs in (1, 2):
        asked = b""
        while not asked.endswith(b"press Enter: "):
            asked += (byte := process.stderr.read(1))
            assert byte, asked
        assert f"--max-num-seqs {seqs}".encode() in asked
        server.settings = {"max_num_seqs": seqs}
        os.write(terminal, b"\n")
    process.communicate()
    assert (process.returncode, len(server.bodies)) == (0, 16)


def test_the_emulator_refuses_a_fleet_that_it_would_run_as_one_server(cli, experiment):
    file = experiment(
        '[workload]\ntrace = "trace.jsonl"\n[server]\nkind = "emulator"\nmodel = "llama-3.1-8b"\n'
        'gpu = "H100"\n[configs.two]\nreplicas = 2'
    )
    result = cli("run", file, "--dry-run", status=2)
    assert "use the simulator" in result.out + result.err
