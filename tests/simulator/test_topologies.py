"""Stages, ranks, drafts and pools, against hand calculations. A step is 10 ms + 0.1 ms a token."""

import json
import shlex

import httpx
import numpy as np
import pytest

from tests.simulator.drive import deployment, emulator, tables, workload
from tests.simulator.test_kv import rows_of
from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment.gpus import find_gpu
from tracefit.replay.deployment.serve_line import from_words
from tracefit.replay.simulator.engine.simulation import Simulation, Traffic
from tracefit.replay.simulator.flags import split_flags
from tracefit.replay.simulator.fleet import Deployment
from tracefit.replay.workload.options import Load

NGRAM = {"method": "ngram", "num_speculative_tokens": 3}
STEPS = {"step_ms": 10, "token_ms": 0.1, "async_scheduling": False, "num_gpu_blocks_override": 10_000}


def token_ms(requests, **flags):
    rows = tables(requests, **flags).requests.sort("request_id")
    return [[us / 1000 for us in row] for row in rows["token_us"].to_list()]


def finished(requests, fleet, **prices):
    simulation = Simulation(
        Traffic.of(requests), Load(), fleet, costs=[each._replace(**prices) for each in fleet.step_costs()]
    )
    simulation.advance()
    return simulation.times


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_pipeline_overlaps_chunks_but_not_the_tokens_of_one_request(async_scheduling):
    flags = {"max_num_batched_tokens": 100, "max_num_seqs": 4, "pipeline_parallel_size": 2}
    # Four chunks of 20 ms leave the two stages at 20, 30, 40 and 50 ms.
    assert token_ms(workload([0], 400, 3), **flags, async_scheduling=async_scheduling) == [[50, 60.1, 70.2]]


def test_ranks_wait_for_each_other_only_if_they_share_experts():
    requests = workload([0, 0], [1000, 100], 2)
    for model, first_ms in (("llama-3.1-8b", [110, 20]), ("qwen3-30b-a3b", [110, 110])):
        fleet = Deployment.from_flags(model, None, STEPS | {"data_parallel_size": 2})
        assert (finished(requests, fleet)["first_ns"] / 1e6).tolist() == first_ms


def test_each_rank_has_its_own_batch_and_they_report_as_one_replica():
    run = tables(workload([0] * 8, 10, 100), data_parallel_size=2, max_num_seqs=2)
    assert run.metrics.filter(t_us=250_000).select("running", "waiting").rows() == [(4, 4)]
    assert set(run.metrics["replica"]) == set(run.requests["replica"]) == {0}


def test_a_stream_interval_holds_tokens_back_after_the_first():
    assert token_ms(workload([0], 1, 9), token_ms=0, stream_interval=3) == [
        [10, 40, 40, 40, 70, 70, 70, 90, 90]
    ]


def test_drafts_are_verified_in_one_step_and_arrive_together():
    flags = {"speculative_config": NGRAM}
    assert token_ms(workload([0], 100, 7), **flags, acceptance_rate=1) == [[20, *[30.4] * 4, 40.8, 40.8]]
    assert token_ms(workload([0], 100, 3), **flags, acceptance_rate=0) == [[20, 30.4, 40.8]]


def test_a_run_reports_its_acceptance_and_another_takes_it(cli, trace_file):
    words = [trace_file([(i / 10, 100, 500) for i in range(100)]), "--model", "llama-3.1-8b", "--gpu", "H100"]
    words += ["--step-ms", 10, "--speculative-config", json.dumps(NGRAM), "--json"]
    first = cli("simulate", *words, "--acceptance-rate", 0.6).json
    assert first["acceptance_rate"] == pytest.approx(0.6, abs=0.01)
    assert first["tpot_mean_ms"] == pytest.approx(10 / (1 + 3 * 0.6), rel=0.02)
    second = cli("simulate", *words, "--acceptance-from", first["run_id"]).json
    assert second["tpot_mean_ms"] == pytest.approx(first["tpot_mean_ms"], rel=0.02)


def test_speculation_is_not_timed_without_an_acceptance_rate():
    with pytest.raises(InputError, match="Give --acceptance-rate"):
        tables(workload([0], 1, 1), speculative_config=NGRAM)


def test_a_prefill_pool_hands_over_and_leaves_decoding_undisturbed():
    fleet = deployment(prefill_replicas=1)
    times = finished(workload([0, 0.2], 1000, 20), fleet, transfer_fixed=2e6, transfer_token=5e3)
    assert times["first_ns"][0] / 1e6 == 110 + 2 + 5 + 10.1
    assert times["worst_gap_ns"].max() / 1e6 <= 10.2
    priced = Deployment.from_flags(
        "llama-3.1-8b", "H100", {"prefill_replicas": 1, "replicas": 2, "tensor_parallel_size": 2}
    )
    assert (priced.gpu_count, priced.price_per_hour) == (6, 6 * priced.replica.gpu.price_per_hour)


