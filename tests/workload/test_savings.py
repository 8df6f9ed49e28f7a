"""What `cache` says of a deployment, on traffic whose answer can be worked out by hand."""

import json

import pytest

SERVER = (
    "--model",
    "llama-3.1-8b",
    "--gpu",
    "H100-SXM",
    "--step-ms",
    1,
    "--token-ms",
    0.1,
    "--block-size",
    16,
)


@pytest.fixture
def log(tmp_path):
    """Every 0.25 s, the next of 31 users sends its own 10,240 tokens again: 1 s of prefill, unless cached."""
    rows = (
        {"timestamp": 250 * i, "input_length": 10_240, "output_length": 2, "session_id": f"user-{i % 31}"}
        | {"hash_ids": [100 * (i % 31) + block for block in range(20)]}
        for i in range(31 * 40)
    )
    (tmp_path / "users.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path / "users.jsonl"


@pytest.mark.system
def test_a_router_or_offload_saves_the_replicas_that_recompute(cli, log):
    small = ("--num-gpu-blocks-override", 11_000, "--max-model-len", 16_384)  # 17 users' prompts
    words = ("cache", log, *SERVER, *small, "--replicas", 8, "--routing", "round-robin", "--ttft-ms", 20_000)
    found = cli(*words, "--json").json
    today, options = found["today"], {each["change"]: each for each in found["options"]}
    assert (today["cache_tokens"], today["hit_rate"], today["fleet_hit_rate"]) == (176_000, 0, 39 / 40)
    assert today["simulated_hit_rate"] == 0  # each replica sees all 31 in turn
    # Four seconds of prefill come each second, or none once two caches hold the users between them.
    base, sticky = options["as it is"], options["sticky router"]
    assert base["replicas"] >= 5
    assert sticky["replicas"] == 2
    assert sticky["hit_rate"] == pytest.approx(39 / 40, abs=0.01)
    assert sticky["saves_replicas"] == base["replicas"] - 2
    assert sticky["saves_usd_per_month"] == pytest.approx(base["usd_per_month"] * (1 - 2 / base["replicas"]))
    assert options["CPU offload"]["replicas"] < base["replicas"]


@pytest.mark.system
def test_an_slo_that_was_assumed_and_one_that_cannot_be_met_are_stated(cli, log):
    words = ("cache", log, *SERVER, "--limit", 20)
    assert "No SLO was given, so replicas are counted for TTFT ≤ 3,100 ms" in cli(*words).err
    assert "as it is: No number of replicas helps" in cli(*words, "--ttft-ms", 10).out
    assert "--model" in cli("cache", log, "--ttft-ms", 10, status=2).err
