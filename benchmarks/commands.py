"""What a command costs before it does much: the first `simulate` on a machine, and reading the store.

python -m benchmarks.commands
"""

import sys
import tempfile
from pathlib import Path

from benchmarks import aisimulate
from benchmarks.aisimulate import AZURE, SIMULATED
from benchmarks.measuring import TRACEFIT, fastest_in_turns, succeeded, time_within

QUICK = {"sql": ("sql", "SELECT count(*) FROM requests"), "list": ("list",), "--help": ("--help",)}


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        azure, store = folder / "azure.jsonl", ("--store", folder / "store")
        succeeded(*TRACEFIT, "export", AZURE, "--out", azure, *store)
        succeeded(*TRACEFIT, "simulate", AZURE, *SIMULATED, *store)

        def first():
            """With no compiled code and no store."""
            new = Path(tempfile.mkdtemp(dir=folder))
            words = ("simulate", AZURE, *SIMULATED, "--store", new / "store")
            return succeeded("env", f"NUMBA_CACHE_DIR={new / 'compiled'}", *TRACEFIT, *words)

        ours, theirs = fastest_in_turns(2, first, lambda: aisimulate.predict(azure, folder))
        met = [time_within("the first simulate, over AISimulate", ours, theirs, 0.75)]
        for title, words in QUICK.items():
            ours, theirs = fastest_in_turns(
                9,
                lambda words=words: succeeded(*TRACEFIT, *words, *(() if "--help" in words else store)),
                lambda: succeeded(sys.executable, "-c", "import duckdb"),
            )
            met.append(time_within(f"{title}, over importing DuckDB", ours, theirs, 3))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
