"""The cache's layout and size, against vLLM's start-up logs and hand calculations."""

import statistics

import numpy as np
import pytest

from benchmarks.cache_sizes import cache_errors
from tests.simulator.drive import workload
from tracefit.analysis.caching.kv import kv_fit
from tracefit.replay.deployment.models.finding import built_in_models
from tracefit.replay.simulator.fleet import Deployment
from tracefit.replay.simulator.simulate import simulate
from tracefit.replay.workload.options import Load


def config(shared, name):
    return str(shared / "gpu" / "configs" / f"{name}_config.json")


def test_cache_sizes_agree_with_what_vllm_logged(shared):
    errors = cache_errors(shared / "gpu")
    assert len(errors) == 26
    assert statistics.median(abs(error) for *_, error in errors) < 0.01
    assert {model: error for _, model, error in errors if abs(error) > 0.05} == {}
    plain = [error for gpu, model, error in errors[:19] if gpu == "H100-SXM"]
    assert max(map(abs, plain)) < 0.03


@pytest.mark.parametrize(
    ("name", "cache_gib", "flags", "logged"),
    [
        (
            "meta-llama--Llama-4-Scout-17B-16E-Instruct",
            16.75,
            {"vllm_version": "0.19.0", "tensor_parallel_size": 4},
            365_968,
        ),
        (
            "google--gemma-3-27b-it",
            19.53,
            {"vllm_version": "0.19.0"},
            36_560,
        ),  # 52 sliding layers are padded to 60
        (
            "nvidia--Qwen3.6-35B-A3B-NVFP4",
            6.01,
            {
                "vllm_version": "0.24.0",
                "max_model_len": 131_072,
                "kv_cache_dtype": "fp8",
                "enable_prefix_caching": True,
            },
            569_878,
        ),
    ],
)
def test_the_logged_memory_gives_the_logged_tokens(shared, name, cache_gib, flags, logged):
    flags = flags | {"kv_cache_memory_bytes": int(cache_gib * 2**30)}
    deployment = Deployment.from_flags(config(shared, name), "H200", flags, check=False)
    assert deployment.replica.kv_tokens == pytest.approx(logged, rel=0.004)
    assert deployment.with_cache(logged).replica.kv_tokens == logged


def test_a_log_whose_memory_and_tokens_disagree_is_matched_in_its_memory(shared):
    """This log states 8.11 GiB and 178,880 tokens. By hand, 8.11 GiB hold 1.1% more than that."""
    flags = {"vllm_version": "0.9.2", "tensor_parallel_size": 4, "kv_cache_memory_bytes": int(8.11 * 2**30)}
    deployment = Deployment.from_flags(
        config(shared, "Qwen--Qwen3-235B-A22B-FP8"), "H200", flags, check=False
    )
    token_bytes = 94 * 2 * 128 * 2  # 94 layers, each with one KV head of 128 on a GPU
    assert deployment.replica.kv_tokens == pytest.approx(8.11 * 2**30 / token_bytes, abs=16)


def test_a_window_and_a_state_take_the_room_that_they_really_take(shared):
    flags = {"num_gpu_blocks_override": 10_001, "max_model_len": 16_384, "block_size": 16}
    # 500 blocks of full attention, and 9 or 10 for a window of 128 tokens and the two in flight.
    assert kv_fit(Deployment.from_flags("gpt-oss-20b", "H100", flags), (7001, 1000)).requests_that_fit == 19
    whole = Deployment.from_flags("gpt-oss-20b", "H100", flags | {"disable_hybrid_kv_cache_manager": True})
    assert kv_fit(whole, (7001, 1000)).cache_groups == ["full"]
    assert whole.replica.kv_bytes == 10_001 * 16 * 24 * 2048
    # A state of 32 × 128 × 128 and 8192 × 3 16-bit numbers is 536 tokens of 2048 bytes. So 15 + 3 blocks.
    flags |= {"mamba_ssm_cache_dtype": "bfloat16"}
    model = config(shared, "Qwen--Qwen3-Next-80B-A3B-Instruct")
    fit = kv_fit(Deployment.from_flags(model, "B200", flags, check=False), (7001, 1000))
    assert (fit.block_size, fit.cache_groups) == (544, ["full", "state", "state", "state"])
    assert fit.requests_that_fit == 10_000 // 18


def test_a_state_is_reused_only_where_it_was_kept(shared):
    model = config(shared, "Qwen--Qwen3-Next-80B-A3B-Instruct")
    flags = {
        "num_gpu_blocks_override": 100,
        "step_ms": 1,
        "block_size": 16,
        "mamba_ssm_cache_dtype": "bfloat16",
    }
    ids = [[1, 2, 3], [1, 2, 3], [1, 4, 5], [1, 6, 7]]
    requests = workload([0, 1, 2, 3], 1700, 2, hash_block_size=544, hash_ids=ids)
    rows = simulate(requests, Load(), Deployment.from_flags(model, None, flags)).collect().requests
    # The end of the first prompt is kept. The third finds where prompts fork, and keeps that for the fourth.
    assert rows["cached_tokens"].to_list() == [0, 1632, 0, 544]


def test_every_layout_serves_a_load_that_overfills_it(shared):
    rng, seen = np.random.default_rng(0), set()
    requests = workload(np.arange(24) / 100, rng.integers(1, 3000, 24), rng.integers(1, 300, 24))
    for model in [*built_in_models(), *sorted((shared / "gpu" / "configs").glob("*[!t]_config.json"))]:
        flags = {"num_gpu_blocks_override": 10**5, "step_ms": 1, "max_model_len": "auto"}
        roomy = Deployment.from_flags(str(model), None, flags)
        if roomy.replica.layout.groups in seen or roomy.replica.model.max_len < 3300:
            continue
        seen.add(roomy.replica.layout.groups)
        tight = roomy.with_flags(
            num_gpu_blocks_override=roomy.replica.scheduler.blocks_held(3300, decoding=False) + 1
        )
        rows = simulate(requests, Load(), tight.with_flags(max_model_len=3300)).collect().requests
        assert rows["output_tokens"].sum() == requests.requests["output_tokens"].sum(), model
    assert len(seen) > 8
