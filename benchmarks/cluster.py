"""A plan for ten models, beside their ten plans.

python -m benchmarks.cluster
"""

import sys
import tempfile
from pathlib import Path

import polars as pl
import tomli_w

from benchmarks.aisimulate import AZURE
from benchmarks.measuring import TRACEFIT, measure, within

MODELS = {f"model-{number}": ("llama-3.1-8b", "qwen3-32b")[number % 2] for number in range(10)}
ASKED = ("--gpu", "H100,L40S", "--ttft-ms", 2000, "--tpot-ms", 50, "--json")


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        log, models = Path(name, "gateway.csv"), Path(name, "models.toml")
        pl.read_csv(AZURE).with_columns(model=pl.format("model-{}", pl.int_range(pl.len()) % 10)).write_csv(
            log
        )
        models.write_text(tomli_w.dumps({logged: {"model": model} for logged, model in MODELS.items()}))

        def wall_s(store: str, *words: object) -> float:
            usage = measure(*TRACEFIT, *words, "--store", Path(name, store))
            assert usage.status == 0, words
            return usage.wall_s

        for store in ("apart", "together"):  # so that neither reuses the other's simulations, or compiles
            wall_s(
                store,
                "simulate",
                log,
                "--model",
                "qwen3-8b",
                "--gpu",
                "H100",
                "--log-model",
                "*",
                "--limit",
                9,
            )
        apart_s = sum(
            wall_s("apart", "plan", "gateway", "--model", model, "--log-model", logged, *ASKED)
            for logged, model in MODELS.items()
        )
        together_s = wall_s("together", "plan", "gateway", "--models", models, *ASKED)
    detail = f"{together_s:.1f} s against {apart_s:.1f} s"
    return 0 if within("ten models, over their ten plans", together_s / apart_s, 1, detail) else 1


if __name__ == "__main__":
    sys.exit(main())
