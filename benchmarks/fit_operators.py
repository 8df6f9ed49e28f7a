"""Fit each operator's efficiencies, by GPU, to the timings in ../shared/gpu/corpus/ops.

    python -m benchmarks.fit_operators [--write]

Where several vLLM versions timed the same work, the fastest counts, since some ran a fallback kernel.
A family takes the median of its GPUs. With --write, the result replaces
replay/simulator/efficiencies.json.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
from scipy.optimize import least_squares

from tracefit.flows.cli.output import print_table
from tracefit.replay.deployment.gpus import Gpu, find_gpu
from tracefit.replay.simulator.hardware import ANY_FAMILY

ROOT = Path(__file__).resolve().parents[1]
OPS = ROOT.parent / "shared" / "gpu" / "corpus" / "ops"
# The tables' formats: our name for the kernel, the bits of a weight, and those of the arithmetic.
FORMATS = {
    "bfloat16": ("16", 16, 16),
    "fp8": ("8", 8, 8),
    "fp8_block": ("8_block", 8, 8),
    "nvfp4": ("4", 4.5, 4),
    "int4_wo": ("packed", 4.25, 16),
    "w4a16_mxfp4": ("packed", 4.25, 16),
    "w4a8_mxfp4_mxfp8": ("packed_8", 4.25, 8),
}
MOST_ROWS, MOST_TOKENS = 1500, 16384
WORST_MEDIAN_ERROR = 0.2  # beyond it, the timings are not those of one working kernel
c = pl.col
Rows = tuple[str, Gpu, pl.DataFrame]


def tables(name: str, by: str, *kept: pl.Expr) -> Iterator[tuple[str, Gpu, pl.DataFrame]]:
    rows = pl.read_parquet(OPS / f"{name}.parquet").filter(c("gpu") != "Arc-Pro-B60", *kept)
    rows = rows.with_columns(pl.selectors.integer().cast(pl.Float64))
    for (kind, gpu), part in rows.group_by(by, "gpu", maintain_order=True):
        yield str(kind), find_gpu(str(gpu)), part


def work(
    rows: pl.DataFrame, gpu: Gpu, read: pl.Expr, flops: pl.Expr, bits: int = 16, moved: pl.Expr | None = None
) -> pl.DataFrame:
    """Microseconds: as measured, and at the data sheet's peaks."""
    byte = 1e-3 / gpu.bandwidth_gb_s
    return rows.select(
        measured=c("latency_ms") * 1e3,
        memory=read * byte,
        arithmetic=flops * 1e-6 / gpu.tflops_at(bits),
        moved=(pl.lit(0) if moved is None else moved) * byte,
    )


