"""The cache curve beside the ingest of the same log: `python -m benchmarks.cache [ROWS]`.

Each side is a fresh process, start-up included, and the curve's code is compiled already. The logs hold
conversations of eight turns that start from one of 20 system prompts. The mean prompt is 7,000 tokens.
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import TRACEFIT, measure, within

MAX_RATIO = 3.0
ROWS = """
SELECT *, 2048 + (turn + 1) * (200 + hash(chat, 1) % 1800)::INT AS prompt, (hash(i) % 800 + 1)::INT AS output,
    chat * 80 + turn * (5000 + hash(chat, 2) % 120000)::BIGINT AS ms
FROM (SELECT i, i // 8 AS chat, i % 8 AS turn FROM range({rows}) AS r(i))"""
_TABLE = "SELECT epoch_ms(1772445600000 + ms) AS timestamp, 'team-' || chat % 9 AS tenant, "
_TABLE += "prompt AS prompt_tokens, output AS output_tokens"
LOGS = {
    "hashes.jsonl": """
        SELECT ms AS timestamp, prompt AS input_length, output AS output_length,
            [if(b < 4, chat % 20 * 4 + b, 100 + chat * 64 + b) FOR b IN range(prompt // 512)] AS hash_ids""",
    "sessions.csv": f"{_TABLE}, 'chat-' || chat AS session",
    "cached_tokens.csv": f"{_TABLE}, 2048 + (prompt - 2048) * turn // (turn + 1) AS cached_tokens",
}
_WRITE = "import duckdb, sys; duckdb.execute(sys.argv[1])"


def compare(name: str, rows: int, folder: Path) -> bool:
    log, store = folder / name, folder / f"store-{name}"
    copy = f"COPY ({LOGS[name]} FROM ({ROWS.format(rows=rows)}) ORDER BY ms) TO '{log}'"
    measure(sys.executable, "-c", _WRITE, copy)
    measure(*TRACEFIT, "synth", "--shape", "chat", "--name", "warm", "--store", store)
    measure(*TRACEFIT, "cache", "warm", "--prefix-reuse", 0.5, "--store", store)
    ingest = measure(*TRACEFIT, "ingest", log, "--name", "log", "--store", store)
    curve = measure(*TRACEFIT, "cache", "log", "--store", store, "--json")
    found = json.loads(curve.out or "{}")
    if (found.get("basis"), found.get("requests")) != (log.stem, rows):
        sys.exit(f"{name}: the curve is not that of the whole log.")
    detail = (
        f"{curve.wall_s:.1f} s against {ingest.wall_s:.1f} s (CPU {curve.cpu_s:.1f} s against "
        f"{ingest.cpu_s:.1f} s), {curve.gb:.2f} GB, ceiling {found['ceiling']:.1%}"
    )
    return within(f"{name}, {rows:,} requests, × ingest", curve.wall_s / ingest.wall_s, MAX_RATIO, detail)


def main() -> int:
    rows = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
    with tempfile.TemporaryDirectory() as folder:
        results = [compare(name, rows, Path(folder)) for name in LOGS]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
