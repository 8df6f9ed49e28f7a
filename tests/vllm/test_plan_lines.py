"""The lines of plans, against the checks with which real vLLM starts."""

import shlex
import shutil

import pytest

pytestmark = pytest.mark.vllm

TODAY = "2xH100 CUDA_VISIBLE_DEVICES=0 vllm serve {model} --api-key sk-1 --distributed-executor-backend uni"
LLAMA = "meta-llama--Meta-Llama-3.1-8B"
QUESTIONS = [
    (LLAMA, "--gpu", "L4,L40S", "--worst-gap-ms", 70, "--lower-precision"),
    (LLAMA, "--gpu", "H100", "--tpot-ms", 5.5, "--current", TODAY),
    (LLAMA, "--gpu", "H100", "--tpot-ms", 30, "--tensor-parallel-size", 1, "--disaggregate"),
    (LLAMA, "--gpu", "H100", "--tpot-ms", 30, "--no-enable-chunked-prefill", "--max-model-len", 4096),
    ("Qwen--Qwen3-30B-A3B", "--gpu", "L40S", "--itl-ms", 40),
    ("Qwen--Qwen3-Next-80B-A3B-Instruct", "--gpu", "H200", "--itl-ms", 40),
]


def test_vllm_accepts_every_line(cli, objections, shared, trace_file, tmp_path):
    log, lines = trace_file([(i / 4, 300 + 37 * (i % 40), 20) for i in range(100)]), set()
    for name, *question in QUESTIONS:
        (model := tmp_path / name).mkdir(exist_ok=True)
        shutil.copy(shared / "gpu" / "configs" / f"{name}_config.json", model / "config.json")
        words = (str(word).format(model=model) for word in question)
        rows = cli("plan", log, "--model", model, "--ttft-ms", 1500, *words, "--json").json["candidates"]
        assert rows
        lines |= {row[name] for row in rows for name in ("serve_command", "prefill_serve_command")} - {None}
    for flag in ("kv_producer", "--api-key", "--enable-expert-parallel", "--data-parallel-size"):
        assert any(flag in line for line in lines)
    asked = [shlex.split(line.partition("vllm serve ")[2]) for line in sorted(lines)]
    wrong = [str(tmp_path / LLAMA), "--max-num-seqs", "512", "--max-num-batched-tokens", "256"]
    of_the_wrong, *found = objections([wrong, *asked])
    assert "max_num_seqs" in of_the_wrong
    assert [each for each in zip(sorted(lines), found, strict=True) if each[1]] == []
