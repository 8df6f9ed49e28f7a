"""A plan of at least 200 candidates on two cores, beside one prediction of AISimulate.

python -m benchmarks.plan
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import aisimulate
from benchmarks.aisimulate import AZURE, MODEL
from benchmarks.measuring import TRACEFIT, measure, within

# A small model that one or two replicas serve, and a large one whose searches range over dozens.
CASES = {
    "8B": ("--model", MODEL),
    "70B": ("--model", "llama-3.3-70b", "--gpu", "H100,H200,B200,A100-80GB"),
}


def main() -> int:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with tempfile.TemporaryDirectory() as name:
        folder, met = Path(name), []
        azure, store = folder / "azure.jsonl", ("--store", folder / "store")
        measure(*TRACEFIT, "export", AZURE, "--out", azure, *store)
        measure(
            *TRACEFIT, "simulate", AZURE, "--model", MODEL, "--gpu", "H100", "--limit", 10, *store
        )  # compiles
        theirs_s = min(aisimulate.predict(azure, folder).wall_s for _ in range(2))
        for case, words in CASES.items():
            ours = measure(
                *TRACEFIT, "plan", AZURE, *words, "--ttft-ms", 2000, "--tpot-ms", 50, "--json", *store
            )
            plan = json.loads(ours.out)
            assert plan["simulated"] >= 200, plan["simulated"]
            detail = (
                f"{plan['simulated']} candidates in {ours.wall_s:.1f} s, against {theirs_s:.1f} s for one"
            )
            met.append(within(f"{case} plan, over AISimulate's wall time", ours.wall_s / theirs_s, 4, detail))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
