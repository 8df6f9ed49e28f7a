"""The lines of plans, against the checks with which real vLLM starts."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.vllm.conftest import ENV

pytestmark = pytest.mark.vllm

TODAY = "2xH100 CUDA_VISIBLE_DEVICES=0 vllm serve {model} --api-key sk-1 --distributed-executor-backend uni"
QUESTIONS = [
    ("--gpu", "L4,L40S", "--worst-gap-ms", 70, "--lower-precision"),
    ("--gpu", "H100", "--tpot-ms", 5.5, "--current", TODAY),
    ("--gpu", "H100", "--tpot-ms", 30, "--tensor-parallel-size", 1, "--disaggregate"),
    ("--gpu", "H100", "--tpot-ms", 30, "--no-enable-chunked-prefill", "--max-model-len", 4096),
]


def test_vllm_accepts_every_line(cli, vllm_venv, shared, trace_file, tmp_path):
    model = tmp_path / "llama"
    model.mkdir()
    shutil.copy(
        shared / "gpu" / "configs" / "meta-llama--Meta-Llama-3.1-8B_config.json", model / "config.json"
    )
    log, lines = trace_file([(i / 4, 300 + 37 * (i % 40), 20) for i in range(100)]), set()
    for question in QUESTIONS:
        words = (str(word).format(model=model) for word in question)
        rows = cli("plan", log, "--model", model, "--ttft-ms", 1500, *words, "--json").json["candidates"]
        assert rows
        lines |= {row[name] for row in rows for name in ("serve_command", "prefill_serve_command")} - {None}
    assert any("kv_producer" in line for line in lines) and any("--api-key" in line for line in lines)
    asked = [shlex.split(line.partition("vllm serve ")[2]) for line in sorted(lines)]
    wrong = [str(model), "--max-num-seqs", "512", "--max-num-batched-tokens", "256"]
    (tmp_path / "in").write_text(json.dumps([wrong, *asked]))
    script = Path(__file__).with_name("arguments.py")
    subprocess.run(
        [vllm_venv / "bin" / "python", "-P", script, tmp_path / "in", tmp_path / "out"],
        check=True,
        env=os.environ | ENV,
    )
    of_the_wrong, *objections = json.loads((tmp_path / "out").read_text())
    assert "max_num_seqs" in of_the_wrong
    assert [each for each in zip(sorted(lines), objections, strict=True) if each[1]] == []
