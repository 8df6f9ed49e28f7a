"""Each reason not to act on a verdict, planted alone in six otherwise clean positions."""

import datetime

import pytest

from tests.made_runs import made_run, request
from tracefit.analysis.comparison.compare import compare_experiment, find_execution
from tracefit.analysis.store import open_store
from tracefit.analysis.store.runs import Label, save_run
from tracefit.replay.core.diagnostic import Diagnostic
from tracefit.replay.workload.options import Load


def verdicts(store_path, change=None, limits=(1, 8), load=None):
    """The regression's rows by metric. `change(position, requests, info)` spoils a position in place."""
    store, key = open_store(store_path), {"experiment": "e", "execution": 1}
    now = datetime.datetime.now(datetime.UTC)
    store.append_row(
        "experiments",
        key | {"started_at": now, "configs": ["b", "c"], "positions": 6, "varied": ["max_num_seqs"]},
    )
    for position in range(1, 7):
        config, flags = "cb"[position % 2], {"max_num_seqs": limits[1 - position % 2]}
        pace = (2 if config == "b" else 1) + position**2 / 1000
        requests = [request(0, [100 * pace, 200 * pace]) for _ in range(4)]
        info = {
            "requested_config": flags,
            "effective_config": dict(flags),
            "engine_version": "0.35.0",
            "gpu_uuid": "GPU-1",
            "model_revision": "abc",
        }
        if change:
            change(position, requests, info)
        run = made_run(requests, load or Load(concurrency=4), **info)
        run_id = save_run(store, run, Label("e", 1, config, position, 1, price_per_hour=1))
        store.append_row(
            "positions", key | {"position": position, "config": config, "started": True, "run_ids": [run_id]}
        )
    return {
        row["metric"]: row
        for row in compare_experiment(store, find_execution(store, "e"))
        if row["method"] == "drift_regression"
    }


def test_clean_positions_are_eligible(store_path):
    row = verdicts(store_path)["output_tok_s"]
    assert (row["deciding"], row["verdict"], row["decision_eligible"], row["reasons"]) == (
        True,
        "better",
        True,
        [],
    )


@pytest.mark.parametrize(
    ("in_request", "in_info", "reason", "void"),
    [
        ({"status": "http_500"}, {}, "1 requests failed", False),
        ({"prompt_tokens": 7}, {}, "Unequal work", False),
        ({"late_us": 90_000}, {}, "client fell behind", False),
        ({}, {"unverified": ["max_num_seqs"]}, "Unverified config", False),
        ({}, {"source": "emulated"}, "emulated, not measured", False),
        ({}, {"warnings": [Diagnostic("Any words.", "other_traffic")]}, "had other traffic", False),
        ({}, {"warnings": [Diagnostic("Any words.", "any", "error")]}, "c cannot be used: Any words.", False),
        ({"status": "short_output"}, {}, "cannot force the length", True),
        ({}, {"engine_version": "0.36.0"}, "engine_version changed", True),
        ({}, {"gpu_uuid": "GPU-2"}, "gpu_uuid changed", True),
        ({}, {"model_revision": "def"}, "model_revision changed", True),
        ({}, {"effective_config": {"max_num_seqs": 8, "block_size": 32}}, "block_size changed", True),
    ],
)
@pytest.mark.system
def test_one_spoilt_position_gives_its_reason(store_path, in_request, in_info, reason, void):
    def change(position, requests, info):
        if position == 4:
            requests[0] |= in_request
            info |= in_info

    row = verdicts(store_path, change)["ttft_p50_ms"]
    assert not row["decision_eligible"]
    assert reason in row["reasons"][0]
    assert row["verdict"] == ("inconclusive" if void else "better")


def test_a_load_below_both_settings_does_not_exercise_the_flag(store_path):
    (reason,) = verdicts(store_path, limits=(4, 8))["output_tok_s"]["reasons"]
    assert "too low to exercise max_num_seqs" in reason


def test_with_recorded_timing_latency_decides_and_cost_is_not_to_be_trusted(store_path):
    rows = verdicts(store_path, load=Load())
    assert rows["ttft_p95_ms"]["deciding"] and rows["ttft_p95_ms"]["decision_eligible"]
    assert "same tokens in the same time" in rows["usd_per_m_output"]["reasons"][0]


def test_a_positions_percentile_is_that_of_all_its_blocks_requests(store_path):
    """Both configs have the same 100 waits. Only in one do the ten long ones fall into one block."""
    store, key = open_store(store_path), {"experiment": "e", "execution": 1}
    about = {"started_at": datetime.datetime.now(datetime.UTC), "configs": ["b", "c"], "positions": 2}
    store.append_row("experiments", key | about | {"varied": ["max_num_seqs"]})
    for position, (config, long_ones) in enumerate((("b", (10, 0)), ("c", (5, 5))), 1):
        blocks = ([request(0, [1000 if i < count else 100]) for i in range(50)] for count in long_ones)
        ids = [
            save_run(store, made_run(rows), Label("e", 1, config, position, n))
            for n, rows in enumerate(blocks, 1)
        ]
        store.append_row(
            "positions", key | {"position": position, "config": config, "started": True, "run_ids": ids}
        )
    (row,) = (row for row in compare_experiment(store, find_execution(store, "e")) if row["deciding"])
    assert (row["metric"], row["baseline_value"], row["value"]) == (
        "ttft_p95_ms",
        pytest.approx(1000),
        pytest.approx(1000),
    )
    assert (
        store.query("SELECT ttft_p50_ms, ttft_p95_ms, requests FROM cells").rows() == [(100, 1000, 100)] * 2
    )
