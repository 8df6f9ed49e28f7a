"""Each kind of experiment, from its example file, on the simulator."""

import json
from pathlib import Path

import pytest

from tracefit.analysis.metrics.slo import Slo
from tracefit.analysis.metrics.summary import Summary
from tracefit.analysis.whatif.capacity import find_capacity

SAMPLES = Path(__file__).parents[2] / "sample_traces"

FIXED_STEPS = """
[server]
kind = "simulator"
model = "llama-3.1-8b"
price_per_hour = 3.6
[server.flags]
step_ms = 10
token_ms = 0
num_gpu_blocks_override = 1000
max_model_len = 512
async_scheduling = false
"""


@pytest.mark.system
def test_a_sweep_finds_the_best_point_within_the_slo_and_a_knee(cli, sql):
    assert "SIMULATED: The best point within the SLO" in cli("run", SAMPLES / "sweep.toml").out
    points = sql("FROM sweep")
    assert len(points) == 14
    (best,) = (point for point in points if point["is_best"])
    assert best["output_tok_s"] == max(
        point["output_tok_s"] for point in points if point["slo_attainment"] >= 0.9
    )
    assert best["output_tok_s"] < max(point["output_tok_s"] for point in points)
    knees = [point for point in points if point["is_knee"]]
    assert len(knees) == 2 and all(4 < knee["concurrency"] < 512 for knee in knees)
    assert sql("FROM comparisons WHERE decision_eligible OR low_pct IS NOT NULL") == []


@pytest.mark.system
def test_a_grid_runs_every_combination_against_the_first(cli, sql):
    rows = cli("run", SAMPLES / "grid.toml", "--json").json["comparisons"]
    assert {row["baseline"] for row in rows} == {"max_num_batched_tokens=512 gpu_memory_utilization=0.3"}
    assert len(sql("SELECT DISTINCT max_num_batched_tokens, gpu_memory_utilization FROM cells")) == 6


@pytest.mark.system
def test_the_shape_map_keeps_shapes_apart_and_shows_the_published_directions(cli, sql):
    cli("run", SAMPLES / "shape_map.toml")
    cells = {(row["shape"], row["concurrency"]): row for row in sql("FROM shape_map")}
    assert len(cells) == 18
    assert cells["chat", 128]["preemptions"] == 0 < cells["reasoning", 128]["preemptions"]
    shares = {shape: row["traffic_share"] for (shape, _), row in cells.items()}
    assert sum(shares.values()) == pytest.approx(1)
    breakdown = sql(
        "SELECT shape, share FROM shape_breakdown WHERE workload LIKE 'limit%' AND load = 'concurrency=8'"
    )
    assert {row["shape"]: row["share"] for row in breakdown} == pytest.approx(
        {k: v for k, v in shares.items() if v}
    )


def test_ttft_bends_upward_from_8k_to_32k_prompts(cli, experiment):
    text = (
        '[workload]\nshapes = ["8000/10", "32000/10"]\nspread = 0\nconcurrency = 1\n[server]\nkind = '
        '"simulator"\nmodel = "llama-3.1-8b"\ngpu = "H100-SXM"'
    )
    short, long = cli("run", experiment(text), "--json").json["shape_map"]
    assert long["ttft_p50_ms"] > 4 * short["ttft_p50_ms"]


@pytest.mark.system
def test_static_batches_and_whole_prompts_show_the_published_directions(cli, sql):
    cli("run", SAMPLES / "static_batching.toml")
    rows = {(row["batching"], row["chunked_prefill"]): row for row in sql("FROM batching")}
    assert rows["static", True]["ttft_p50_ms"] > 3 * rows["continuous", True]["ttft_p50_ms"]
    assert rows["continuous", False]["worst_gap_p99_ms"] > rows["continuous", True]["worst_gap_p99_ms"]
    assert [row["preemptions"] for row in rows.values()] == [0] * 4


@pytest.mark.system
def test_the_preemption_example_names_each_victim(cli, sql):
    cli("run", SAMPLES / "preemption.toml")
    counted = sql("SELECT sum(preemptions) AS n FROM run_summary")
    assert counted[0]["n"] > 0
    assert (
        counted
        == sql("SELECT sum(preemptions) AS n FROM requests")
        == sql("SELECT count(*) AS n FROM preemptions WHERE basis = 'exact'")
    )