@pytest.mark.parametrize("seed", range(40))
def test_any_mix_of_topologies_finishes_and_gives_back_every_block(seed):
    rng = np.random.default_rng(seed)
    choices = {
        "pipeline_parallel_size": [1, 3],
        "data_parallel_size": [1, 2],
        "prefill_replicas": [None, 2],
        "async_scheduling": [True, False],
        "enable_prefix_caching": [True, False],
        "speculative_config": [None, NGRAM | {"method": "eagle"}],
    }
    flags = STEPS | {name: values[rng.integers(2)] for name, values in choices.items()}
    flags |= {
        "num_gpu_blocks_override": 70,
        "max_num_batched_tokens": 64,
        "max_num_seqs": 8,
        "max_model_len": 400,
    }
    fleet = Deployment.from_flags("gpt-oss-20b", None, flags).with_flags(acceptance_rate=0.5)
    lengths = rng.integers(1, 200, (2, 40))
    requests = workload(
        np.arange(40) / 50, *lengths, hash_block_size=50, hash_ids=[[i % 3] for i in range(40)]
    )
    simulation = Simulation(Traffic.of(requests), Load(), fleet)
    simulation.advance()
    assert simulation.requests["delivered"].tolist() == lengths[1].tolist()
    assert set(simulation.state.engines["free_blocks"]) == {69}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"enable_expert_parallel": True}, "has no experts"),
        ({"pipeline_parallel_size": 33}, "only 32 layers"),
        ({"acceptance_rate": 0.5}, "needs --speculative-config"),
        ({"kv_transfer_gb_s": 10}, "needs --prefill-replicas"),
    ],
)
def test_flags_that_cannot_apply_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        deployment(**flags)


def test_yarn_alone_is_not_enough_for_the_newest_vllm():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}
    flags = {"hf_overrides": {"rope_scaling": yarn}, "max_model_len": 131_072}
    assert [w.code for w in Deployment.from_flags("qwen3-8b", "H100", flags).warnings] == [
        "yarn_needs_length"
    ]
    assert not Deployment.from_flags("qwen3-8b", "H100", flags | {"vllm_version": "0.10.2"}).warnings


def test_every_measured_serve_line_is_accepted(shared):
    lines = {row["serve_flags"] for row in rows_of(shared / "gpu" / "corpus" / "points.csv")}
    assert len(lines) > 20
    refused = []
    for line in lines:
        try:
            split_flags(from_words(shlex.split(line)))
        except InputError as error:
            refused.append(f"{line}: {error}")
    assert refused == []


@pytest.mark.system
@pytest.mark.parametrize("model", ["llama-3.1-8b", "gpt-oss-20b"])
def test_the_emulator_runs_them_all_at_once(model):
    words = ["--model", model, "--gpu", "H100", "--step-ms", 10, "--data-parallel-size", 2]
    words += ["--pipeline-parallel-size", 2, "--prefill-replicas", 1, "--stream-interval", 6]
    with emulator(*words, "--speculative-config", json.dumps(NGRAM), "--acceptance-rate", 1) as url:
        for _ in range(2):
            reply = httpx.post(
                f"{url}/v1/completions", json={"prompt": [1] * 50, "max_tokens": 21, "stream": True}
            )
            events = [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]
            # The first step after the hand-over yields one token, and each later one four.
            assert [event["choices"][0]["text"].count("the") for event in events] == [1, 8, 8, 4]
            assert reply.elapsed.total_seconds() >= 0.07
        metrics = httpx.get(f"{url}/metrics").text
        assert f'accepted_tokens_total{{engine="0",model_name="{model}"}} 30.0' in metrics


def test_each_pool_runs_on_its_own_gpus_and_is_priced_on_them():
    """With no queue, a request's TTFT is that of the prefill replica, and its TPOT that of the decode one."""
    requests = workload([0], 4000, 50)

    def times_ms(gpu, **flags):
        fleet = Deployment.from_flags("llama-3.1-8b", gpu, flags)
        times = finished(requests, fleet)[0]
        return fleet, times["first_ns"] / 1e6, (times["last_ns"] - times["first_ns"]) / 49e6

    pools = {
        "replicas": 2,
        "prefill_replicas": 8,
        "prefill_pool": "A100-80GB -tp 1",
        "kv_transfer_gb_s": 1000,
    }
    fleet, ttft, tpot = times_ms("H200", tensor_parallel_size=4, **pools)
    # The hand-over adds 5 ms, a second pass through an API server and one step of decoding.
    assert 5 < ttft - times_ms("A100-80GB")[1] < 35
    assert tpot == pytest.approx(times_ms("H200", tensor_parallel_size=4)[2], rel=0.01)
    prices = [find_gpu(name).price_per_hour for name in ("H200", "A100-80GB")]
    assert (fleet.gpu_count, fleet.price_per_hour) == (16, pytest.approx(8 * sum(prices)))


def test_a_pool_that_would_not_start_is_named():
    flags = {"tensor_parallel_size": 4, "prefill_replicas": 1, "prefill_pool": "L4 -tp 1"}
    with pytest.raises(InputError, match="In the pool for prefill: The weights"):
        Deployment.from_flags("llama-3.1-70b", "H100", flags)
