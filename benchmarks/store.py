"""The store's costs: `python -m benchmarks.store [--scale 0.1] [PART ...]`.

Each figure is of a fresh process. A scale under 1 shrinks every input, which tries the benchmark and proves
nothing. Queries run as an analyst's would, on `tracefit.duckdb`, opened read-only.

    tokens    25 simulated runs of 4 million tokens, with the jitter of a real server; one run of 46 million
    append    3,000 requests onto 5 million, all with UUIDs and within the week in which ids are matched
    versions  200 appends of 3,000, by this release and by the last (which `make test-system` installs)
    select    10 million requests over 100 days, with UUIDs and sessions
    upkeep    1,000 runs and 365 appends
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import CACHE_ROOT, TRACEFIT, Usage, measure, within

RELEASE = Path(os.environ.get("TRACEFIT_CACHE", CACHE_ROOT), "release-b2f7ecc", "bin", "python")
START_S, DAY_S, NIGHT = 1_767_225_600, 86_400, 3000
SERVER = ("--model", "llama-3.1-8b", "--gpu", "H100-SXM", "--replicas", 4)
# Arguments: the file, the first request's number, how many, and the seconds between two.
WRITE_LOG = f"""
import duckdb, sys
path, first, count, gap_s = sys.argv[1:]
duckdb.execute('''COPY (
    SELECT md5(i::VARCHAR)::UUID AS request_id,
        {START_S} + (i + (1 + hash(i) % 998) / 1000) * $3 AS timestamp,
        50 + hash(i, 1) % 2000 AS prompt_tokens, 5 + hash(i, 2) % 50 AS output_tokens,
        md5((i // 100 * 25 + i % 25)::VARCHAR) AS session_id
    FROM range($1, $1 + $2) AS t(i)
) TO $4 (FORMAT csv)''', [int(first), int(count), float(gap_s), path])"""
APPEND_ALL = """
import sys
from tracefit import analysis
store = analysis.open_store(sys.argv[1])
for log in sys.argv[2:]:
    analysis.ingest(store, [log], "prod", if_exists="append")
