"""Real vLLM, with a worker that computes nothing and takes a set time a step (see standin/)."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from tracefit.replay.servers.config import ENGINES, Config
from tracefit.replay.servers.launch import LocalHost, serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VENV = Path(os.environ.get("TRACEFIT_VLLM_VENV", Path.home() / ".cache" / "tracefit" / "vllm-0.35.0"))
# Offline and on loopback. Cached bytecode halves vLLM's start, and a forked engine imports nothing again.
ENV = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "PYTHONDONTWRITEBYTECODE": "",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
}


@pytest.fixture(scope="session")
def vllm_venv():
    assert (VENV / "bin" / "vllm").exists(), "run these tests with `make test-vllm`, which installs vLLM"
    return VENV


@pytest.fixture(scope="session")
def start_vllm(vllm_venv):
    """`with start_vllm(step_ms=10, token_ms=0.05, max_num_seqs=8) as url:`; other keywords are vLLM's
    flags.
    """

    @contextmanager
    def start(*, step_ms=10, token_ms=0.05, step_log=None, env=None, **flags):
        timing = {
            "STANDIN_A_MS": str(step_ms),
            "STANDIN_B_MS": str(token_ms),
            "STANDIN_STEP_LOG": str(step_log or ""),
        }
        engine = replace(ENGINES["vllm"], command=(str(vllm_venv / "bin" / "vllm"), "serve"))
        config = Config("vllm", MODEL, {"enforce_eager": True, **flags}, engine, ENV | timing | (env or {}))
        with serve(LocalHost(), config) as endpoint:
            yield endpoint.url

    return start


@pytest.fixture(scope="session")
def programs():
    """vllm-router and LiteLLM, in a venv of their own, since LiteLLM pins much of what vLLM needs."""
    venv, uv = VENV.with_name("gateways"), Path(sys.executable).with_name("uv")
    if not (venv / "bin" / "python").exists():
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    wanted = Path(__file__).with_name("gateways.txt")
    subprocess.run(
        [uv, "pip", "install", "-q", "--python", venv / "bin" / "python", "-r", wanted], check=True
    )
    return venv / "bin"


@pytest.fixture
def objections(vllm_venv, tmp_path):
    """For each list of words after `vllm serve`, what vLLM says against it at start-up, or None.

    Words such as NAME=VALUE in front of the model are its variables.
    """
    quiet_with_ray = {"PYTHONPATH": str(vllm_venv / "ray"), "VLLM_LOGGING_LEVEL": "ERROR"}

    def ask(lines):
        (tmp_path / "in").write_text(json.dumps(lines))
        words = [vllm_venv / "bin" / "python", "-P", Path(__file__).with_name("arguments.py"), "in", "out"]
        subprocess.run(words, check=True, cwd=tmp_path, env=os.environ | ENV | quiet_with_ray)
        return json.loads((tmp_path / "out").read_text())

    return ask
