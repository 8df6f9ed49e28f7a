"""The simulator's speed beside AISimulate's, and how its time and memory grow.

python -m benchmarks.simulator
"""

import json
import random
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks import aisimulate
from benchmarks.aisimulate import AZURE, BUDGET, GPU, MAX_NUM_SEQS, MODEL, SIMULATED, TRACES
from benchmarks.measuring import TRACEFIT, Usage, fastest_in_turns, succeeded, within

MOONCAKE = TRACES / "mooncake_conversation.jsonl"
FLAGS = {"max_num_seqs": MAX_NUM_SEQS, "max_num_batched_tokens": BUDGET}
REPEATS = 5


def in_memory_s(store: Path, name: str, caching: bool) -> float:
    """The least CPU time to simulate a stored trace and hold every token's time."""
    from tracefit.analysis.store import open_store
    from tracefit.analysis.store.loading import load_trace
    from tracefit.replay.simulator.fleet import Deployment
    from tracefit.replay.simulator.simulate import simulate
    from tracefit.replay.workload.options import Load
    from tracefit.replay.workload.select import verbatim

    workload = verbatim(load_trace(open_store(store), name))
    fleet = Deployment.from_flags(MODEL, GPU, FLAGS | {"enable_prefix_caching": caching})
    times = []
    for _ in range(REPEATS):
        start = time.process_time()
        requests = simulate(workload, Load(), replace(fleet)).collect().requests
        times.append(time.process_time() - start)
        assert requests["token_us"].list.len().sum() == workload.requests["output_tokens"].sum()
    return min(times)


def write_repeated(trace: Path, out: Path, times: int) -> None:
    """The Azure trace several times on end."""
    rows = [json.loads(line) for line in trace.read_text().splitlines()]
    length_ms = rows[-1]["timestamp"] + 1000
    with out.open("w") as file:
        for turn in range(times):
            for row in rows:
                print(
                    json.dumps(row | {"timestamp": row["timestamp"] + turn * length_ms, "hash_ids": []}),
                    file=file,
                )


def write_day(trace: Path, out: Path, share: float) -> None:
    """The first `share` of a day of a million requests, with the lengths of the Azure trace."""
    rng, t_s = random.Random(0), 1_772_409_600.0
    rows = [json.loads(line) for line in trace.read_text().splitlines()]
    with out.open("w") as file:
        print("timestamp,prompt_tokens,output_tokens", file=file)
        for _ in range(round(share * 1_000_000)):
            row, t_s = rng.choice(rows), t_s + rng.expovariate(1_000_000 / 86_400)
            print(f"{t_s:.6f},{row['input_length']},{row['output_length']}", file=file)


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        store, azure, one, tenfold = (
            folder / each for each in ("store", "azure.jsonl", "one.jsonl", "tenfold.jsonl")
        )

        def tracefit(*words: object) -> Usage:
            return succeeded(*TRACEFIT, *words, "--store", store)

        def command(trace: object) -> Usage:
            return tracefit("simulate", trace, *SIMULATED)

        tracefit("export", AZURE, "--out", azure)
        one.write_text(azure.read_text().partition("\n")[0] + "\n")
        write_repeated(azure, tenfold, 10)
        tracefit("ingest", tenfold)
        tracefit("ingest", MOONCAKE)
        command(one)  # compiles, and fills the page cache
        start_up, theirs, ours = fastest_in_turns(
            REPEATS,
            lambda: aisimulate.predict(one, folder),
            lambda: aisimulate.predict(azure, folder),
            lambda: command(AZURE),
        )
        stored_tenfold = command(tenfold.stem)
        days = []
        for share in (0.1, 1):
            write_day(azure, log := folder / f"day-{100 * share:.0f}.csv", share)
            tracefit("ingest", log)
            days.append(tracefit("simulate", log.stem, "--model", MODEL, "--gpu", GPU, "--replicas", 64))

        count, their_s = len(azure.read_text().splitlines()), theirs.cpu_s - start_up.cpu_s
        our_s = in_memory_s(store, AZURE.stem, caching=False)
        mooncake_s = in_memory_s(store, MOONCAKE.stem, caching=True)
        tenfold_s = in_memory_s(store, tenfold.stem, caching=False)
    rates = (
        f"{count / our_s:,.0f} against {count / their_s:,.0f} requests a CPU second: {their_s / our_s:.0f}×"
    )
    walls = f"{ours.wall_s:.2f} against {theirs.wall_s:.2f} s: {theirs.wall_s / ours.wall_s:.1f}×"
    memory = f"{stored_tenfold.gb:.2f} against {ours.gb:.2f} GB"
    met = [
        within("CPU time without start-up, over AISimulate's", our_s / their_s, round(1 / 150, 5), rates),
        within(
            "the whole warm command, over AISimulate's", ours.wall_s / theirs.wall_s, round(1 / 7, 3), walls
        ),
        within("Mooncake with prefix caching, over Azure", mooncake_s / our_s, 25),
        within("ten times the requests, CPU time", tenfold_s / our_s, 12),
        within("ten times the requests, the whole command", stored_tenfold.wall_s / ours.wall_s, 12),
        within("ten times the requests, peak memory", stored_tenfold.gb / ours.gb, 1.5, memory),
        within(
            "a day on 64 replicas, over a tenth of it",
            days[1].wall_s / days[0].wall_s,
            12,
            f"{days[1].wall_s:.1f} s",
        ),
        within("that day's peak memory, GB", days[1].gb, 2),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
