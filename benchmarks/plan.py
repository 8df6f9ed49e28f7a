"""Whole plans on two cores, beside one prediction of AISimulate.

python -m benchmarks.plan
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import aisimulate
from benchmarks.aisimulate import AZURE, MODEL, TRACES
from benchmarks.measuring import TRACEFIT, measure, within

SLO = ("--ttft-ms", 2000, "--tpot-ms", 50)
DEEPSEEK_V3 = TRACES.parent / "gpu" / "configs" / "deepseek-ai--DeepSeek-V3_config.json"
# Each with its target. A small model that one or two replicas serve; a large one whose searches range over
# dozens; and one of 256 experts, in every layout and behind every router, on prompts of up to 126,000 tokens.
CASES = {
    "8B": (4, (AZURE, "--model", MODEL, *SLO)),
    "70B": (1, (AZURE, "--model", "llama-3.3-70b", "--gpu", "H100,H200,B200,A100-80GB", *SLO)),
    "256-expert": (
        2,
        (TRACES / "mooncake_conversation.jsonl", "--model", DEEPSEEK_V3, "--gpu", "H100,H200,B200",
         "--ttft-ms", 5000, "--tpot-ms", 50),
    ),
}  # fmt: skip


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
        after_s = aisimulate.predict(azure, folder).wall_s
        for case, (target, words) in CASES.items():
            ours = measure(*TRACEFIT, "plan", *words, "--json", *store)
            # The faster of the predictions just before and after, because a shared machine's speed drifts.
            before_s, after_s = after_s, aisimulate.predict(azure, folder).wall_s
            theirs_s = min(before_s, after_s)
            plan = json.loads(ours.out)
            assert plan["candidates"], plan["answers"]
            detail = f"{plan['simulated']} setups in {ours.wall_s:.1f} s, against {theirs_s:.1f} s for one"
            met.append(
                within(f"{case} plan, over AISimulate's wall time", ours.wall_s / theirs_s, target, detail)
            )
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
