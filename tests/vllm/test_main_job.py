"""The main job on real vLLM: a real log, six interleaved positions, and the answers in SQL."""

import json
from pathlib import Path

import psutil
import pytest

from tests.vllm.conftest import ENV, MODEL

pytestmark = pytest.mark.vllm

ROOT = Path(__file__).resolve().parents[2]
AZURE = ROOT.parent / "shared" / "traces" / "azure2023_conv.csv"
LOG = AZURE if AZURE.exists() else ROOT / "sample_traces" / "chat.csv"


def test_eight_sequences_beat_one_over_six_positions_from_pasted_lines(cli, sql, vllm_venv, tmp_path):
    env = " ".join(
        f"{key}={value}" for key, value in (ENV | {"STANDIN_A_MS": 4, "STANDIN_B_MS": 0.005}).items()
    )
    line = f"""{env} PATH={vllm_venv}/bin:/usr/bin:/bin \\
    vllm serve {MODEL} --host 0.0.0.0 --port 8000 -tp 1 --trust-remote-code \\
    --enable-auto-tool-choice --tool-call-parser hermes --max-model-len 8K --enforce-eager"""
    (tmp_path / "batching.toml").write_text(f"""
[workload]
trace = "{LOG}"
window = "busiest:5m"
concurrency = 8
limit = 24

[server]
kind = "local"
price_per_hour = 1.39

[configs.baseline]
serve = '''{line} --max-num-seqs 1'''
[configs.candidate]
serve = '''{line} --max_num_seqs=8'''
""")
    result = cli("run", tmp_path / "batching.toml")
    assert "candidate is better than baseline" in result.out
    assert "per million output tokens" in result.out
    runs = sql("FROM runs ORDER BY position")
    assert [json.loads(run["effective_config"])["max_num_seqs"] for run in runs] == [1, 8] * 3
    assert {(r["status"], r["source"], r["engine_version"], *r["unverified"]) for r in runs} == {
        ("complete", "measured", "0.35.0")
    }
    exact = sql("""
        SELECT count(*) AS n, sum(q.output_tokens)::BIGINT AS tokens
        FROM requests q JOIN trace_requests t USING (request_id)
        WHERE q.status = 'ok' AND q.prompt_tokens = t.prompt_tokens AND q.output_tokens = t.output_tokens""")[
        0
    ]
    assert exact == {"n": 6 * 24, "tokens": sql("SELECT count(*) AS n FROM tokens")[0]["n"]}
    assert sql(
        "SELECT max(running) AS n FROM server_metrics JOIN runs USING (run_id) WHERE config = 'baseline'"
    ) == [{"n": 1}]
    row = sql("FROM comparisons WHERE deciding")[0]
    assert (row["metric"], row["verdict"]) == ("output_tok_s", "better")
    assert all("client fell behind" in reason for reason in row["reasons"])  # it shares two cores with vLLM
    assert not [p for p in psutil.Process().children(recursive=True) if MODEL in p.cmdline()]
    fitted = cli("calibrate", "batching", "--gpu", "L4", "--out", tmp_path / "c", "--json").json
    assert [tested["features"] for tested in fitted["tested"]] == [["eager mode"]]
