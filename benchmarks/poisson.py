"""Does synthetic traffic queue like the real? `python -m benchmarks.poisson LOG...`

Simulates each log at 70% of capacity beside five synthetic traces from its profile, and five of Poisson
arrivals with its mean lengths. Capacity is the rate at which a saturated server gets through the log.
"""

import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tracefit.analysis.metrics.summary import Summary, summarize
from tracefit.analysis.store import open_store
from tracefit.analysis.store.traces import resolve_trace
from tracefit.replay.simulator.fleet import Deployment
from tracefit.replay.simulator.simulate import simulate
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload.fit import fit, lengths
from tracefit.replay.workload.options import Load, Selection
from tracefit.replay.workload.select import select
from tracefit.replay.workload.synth import shape_trace, synth

MODEL, GPU, UTILIZATION, SEEDS, TOLERANCE = "llama-3.1-8b", "H100-SXM", 0.7, range(5), 0.2
SATURATING = Load(concurrency=1024)
AZURE = [
    Path(__file__).parents[2] / "shared" / "traces" / f"azure2023_{kind}.csv" for kind in ("conv", "code")
]


class Tails(NamedTuple):
    """p99 TTFT in milliseconds; medians over the seeds."""

    real: float
    synthetic: float
    poisson: float


def tails(trace: Trace) -> Tails:
    fleet = Deployment.from_flags(MODEL, GPU, {})

    def run(traffic: Trace, load: Load) -> Summary:
        return summarize(simulate(select(traffic, Selection()), load, fleet, token_times=False))

    count, span_s = trace.requests.height, trace.requests["arrival_s"][-1]
    load = Load(speed=UTILIZATION * span_s / run(trace, SATURATING).duration_s)
    profile, means = fit(trace), "/".join(str(round(side.mean())) for side in lengths(trace.requests))
    synthetic = [run(synth(profile, seed=seed), load) for seed in SEEDS]
    poisson = [run(shape_trace(means, count, rate=count / span_s, seed=seed), load) for seed in SEEDS]
    medians = (statistics.median(each.ttft_p99_ms for each in runs) for runs in (synthetic, poisson))
    return Tails(run(trace, load).ttft_p99_ms, *medians)


def main() -> int:
    met = True
    with tempfile.TemporaryDirectory() as folder:
        for log in [Path(word) for word in sys.argv[1:]] or AZURE:
            real, synthetic, poisson = tails(resolve_trace(open_store(folder), log))
            print(
                f"{log.name}: p99 TTFT {real:,.0f} ms real; {synthetic:,.0f} ms synthetic = "
                f"{synthetic / real:.2f}× (target 0.8 to 1.2); {poisson:,.0f} ms Poisson = "
                f"{poisson / real:.3f}×"
            )
            met &= abs(synthetic / real - 1) <= TOLERANCE
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
