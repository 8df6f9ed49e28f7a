"""Other engines as configs. Both really compute SmolLM2-135M on this CPU."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.vllm.conftest import ENV, MODEL

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("no_report")]


@pytest.fixture
def run_offline(vllm_venv):
    return lambda *words: subprocess.check_output(
        [vllm_venv / "bin" / "python", *words], env=os.environ | ENV, text=True
    ).strip()


@pytest.mark.alone
def test_continuous_batching_in_transformers_gains_only_with_concurrency(
    cli, sql, vllm_venv, run_offline, tmp_path
):
    tokenizer = run_offline(
        "-c", f"import huggingface_hub as h; print(h.hf_hub_download({MODEL!r}, 'tokenizer.json'))"
    )
    (tmp_path / "engines.toml").write_text(f"""
[workload]
shapes = ["40/32"]
spread = 0.1
requests = 8
concurrency = [1, 8]

[server]
kind = "local"
engine = "transformers"
model = "{MODEL}"
tokenizer = "{tokenizer}"
command = ["{vllm_venv}/bin/transformers", "serve"]
flags = {{ device = "cpu", dtype = "float32" }}
env = {{ HF_HUB_OFFLINE = "1", PYTHONDONTWRITEBYTECODE = "" }}

[configs.one-at-a-time]
[configs.batched]
continuous_batching = true
cb_block_size = 32
cb_num_blocks = 128
cb_max_batch_tokens = 256

[protocol]
rounds = 1
warmup = 2
""")
    rows = cli("run", tmp_path / "engines.toml", "--json").json["comparisons"]
    assert sql("SELECT status, count(*) AS n FROM requests GROUP BY 1") == [{"status": "ok", "n": 32}]
    gain = {row["load"]: 1 + row["change_pct"] / 100 for row in rows if row["deciding"]}
    print(gain, sql("SELECT config, load, output_tok_s FROM run_summary"))
    assert gain["concurrency=1"] < 1.5
    assert gain["concurrency=8"] >= 2


def test_llama_cpp_gives_exact_counts_and_a_shortened_reply_is_caught(cli, sql, run_offline, tmp_path):
    if not shutil.which("llama-server"):
        assert not os.environ.get("CI"), "CI must install llama.cpp"
        pytest.skip("needs llama.cpp's llama-server on the PATH")
    run_offline(Path(__file__).with_name("to_gguf.py"), tmp_path / "smol.gguf")
    (tmp_path / "llama.toml").write_text("""
[workload]
shapes = ["16/12", "240/24"]
spread = 0
requests = 2
concurrency = 2

[server]
kind = "local"
engine = "llama.cpp"
model = "smol.gguf"
flags = { parallel = 2, threads = 1 }  # several would spin while they wait for each other

[configs.roomy]
ctx_size = 1024
[configs.tight]
ctx_size = 512  # 256 tokens a slot

[protocol]
rounds = 1
warmup = 1
""")
    result = cli("run", tmp_path / "llama.toml", "--json", status=1)
    rows = sql(
        "SELECT DISTINCT config, workload, q.status, output_tokens = 12 OR output_tokens = 24 AS exact "
        "FROM requests q JOIN runs USING (run_id) ORDER BY ALL"
    )
    assert [tuple(row.values()) for row in rows] == [
        ("roomy", "16/12", "ok", True),
        ("roomy", "240/24", "ok", True),
        ("tight", "16/12", "ok", True),
        ("tight", "240/24", "short_output", False),
    ]
    assert "short_output" in result.err
    assert {row["workload"] for row in result.json["comparisons"]} == {"16/12"}
