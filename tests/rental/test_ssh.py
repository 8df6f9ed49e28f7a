"""Experiments on a host, over a real sshd."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rental.conftest import CONFIGS, assert_counted_once
from tests.rental.hosts import running_sshd
from tests.waiting import TRACEFIT, wait_for
from tracefit.replay.core.errors import RunError
from tracefit.replay.servers import link
from tracefit.replay.servers.link import linked, over_ssh
from tracefit.replay.servers.remote import RemoteHost

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("no_report")]

AWKWARD = """a b 'c' "d" $(touch hacked) `id` $HOME; \\ é\n*"""


def on(sshd, more=""):
    return f'kind = "ssh"\nhost = "gpu-box"\nssh_config = "{sshd.config}"\nprice_per_hour = 2\n{more}'


def assert_tidy(trial, sshd):
    wait_for(lambda: not trial.processes(but=[sshd.pid]))
    assert [path.name for path in (sshd.folder / "tmp").iterdir()] == ["tracefit-host.lock"]


def address_of(sshd):
    return over_ssh("gpu-box", ["-F", str(sshd.config)])


def test_a_position_outlives_its_connection_and_flags_arrive_as_typed(trial, sshd, sql):
    process = trial.start_held(trial.write(on(sshd), CONFIGS + f"chat_template = {json.dumps(AWKWARD)}"))
    clients = [p for p in trial.processes() if "tracefit_client" in p.cmdline() and "-m" in p.cmdline()[:2]]
    assert [p.environ()["TMPDIR"] for p in clients] == [f"{sshd.folder}/tmp"]  # it runs on the host
    wait_for(lambda: any(path.stat().st_size for path in trial.folder.glob("store/live/*/journal")))
    assert sshd.drop_connections()
    trial.release()
    errors = process.communicate()[1]
    assert process.returncode == 0 and "reconnecting" in errors, errors
    assert_counted_once(sql)
    runs = sql("SELECT DISTINCT status, gpu, gpu_uuid, endpoint, machine FROM runs")
    assert [tuple(run.values())[:4] for run in runs] == [
        ("complete", "NVIDIA H100 80GB HBM3", "GPU-1234", "ssh:gpu-box")
    ]
    assert [start["words"][-1] for start in trial.starts()] == ["1", AWKWARD]
    assert not list(trial.folder.rglob("hacked"))
    columns = "gpu_utilization, gpu_memory_mib, gpu_temperature_c, gpu_clock_mhz, gpu_power_w"
    samples = sql(f"SELECT DISTINCT {columns} FROM server_metrics WHERE gpu_power_w IS NOT NULL")
    assert [tuple(row.values()) for row in samples] == [(0.87, 70123, 61, 1980, 512.5)]
    assert_tidy(trial, sshd)


def test_docker_gets_the_image_and_secrets_by_name_only(trial, sshd, cli, sql, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hf_planted")
    server = on(
        sshd, 'image = "vllm/vllm-openai:v1"\nhf_token = "MY_TOKEN"\nrevision = "abc1234"\ngpu = "H200"'
    )
    result = cli("run", trial.write(server, f"[configs.one]\nchat_template = {json.dumps(AWKWARD)}"))
    run, removal = sshd.docker_calls()
    assert {"--rm", "--gpus=all", "--network=host", "--env=HF_TOKEN", "vllm/vllm-openai:v1"} <= set(run)
    assert removal[:2] == ["rm", "--force"] and f"--name={removal[2]}" in run
    assert "hf_planted" not in json.dumps(run)
    (start,) = trial.starts()
    assert start["env"]["HF_TOKEN"] == "hf_planted"
    for name, folder in (("HF_HOME", "huggingface"), ("VLLM_CACHE_ROOT", "vllm")):
        cache = str(sshd.folder / "home" / ".cache" / folder)
        assert start["env"][name] == cache and f"--volume={cache}:{cache}" in run
    assert start["words"][-4:] == ["--revision", "abc1234", "--chat-template", AWKWARD]
    assert "The GPU is NVIDIA H100 80GB HBM3, and not H200" in result.err
    assert_counted_once(sql, positions=1)
    assert_tidy(trial, sshd)


def test_docker_gives_an_amd_gpu_its_devices(trial, sshd, cli):
    cli("run", trial.write(on(sshd, 'image = "vllm/vllm-openai-rocm:v0.35.0"\ngpu = "MI300X"'), ""))
    run = sshd.docker_calls()[0]
    assert {"--device=/dev/kfd", "--device=/dev/dri"} <= set(run) and "--gpus=all" not in run


def test_kill_9_of_the_flow_stops_everything_on_the_host(trial, sshd, cli, sql):
    process = trial.start_held(trial.write(on(sshd)))
    process.kill()
    process.communicate()
    assert_tidy(trial, sshd)
    trial.release()
    cli("run", trial.folder / "trial.toml", "--resume")
    assert_counted_once(sql)


@pytest.mark.parametrize("known", ["", "another key"])
def test_a_host_key_that_is_unknown_or_has_changed_is_refused(trial, sshd, cli, known):
    known_hosts = sshd.folder / "known_hosts"
    other = f"{known_hosts.read_text().split()[0]} {(sshd.folder / 'user_key.pub').read_text()}"
    known_hosts.write_text(other if known else "")
    error = cli("run", trial.write(on(sshd)), status=1).err
    assert "Host key verification failed" in error and "log in once" in error
    assert not trial.starts()


def test_each_config_may_have_a_host_of_its_own(trial, sshd, cli, sql, tmp_path):
    with running_sshd(tmp_path / "second", FAKE_GPU="NVIDIA H200", RUNPOD_POD_ID="5678") as second:
        with sshd.config.open("a") as config:
            config.write(second.config.read_text().replace("gpu-box", "big-box"))
        configs = '[configs.h100]\n[configs.h200]\nhost = "big-box"\nprice_per_hour = 4'
        rows = cli("run", trial.write(on(sshd), configs), "--json").json["comparisons"]
    assert [tuple(run.values()) for run in sql("SELECT gpu, price_per_hour FROM runs ORDER BY position")] == [
        ("NVIDIA H100 80GB HBM3", 2),
        ("NVIDIA H200", 4),
    ]
    assert all("not drift-controlled" in " ".join(row["reasons"]) for row in rows)
    assert not any("void" in " ".join(row["reasons"]) for row in rows)


def test_a_bare_python_is_sent_the_clients_libraries(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    with (
        running_sshd(tmp_path / "host", tmp_path / "bare" / "bin" / "python") as sshd,
        linked(address_of(sshd), "test", lambda: None, tidy=True) as connection,
    ):
        host = RemoteHost(connection, lambda: None)
        status, output = host.run([host.python, "-c", "import msgspec, httptools; print(msgspec.__file__)"])
    assert status == 0 and Path(output.strip()).is_relative_to(host.folder)


def test_a_host_that_hears_nothing_stops_its_jobs(sshd, trial, monkeypatch):
    monkeypatch.setattr(link, "SILENCE_S", 3)
    with linked(address_of(sshd), "test", lambda: None, tidy=False) as connection:
        job = RemoteHost(connection, lambda: None).start(["sleep", "1000"], {}, "/")
        wait_for(lambda: any(process.info["cmdline"] == ["sleep", "1000"] for process in trial.processes()))
        connection.hang_up()
        assert_tidy(trial, sshd)
        with pytest.raises(RunError, match="has ended our jobs"):
            job.wait()


def test_a_second_run_waits_for_the_host(trial, sshd, sql):
    with linked(address_of(sshd), "another-worker", lambda: None, tidy=True) as connection:
        assert connection.call("claim")
        process = subprocess.Popen(
            [*TRACEFIT, "run", trial.write(on(sshd))], stderr=subprocess.PIPE, text=True
        )
        assert any("Waiting for gpu-box" in line for line in process.stderr)
        assert not trial.starts()
    process.communicate()
    assert_counted_once(sql)
