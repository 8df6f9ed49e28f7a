"""Seeded logs in which one of three tenants overloads one resource of an otherwise healthy deployment."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from tracefit.analysis.metrics.slo import Slo

CAUSES = ("sequence_slots", "kv_cache", "prefill", "decode")
TENANTS = ("search", "support", "agents")
MIDNIGHT = 1_772_409_600  # 2026-03-02
LENGTH_S = 420
SLO = Slo(ttft_ms=1000, tpot_ms=20)


@dataclass(frozen=True)
class Planted:
    log: pl.DataFrame
    flags: dict
    tenant: str
    start_s: float
    end_s: float


def stream(rng, tenant, start_s, end_s, rate, prompt, output):
    count = rng.poisson(rate * (end_s - start_s))
    prompts, outputs = (
        np.ceil(mean * rng.lognormal(-0.08, 0.4, count)).astype(int) for mean in (prompt, output)
    )
    times = np.round(MIDNIGHT + 14 * 3600 - 120 + rng.uniform(start_s, end_s, count), 3)
    return pl.DataFrame(
        {"timestamp": times, "prompt_tokens": prompts, "output_tokens": outputs, "tenant": [tenant] * count}
    )


def planted(cause, seed, *, healthy=False):
    """For llama-3.1-8b on an H100: a step takes about 7 ms, and 48,000 prompt tokens take a second.

    The culprit is any of the tenants, so in two cases of three it is not the largest.
    """
    rng = np.random.default_rng([seed, CAUSES.index(cause)])
    replicas, tenant, start_s = int(rng.integers(1, 3)), TENANTS[rng.integers(3)], rng.uniform(90, 200)
    end_s, strength = start_s + rng.uniform(40, 80), rng.uniform(1, 1.5)
    flags, rate, prompt, output = {
        "sequence_slots": ({"max_num_seqs": 16}, 4, 300, 500),  # 14 more slots at a time
        "kv_cache": ({"num_gpu_blocks_override": 800}, 2, 4000, 600),  # 40,000 more of its 51,200 tokens
        "prefill": ({}, 5, 9000, 10),  # nearly all of the GPU
        "decode": ({}, 8, 200, 2200),  # hundreds of sequences in a step
    }[cause]
    streams = [
        stream(rng, name, 0, LENGTH_S, replicas * r, 600, 150)
        for name, r in zip(TENANTS, (2.5, 1, 0.5), strict=True)
    ]
    if not healthy:
        streams.append(stream(rng, tenant, start_s, end_s, replicas * rate * strength, prompt, output))
    return Planted(
        pl.concat(streams).sort("timestamp"), flags | {"replicas": replicas}, tenant, start_s, end_s
    )
