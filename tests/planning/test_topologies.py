"""Plans over parallel layouts, pools and drafts, and on hardware that was never measured."""

import pytest

from tracefit.analysis.planning.space import layouts, replica_sizes
from tracefit.replay.deployment.serve_line import to_words
from tracefit.replay.simulator.fleet import Deployment
from tracefit.replay.simulator.speculation import with_fewer_tokens

SLO = ("--ttft-ms", 2000, "--tpot-ms", 50, "--max-num-seqs", 64, "--max-num-batched-tokens", 8192, "--json")
SHORT = {"tensor-parallel-size": "tp", "pipeline-parallel-size": "pp", "data-parallel-size": "dp"}


@pytest.mark.parametrize(
    ("model", "pinned", "expected"),
    [
        ("llama-3.1-8b", {}, "tp1 tp2 tp4 tp8 tp8pp2 tp8pp4"),
        ("llama-3.1-8b", {"tensor_parallel_size": 2}, "tp2"),
        (
            "mixtral-8x7b",
            {"tensor_parallel_size": 4},
            "tp4 tp4ep tp4dp2ep tp4dp4ep tp4dp8ep tp4dp16ep tp4dp32ep",
        ),
        ("mixtral-8x7b", {"enable_expert_parallel": False}, "tp1 tp2 tp4 tp8 tp8pp2 tp8pp4"),
    ],
)
def test_layouts_keep_what_is_pinned(model, pinned, expected):
    base = Deployment.from_flags(model, "H100", pinned, check=False)
    found = " ".join("".join(to_words(each)) for size in replica_sizes(base) for each in layouts(base, size))
    for name, short in (SHORT | {"enable-expert-parallel": "ep"}).items():
        found = found.replace(f"--{name}", short)
    assert found == expected


def test_a_mixture_of_experts_is_tried_in_each_layout_and_its_gpus_are_counted(cli, busy_log):
    plan = cli("plan", busy_log, "--model", "mixtral-8x7b", "--gpu", "H100", "--limit", 300, *SLO).json
    rows = [row for row in plan["candidates"] if row["gpus_per_replica"] == 2]
    assert {
        (row["tensor_parallel_size"], row["data_parallel_size"], row["expert_parallel"]) for row in rows
    } == {
        (2, 1, False),
        (2, 1, True),
        (1, 2, True),
    }
    for row in rows:
        assert row["usd_per_hour"] == pytest.approx(2.99 * row["gpu_count"]) == 2.99 * 2 * row["replicas"]
        assert ("--enable-expert-parallel" in row["serve_command"]) == row["expert_parallel"]


def test_pools_and_shorter_drafts_are_tried_when_asked(cli, busy_log):
    drafting = (
        "--speculative-config",
        '{"method": "ngram", "num_speculative_tokens": 2}',
        "--acceptance-rate",
        0.375,
    )
    words = ("--model", "llama-3.1-8b", "--gpu", "L40S", "--tensor-parallel-size", 1, "--limit", 300, *SLO)
    rows = cli("plan", busy_log, *words, *drafting, "--search-speculation", "--disaggregate").json[
        "candidates"
    ]
    assert {row["speculative_tokens"] for row in rows} == {0, 1, 2}
    pooled = [row for row in rows if row["prefill_replicas"]]
    assert pooled
    assert [row["gpu_count"] for row in pooled] == [
        row["replicas"] + row["prefill_replicas"] for row in pooled
    ]
    assert '"kv_role": "kv_consumer"' in pooled[0]["serve_command"]
    assert '"kv_role": "kv_producer"' in pooled[0]["prefill_serve_command"]
    # Half of first tokens and a quarter of second ones make 0.375.
    assert with_fewer_tokens({}, 0.375, 2, 1)["acceptance_rate"] == 0.5


def test_unmeasured_hardware_competes_at_the_slow_end_of_its_wider_range(cli, busy_log, tmp_path):
    (tmp_path / "prices.toml").write_text("[MI300X]\nprice_per_hour = 0.1\n[H100]\nprice_per_hour = 3\n")
    words = ("--model", "llama-3.1-8b", "--gpu-file", tmp_path / "prices.toml", "--limit", 300, *SLO)
    plan = cli("plan", busy_log, *words).json
    best, measured = plan["candidates"][0], next(row for row in plan["candidates"] if row["gpu"] != "MI300X")
    assert (best["gpu"], best["held_back"]) == ("MI300X", False)
    assert best["slow_factor"] > measured["slow_factor"]
    assert "no server was measured with the GPU MI300X" in plan["answers"][1]
