"""The simulator, the emulator and the planning loop against real vLLM."""

import json
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.simulator.drive import assert_same_hits, emulator, step_log
from tests.vllm.conftest import ENV, MODEL

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize("mode", [(), ("--async-scheduling",)], ids=["sync", "async"])
def test_fresh_logs_of_the_real_scheduler_match_exactly(vllm_venv, tmp_path, mode):
    seed = 1000  # the kept logs have other seeds
    script = Path(__file__).with_name("oracle.py")
    words = ["--seed", str(seed), "--seeds", "4", "--out", tmp_path, *mode]
    subprocess.run([vllm_venv / "bin" / "python", "-P", script, *words], check=True, timeout=300)
    logs = sorted(tmp_path.glob("*.json"))
    assert len(logs) == 84
    for path in logs:
        case = json.loads(path.read_text())
        if "offload" in path.name:
            assert_same_hits(case)
        else:
            assert step_log(case["config"], case["requests"]) == case["expected"], path.name


def test_the_same_trace_takes_as_long_and_is_preempted_as_often(cli, start_vllm, trace_file):
    rng = random.Random(1)
    trace = trace_file([(0.05 * i, rng.randint(8, 160), rng.randint(60, 160)) for i in range(120)])
    flags = {
        "block_size": 16,
        "num_gpu_blocks_override": 129,
        "max_model_len": 1024,
        "max_num_batched_tokens": 2048,
    }
    with start_vllm(step_ms=40, token_ms=0.1, **flags) as url:
        cli("replay", trace_file([(0, 20, 5)] * 3, "warm-up"), "--url", url)
        real = cli("replay", trace, "--url", url, "--json").json
    words = [word for name, value in flags.items() for word in (f"--{name.replace('_', '-')}", value)]
    ours = cli("simulate", trace, "--model", MODEL, "--step-ms", 40, "--token-ms", 0.1, *words, "--json").json
    print({name: (real[name], ours[name]) for name in ("e2e_mean_ms", "tpot_mean_ms", "preemptions")})
    assert real["preemptions"] >= 100
    assert ours["preemptions"] == pytest.approx(real["preemptions"], rel=0.10)
    for metric in ("e2e_mean_ms", "tpot_mean_ms"):
        assert ours[metric] == pytest.approx(real[metric], rel=0.02)


def test_vllms_own_benchmark_runs_on_the_emulator(vllm_venv, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (program,) = vllm_venv.glob("lib/*/site-packages/vllm/vllm-rs")
    with emulator("--model", MODEL, "--gpu", "H100", "--step-ms", 30) as url:
        words = (
            f"bench serve --backend openai --base-url {url} --model {MODEL} --dataset-name random "
            "--ignore-eos "
            "--random-input-len 128 --random-output-len 32 --max-concurrency 8 --num-prompts 24 "
            "--disable-tqdm --save-result --result-filename result.json"
        )
        subprocess.run([program, *words.split()], check=True, cwd=tmp_path, timeout=120)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (24, 24 * 32)
    assert result["median_tpot_ms"] == pytest.approx(30, rel=0.05)


def poisson(seed, count, rate, prompts, outputs):
    rng = np.random.default_rng(seed)
    columns = (
        rng.exponential(1 / rate, count).cumsum().round(3),
        rng.integers(*prompts, count),
        rng.integers(*outputs, count),
    )
    return list(zip(*(column.tolist() for column in columns), strict=True))


def test_the_loop_learns_step_times_that_it_was_not_told(
    cli, sql, prefect, vllm_venv, start_vllm, trace_file, tmp_path
):
    timing = {"STANDIN_A_MS": "45", "STANDIN_B_MS": "0.2"}
    (tmp_path / "server.toml").write_text(f"""
[server]
kind = "local"
command = ["{vllm_venv}/bin/vllm", "serve"]
env = {{ {", ".join(f'{key} = "{value}"' for key, value in (ENV | timing).items())} }}
""")
    hardware, seen = (
        ("--model", MODEL, "--gpu", "L4"),
        trace_file(poisson(1, 120, 2.5, (50, 1200), (10, 80)), "seen"),
    )
    words = ("--ttft-ms", 1500, "--tpot-ms", 200, "--max-num-seqs", 32, "--max-num-batched-tokens", 2048)
    plan = cli("plan", seen, *hardware, *words, "--loop", "--server", tmp_path / "server.toml", "--json").json
    best = plan["candidates"][0]
    assert best["calibrated"]
    before = sql("FROM predicted_vs_measured WHERE metric = 'tpot_p50_ms' AND NOT fitted_to_it")
    assert [(row["source"], row["error_pct"] < -80) for row in before] == [("measured", True)]

    other = trace_file(poisson(2, 150, 3.5, (100, 700), (20, 60)), "other")
    ours = cli(
        "simulate", other, *hardware, *best["flags"], "--calibration", *plan["calibrations"], "--json"
    ).json
    with start_vllm(env=timing, max_num_seqs=32, max_num_batched_tokens=2048, max_model_len=4096) as url:
        cli("replay", trace_file([(0, 20, 5)] * 3, "warm-up"), "--url", url)
        real = cli("replay", other, "--url", url, "--json").json
    errors = {
        name: ours[name] / real[name] - 1
        for name in ("ttft_p50_ms", "ttft_p95_ms", "tpot_p50_ms", "tpot_p95_ms")
    }
    print(errors)
    assert max(map(abs, errors.values())) <= 0.10
