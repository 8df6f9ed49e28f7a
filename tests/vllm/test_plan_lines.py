"""The lines of every test's plans, against the checks with which real vLLM starts.

`make test` and `make test-system` leave theirs in build/plan-lines, so run those first. This file adds plans
for what no other test asks.
"""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

from tracefit.replay.deployment.models.finding import built_in_models
from tracefit.replay.deployment.serve_line import read_line

pytestmark = pytest.mark.vllm

TODAY = "2xH100 CUDA_VISIBLE_DEVICES=0 vllm serve {model} --api-key sk-1 --distributed-executor-backend uni"
LLAMA, EXPERTS = "meta-llama--Meta-Llama-3.1-8B", "Qwen--Qwen3-30B-A3B"
SMALL_MACHINES = ("--gpu", "L40S", "--gpu-file", "{pairs}", "--tpot-ms", 500)
QUESTIONS = [
    (LLAMA, "--gpu", "L4,L40S", "--worst-gap-ms", 70, "--lower-precision"),
    (LLAMA, "--gpu", "H100", "--tpot-ms", 5.5, "--current", TODAY),
    (LLAMA, "--gpu", "H100", "--tpot-ms", 30, "--tensor-parallel-size", 1, "--disaggregate"),
    (LLAMA, "--gpu", "H100", "--tpot-ms", 30, "--no-enable-chunked-prefill", "--max-model-len", 4096),
    (LLAMA, *SMALL_MACHINES, "-tp", 2, "-pp", 2),
    (EXPERTS, "--gpu", "L40S", "--itl-ms", 40),
    (EXPERTS, *SMALL_MACHINES, "-tp", 1, "-dp", 4),
    (EXPERTS, *SMALL_MACHINES, "-tp", 2, "-pp", 2, "-dp", 2),
    ("Qwen--Qwen3-Next-80B-A3B-Instruct", "--gpu", "H200", "--itl-ms", 40),
]
MET = (
    "kv_producer",
    "--api-key",
    "--enable-expert-parallel",
    "--distributed-executor-backend ray",
    "--data-parallel-size-local 2",
    "VLLM_RAY_DP_PACK_STRATEGY=span",
)
# The built-in models are described without it.
MODEL_TYPES = {"GptOss": "gpt_oss", "Qwen3Moe": "qwen3_moe", "DeepseekV2": "deepseek_v2"}


def left_by_other_tests():
    """Each kind of test that has run has a folder, in which it must have left lines."""
    ours = os.environ.get("TRACEFIT_PLAN_LINES")
    for folder in Path(ours).parent.iterdir() if ours else ():
        found = [json.loads(file.read_text()) for file in folder.iterdir()]
        assert any(found) or folder == Path(ours), f"no plan's lines were gathered in {folder}"
        yield from found


def as_on_disk(name, config):
    if name not in built_in_models():
        return config
    family = config["architectures"][0].removesuffix("ForCausalLM")
    return config | {"model_type": MODEL_TYPES.get(family, family.lower()), "dtype": "bfloat16"}


def words_of(line, model):
    """The line's variables and words as a shell hands them over, with the model in a folder here.

    Any text will do for a key. Another value that the plan withholds is unknown, so its flag is left out.
    """
    words = shlex.split(line)
    flags = [*words[words.index("serve") + 2 :], ""]
    known = [
        word
        for before, word, after in zip(["", *flags], flags, flags[1:], strict=False)
        if "--api-key" in (before, word) or not re.search(r"\$[{A-Za-z_]", f"{word} {after}")
    ]
    variables = [f"{name}={value}" for name, value in read_line(line).env.items() if "$" not in value]
    return [*variables, str(model), *known]


def test_vllm_accepts_every_line(cli, objections, plan_lines, shared, trace_file, tmp_path):
    log, pairs = trace_file([(i / 4, 300 + 37 * (i % 40), 20) for i in range(100)]), tmp_path / "pairs.toml"
    pairs.write_text("[L40S]\ngpus_per_node = 2\n")
    for name, *question in QUESTIONS:
        (model := tmp_path / name).mkdir(exist_ok=True)
        shutil.copy(shared / "gpu" / "configs" / f"{name}_config.json", model / "config.json")
        words = (str(word).format(model=model, pairs=pairs) for word in question)
        plan = cli("plan", log, "--model", model, "--ttft-ms", 1500, *words, "--json").json
        assert plan["candidates"], question
    # Its nine heads cannot be split over the GPUs of the larger setups.
    cli("plan", log, "--model", "smollm2-135m", "--gpu", "L4", "--ttft-ms", 1500)
    folders, asked = {}, {}
    for gathered in (plan_lines.by_model(), *left_by_other_tests()):
        for name, entry in gathered.items():
            config = json.dumps(as_on_disk(name, entry["config"]))
            (model := folders.setdefault(config, tmp_path / f"model-{len(folders)}")).mkdir(exist_ok=True)
            (model / "config.json").write_text(config)
            asked |= {tuple(words_of(line, model)): line for line in entry["lines"]}
    for words in (words for words in asked if "--chat-template" in words):  # a file on the user's machine
        (tmp_path / words[words.index("--chat-template") + 1]).touch()
    assert [flag for flag in MET if not any(flag in line for line in asked.values())] == []
    wrong = [str(tmp_path / LLAMA), "--max-num-seqs", "512", "--max-num-batched-tokens", "256"]
    of_the_wrong, *found = objections([wrong, *asked])
    print(f"vLLM checked {len(asked)} lines, of {len(folders)} models.")
    assert "max_num_seqs" in of_the_wrong
    refused = [f"{line}: {said}" for line, said in zip(asked.values(), found, strict=True) if said]
    assert not refused, "\n".join(refused)
