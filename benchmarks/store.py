"""Queries on a store of 100 million tokens: `python -m benchmarks.store`.

The store has 25 simulated runs of 4 million tokens, whose times are given the jitter of a real server.
Each query runs as an analyst's would: in a fresh process, on `tracefit.duckdb`, opened read-only.
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import TRACEFIT, measure, within

RUNS, REQUESTS, OUTPUT_TOKENS = 25, 16_000, 250
TIMER = """
import duckdb, json, sys, time
connection = duckdb.connect(sys.argv[1], read_only=True)
connection.execute("SET enable_progress_bar = false")
seconds = []
for _ in range(int(sys.argv[3])):
    start = time.perf_counter()
    rows = connection.sql(sys.argv[2]).fetchall()
    seconds.append(time.perf_counter() - start)
print(json.dumps([min(seconds), sorted(rows)], default=str))
"""
BY_VIEW = "SELECT run_id, quantile_cont(gap_ms, 0.99) FROM tokens GROUP BY run_id"
BY_HAND = """
SELECT run_id, quantile_cont(gap_us, 0.99) / 1000
FROM (SELECT run_id, unnest(gap_high[2:]) * 256 + unnest(gap_low[2:]) AS gap_us FROM '{parts}/*.parquet')
GROUP BY run_id"""


def fill(path: str, runs: int) -> None:
    import numpy as np
    import polars as pl

    from tracefit.analysis.metrics.token_gaps import as_lists, flatten
    from tracefit.analysis.store import open_store
    from tracefit.analysis.store.runs import save_run
    from tracefit.replay.run import Tables
    from tracefit.replay.simulator.deployment import Deployment
    from tracefit.replay.simulator.simulate import simulate
    from tracefit.replay.workload.options import Load, Selection
    from tracefit.replay.workload.select import select
    from tracefit.replay.workload.shapes import shape_trace

    store, rng = open_store(path), np.random.default_rng(0)

    def jittered(batch: Tables) -> Tables:
        times, offsets = flatten(batch.requests["token_us"])
        tokens = pl.col("token_us").list
        requests = batch.requests.with_columns(
            token_us=as_lists(times + rng.integers(0, 2000, len(times)), offsets)
        )
        return Tables(
            requests.with_columns(first_us=tokens.first(), last_us=tokens.last()),
            batch.metrics,
            batch.preemptions,
        )

    for seed in range(runs):
        workload = select(
            shape_trace(f"1000/{OUTPUT_TOKENS}", REQUESTS, spread=0.5, rate=6, seed=seed), Selection()
        )
        run = simulate(workload, Load(), Deployment.from_flags("llama-3.1-8b", "H100-SXM", {}))
        run.batches = map(jittered, run.batches)
        save_run(store, run)


def timed(store: Path, query: str, repeats: int) -> tuple[float, list[list[object]], float]:
    usage = measure(sys.executable, "-c", TIMER, store / "tracefit.duckdb", query, repeats)
    seconds, rows = json.loads(usage.out)
    return seconds, rows, usage.gb


def one_summary(store: Path) -> float:
    run_id = timed(store, "SELECT min(run_id) FROM runs", 1)[1][0][0]
    return timed(store, f"SELECT * FROM run_summary WHERE run_id = '{run_id}'", 40)[0]


def main() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        large, small = Path(folder, "large"), Path(folder, "small")
        for store, runs in ((large, RUNS), (small, 1)):
            assert not measure(
                sys.executable, "-c", f"from benchmarks.store import fill; fill({str(store)!r}, {runs})"
            ).status
        tokens = timed(large, "SELECT sum(output_tokens) FROM run_summary", 1)[1][0][0]
        size = sum(file.stat().st_size for file in large.rglob("*") if file.is_file())
        met = [within("bytes a token", size / float(str(tokens)), 2.5, f"{tokens:,} tokens")]
        alone, among = one_summary(small), one_summary(large)
        met.append(
            within(
                "run_summary of one run, against a store of only that run",
                among / alone,
                1.5,
                f"{among * 1000:.1f} against {alone * 1000:.1f} ms",
            )
        )
        view_s, view_rows, gb = timed(large, BY_VIEW, 2)
        hand_s, hand_rows, _ = timed(large, BY_HAND.format(parts=next(large.glob("parts/*/requests"))), 2)
        assert all(
            abs(float(str(a[1])) - float(str(b[1]))) < 1e-6 for a, b in zip(view_rows, hand_rows, strict=True)
        )
        met.append(
            within(
                "p99 gap by run, against a hand-written query",
                view_s / hand_s,
                1.5,
                f"{view_s:.1f} against {hand_s:.1f} s",
            )
        )
        met.append(within("its memory, GB", gb, 1.5))
        assert not measure(*TRACEFIT, "compact", "--store", large).status
        met.append(
            within("run_summary of one run after `compact`", one_summary(large) / one_summary(small), 1.5)
        )
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