@pytest.mark.system
def test_capacity_is_the_rate_that_max_num_seqs_can_serve(cli, sql, experiment):
    # A request holds a seat for 10 steps of 10 ms, so a seat serves 10 a second. The log has 4 a second.
    text = (
        f'[workload]\ntrace = "trace.jsonl"\n{FIXED_STEPS}[grid]\nmax_num_seqs = [1, '
        "3]\n[protocol]\ncapacity = true\n[slo]\nttft_ms = 200"
    )
    result = cli("run", experiment(text, [(i / 4, 20, 10) for i in range(1000)]), "--json").json
    for row, seats in zip(result["capacity"], (1, 3), strict=True):
        assert (
            row["speed_low"] <= 2.5 * seats * 1.01
            and 2.5 * seats < row["speed_high"] <= 1.05 * row["speed_low"]
        )
        assert row["usd_per_m_output_low"] < 10 / seats < row["usd_per_m_output_high"] * 1.01
    (deciding,) = (row for row in result["comparisons"] if row["deciding"])
    assert (deciding["metric"], deciding["load"]) == ("usd_per_m_output", "capacity")
    assert deciding["change_pct"] == pytest.approx(-66.7, abs=2)
    assert len(sql("FROM run_summary WHERE cost_basis = 'capacity'")) == 2


@pytest.mark.parametrize(
    ("figures", "speed", "note"),
    [
        (
            lambda s: {"slo_attainment": 1.0, "overloaded": s > 3},
            3,
            None,
        ),  # a growing queue, within the limits so far
        (lambda s: {"slo_attainment": 0.5}, None, "not shown to hold"),
        (lambda s: {"slo_attainment": 1.0, "duration_s": 100 / s + 20}, 5, "longer window"),
    ],
)
def test_a_search_does_not_trust_what_cannot_last(figures, speed, note):
    def probe(s):
        return Summary(100, 0, 1, 1, **{"span_s": 100 / s, "duration_s": 100 / s} | figures(s))

    found = find_capacity(probe, Slo(ttft_ms=1))
    assert found.speed is None if speed is None else found.speed <= speed < found.failed_speed
    assert found.note is None if note is None else note in found.note


@pytest.mark.system
def test_blocks_split_a_position_and_a_second_execution_stays_apart(cli, sql, experiment):
    path = experiment(
        f'[workload]\ntrace = "trace.jsonl"\nconcurrency = 2\n{FIXED_STEPS}[grid]\nmax_num_seqs = [1, '
        "2]\n[protocol]\nblocks = 2"
    )
    cli("run", path)
    cli("run", path)
    assert [
        tuple(r.values())
        for r in sql("SELECT position, block, requests FROM run_summary WHERE execution = 2 ORDER BY ALL")
    ] == [(1, 1, 4), (1, 2, 4), (2, 1, 4), (2, 2, 4)]
    assert sql("SELECT execution, round(change_pct) AS pct FROM comparisons WHERE deciding") == [
        {"execution": 2, "pct": 100}
    ]
    cli("delete", "experiment", "trial")
    assert sql("FROM comparison_history") == sql("FROM runs") == sql("FROM experiments") == []


def test_a_dry_run_gives_ceilings_with_no_traffic_and_no_key(cli, sql, server, experiment):
    text = (
        '[workload]\ntrace = "trace.jsonl"\nconcurrency = 2\n[server]\nkind = "url"\nurl = '
        f'"{server.url}"\napi_key = "UNSET_KEY"\nprice_per_hour = '
        "3600\n[configs.b]\n[configs.c]\nmax_num_seqs = 8"
    )
    plan = cli("run", experiment(text), "--dry-run", "--json").json
    assert plan["order"] == ["b", "c"] * 3
    assert (plan["requests"], plan["prompt_tokens"], plan["output_tokens"]) == (
        6 * 11,
        6 * 11 * 20,
        6 * (8 * 25 + 3 * 16),
    )
    assert plan["usd"] == pytest.approx(plan["seconds"])
    assert server.bodies == sql("FROM runs") == []


# The nightly example needs yesterday's logs; tests/flows runs it. The prices are no experiment.
EXAMPLES = sorted({*SAMPLES.glob("*.toml")} - {SAMPLES / "nightly.toml", SAMPLES / "demo_prices.toml"})


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_every_example_file_is_valid(cli, path):
    assert json.loads(cli("run", path, "--dry-run", "--json").out)["requests"] > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("concurency = 2", "Did you mean concurrency?"),
        ("rounds = 2", "belongs under [protocol]"),
        ("concurrency = 0", "greater than 0"),
        ('[protocol]\nmetric = "failed"', "no verdict"),
        ("[protocol]\ncapacity = true", "needs an [slo]"),
        ("[configs.a]\napi_key = 'sk-secret'", "never written"),
        ("[configs.a]\nmax_model_len = 30", "8 of 8 requests exceed"),
        (
            "[grid]\na = [1,2,3,4,5,6]\nb = [1,2,3,4,5,6]\nc = [1,2,3,4,5,6]\nd = [1,2,3,4,5,6]",
            "limit is 1,000",
        ),
        ("= 3", "not TOML"),
    ],
)
def test_a_bad_file_is_refused_with_its_remedy(cli, experiment, change, message):
    error = cli("run", experiment(f'{FIXED_STEPS}[workload]\ntrace = "trace.jsonl"\n{change}'), status=2).err
    assert message in error
    assert "sk-secret" not in error
