"""`simulate` as users run it, against hand calculations."""

import numpy as np
import polars as pl
import pytest

from tests.simulator.drive import deployment, tables, workload
from tracefit.replay.simulator.calibration import built_in
from tracefit.replay.simulator.engine import simulation
from tracefit.replay.simulator.fleet import Deployment
from tracefit.replay.simulator.simulate import simulate
from tracefit.replay.workload.options import Load

H100 = ("--model", "llama-3.1-8b", "--gpu", "h100-sxm")
GIVEN = (*H100, "--step-ms", 10, "--token-ms", 0.1, "--no-async-scheduling")


def test_a_step_lasts_exactly_a_plus_b_times_its_tokens(cli, sql, trace_file):
    row = cli("simulate", trace_file([(0, 100, 3), (0.005, 50, 2)]), *GIVEN, "--price", 3.6, "--json").json
    # Steps: 100 tokens until 20 ms; 1 + 50 until 35.1; 1 + 1 until 45.3.
    tokens = [tuple(r.values()) for r in sql("SELECT request_id, t_ms FROM tokens ORDER BY 1, token_index")]
    assert tokens == [(0, 20), (0, 35.1), (0, 45.3), (1, 35.1), (1, 45.3)]
    assert (row["source"], row["status"], row["preemptions"]) == ("simulated", "complete", 0)
    assert row["ttft_mean_ms"] == pytest.approx((20 + 30.1) / 2)
    assert row["usd_per_m_output"] == pytest.approx(0.001 * 0.0453 / 5 * 1e6)


def test_under_async_scheduling_an_arrival_misses_the_step_that_is_already_planned():
    requests = workload([0, 0.005], [100, 50], [5, 1])
    first_us = tables(requests, async_scheduling=True).requests.sort("request_id")["first_us"]
    assert first_us.to_list() == [20_000, 20_000 + 10_100 + 15_100]


def test_a_closed_loop_sends_when_a_slot_frees():
    rows = tables(workload([0, 0, 900], 100, 2), Load(concurrency=1)).requests.sort("request_id")
    assert rows["arrival_us"].to_list() == [0, 30_100, 60_200]


def test_speed_compresses_the_arrivals():
    assert tables(workload([0, 3], 10, 1), Load(speed=4)).requests["arrival_us"].to_list() == [0, 750_000]


def test_preemptions_and_recomputed_tokens_are_exact(cli, sql, trace_file):
    # Four usable blocks. Both requests need a third at 33 tokens, and the newer one gives way.
    flags = ("--block-size", 16, "--num-gpu-blocks-override", 5, "--no-enable-prefix-caching")
    row = cli("simulate", trace_file([(0, 30, 10), (0, 30, 10)]), *GIVEN, *flags, "--json").json
    assert (row["preemptions"], row["recomputed_tokens"], row["peak_kv_usage"]) == (1, 32, 1)
    assert sql("SELECT request_id, tokens_at_risk FROM preemptions") == [
        {"request_id": 1, "tokens_at_risk": 33}
    ]
    assert [r["preemptions"] for r in sql("FROM requests ORDER BY request_id")] == [0, 1]


def test_a_request_that_can_never_fit_is_reported_and_blocks_nobody(cli, sql, trace_file):
    trace = trace_file([(0, 5000, 10), *((0.1 * i, 20, 5) for i in range(1, 20))])
    result = cli("simulate", trace, *GIVEN, "--num-gpu-blocks-override", 10, "--json")
    assert (result.json["requests"], result.json["failed"]) == (20, 1)
    assert "can never fit" in result.err
    assert sql("SELECT status FROM requests WHERE request_id = 0") == [{"status": "never_fits"}]


def test_a_prediction_has_a_range_and_says_what_was_not_tested(cli, trace_file):
    result = cli(
        "simulate",
        trace_file([(0, 100, 20)]),
        "--model",
        "qwen2.5-7b",
        "--gpu",
        "L4",
        "--max-model-len",
        4096,
    )
    assert "SIMULATED" in result.out
    assert "Range (not calibrated)" in result.out
    assert "not tested with the GPU L4, the model qwen2.5-7b" in result.err
    assert "example price" in result.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--model", "llama-3.1-8b", "--gpu", "H300"), "Did you mean"),
        (("--model", "llama-3.1-8b"), "Name a GPU"),
        (("--model", "llama3.1-8b", "--gpu", "H100"), "Did you mean llama-3.1-8b?"),
        ((*H100, "--tensor-parallel-size", 3), "cannot be split over 3"),
        ((*H100, "--max-num-seqs", 0), "max_num_seqs"),
        ((*H100, "--max-model-len", 64), "exceed max_model_len"),
        ((*H100, "--step-ms", 0), "cannot take no time"),
        ((*H100, "--vllm-version", "0.6.3"), "V0 scheduler"),
        ((*H100, "--no-enable-chunked-prefill", "--max-num-batched-tokens", 2048), "at least max_model_len"),
    ],
)
def test_what_vllm_would_refuse_is_refused(cli, trace_file, words, message):
    assert message in cli("simulate", trace_file([(0, 100, 3)]), *words, status=2).err


