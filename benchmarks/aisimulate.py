"""NVIDIA's AISimulate, the peer of `simulate` and `plan`. It gets a venv of its own, of 1.4 GB."""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.measuring import CACHE_ROOT, Usage, succeeded

VENV = CACHE_ROOT / "aisimulate"
TRACES = Path(__file__).resolve().parents[2] / "shared" / "traces"
AZURE = TRACES / "azure2023_conv.csv"
# What both simulators are given.
MODEL, GPU, MAX_NUM_SEQS, BUDGET = "meta-llama/Meta-Llama-3.1-8B", "H100-SXM", 256, 8192
SIMULATED = (
    *("--model", MODEL, "--gpu", GPU, "--no-enable-prefix-caching"),
    *("--max-num-seqs", MAX_NUM_SEQS, "--max-num-batched-tokens", BUDGET),
)


def install() -> None:
    if (VENV / "bin" / "aisimulate").exists():
        return
    subprocess.run([sys.executable, "-m", "venv", "--clear", VENV], check=True)
    subprocess.run(
        [VENV / "bin" / "pip", "install", "-qq", "--only-binary", ":all:", "aisimulate"], check=True
    )


def predict(trace: Path, folder: Path) -> Usage:
    """One prediction for a trace in Mooncake's layout."""
    install()
    worker = {
        "scheduler": {"max_batched_tokens": BUDGET, "max_sequences": MAX_NUM_SEQS},
        "kv_cache": {"prefix_caching": False},
    }
    config = {
        "traffic": {
            "source": {"type": "trace", "format": "mooncake", "paths": [str(trace)]},
            "load": {"type": "trace_timestamps"},
        },
        "engine": {
            "mode": "aggregated",
            "model": MODEL,
            "hardware": "h100_sxm",
            "backend": "vllm",
            "workers": {"aggregated": worker},
        },
    }
    file, out = folder / f"{trace.stem}.yaml", folder / f"{trace.stem}-out"
    file.write_text(json.dumps(config))  # JSON is YAML
    words = ("env", "HF_HUB_OFFLINE=1", VENV / "bin" / "aisimulate", "predict", "--config", file)
    return succeeded(*words, "--output-dir", out, "--overwrite")
