"""Routers, pools, priorities and CPU offload, against hand calculations. A step is 10 ms + 0.1 ms a token."""

import numpy as np
import polars as pl
import pytest

from tests.simulator.drive import deployment, tables, workload
from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment.serve_line import read_line
from tracefit.replay.simulator.fleet import Deployment
from tracefit.replay.simulator.simulate import simulate
from tracefit.replay.workload.options import Load


def column(result, name):
    return result.requests.sort("request_id")[name].to_list()


def test_a_session_sticks_to_its_replica_however_busy():
    requests = workload([0, 0.1, 0.2, 0.3, 0.4], 32, 500, session=["a", "a", "a", "b", "b"])
    assert column(tables(requests, replicas=2, routing="sticky"), "replica") == [0, 0, 0, 1, 1]
    assert column(tables(requests, replicas=2), "replica") == [0, 1, 0, 1, 0]


def test_sessions_that_only_the_hashes_show_stick_too():
    hashes = [[1, 2], [7, 8], [9, 10], [7, 8, 11], [1, 2, 3]]
    requests = workload([0, 1, 2, 3, 4], [16 * len(h) for h in hashes], 5, 16, hash_ids=hashes)
    result = tables(requests, replicas=3, routing="sticky")
    assert column(result, "replica") == [0, 1, 2, 1, 0]
    assert column(result, "cached_tokens") == [0, 0, 0, 32, 32]


def test_a_router_with_a_delay_herds_requests_to_what_was_the_least_loaded():
    requests = workload([0, 1.1, 1.2, 1.3, 2.1], 32, 1000)
    assert column(tables(requests, replicas=2), "replica") == [0, 1, 0, 1, 0]
    assert column(tables(requests, replicas=2, router_delay_s=1), "replica") == [0, 1, 1, 1, 0]


@pytest.mark.parametrize(("second_s", "cached"), [(0.9, 0), (1.1, 32)])
def test_a_router_with_a_delay_knows_a_prefix_only_after_a_poll(second_s, cached):
    requests = workload([0, second_s], 40, 2, 16, hash_ids=[[1, 2], [1, 2]])
    result = tables(requests, replicas=2, routing="prefix-aware", router_delay_s=1)
    assert column(result, "cached_tokens") == [0, cached]


def test_long_prompts_have_a_pool_of_their_own():
    requests = workload([0, 0.01, 0.02, 0.03, 0.04], [5000, 100, 4000, 100, 3999], 50)
    result = tables(requests, replicas=3, long_replicas=1, long_prompt_tokens=4000, routing="round-robin")
    assert column(result, "replica") == [2, 0, 2, 1, 0]
    with pytest.raises(InputError, match="must leave one"):
        tables(requests, replicas=1, long_replicas=1, long_prompt_tokens=4000)
    with pytest.raises(InputError, match="needs both"):
        deployment(replicas=2, long_replicas=1)


def test_an_slo_class_with_priority_overtakes_the_queue(cli, sql, tmp_path):
    log, slo = tmp_path / "log.csv", tmp_path / "slo.toml"
    rows = "".join(f"{1.8e9 + i / 1000:.3f},100,10,{name}\n" for i, name in enumerate("bbbbba"))
    log.write_text(f"timestamp,prompt_tokens,output_tokens,tenant\n{rows}")
    slo.write_text('[slo]\nttft_ms = 9000\n[[slo.class]]\ntenant = "a"\npriority = -1\n')
    words = ("simulate", log, "--model", "llama-3.1-8b", "--gpu", "H100", "--max-num-seqs", 1, "--slo", slo)
    for flags, order in (((), "bbbbba"), (("--scheduling-policy", "priority"), "babbbb")):
        run = cli(*words, *flags, "--json").json
        served = sql(
            f"SELECT tenant FROM requests WHERE run_id = '{run['run_id']}' ORDER BY arrival_ms + ttft_ms"
        )
        assert "".join(row["tenant"] for row in served) == order
        assert ("does not schedule by" in " ".join(run["warnings"])) == (not flags)


def evicted_and_asked_again(*more):
    """The GPU holds 1,040 tokens, so the second prompt pushes the first out."""
    hashes = [list(range(64)), list(range(100, 164)), list(range(64)), *([[]] * len(more))]
    prompts = [1030, 1030, 1030, *([10] * len(more))]
    return workload([0, 1, 2, *more], prompts, 2, 16, hash_ids=hashes)


# 128 KiB a token at 1.31072 GB/s: 0.1 ms.
SLOW_LINK = {"kv_offloading_size": 1, "kv_offloading_gb_s": 1.31072, "num_gpu_blocks_override": 66}


@pytest.mark.parametrize("overlap", [False, True])
def test_an_offloaded_prefix_is_loaded_at_the_links_speed(overlap):
    flags = SLOW_LINK | {"kv_offloading_gb_s": 13.1072, "async_scheduling": overlap}
    last = tables(evicted_and_asked_again(), **flags).requests.filter(request_id=2).row(0, named=True)
    assert (last["cached_tokens"], last["offloaded_tokens"]) == (1024, 1024)
    assert last["first_us"] - last["arrival_us"] == pytest.approx(1024 * 10 + 10_000 + 6 * 100, abs=1)
    assert column(tables(evicted_and_asked_again(), num_gpu_blocks_override=66), "cached_tokens") == [0, 0, 0]