@pytest.mark.parametrize(
    ("gpu", "version", "expected"),
    [
        ("H100", None, (8192, 1024, 64, True)),
        ("B200", None, (16_384, 1024, 64, True)),
        ("A100-80GB", "0.32.0", (2048, 256, 16, True)),
        ("H100", "0.13.0", (8192, 1024, 16, False)),
    ],
)
def test_defaults_follow_the_gpu_and_the_version(gpu, version, expected):
    c = Deployment.from_flags("llama-3.1-8b", gpu, {"vllm_version": version}).replica.scheduler
    assert (c.max_num_batched_tokens, c.max_num_seqs, c.block_size, c.async_scheduling) == expected


def test_token_times_stream_in_batches_and_none_is_lost(monkeypatch):
    rng = np.random.default_rng(0)
    requests = workload(np.arange(400) * 0.05, rng.integers(1, 500, 400), rng.integers(1, 200, 400))
    whole = tables(requests).requests.sort("request_id")
    monkeypatch.setattr(simulation, "TOKENS_IN_A_BATCH", 2000)
    batches = [batch.requests for batch in simulate(requests, Load(), deployment()).batches]
    assert len(batches) > 5
    assert pl.concat(batches).sort("request_id").equals(whole)


def test_round_robin_is_the_same_as_separate_servers():
    rng = np.random.default_rng(1)
    times, prompts, outputs = (
        rng.exponential(0.02, 90).cumsum().round(3),
        rng.integers(1, 900, 90),
        rng.integers(1, 60, 90),
    )
    fleet = tables(workload(times, prompts, outputs), replicas=3, routing="round-robin").requests.sort(
        "request_id"
    )
    for replica in range(3):
        alone = tables(workload(times[replica::3], prompts[replica::3], outputs[replica::3])).requests.sort(
            "request_id"
        )
        ours = fleet.filter(replica=replica)
        assert (ours["last_us"] - ours["arrival_us"]).to_list() == (
            alone["last_us"] - alone["arrival_us"]
        ).to_list()


def test_least_loaded_passes_over_the_replica_that_is_busy():
    requests = workload([0, 0.1, 0.2, 0.3], 10, [500, 1, 1, 1])
    routed = {
        routing: tables(requests, replicas=2, routing=routing)
        .requests.sort("request_id")["replica"]
        .to_list()
        for routing in ("round-robin", "least-loaded")
    }
    assert routed == {"round-robin": [0, 1, 0, 1], "least-loaded": [0, 1, 1, 1]}


def test_prefix_aware_routing_computes_each_prefix_once():
    requests = workload(np.arange(30.0), 65, 2, hash_block_size=64, hash_ids=[[i % 3] for i in range(30)])
    misses = {
        routing: tables(requests, replicas=2, routing=routing).requests.filter(cached_tokens=0).height
        for routing in ("round-robin", "prefix-aware")
    }
    assert misses == {"round-robin": 6, "prefix-aware": 3}


def test_one_shared_prompt_does_not_draw_everything_to_one_replica():
    requests = workload(np.arange(200) * 0.001, 65, 100, hash_block_size=64, hash_ids=[[7]] * 200)
    counts = tables(requests, replicas=4, routing="prefix-aware").requests["replica"].value_counts()["count"]
    assert len(counts) == 4
    assert counts.max() < 70


def test_a_fleet_is_priced_and_stored_whole(cli, sql, trace_file, tmp_path):
    (tmp_path / "gpus.toml").write_text("[H100]\nprice_per_hour = 2\n")
    words = ("--replicas", 3, "--tensor-parallel-size", 2, "--gpu-file", tmp_path / "gpus.toml")
    row = cli("simulate", trace_file([(i / 100, 50, 20) for i in range(9)]), *H100, *words, "--json").json
    assert (row["gpu_count"], row["price_per_hour"], row["requests"]) == (6, 12, 9)
    assert sql("SELECT count(DISTINCT replica) AS n FROM server_metrics") == [{"n": 3}]


def test_the_ends_of_the_range_are_simulated_so_a_queue_magnifies_them(cli, trace_file):
    """One request at a time, at 90% of what the server can do: the slow end is overloaded."""
    server = ("--model", "llama-3.1-8b", "--gpu", "H100", "--max-num-seqs", 1)
    alone = cli("simulate", trace_file([(0, 100, 100)]), *server, "--json").json
    trace = trace_file([(round(i * alone["e2e_mean_ms"] / 900, 3), 100, 100) for i in range(100)])
    run = cli("simulate", trace, *server, "--ttft-ms", 200, "--json").json
    low, high = built_in().ranges.tpot
    fast, slow = run["range"]["fast"], run["range"]["slow"]
    assert [each["tpot_p50_ms"] / run["tpot_p50_ms"] for each in (fast, slow)] == pytest.approx(
        [low, high], 0.01
    )
    assert slow["ttft_p99_ms"] > 99 * (0.9 * high - 1) * alone["e2e_mean_ms"] > 100 * run["ttft_p99_ms"]
    assert (fast["slo_attainment"], run["slo_attainment"]) == (1, 1)
    assert slow["slo_attainment"] < 0.05
    assert "at the slow end" in cli("simulate", trace, *server, "--ttft-ms", 200).out
