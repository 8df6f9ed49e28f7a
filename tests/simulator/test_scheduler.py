import json
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.simulator.drive import assert_same_hits, deployment, step_log, workload
from tests.simulator.reference import reference_log
from tracefit.replay.simulator.engine.simulation import Simulation, Traffic
from tracefit.replay.simulator.fleet import Deployment
from tracefit.replay.workload.options import Load

ORACLE = Path(__file__).parents[1] / "data" / "oracle"
LOGS = sorted(ORACLE.rglob("*.json"))


def test_the_oracle_has_all_of_its_logs():
    assert len(LOGS) == 38


@pytest.mark.parametrize("path", LOGS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_step_matches_vllms_own_scheduler(path):
    case = json.loads(path.read_text())
    assert step_log(case["config"], case["requests"]) == case["expected"]
    if path.stem < "10":  # the reference model has one cache group, and one token a step
        assert reference_log(case["config"], case["requests"]) == case["expected"]


def test_offloads_hits_match_vllms_own_connector_and_manager():
    case = json.loads((ORACLE.parent / "offload" / "20_offload.json").read_text())
    assert_same_hits(case)


def random_case(seed):
    rng = random.Random(seed)
    longest, block_size, chunked = 120, rng.choice([1, 4, 16]), rng.random() < 0.8
    slots = rng.randint(1, 12)
    config = {
        "block_size": block_size,
        "num_gpu_blocks": int(longest / block_size * rng.uniform(1, 3)) + 2,
        "max_model_len": longest,
        "max_num_seqs": slots,
        "max_num_batched_tokens": rng.randint(slots, 100) if chunked else rng.randint(longest, 200),
        "enable_chunked_prefill": chunked,
        "enable_prefix_caching": rng.random() < 0.7,
        "async_scheduling": rng.random() < 0.5,
        "long_prefill_token_threshold": rng.choice([0, 0, 7, 30]),
        "scheduler_reserve_full_isl": rng.random() < 0.7,
        "watermark": rng.choice([0, 0, 0.1, 0.4]),
        "reuses_uncached_first": rng.random() < 0.7,
    }
    prefixes, specs, step = [rng.choice([16, 32, rng.randint(1, 40)]) for _ in range(3)], [], 0
    for i in range(rng.randint(1, 16)):
        group = rng.choice([None, 0, 1, 2])
        shared = 0 if group is None else prefixes[group]
        prompt = max(1, shared + rng.choice([0, rng.randint(0, 35)]))
        specs.append(
            {"id": f"r{i}", "arrival_step": step, "prompt_len": prompt, "output_len": rng.randint(1, 45)}
            | {"prefix_group": group, "prefix_len": shared}
        )
        step += rng.choice([0, 0, 1, 3, 25])
    return config, specs


@settings(max_examples=300)
@given(st.integers(0, 10**9))
def test_random_configs_match_the_reference_model(seed):
    config, specs = random_case(seed)
    assert step_log(config, specs) == reference_log(config, specs)


def as_simulation(config, specs, step_s):
    flags = {key: value for key, value in config.items() if key != "reuses_uncached_first"}
    flags["num_gpu_blocks_override"] = flags.pop("num_gpu_blocks")
    requests = workload(
        [spec["arrival_step"] * step_s for spec in specs],
        [spec["prompt_len"] for spec in specs],
        [spec["output_len"] for spec in specs],
        hash_block_size=1,
        hash_ids=[[spec["prefix_group"]] * spec["prefix_len"] for spec in specs],
    )
    return Traffic.of(requests), flags


def finish(simulation):
    simulation.advance()
    assert simulation.finished
    return simulation.take_tokens(np.arange(len(simulation.times)))[1]


@pytest.mark.parametrize(
    "name", ["05_kv_preemption", "07_prefix_caching_preemption", "08_long_output_growth"]
)
def test_the_compiled_loop_emits_each_token_in_the_step_that_vllm_did(name):
    case = json.loads((ORACLE / f"{name}.json").read_text())
    traffic, flags = as_simulation(case["config"], case["requests"], step_s=0.001)
    got = finish(Simulation(traffic, Load(), deployment(**flags, step_ms=1, token_ms=0), token_times=True))
    steps = [step for outcome in case["expected"]["requests"].values() for step in outcome["token_steps"]]
    assert got.tolist() == [1000 * (step + 1) for step in steps]


@settings(max_examples=200)
@given(
    st.integers(0, 10**9),
    st.sampled_from([Load(), Load(concurrency=5), Load(gate=3, gate_timeout_s=0.1), Load(max_in_flight=4)]),
    st.sampled_from(["llama-3.1-8b", "gpt-oss-20b"]),
    st.sampled_from([{}, {"replicas": 3}, {"data_parallel_size": 2}, {"prefill_replicas": 1}]),
    st.sampled_from([1, 5]),
)
def test_skipping_steady_steps_changes_nothing(seed, load, model, topology, stream_interval):
    config, specs = random_case(seed)
    for spec in specs[::2]:
        spec["output_len"] += 100  # past the sliding window
    config |= {"max_model_len": 220, "num_gpu_blocks": 2 * config["num_gpu_blocks"]}
    config["max_num_batched_tokens"] *= 2
    traffic, flags = as_simulation(config, specs, step_s=0.01)
    flags |= {"stream_interval": stream_interval} | [
        {"routing": "prefix-aware"},
        {"routing": "prefix-aware", "router_delay_s": 0.05},
        {"routing": "least-loaded", "scheduling_policy": "priority"},
        {"routing": "sticky"},
    ][seed % 4]
    flags["num_gpu_blocks_override"] *= 2 if model == "gpt-oss-20b" else 1  # it has two cache groups
    fleet = Deployment.from_flags(model, "H100", flags | topology, check=False)  # its blocks are too small
    fast, slow = (
        Simulation(
            traffic,
            load,
            fleet,
            token_times=True,
            keeps_phases=True,
            sample_every_s=0.2,
            skips_steady=skips_steady,
        )
        for skips_steady in (True, False)
    )
    assert np.array_equal(finish(fast), finish(slow))
    assert np.array_equal(fast.times, slow.times)
    np.testing.assert_equal(*(each.phases_ns(np.arange(len(specs))) for each in (fast, slow)))
    assert np.array_equal(fast.preemptions, slow.preemptions)
    assert np.array_equal(fast.take_samples(), slow.take_samples())
    assert np.array_equal(fast.fullest["used_blocks"], slow.fullest["used_blocks"])
    assert np.array_equal(fast.requests["recomputed"], slow.requests["recomputed"])
