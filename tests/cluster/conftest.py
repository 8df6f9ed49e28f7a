import csv

import numpy as np
import pytest

MODELS = """
[chat]
serve = "vllm serve llama-3.1-8b --max-model-len 8192 --api-key hunter2-hunter2"
also_serves = ["chat-v2"]
current = "9xL40S"
ttft_ms = 1000
tpot_ms = 50

[code]
serve = "vllm serve qwen3-8b --max-model-len 8192"
ttft_ms = 2000
itl_ms = 80
"""


@pytest.fixture
def gateway(tmp_path):
    """`gateway({name: (requests a second, start_s)})` writes a log with a minute of each model's traffic."""

    def write(models):
        rng, rows = np.random.default_rng(0), []
        for name, bursts in models.items():
            for rate, start_s in bursts if isinstance(bursts, list) else [bursts]:
                times = 1.8e9 + start_s + np.sort(rng.uniform(0, 60, round(60 * rate)))
                rows += [(f"{t:.3f}", rng.integers(200, 3000), rng.integers(20, 100), name) for t in times]
        with (tmp_path / "prod.csv").open("w", newline="") as file:
            csv.writer(file).writerows(
                [("timestamp", "prompt_tokens", "output_tokens", "model"), *sorted(rows)]
            )
        return tmp_path / "prod.csv"

    return write


@pytest.fixture
def plan_cluster(cli, tmp_path):
    """Plan a log with these two files' texts, on one GPU a replica and with the scheduler's limits pinned."""

    def plan(log, models=MODELS, gpus="[L40S]\nprice_per_hour = 1\n", *words, status=0):
        (tmp_path / "models.toml").write_text(models)
        (tmp_path / "gpus.toml").write_text(gpus)
        files = ("--models", tmp_path / "models.toml", "--gpu-file", tmp_path / "gpus.toml")
        pinned = ("-tp", 1, "--max-num-seqs", 64, "--max-num-batched-tokens", 2048)
        return cli("plan", log, *files, *pinned, *words, status=status)

    return plan
