"""Our KV cache sizes beside those that vLLM logged, in ../shared/gpu."""

import csv
from pathlib import Path

from tracefit.replay.simulator.fleet import Deployment

CONFIGS = {
    "gemma-2-2b": "google--gemma-2-2b-it",
    "gemma-2-9b": "google--gemma-2-9b",
    "gemma-3-27b": "google--gemma-3-27b-it",
    "llama-4-scout": "meta-llama--Llama-4-Scout-17B-16E-Instruct",
    "qwen3.6-35b-a3b": "nvidia--Qwen3.6-35B-A3B-NVFP4",
    "kimi-k2-thinking": "moonshotai--Kimi-K2.5",  # the same text model, in the same INT4
    "qwen3-235b-a22b": "Qwen--Qwen3-235B-A22B-FP8",
}
NO_CONFIG = {"gemma-2-27b", "gemma-3-12b", "gemma-3-4b", "kimi-vl-a3b", "qwen1.5-moe-a2.7b", "qwen3.8-27b"}
COLUMNS = {"tp": "tensor_parallel_size", "pp": "pipeline_parallel_size", "kv_dtype": "kv_cache_dtype"}
COLUMNS |= {
    name: name
    for name in ("gpu_memory_utilization", "max_model_len", "max_num_batched_tokens", "vllm_version")
}
# What a row says only in words, or leaves out.
FURTHER = {
    "gpt-oss-20b": {"gpu_memory_utilization": 0.9},  # its weights, activations and cache add up to that
    "kimi-k2-thinking": {"vllm_version": "0.11.0", "language_model_only": True},
    "qwen3-235b-a22b": {"vllm_version": "0.9.2"},
    "qwen3.6-35b-a3b": {"max_num_seqs": 1, "enable_prefix_caching": True},
}


def cache_errors(folder: Path) -> list[tuple[str, str, float]]:
    """The GPU, the model, and ours ÷ logged − 1, of each row whose model has a config."""
    errors = []
    for file in (folder / "kv_capacity.csv", folder / "corpus" / "kv_capacity.csv"):
        for row in csv.DictReader(file.read_text(encoding="utf-8").splitlines()):
            model = row["model_key"]
            if (
                model in NO_CONFIG or "--decode-context-parallel-size" in row["extraction"]
            ):  # which is refused
                continue
            flags = {name: row[column] for column, name in COLUMNS.items() if row[column]}
            flags |= FURTHER.get(model, {})
            if model in CONFIGS:
                model = str(folder / "configs" / f"{CONFIGS[model]}_config.json")
            else:  # the logs of compressed-tensors checkpoints are all of 8-bit ones
                flags["quantization"] = {"": "none", "compressed-tensors": "fp8"}.get(
                    *[row["quantization"]] * 2
                )
            ours = Deployment.from_flags(model, row["gpu"], flags, check=False).replica.kv_tokens
            errors.append((row["gpu"], row["model"], ours / int(row["kv_cache_tokens"]) - 1))
    return errors