"""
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


def fill(path: str, runs: int, requests: int) -> None:
    import numpy as np
    import polars as pl

    from tracefit.analysis.metrics.token_times import flatten
    from tracefit.analysis.store import open_store
    from tracefit.analysis.store.runs import save_run
    from tracefit.replay.runs.run import Tables
    from tracefit.replay.simulator.fleet import Deployment
    from tracefit.replay.simulator.simulate import simulate
    from tracefit.replay.workload.arrays import as_lists
    from tracefit.replay.workload.options import Load, Selection
    from tracefit.replay.workload.select import select
    from tracefit.replay.workload.synth import shape_trace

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
            shape_trace(f"1000/{OUTPUT_TOKENS}", requests, spread=0.5, rate=6, seed=seed), Selection()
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


def summaries_in_turns(*stores: Path) -> list[float]:
    """Each store's best. In turns, because a shared machine's speed drifts by more than the two differ."""
    turns = [[*map(one_summary, stores)] for _ in range(5)]
    return [min(times) for times in zip(*turns, strict=True)]


def run(*words: object) -> Usage:
    usage = measure(*words)
    assert not usage.status, words
    return usage


def filled(store: Path, runs: int, requests: float) -> Path:
    run(
        sys.executable,
        "-c",
        f"from benchmarks.store import fill; fill({str(store)!r}, {runs}, {round(requests)})",
    )
    return store


def log(path: Path, first: int, count: int, gap_s: float) -> Path:
    run(sys.executable, "-c", WRITE_LOG, path, first, count, gap_s)
    return path


def ingested(store: Path, *logs: Path) -> Path:
    run(*TRACEFIT, "ingest", *logs, "--name", "prod", "--store", store)
    return store


def nights(folder: Path, count: int) -> list[Path]:
    """A log a day, cut from one."""
    header, *lines = (
        log(folder / "all.csv", 0, count * NIGHT, DAY_S / NIGHT).read_text().splitlines(keepends=True)
    )
    for night in range(count):
        (folder / f"{night}.csv").write_text("".join([header, *lines[night * NIGHT : (night + 1) * NIGHT]]))
    return [folder / f"{night}.csv" for night in range(count)]


def at_most_twice(name: str, tries: list[Usage], baselines: list[Usage]) -> Iterator[bool]:
    """The least time and memory of each, of a few tries."""
    for figure, unit in (("wall_s", "s"), ("gb", "GB")):
        ours, base = (min(getattr(usage, figure) for usage in each) for each in (tries, baselines))
        what = "time" if unit == "s" else "memory"
        yield within(f"{name}, {what}", ours / base, 2, f"{ours:.2f} against {base:.2f} {unit}")


def tokens(folder: Path, scale: float) -> Iterator[bool]:
    large, small = (filled(folder / str(runs), runs, REQUESTS * scale) for runs in (RUNS, 1))
    count = timed(large, "SELECT sum(output_tokens) FROM run_summary", 1)[1][0][0]
    size = sum(file.stat().st_size for file in large.rglob("*") if file.is_file())
    yield within("bytes a token", size / float(str(count)), 2.5, f"{count:,} tokens")
    alone, among = summaries_in_turns(small, large)
    detail = f"{among * 1000:.1f} against {alone * 1000:.1f} ms"
    yield within("run_summary of one run, against a store of only that run", among / alone, 1.5, detail)
    view_s, view_rows, gb = timed(large, BY_VIEW, 2)
    hand_s, hand_rows, _ = timed(large, BY_HAND.format(parts=next(large.glob("parts/*/requests.*"))), 2)
    assert all(
        abs(float(str(a[1])) - float(str(b[1]))) < 1e-6 for a, b in zip(view_rows, hand_rows, strict=True)
    )
    detail = f"{view_s:.1f} against {hand_s:.1f} s"
    yield within("p99 gap by run, against a hand-written query", view_s / hand_s, 1.5, detail)
    yield within("its memory, GB", gb, 1.5)
    run(*TRACEFIT, "compact", "--store", large)
    alone, among = summaries_in_turns(small, large)
    yield within("run_summary of one run after `compact`", among / alone, 1.5)
    long = filled(folder / "long", 1, 46e6 * scale / OUTPUT_TOKENS)
    seconds, [[_, count]], gb = timed(long, "SELECT max(t_ms), count(*) FROM tokens", 1)
    yield within("max(t_ms) over one run, GB", gb, 1.5, f"{count:,} tokens in {seconds:.1f} s")


def append(folder: Path, scale: float) -> Iterator[bool]:
    rows, gap_s = round(5e6 * scale), 0.1
    large = ingested(folder / "large", log(folder / "history.csv", 0, rows, gap_s))
    onto_large, onto_empty = [], []
    for night in range(3):
        new, empty = log(folder / "new.csv", rows + night * NIGHT, NIGHT, gap_s), folder / f"empty-{night}"
        run(sys.executable, "-c", APPEND_ALL, empty)
        for store, usages in ((large, onto_large), (empty, onto_empty)):
            usages.append(
                run(*TRACEFIT, "ingest", new, "--name", "prod", "--append", "--json", "--store", store)
            )
            assert json.loads(usages[-1].out)["added"] == NIGHT
    yield from at_most_twice(f"append to {rows:,} requests, against an empty trace", onto_large, onto_empty)


def versions(folder: Path, scale: float) -> Iterator[bool]:
    logs = nights(folder, round(200 * scale))
    at_once = ingested(folder / "at-once", folder / "all.csv")

    def counts(store: Path) -> list[Usage]:
        query = "SELECT count(*) FROM trace_requests"
        usages = [run(sys.executable, "-c", TIMER, store / "tracefit.duckdb", query, 1) for _ in range(5)]
        assert json.loads(usages[0].out)[1] == [[len(logs) * NIGHT]]
        return usages

    for name, python in (("", sys.executable), (" in format 1", RELEASE)):
        run(python, "-I", "-c", APPEND_ALL, store := folder / "appended", *logs)
        run(*TRACEFIT, "doctor", "--store", store)  # which migrates it
        title = f"count(*) after {len(logs)} appends{name}, against one ingest"
        yield from at_most_twice(title, counts(store), counts(at_once))
        shutil.rmtree(store)


def select(folder: Path, scale: float) -> Iterator[bool]:
    rows = round(1e7 * scale)
    gap_s, a_day = 100 * DAY_S / rows, rows // 100
    large = ingested(folder / "large", log(folder / "all.csv", 0, rows, gap_s))
    for first, count, choice in (
        (0, 100, ("--limit", 100)),
        (rows - a_day, a_day, ("--since", "2026-04-10")),
    ):
        only = ingested(folder / str(count), log(folder / "only.csv", first, count, gap_s))
        usages = [
            [
                run(*TRACEFIT, "simulate", "prod", *SERVER, *choice, "--json", "--store", store)
                for _ in range(2)
            ]
            for store in (large, only)
        ]
        assert {json.loads(each[0].out)["requests"] for each in usages} == {count}
        yield from at_most_twice(
            f"simulate {count:,} of {rows:,} requests, against a trace of only those", *usages
        )
    usage = run(*TRACEFIT, "fit", "prod", "--store", large)
    yield within(f"fit on {rows:,} requests, GB", usage.gb, 1.5, f"{usage.wall_s:.0f} s")


def upkeep(folder: Path, scale: float) -> Iterator[bool]:
    store = filled(folder / "store", round(1000 * scale), 100)
    run(sys.executable, "-c", APPEND_ALL, store, *nights(folder, round(365 * scale)))
    summaries = "SELECT run_id, ttft_p99_ms, output_tokens FROM run_summary"

    def files_and_token_bytes() -> tuple[int, int]:
        files = [file for file in store.rglob("*") if file.is_file()]
        return len(files), sum(f.stat().st_size for f in files if f.parent.name.startswith("requests"))

    kept, (files, size) = timed(store, summaries, 1)[1], files_and_token_bytes()
    usage = run(
        *TRACEFIT, "compact", "--drop-tokens-before", "0s", "--store", store
    )  # as the nightly flow does
    files_left, size_left = files_and_token_bytes()
    assert timed(store, summaries, 1)[1] == kept
    detail = f"{files_left:,} of {files:,} files, in {usage.wall_s:.0f} s"
    yield within("files after `compact`, against before", files_left / files, 0.05, detail)
    yield within("bytes of runs' requests without token times, against with", size_left / size, 0.2)


def main() -> bool:
    parts = {part.__name__: part for part in (tokens, append, versions, select, upkeep)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--scale", type=float, default=1.0)
    given, met = parser.parse_args(), []
    for name in given.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            met += parts[name](Path(folder), given.scale)
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