def operators() -> Iterator[Rows]:
    size = c("n") * c("k")
    for kind, gpu, rows in tables("gemm", "gemm_dtype", size >= 2**22, c("m") <= MOST_TOKENS):
        name, stored, bits = FORMATS[kind]
        yield f"matrix_{name}", gpu, work(rows, gpu, size * stored / 8, 2 * c("m") * size, bits)

    tokens, ranks = c("num_tokens"), c("moe_ep_size")
    usual = c("distribution") == "power_law_1.01", c("num_experts") >= 32, tokens <= MOST_TOKENS
    expert = 3 * c("hidden_size") * c("inter_size") / c("moe_tp_size") / ranks
    visited = c("num_experts") * (1 - (1 - c("topk") / c("num_experts")) ** tokens)
    for kind, gpu, rows in tables("moe", "moe_dtype", *usual, ranks == 1):
        name, stored, bits = FORMATS[kind]
        visits = tokens * c("topk")
        parts = expert * visited * stored / 8, 2 * visits * expert, bits, visits * 2 * c("hidden_size")
        yield f"experts_{name}", gpu, work(rows, gpu, *parts)
        if (
            own := rows.filter(c("kernel_source").str.contains("gptoss|vllm_mxfp4"))
        ).height and name == "packed":
            yield "experts_mxfp4", gpu, work(own, gpu, *parts)

    full = c("window_size").fill_null(0) == 0, c("head_dim") <= 128
    read, heads = c("batch_size") * c("step"), c("num_heads") * c("head_dim")
    for kind, gpu, rows in tables("generation_attention", "kv_cache_dtype", *full):
        name, stored, _ = FORMATS[kind]
        cached = c("num_key_value_heads") * c("head_dim") * stored / 4
        yield f"decode_{name}", gpu, work(rows, gpu, read * cached, 4 * read * heads)
    new = c("batch_size") * c("isl")
    for _, gpu, rows in tables("context_attention", "kv_cache_dtype", *full):
        yield "prefill", gpu, work(rows, gpu, 4 * new * heads, 2 * new * c("isl") * heads)
    # The whole block of DeepSeek V3, whose projections have these parameters.
    weights = 2 * (15.1e6 + c("num_heads") * 1.34e6)
    for kind, gpu, rows in tables("mla_generation_module", "kv_cache_dtype", c("gemm_type") == "bfloat16"):
        name, stored, _ = FORMATS[kind]
        parts = read * 576 * stored / 8 + weights, 2 * read * c("num_heads") * 1088
        yield f"latent_{name}", gpu, work(rows, gpu, *parts)

    for gpus, gpu, rows in tables("custom_allreduce", "num_gpus", c("backend") == "vllm_graph"):
        count = round(float(gpus))
        sent = c("message_size") * 4 * (count - 1) / count * gpu.bandwidth_gb_s / gpu.link_gb_s
        yield f"all_reduce_{count}", gpu, work(rows, gpu, sent, pl.lit(0))


def fit(rows: pl.DataFrame) -> tuple[list[float], float]:
    """The fields of `Efficiency`, and the median error."""
    possible = rows.filter(c("measured") >= c("arithmetic") / 2)
    best = possible.group_by("memory", "arithmetic", "moved", maintain_order=True).min()
    memory, arithmetic, moved, measured = best.sample(min(best.height, MOST_ROWS), seed=0).to_numpy().T

    def errors(x: np.ndarray) -> np.ndarray:
        return np.log((x[0] + np.hypot(memory / x[1], arithmetic / x[2]) + moved * x[3]) / measured)

    start = [10, 0.7, 0.5, float(moved.any())]
    found = least_squares(
        errors, start, bounds=([0, 0.01, 0.01, 0], [1e3, 1, 1, 50]), loss="soft_l1", f_scale=0.1
    )
    return list(found.x), float(np.median(np.abs(found.fun)))


def main() -> None:
    fits = defaultdict(lambda: defaultdict(list))
    for name, gpu, rows in operators():
        figures, error = fit(rows)
        if error <= WORST_MEDIAN_ERROR:
            for owner in (gpu.name, gpu.family):
                fits[owner][name].append([*figures, error])
    medians = {
        owner: {name: np.median(rows, 0) for name, rows in sorted(own.items())}
        for owner, own in sorted(fits.items())
    }
    families = [own for owner, own in medians.items() if owner.islower()]
    names = sorted({name for own in medians.values() for name in own})
    medians[ANY_FAMILY] = {n: np.median([own[n] for own in families if n in own], 0) for n in names}
    table = {family: {n: row.round(2).tolist() for n, row in own.items()} for family, own in medians.items()}
    print_table(
        ("family", "operator", "launch us", "memory", "arithmetic", "passes", "median error"),
        ((family, name, *row) for family, own in table.items() for name, row in own.items()),
    )
    if "--write" in sys.argv[1:]:
        lines = (
            f'"{family} {name}": {json.dumps(row[:4])}'
            for family, own in table.items()
            for name, row in own.items()
        )
        (ROOT / "replay" / "simulator" / "efficiencies.json").write_text(
            "{\n " + ",\n ".join(lines) + "\n}\n"
        )


if __name__ == "__main__":
    main()
