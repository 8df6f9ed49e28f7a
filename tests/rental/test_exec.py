"""Experiments through any command: here into network namespaces, which the user's commands create."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.rental.conftest import assert_counted_once
from tests.waiting import TRACEFIT, wait_for

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("no_report")]

# Each waits at its stage while a file of that name exists.
PROVISION = """
stage() { touch "at-$1"; while [ -e "hold-$1" ]; do sleep 0.05; done; }
echo {name} {gpu} {gpu_count} >> provisioned
stage before && ip netns add {name} && ip -n {name} link set lo up && stage after
"""
RELEASE = """
touch at-release; while [ -e hold-release ]; do sleep 0.05; done
! [ -e /run/netns/{name} ] || ip netns delete {name}
"""


@pytest.fixture
def cloud(trial, monkeypatch):
    """The keys of [server], and a function that lists this test's namespaces."""
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("a network namespace needs root and iproute2")
    monkeypatch.setenv("TRACEFIT_OWNER", owner := f"test{os.getpid()}")

    def machines():
        return [n for n in os.listdir("/run/netns") if owner in n] if os.path.isdir("/run/netns") else []

    keys = f"""kind = "exec"
exec = ["ip", "netns", "exec", "{{name}}"]
python = "{sys.executable}"
provision = {json.dumps(PROVISION)}
release = {json.dumps(RELEASE)}
gpu = "H100"
price_per_hour = 2
"""
    yield keys, machines
    for name in machines():
        subprocess.run(["ip", "netns", "delete", name], check=True)


def test_the_server_and_the_client_run_in_the_provisioned_namespace(trial, cloud, sql):
    keys, machines = cloud
    process = trial.start_held(trial.write(keys))
    (name,) = machines()
    inside = subprocess.check_output(["ip", "netns", "pids", name], text=True).split()
    words = [" ".join(p.info["cmdline"]) for p in trial.processes() if str(p.pid) in inside]
    assert any("fake_vllm" in each for each in words) and any("-m tracefit_client" in each for each in words)
    trial.release()
    assert process.wait() == 0, process.stderr.read()
    assert_counted_once(sql)
    (lease,) = sql("FROM leases")
    assert (lease["lease"], lease["provider"], lease["ending"]) == (name, "exec", "finished")
    assert lease["usd"] == pytest.approx(2 * lease["billed_s"] / 3600)
    assert (trial.folder / "provisioned").read_text() == f"{name} H100 1\n"
    wait_for(lambda: not machines() and not trial.processes())


@pytest.mark.parametrize(
    ("stage", "alone"),
    [
        ("before", True),
        ("after", True),
        ("after", False),
        ("measuring", True),
        ("measuring", False),
        ("release", False),
    ],
)
def test_after_a_kill_reap_leaves_nothing_and_resume_finishes(trial, cloud, cli, sql, stage, alone):
    """The kill hits tracefit `alone`, and leaves its watchdog; or everything on this side."""
    keys, machines = cloud
    if stage == "measuring":
        process = trial.start_held(trial.write(keys))
    else:
        (trial.folder / f"hold-{stage}").touch()
        process = subprocess.Popen([*TRACEFIT, "run", trial.write(keys)], stderr=subprocess.PIPE)
        wait_for((trial.folder / f"at-{stage}").exists, 180)
    pids = [subprocess.check_output(["ip", "netns", "pids", name], text=True) for name in machines()]
    process.kill() if alone else trial.kill_everything(but=[*map(int, "".join(pids).split())])
    process.wait()
    if alone:
        wait_for(lambda: not trial.processes())
    else:
        assert machines()
    (trial.folder / f"hold-{stage}").unlink(missing_ok=True)
    assert [row["action"] for row in cli("reap", "--json").json] == ["deleted"] * (not alone)
    wait_for(lambda: not machines() and not trial.processes(), 20)
    trial.release()
    cli("run", trial.folder / "trial.toml", "--resume")
    assert_counted_once(sql)
    endings = ["watchdog" if alone else "reaped", *["finished"] * (stage != "release")]
    assert [lease["ending"] for lease in sql("FROM leases")] == endings and not machines()


def test_reap_on_a_copy_leaves_a_provisioned_machine_in_use(trial, cloud, cli, store_path, tmp_path):
    process = trial.start_held(trial.write(cloud[0]))
    copy = shutil.copytree(store_path, tmp_path / "copy", ignore=shutil.ignore_patterns("live", "tmp"))
    assert [row["action"] for row in cli("reap", "--store", copy, "--json").json] == ["kept"]
    trial.release()
    assert process.wait() == 0


def test_a_release_that_fails_is_reported_until_it_is_forgotten(trial, cli, sql, monkeypatch):
    monkeypatch.setattr("tracefit.replay.rental.commands.Commands.patience_s", 0)
    keys = 'kind = "exec"\nexec = "env"\nprice_per_hour = 2\n'
    keys += 'provision = "echo no quota; exit 3"\nrelease = "false"'
    assert "no quota" in cli("run", trial.write(keys), status=1).err
    wait_for(lambda: not trial.processes())
    for row in cli("reap", "--json", status=1).json:
        assert row["action"] == "failed" and f"--forget {row['machine']}" in row["reason"]
        cli("reap", "--forget", row["machine"], "--dry-run")
    assert cli("reap", "--json").json == [] and sql("FROM leases WHERE ended_at IS NULL") == []


@pytest.mark.parametrize("through", ["words", "a shell"])
def test_a_host_that_is_there_already(trial, sshd, cli, sql, through):
    words = ["env", "SECRET=planted"] if through == "words" else ["ssh", "-F", str(sshd.config), "gpu-box"]
    keys = f'kind = "exec"\nexec = {json.dumps(words)}\npython = "{sys.executable}"'
    cli("run", trial.write(keys, max_usd=None))
    assert_counted_once(sql)
    (endpoint,) = {run["endpoint"] for run in sql("FROM runs")}
    assert endpoint.startswith(f"exec:{words[0]}-") and "planted" not in str(sql("FROM runs"))
    assert "-i" in cli("run", trial.write('kind = "exec"\nexec = ["false"]', max_usd=None), status=1).err


def test_a_config_that_needs_more_than_a_pods_shared_memory_is_not_started(trial, cli, sql):
    if os.geteuid():
        pytest.skip("a mount namespace needs root")
    pod = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=64m shm /dev/shm && exec "$@"', "sh"]
    keys = f'kind = "exec"\nexec = {json.dumps(pod)}\npython = "{sys.executable}"'
    for flag, needed in (("tensor_parallel_size = 2", "160"), ("kv_offloading_size = 4", "4,096")):
        errors = cli("run", trial.write(keys, f"[configs.a]\n{flag}", max_usd=None), status=1).err
        assert f"needs {needed} MiB in /dev/shm" in errors and "has 64." in errors
    assert trial.starts() == [] and sql("FROM runs") == []
