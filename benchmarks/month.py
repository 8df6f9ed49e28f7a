"""A plan for 30 days and 10 million requests, beside the plan for its last 3 days.

python -m benchmarks.month
"""

import json
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.aisimulate import AZURE
from benchmarks.measuring import TRACEFIT, succeeded, time_within, within

REQUESTS, DAYS, FIRST_S, LAST_DAYS = 10_000_000, 30, 1_772_323_200, "2026-03-28"
ASKED = ("--model", "llama-3.1-8b", "--gpu", "H100", "--ttft-ms", 2000, "--tpot-ms", 50, "--json")


def write_month(out: Path) -> None:
    """The lengths of the Azure trace. Each day's rate swings by half around its mean."""
    import numpy as np
    import polars as pl

    rng, lengths = np.random.default_rng(0), pl.read_csv(AZURE, columns=["ContextTokens", "GeneratedTokens"])
    t_s = np.sort(rng.uniform(0, DAYS * 86_400, round(1.5 * REQUESTS)))
    t_s = t_s[rng.uniform(0, 1.5, len(t_s)) < 1 + 0.5 * np.sin(2 * np.pi * t_s / 86_400)]
    prompt, output = lengths[rng.integers(0, lengths.height, len(t_s))]
    pl.DataFrame({"timestamp": FIRST_S + t_s, "prompt_tokens": prompt, "output_tokens": output}).write_csv(
        out
    )


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        log, store = Path(name, "month.csv"), ("--store", Path(name, "store"))
        with ProcessPoolExecutor(1) as other:  # its memory would count as that of each command
            other.submit(write_month, log).result()
        succeeded(*TRACEFIT, "ingest", log, *store)
        succeeded(*TRACEFIT, "simulate", "month", *ASKED, "--limit", 10, *store)  # compiles
        days = succeeded(*TRACEFIT, "plan", "month", *ASKED, "--since", LAST_DAYS, *store)
        month = succeeded(*TRACEFIT, "plan", "month", *ASKED, *store)
    assert [json.loads(each.out)["hours"] for each in (days, month)] == [72, 24 * DAYS]
    met = [
        time_within("30 days, over the last 3", month, days, 3),
        within("its peak memory, GB", month.gb, 2, f"{days.gb:.2f} GB for 3 days"),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
