"""`explain`, `cache` and `report`, each beside the `simulate` of the same requests.

python -m benchmarks.jobs
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.aisimulate import AZURE, TRACES
from benchmarks.measuring import TRACEFIT, fastest_in_turns, succeeded, time_within

SERVER = ("--model", "llama-3.1-8b", "--gpu", "H100")
# The Azure hour with more users. Both fleets are too small for its peak, so there are incidents to explain.
LARGE = (AZURE.stem, "--growth", 15.5, "--prefix-reuse", 0.4, *SERVER, "--replicas", 5)
SMALL = (AZURE.stem, "--growth", 1.55, *SERVER)
SLO, TIGHT_SLO = ("--ttft-ms", 300, "--tpot-ms", 25), ("--ttft-ms", 150, "--tpot-ms", 15)
AGENTS = ("weka", "--growth", 60, "--log-model", "*", *SERVER[:2], "--gpu", "H200", "--too-long", "clip")


def main() -> int:
    with tempfile.TemporaryDirectory() as name:

        def tracefit(*words):
            return succeeded(*TRACEFIT, *words, "--json", "--store", Path(name, "store"))

        tracefit("ingest", AZURE)
        tracefit("ingest", *sorted(TRACES.glob("weka_trace_*.json")), "--name", "weka")
        tracefit("cache", AZURE.stem, "--prefix-reuse", 0.4, "--limit", 200, *SERVER)  # compiles
        jobs = (partial(tracefit, job, *LARGE, *SLO) for job in ("simulate", "explain", "cache"))
        simulate, explain, cache = fastest_in_turns(2, *jobs)
        assert json.loads(explain.out)["incidents"]
        small, report = fastest_in_turns(
            3, partial(tracefit, "simulate", *SMALL, *TIGHT_SLO), partial(tracefit, "report")
        )
        assert json.loads(small.out)["slo_attainment"] < 0.95
        met = [
            time_within("explain on 300,000 requests, over their simulate", explain, simulate, 2.5),
            time_within("cache with a fleet, over the same", cache, simulate, 2.5),
            time_within("the report of 30,000 requests, over their simulate", report, small, 1.5),
        ]
        agents = tracefit("cache", *AGENTS)
        print(f"     cache on 60 times the WEKA sessions: {agents.wall_s:.0f} s, {agents.gb:.2f} GB")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
