"""The manual's Slurm recipe, on a real Slurm of one node in a network namespace of its own."""

import json
import os
import re
import shlex
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

from tests.rental.conftest import CONFIGS, FAKE_VLLM, assert_counted_once
from tests.rental.hosts import furnish, kill_tree, program
from tests.waiting import TRACEFIT, wait_for

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("no_report")]

PAGE = (Path(__file__).parents[2] / "docs" / "rented-gpus.md").read_text(encoding="utf-8")
SALLOC, SERVER = re.search(r"### Slurm\n.*?```sh\n(.*?)```.*?```toml\n(.*?)```", PAGE, re.DOTALL).groups()
# The node claims the size of a GPU server. Slurm folds those CPUs onto the ones that it finds.
CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthType=auth/none
CredType=cred/none
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=16 RealMemory=256000 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES State=UP
"""
# The resolver takes IPv4 to be off while 127.0.0.1 is the only address.
DAEMONS = """
hostname localhost && ip link set lo up && ip address add 127.0.0.2/8 dev lo && touch isolated || exit
/usr/sbin/slurmctld -D & /usr/sbin/slurmd -D & wait
"""


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    """The node's folder. Slurm's commands are on PATH, and its home has a venv with a stand-in for vLLM."""
    if os.geteuid() or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("Slurm's daemons need root, and the recipe two CPUs")
    assert shutil.which("srun"), "these tests need Slurm: apt-get install slurmctld slurmd slurm-client"
    folder = tmp_path_factory.mktemp("slurm")  # a socket's path is limited in length
    (folder / "slurm.conf").write_text(CONF.format(folder=folder))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
    for index in "01":
        os.mknod(folder / f"gpu{index}", stat.S_IFCHR | 0o600, os.stat(os.devnull).st_rdev)
    env = furnish(folder)
    (venv := folder / "home/venv/bin").mkdir(parents=True)
    program(venv / "vllm", f'#!/bin/sh\nshift\nexec {shlex.join(FAKE_VLLM)} "$@"\n')
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    with (folder / "log").open("w") as log:
        daemons = subprocess.Popen(["unshare", "-n", "-u", "sh", "-c", DAEMONS], cwd=folder, stderr=log)
    try:
        wait_for((folder / "isolated").exists, 10)
        (folder / "login").mkdir()
        inside = shlex.join(
            ["nsenter", "-t", str(daemons.pid), "-n", "-u", "env", *map("=".join, env.items())]
        )
        for name in ("salloc", "srun", "scancel", "sinfo"):
            program(folder / "login" / name, f'#!/bin/sh\nexec {inside} {shutil.which(name)} "$@"\n')
        monkeypatch.setenv("PATH", f"{folder}/login:{os.environ['PATH']}")
        wait_for(lambda: "idle" in subprocess.getoutput("sinfo"), 60)
        yield folder
        subprocess.run(["scancel", "--user=root"], check=True)
    finally:
        kill_tree(daemons.pid)
        daemons.wait()


def allocate(command=SALLOC):
    said = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=60, check=True).stderr
    return re.search(r"Granted job allocation (\d+)", said)[1]


def recipe(trial, job, more="", configs=CONFIGS):
    (file := trial.folder / f"job{job}.toml").write_text(f"""name = "trial"
[workload]
trace = "trace.jsonl"
concurrency = 1
{SERVER.replace("12345", job)}
env = {{ FAKE_FOLDER = "{trial.folder}/" }}
{more}
{configs}
[protocol]
rounds = 1
warmup = 0
""")
    return file


def test_the_recipe_runs_stops_when_its_job_is_cancelled_and_resumes_in_another(trial, slurm, cli, sql):
    first, second = allocate(), allocate()
    process = trial.start_held(recipe(trial, first))
    start = trial.starts()[0]["env"]
    assert (start["SLURM_JOB_ID"], start["CUDA_VISIBLE_DEVICES"]) == (first, "0")
    assert start["PATH"].startswith(f"{slurm}/home/venv/bin:")

    # Meanwhile the other job of that node runs a container, on its own GPU.
    program(
        slurm / "bin/nvidia-smi", '#!/bin/sh\necho "NVIDIA H200, GPU-first"; echo "NVIDIA H200, GPU-second"\n'
    )
    file = recipe(trial, second, 'image = "vllm/vllm-openai:v0.35.0"', configs="")
    file.write_text(file.read_text().replace("~/", f"{slurm}/home/"))  # the stand-in for Docker has no image
    other = [*TRACEFIT, "run", file, "--store", trial.folder / "other"]
    subprocess.run(other, check=True, timeout=180)
    run = json.loads((slurm / "docker").read_text().splitlines()[0])
    assert '--gpus="device=GPU-second"' in run and any(word.startswith("--cpuset-cpus=") for word in run)

    subprocess.run(["scancel", first], check=True)
    errors = process.communicate(timeout=90)[1]  # a host that may come back is waited for for 300 s
    assert process.returncode == 1 and "has ended" in errors and "srun said" in errors, errors
    trial.release()
    cli("run", recipe(trial, second), "--resume")
    assert_counted_once(sql)


def test_an_allocation_of_one_cpu_is_refused(trial, slurm, cli):
    job = allocate(re.sub(r"--cpus-per-task=\d+", "", SALLOC))
    assert "--cpus-per-task" in cli("run", recipe(trial, job), status=2).err
    assert trial.starts() == []
