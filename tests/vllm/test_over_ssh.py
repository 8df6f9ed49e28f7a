"""A whole experiment on real vLLM, on the far side of a real sshd."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.rental.hosts import processes_of, running_sshd
from tests.vllm.conftest import ENV, MODEL
from tests.waiting import TRACEFIT, wait_for

pytestmark = pytest.mark.vllm

NAME = """it's a "name" $(touch hacked) `id`"""


def test_it_survives_a_killed_connection_and_flags_arrive_as_typed(sql, vllm_venv, tmp_path, trace_file):
    models = os.environ.get("HF_HOME", Path.home() / ".cache" / "huggingface")
    env = ENV | {"STANDIN_A_MS": 10, "STANDIN_B_MS": 0.005, "HF_HOME": models}
    trace_file([(0, 100 + i, 80) for i in range(16)])
    with running_sshd(tmp_path / "host") as sshd:
        (tmp_path / "remote.toml").write_text(f"""
[workload]
trace = "trace.jsonl"
concurrency = 4
[server]
kind = "ssh"
host = "gpu-box"
ssh_config = "{sshd.config}"
model = "{MODEL}"
command = ["{vllm_venv}/bin/vllm", "serve"]
flags = {{ max_model_len = 2048, enforce_eager = true, served_model_name = {json.dumps(NAME)} }}
env = {{ {", ".join(f'{key} = "{value}"' for key, value in env.items())} }}
[configs.one]
max_num_seqs = 1
[configs.four]
max_num_seqs = 4
[protocol]
rounds = 1
""")
        process = subprocess.Popen(
            [*TRACEFIT, "run", tmp_path / "remote.toml"], stderr=subprocess.PIPE, text=True
        )
        journals = lambda: list(tmp_path.glob("store/live/*/journal"))  # noqa: E731
        wait_for(lambda: process.poll() is not None or any(p.stat().st_size > 3000 for p in journals()), 400)
        clients = [
            p for p in processes_of(sshd.folder) if p.info["cmdline"][1:3] == ["-m", "tracefit_client"]
        ]
        dropped = sshd.drop_connections()
        errors = process.communicate(timeout=400)[1]
        assert process.returncode == 0 and "reconnecting" in errors, errors
        assert dropped and len(clients) == 1
        wait_for(lambda: not [p for p in processes_of(tmp_path) if p.pid != sshd.pid])
    runs = sql("FROM runs JOIN run_summary USING (run_id, status) ORDER BY runs.position")
    assert [(r["status"], r["engine_version"], r["requests"], r["failed"]) for r in runs] == [
        ("complete", "0.35.0", 16, 0)
    ] * 2
    reported = [json.loads(run["effective_config"]) for run in runs]
    assert [(each["max_num_seqs"], each["served_model_name"]) for each in reported] == [(1, NAME), (4, NAME)]
    assert not list(tmp_path.rglob("hacked"))
    assert sql("SELECT count(*) AS n FROM tokens") == [{"n": 2 * 16 * 80}]
    assert 9 < runs[0]["tpot_p50_ms"] < 15  # a step takes 10 ms