def test_others_are_served_while_a_load_is_under_way():
    result = tables(evicted_and_asked_again(2.02), **SLOW_LINK)
    ttft_us = result.requests.sort("request_id").select(pl.col("first_us") - pl.col("arrival_us"))["first_us"]
    assert ttft_us[2:].to_list() == pytest.approx([102_400 + 10_600, 11_000], abs=1)


def test_the_buffer_is_shared_by_the_gpus_of_an_engine():
    def tokens(model, **flags):
        config = Deployment.from_flags(model, "H200", {"kv_offloading_size": 100, **flags}).replica.scheduler
        return config.num_cpu_blocks * config.block_size

    assert tokens("llama-3.1-70b", tensor_parallel_size=4) == 100 * 2**30 // (80 * 8 * 128 * 2 * 2)
    latent = 100 * 2**30 / (27 * 576 * 2)  # each of the eight GPUs has all of it
    assert tokens("deepseek-v2-lite", tensor_parallel_size=8) == pytest.approx(latent, abs=64)


def test_offload_is_refused_for_a_model_with_a_state(cli, trace_file, shared):
    model = shared / "gpu" / "configs" / "Qwen--Qwen3-Next-80B-A3B-Instruct_config.json"
    words = ("simulate", trace_file([(0, 9, 9)]), "--gpu", "B200", "-tp", 2, "--kv-offloading-size", 8)
    assert "a recurrent state" in cli(*words, "--model", model, status=2).err


def test_a_model_with_windows_gets_its_prompt_back_from_the_cpu():
    flags = {"step_ms": 10, "block_size": 16, "num_gpu_blocks_override": 140}
    cached = {}
    for size in (None, 1):
        fleet = Deployment.from_flags("gpt-oss-20b", None, flags | {"kv_offloading_size": size})
        cached[size] = column(simulate(evicted_and_asked_again(), Load(), fleet).collect(), "cached_tokens")
    assert cached == {None: [0, 0, 0], 1: [0, 0, 1024]}


def test_an_lmcache_line_offloads_to_the_memory_that_lmcache_takes():
    config = '{"kv_connector":"LMCacheConnectorV1","kv_role":"kv_both"}'
    line = f"vllm serve x -tp 2 --kv-transfer-config '{config}'"
    for variable, gib in (("", 10), ("LMCACHE_MAX_LOCAL_CPU_SIZE=40 ", 80)):
        replica = Deployment.from_flags("llama-3.1-8b", "H100", {}, serve=read_line(variable + line)).replica
        assert replica.scheduler.num_cpu_blocks * replica.block_size == gib * 2**30 // 131_072
        assert "LMCacheConnectorV1" in str(replica.serve_line)
    # Its connector lacks the hybrid manager, so the layers with a window keep every token.
    windowed = Deployment.from_flags("gpt-oss-20b", "H100", {}, serve=read_line(line)).replica
    assert [group.kind for group in windowed.layout.groups] == ["full"]
    with pytest.raises(InputError, match="only LMCache's"):
        Deployment.from_flags(
            "llama-3.1-8b", "H100", {"kv_transfer_config": {"kv_connector": "NixlConnector"}}
        )


def test_a_prefix_aware_router_finds_a_prefix_that_only_the_cpu_holds():
    """Each replica's first prompt is pushed off its GPU. Then the two come again, in the other order."""
    starts = [0, 100, 200, 300, 100, 0]
    hashes = [list(range(start, start + 64)) for start in starts]
    requests = workload([0, 0.01, 1, 1.01, 2, 3], 1030, 2, 16, hash_ids=hashes)
    result = tables(requests, replicas=2, routing="prefix-aware", **SLOW_LINK)
    assert column(result, "replica") == [0, 1, 0, 1, 1, 0]
    assert column(result, "offloaded_tokens") == [0, 0, 0, 0, 1024, 1024]


def test_a_random_router_picks_each_replica_by_chance_alone():
    requests = workload(np.arange(4000) / 10, 16, 2)
    replicas = np.array(column(tables(requests, replicas=4, routing="random"), "replica"))
    # Each count is binomial, with a deviation of 27. Round-robin would never pick one twice in a row.
    assert np.bincount(replicas).tolist() == pytest.approx([1000] * 4, abs=100)
    assert np.count_nonzero(np.diff(replicas) == 0) == pytest.approx(1000, abs=100)
    assert column(tables(requests, replicas=4, routing="random"), "replica") == replicas.tolist()


def test_a_fleets_figures_and_a_replicas_have_names_of_their_own(cli, sql, trace_file):
    """Twelve on three replicas of one slot and 100 blocks: each runs one and queues three."""
    flags = ("--replicas", 3, "--max-num-seqs", 1, "--num-gpu-blocks-override", 101, "--max-model-len", 1024)
    cli(
        "simulate",
        trace_file([(0.001 * i, 100, 300) for i in range(12)]),
        "--model",
        "llama-3.1-8b",
        "--gpu",
        "H100",
        *flags,
        "--block-size",
        16,
    )
    (fit,) = sql("FROM kv_fit")
    assert fit["fleet_kv_tokens"] == 3 * fit["kv_tokens"] == pytest.approx(3 * 1600, abs=48)
    assert (fit["mean_requests_that_fit"], fit["fleet_mean_requests_that_fit"]) == (4, 12)
    assert (fit["peak_waiting"], fit["fleet_peak_waiting"], fit["peak_in_flight"]) == (3, 9, 12)
