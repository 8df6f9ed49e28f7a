"""Ingest beside a bare DuckDB copy to Parquet: `python -m benchmarks.ingest [ROWS]`.

Each side is a fresh process, start-up included; the store exists already. The logs are generated once,
under ~/.cache/tracefit.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import duckdb

from benchmarks.measuring import CACHE_ROOT, TRACEFIT, Usage, measure

CACHE = CACHE_ROOT / "ingest-benchmark"
MAX_RATIO, MAX_GB, MAX_REFUSAL_S = 1.8, 1.5, 5.0
ROWS = """
SELECT i, 1772445600000000 + i * 10000 + (hash(i) % 9000)::BIGINT AS us,
    (hash(i, 1) % 4000 + 1)::INT AS prompt, (hash(i, 2) % 800 + 1)::INT AS output
FROM range({rows}) AS r(i)"""
LOGS = {
    "azure.csv": "SELECT make_timestamp(us) AS TIMESTAMP, prompt AS ContextTokens, output AS GeneratedTokens",
    # Only what a request needs: with so little to copy, the checks weigh most.
    "litellm-narrow.json": """
        SELECT 'chatcmpl-' || md5(i::VARCHAR)[:24] AS id, 'acompletion' AS call_type, 'chat-8b' AS model,
            'success' AS status, prompt AS prompt_tokens, output AS completion_tokens,
            (us - output * 20000) / 1e6 AS startTime, (us - output * 19000) / 1e6 AS completionStartTime,
            us / 1e6 AS endTime""",
    # The fields of tests/data/logs/litellm_standard.jsonl, with no text: real payloads are much wider.
    # In finishing order, as LiteLLM writes it, so that ingest has to sort; one request in fifty failed.
    "litellm.json": """
        SELECT 'chatcmpl-' || md5(i::VARCHAR)[:24] AS id, 'acompletion' AS call_type, 'chat-8b' AS model,
            if(i % 50 = 7, 'failure', 'success') AS status, prompt AS prompt_tokens,
            output AS completion_tokens, prompt + output AS total_tokens,
            (us - output * 20000) / 1e6 AS startTime, (us - output * 19000) / 1e6 AS completionStartTime,
            us / 1e6 AS endTime, NULL::BOOL AS cache_hit, md5('t' || i) AS trace_id, true AS stream,
            'hosted_vllm' AS custom_llm_provider, 'chat' AS model_group, output / 1e3 AS response_time,
            NULL::VARCHAR AS error_str, NULL::VARCHAR AS messages, NULL::VARCHAR AS response,
            {user_api_key_team_alias: 'team-' || i % 9,
             usage_object: {prompt_tokens_details: {cached_tokens: prompt // 128 * 32},
                            completion_tokens_details: {reasoning_tokens: 0}}} AS metadata""",
}
BARE = "import duckdb, sys; duckdb.connect().execute(f\"COPY (FROM '{sys.argv[1]}') TO '{sys.argv[2]}'\")"

NEW_STORE = "import sys; from tracefit.analysis.store import open_store; open_store(sys.argv[1])"


def ingest(log: Path, folder: str) -> Usage:
    return measure(*TRACEFIT, "ingest", log, "--store", Path(folder) / "store", "--json")


def generate(name: str, rows: int) -> Path:
    """In a child, because a process hands its peak memory down to those that it starts."""
    log = CACHE / f"{rows}-{name}"
    if not log.exists():
        draft = CACHE / f"draft-{name}"
        copy = f"COPY ({LOGS[name]} FROM ({ROWS.format(rows=rows)})) TO '{draft}'"
        subprocess.run(
            [sys.executable, "-c", "import duckdb, sys; duckdb.execute(sys.argv[1])", copy],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        draft.rename(log)
    return log


def compare(name: str, rows: int) -> bool:
    log = generate(name, rows)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        pairs = []
        for attempt in range(3 if name.endswith(".csv") else 1):  # the short one is the noisy one
            with tempfile.TemporaryDirectory(dir=folder, prefix=str(attempt)) as store:
                measure(sys.executable, "-c", NEW_STORE, Path(store) / "store")
                pairs.append(
                    (
                        measure(sys.executable, "-c", BARE, log, Path(store) / "bare.parquet"),
                        ingest(log, store),
                    )
                )
    bare, ours = (min(side, key=lambda usage: usage.wall_s) for side in zip(*pairs, strict=True))
    result = json.loads(ours.out)
    if bare.status or result["requests"] + sum(result["skipped"].values()) != rows:
        sys.exit(f"{name}: the copy failed, or ingest lost rows: {result}")
    ratio, gb = ours.wall_s / bare.wall_s, max(pair[1].gb for pair in pairs)
    print(
        f"{name}, {rows:,} rows: {ours.wall_s:.1f} s against {bare.wall_s:.1f} s = {ratio:.2f}× (target "
        f"{MAX_RATIO}×; CPU {ours.cpu_s:.1f} s against {bare.cpu_s:.1f} s = {ours.cpu_s / bare.cpu_s:.2f}×), "
        f"{gb:.2f} GB (target {MAX_GB})"
    )
    return ratio <= MAX_RATIO and gb < MAX_GB


def refusals() -> bool:
    met = True
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        line, deep = Path(folder) / "1 GB line", Path(folder) / "JSON nested 100,000 deep"
        with line.open("wb") as file:
            file.writelines([b'{"prompt": "', *[b"x" * 1_000_000] * 1000])
        deep.write_text('{"a":' * 100_000 + "1" + "}" * 100_000)
        for log in (line, deep):
            usage = ingest(log, folder)
            print(
                f"{log.name}: exit {usage.status} in {usage.wall_s:.1f} s (target: 2, in {MAX_REFUSAL_S} s)"
            )
            met &= usage.status == 2 and usage.wall_s < MAX_REFUSAL_S
    return met


def main() -> int:
    rows = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000_000
    CACHE.mkdir(parents=True, exist_ok=True)
    print(f"DuckDB {duckdb.__version__}, {os.cpu_count()} cores")
    results = [*(compare(name, rows) for name in LOGS), refusals()]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
