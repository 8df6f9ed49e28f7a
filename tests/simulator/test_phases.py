"""Each request's time by cause. A step is 10 ms + 0.1 ms a token."""

import random
from collections import defaultdict
from dataclasses import replace

import polars as pl
import pytest

from tests.simulator.drive import deployment, workload
from tracefit.analysis.metrics.token_times import infer_phases, with_gaps
from tracefit.analysis.store import open_store
from tracefit.analysis.store.runs import save_run
from tracefit.replay.runs.run import Tables
from tracefit.replay.simulator.simulate import simulate
from tracefit.replay.workload.options import Load


@pytest.fixture
def phases(store_path):
    def of(requests, load=None, **flags):
        store = open_store(store_path)
        run_id = save_run(store, simulate(requests, load or Load(), deployment(**flags)))
        rows = store.query("FROM request_phases WHERE run_id = ?", [run_id])
        assert not rows["inferred"].any()
        found = defaultdict(dict)
        for request, phase, ms in rows.select("request_id", "phase", "ms").iter_rows():
            found[request][phase] = round(ms, 1)
        return found

    return of


def test_a_prefill_slows_those_who_decode_beside_it(phases):
    found = phases(workload([0, 0.025], [100, 1000], [4, 1]))
    # Steps end at 20, 30.1, 140.2 and 150.3 ms. The third holds the second prompt.
    assert found == {0: {"prefill": 20, "decode": 30.3, "other_prefills": 100}, 1: {"prefill": 115.2}}


@pytest.mark.parametrize(
    ("flags", "waits_for"),
    [
        ({"max_num_seqs": 1}, "sequence_slots"),
        ({"num_gpu_blocks_override": 11, "enable_prefix_caching": False}, "kv_cache"),
    ],
)
def test_a_wait_is_put_down_to_what_ran_out(phases, flags, waits_for):
    assert phases(workload([0, 0], 100, 3), **flags)[1] == {waits_for: 40.2, "prefill": 20, "decode": 20.2}


def test_a_long_prompt_takes_the_budget(phases):
    found = phases(workload([0, 0], [200, 100], 1), max_num_batched_tokens=100, max_num_seqs=4)
    assert found == {0: {"prefill": 40}, 1: {"token_budget": 40, "prefill": 20}}


def test_the_clients_own_queue_is_a_phase(phases):
    assert phases(workload([0, 0], 100, 1), Load(max_in_flight=1))[1] == {"client": 20, "prefill": 20}


def test_a_victim_is_preempted_until_its_next_token(phases):
    found = phases(workload([0, 0], 16, 20), num_gpu_blocks_override=5, enable_prefix_caching=False)
    # Both have 17 tokens when the cache is full. The first takes 3 steps more; then 33 are recomputed.
    assert found[1]["preempted"] == pytest.approx(3 * 10.1 + 13.3)
    assert "preempted" not in found[0]


def random_run(seed):
    rng, count = random.Random(seed), 60
    hashes = [[rng.randrange(3)] * rng.randint(0, 9) for _ in range(count)]
    requests = workload(
        sorted(rng.uniform(0, 1.5) for _ in range(count)),
        [rng.randint(1, 300) for _ in range(count)],
        [rng.randint(1, 90) for _ in range(count)],
        16,
        hash_ids=hashes,
    )
    priority = pl.Series([rng.randrange(3) for _ in range(count)])
    flags = {
        "async_scheduling": rng.random() < 0.5,
        "max_num_seqs": rng.choice([3, 30]),
        "max_num_batched_tokens": rng.choice([64, 2048]),
        "num_gpu_blocks_override": rng.choice([40, 900]),
        "replicas": rng.randint(1, 3),
        "scheduling_policy": rng.choice(["fcfs", "priority"]),
    }
    flags |= [
        {},
        {"pipeline_parallel_size": 2},
        {"prefill_replicas": 1},
        {"stream_interval": 4},
        {"kv_offloading_size": 0.1, "routing": "prefix-aware", "router_delay_s": 0.1},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}, "acceptance_rate": 0.5},
    ][seed % 6]
    load = rng.choice([Load(), Load(max_in_flight=20), Load(concurrency=9)])
    requests = replace(requests, requests=requests.requests.with_columns(priority=priority))
    return simulate(requests, load, deployment(**flags))


def test_phases_add_up_to_the_end_to_end_time(store_path):
    store = open_store(store_path)
    for seed in range(18):
        save_run(store, random_run(seed))
    rows = store.query(
        """SELECT e2e_ms, ttft_ms, preemptions, sum(ms) AS total, min(ms) AS least, list(phase) AS names,
               coalesce(sum(ms) FILTER (phase IN ('decode', 'preempted')), 0) AS later
           FROM requests JOIN request_phases USING (run_id, request_id)
           GROUP BY run_id, request_id, 1, 2, 3"""
    )
    assert rows.height == 18 * 60
    assert (rows["total"] - rows["e2e_ms"]).abs().max() < 1e-6
    assert rows["least"].min() > 0  # prefill, which is the rest, too
    assert rows["names"].explode().n_unique() == 8
    assert rows.filter(
        pl.col("later") > pl.col("e2e_ms") - pl.col("ttft_ms") + 0.002, preemptions=0
    ).is_empty()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"max_num_seqs": 4}, "sequence_slots"),
        ({"num_gpu_blocks_override": 120}, "kv_cache"),
        ({"max_num_batched_tokens": 32, "max_num_seqs": 32}, "token_budget"),
    ],
)
def test_what_is_inferred_from_samples_agrees_with_the_exact_phases(flags, cause):
    server = deployment(**flags)
    exact = simulate(workload([0.1 * i for i in range(100)], 400, 50), Load(), server).collect()
    config = server.replica.scheduler
    seen = Tables(with_gaps(exact.requests), exact.metrics, exact.preemptions)
    inferred = infer_phases(
        seen, config.max_num_seqs, server.replica.kv_tokens, config.max_num_batched_tokens
    )
    assert exact.phases[f"{cause}_us"].sum() > 100e6
    assert inferred[f"{cause}_us"].sum() == pytest.approx(exact.phases[f"{cause}_us"].sum(), rel=0.1)
    assert infer_phases(Tables(seen.requests), None, None)[f"{cause}_us"].null_count() == 100
