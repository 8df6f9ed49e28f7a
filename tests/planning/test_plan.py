"""`plan` as users run it. With a given step time its answers can be worked out by hand."""

import shlex
import tomllib
from pathlib import Path

import numpy as np
import pytest

from tests.rental.runpod import H200, StandIn

LLAMA = ("--model", "llama-3.1-8b")
ONE_CONFIG = ("--max-num-seqs", 64, "--max-num-batched-tokens", 2048, "--tensor-parallel-size", 1)
SLO = ("--ttft-ms", 600, "--tpot-ms", 50)
# One request at a time, for 10 steps of 100 ms: a replica serves one a second.
SERIAL = (
    *LLAMA, "--ttft-ms", 150, "--step-ms", 100, "--no-async-scheduling", "--max-num-seqs", 1,
    "--max-num-batched-tokens", 2048, "--tensor-parallel-size", 1,
)  # fmt: skip


def test_the_fleet_and_its_costs_are_those_of_a_hand_calculation(cli, sql, steady, prices):
    plan = cli("plan", steady, *SERIAL, "--gpu-file", prices, "--api-price", "0.5/1", "--json").json
    best, second = plan["candidates"]
    assert (best["gpu"], best["replicas"], best["usd_per_hour"], best["usd_per_month"]) == (
        "L40S",
        4,
        4,
        2920,
    )
    assert (second["gpu"], second["usd_per_hour"], second["price_source"]) == (
        "H100-SXM",
        14,
        "your GPU file",
    )
    assert best["usd_per_m_output"] == pytest.approx(4 / (35 * 3600) * 1e6)
    assert 4 / 3.5 / 1.05 <= best["headroom"] <= 4 / 3.5
    assert (best["slo_attainment"], best["limited_by"]) == (1, "max_num_seqs")
    api_per_hour = 3.5 * 3600 * (100 * 0.5 + 10 * 1) / 1e6
    assert plan["api_usd_per_month"] == pytest.approx(730 * api_per_hour)
    # A replica for $1 an hour carries 1 / 1.1 requests a second, for which the API takes $0.20.
    assert plan["api_break_even"] is None
    assert "--step-ms" not in best["serve_command"]
    assert sql("SELECT gpu, source, replicas FROM plan_candidates")[0] == {
        "gpu": "L40S",
        "source": "simulated",
        "replicas": 4,
    }


@pytest.mark.system
def test_prices_come_from_the_catalogue_unless_the_user_has_their_own(cli, steady, tmp_path, monkeypatch):
    (tmp_path / "ours.toml").write_text("[H100]\nprice_per_hour = 5\n")
    words = ("plan", steady, *SERIAL, "--prices", "runpod", "--gpu-file", tmp_path / "ours.toml", "--json")
    with StandIn(tmp_path / "pods") as runpod:
        runpod.prices[H200] = 1.25
        monkeypatch.setenv("TRACEFIT_RUNPOD_URL", runpod.url)
        assert "RUNPOD_API_KEY" in cli(*words, status=2).err
        monkeypatch.setenv("RUNPOD_API_KEY", runpod.key)
        rows = cli(*words).json["candidates"]
    assert [
        (row["gpu"], row["gpu_price_per_hour"], row["price_source"].partition(",")[0]) for row in rows
    ] == [
        ("H200-SXM", 1.25, "runpod catalogue"),
        ("H100-PCIe", 2.19, "runpod catalogue"),
        ("H100-SXM", 5, "your GPU file"),
    ]


def test_the_saving_has_the_range_of_the_fleet(cli, busy_log, prices):
    plan = cli(
        "plan",
        busy_log,
        *LLAMA,
        *SLO,
        *ONE_CONFIG,
        "--gpu",
        "L40S",
        "--gpu-file",
        prices,
        "--current",
        "2xH100",
        "--json",
    ).json
    best = plan["candidates"][0]
    savings = [plan[f"saving_usd_per_month{end}"] for end in ("", "_expected", "_fast")]
    assert savings == [(7 - best[f"replicas{end}"]) * 730 for end in ("", "_expected", "_fast")]
    assert savings[0] < savings[2]
    assert f"${savings[0]:,.0f} a month (${savings[1]:,.0f} at the middle of the range" in " ".join(
        plan["answers"]
    )


@pytest.mark.parametrize(("headroom", "replicas"), [((), 12), (("--headroom", 0), 11)])
def test_speed_headroom_and_spares(cli, steady, headroom, replicas):
    """10.5 requests a second need 11 replicas, and a tenth more need 12."""
    result = cli("plan", steady, *SERIAL, *headroom, "--gpu", "l4", "--speed", 3, "--spares", 2, "--json")
    best = result.json["candidates"][0]
    assert (best["replicas"], best["usd_per_hour"]) == (replicas + 2, pytest.approx((replicas + 2) * 0.45))
    assert "example price, December 2026" in result.err


@pytest.mark.parametrize(
    ("price", "today", "advice", "decision"),
    [
        (1.96, "4xH100", "stay", "A tie: stay on today's 4 H100-SXM GPUs, at $5,840 a month"),
        (
            1.96,
            "6xH100",
            "resize",
            "Stay on H100-SXM and run 4 H100-SXM GPUs, at $5,840 a month: moving to L40S is a tie",
        ),
        (1.8, "4xH100", "move", "Run 4 L40S GPUs, at $5,256 a month"),
    ],
    ids=["stay", "resize", "move"],
)
def test_a_saving_of_two_percent_is_a_tie_in_the_headline_and_one_of_ten_is_not(
    cli, sql, steady, tmp_path, price, today, advice, decision
):
    (tmp_path / "ours.toml").write_text(f"[L40S]\nprice_per_hour = {price}\n[H100]\nprice_per_hour = 2\n")
    out = cli(
        "plan",
        steady,
        *SERIAL,
        "--gpu-file",
        tmp_path / "ours.toml",
        "--current",
        f"{today} --routing least-loaded",
    ).out
    assert " ".join(out.split()).startswith(f"SIMULATED: {decision}")
    assert sql("SELECT advice FROM plans") == [{"advice": advice}]
    assert max(map(len, out.splitlines())) <= 100 and len(out.splitlines()) <= 28
    assert "vllm serve meta-llama/Llama-3.1-8B-Instruct" in out


@pytest.mark.system
def test_the_saving_against_today_is_told_apart_from_mere_resizing(cli, steady, prices):
    plan = cli(
        "plan",
        steady,
        *SERIAL,
        "--gpu-file",
        prices,
        "--current",
        "6 x H100 --routing least-loaded",
        "--json",
    ).json
    assert (plan["current_usd_per_month"], plan["current_meets_slo"]) == (6 * 3.5 * 730, True)
    assert (plan["saving_usd_per_month"], plan["verdict"]) == ((21 - 4) * 730, "cheaper")
    assert (plan["break_even_gpu_price"], plan["resized_replicas"], plan["resized_break_even_gpu_price"]) == (
        21 / 4,
        4,
        3.5,
    )
    assert [plan[f"saving_by_{step}"] / 730 for step in ("resizing", "retuning", "moving")] == [7, 0, 10]
    assert any("no latencies" in warning for warning in plan["warnings"])
    short = cli(
        "plan", steady, *SERIAL, "--gpu-file", prices, "--current", "2xL40S --routing least-loaded"
    ).out
    assert "Today's fleet misses the SLO: 99.7% of requests are too slow" in " ".join(short.split())
    assert "$1,460 more than today's $1,460" in short


@pytest.mark.system
def test_todays_error_against_the_log_is_shown_first(cli, tmp_path):
    log = tmp_path / "prod.csv"
    log.write_text(
        "timestamp,prompt_tokens,output_tokens,ttft_ms,latency_ms\n"
        + "".join(f"{1_700_000_000 + i},100,10,200,2000\n" for i in range(50))
    )
    words = ("plan", log, *SERIAL, "--gpu", "L4", "--current", "3xL4")
    result = cli(*words)
    assert result.out.index("Risk: 50% off today") < result.out.index("vllm serve")
    assert "off by -50% on today's ttft_p50_ms" in result.err
    assert {round(row["error_pct"]) for row in cli(*words, "--json").json["current_errors"]} == {-50}


@pytest.mark.system
def test_the_peak_decides_and_hours_are_sized_one_by_one(cli, trace_file):
    # Quiet for three hours, but for twenty minutes at 2.5 requests a second in the second.
    times = [*np.arange(0, 4000, 20.0), *np.arange(4000, 5200, 0.4), *np.arange(5220, 10_800, 20.0)]
    plan = cli(
        "plan", trace_file([(t, 100, 10) for t in times]), *SERIAL, "--gpu", "A10G", "--hourly", "--json"
    ).json
    assert (plan["workload"], plan["candidates"][0]["replicas"], plan["hourly_replicas"]) == (
        "window=busiest:10m",
        3,
        [1, 3, 1],
    )
    # Two replicas start 300 s before their hour.
    assert plan["hourly_usd_per_month"] == pytest.approx((5 + 2 / 12) / 3 * 730, rel=0.005)
    assert (plan["hourly_slo_attainment"], plan["reserved_replicas"]) == (1, 1)
    assert plan["reserved_usd_per_month"] == pytest.approx((0.7 + 2 * 13 / 36) * 730, rel=0.005)
    # An autoscaler leaves one replica alone with the surge for over 300 s: at least 750 of 3,479 requests.
    assert 479 / 3479 <= plan["autoscaled_slo_attainment"] < 1 - 750 / 3479
    assert (plan["autoscaled_meets_slo"], plan["autoscaled_cold_starts"]) == (False, 2)
    assert (3 + 2 / 3) / 3 * 730 < plan["autoscaled_usd_per_month"] < plan["hourly_usd_per_month"]


@pytest.mark.system
def test_bursts_outside_the_busiest_window_count_too(cli, trace_file):
    times = [*np.arange(0, 600, 1.25), *np.repeat(np.arange(1000, 2000, 20.0), 5)]
    plan = cli("plan", trace_file([(t, 100, 10) for t in times]), *SERIAL, "--gpu", "L4", "--json").json
    assert plan["candidates"][0]["replicas"] == 5


@pytest.mark.system
def test_a_row_can_be_simulated_again_from_its_flags(cli, busy_log):
    best = cli("plan", busy_log, *LLAMA, *SLO, *ONE_CONFIG, "--gpu", "L40S", "--json").json["candidates"][0]
    run = cli(
        "simulate",
        busy_log,
        *LLAMA,
        *SLO,
        "--gpu",
        best["gpu"],
        "--replicas",
        best["replicas"],
        *best["flags"],
        "--json",
    ).json
    for column in ("slo_attainment", "ttft_p95_ms", "tpot_p95_ms", "peak_kv_usage", "preemptions"):
        assert best[column] == pytest.approx(run[column], rel=1e-4)
    assert shlex.split(best["serve_command"]) == [
        "vllm",
        "serve",
        "meta-llama/Llama-3.1-8B-Instruct",
        *best["flags"],
    ]
    assert best["replicas"] >= best["replicas_expected"] >= best["replicas_fast"]


@pytest.mark.system
def test_the_safe_range_of_seats_ends_where_the_slo_does(cli, steady):
    # Steps do not slow with the batch, so one replica needs a seat for each of the 3.5 requests in flight.
    words = (
        "--step-ms",
        100,
        "--ttft-ms",
        350,
        "--gpu",
        "L4",
        "--max-model-len",
        4096,
        "--headroom",
        0,
        "--max-num-batched-tokens",
        512,
    )
    plan = cli("plan", steady, *LLAMA, *words, "--json").json
    assert (plan["safe_max_num_seqs_low"], plan["safe_max_num_seqs_high"]) == (4, 512)
    assert {row["tensor_parallel_size"] for row in plan["candidates"]} == {1}  # more GPUs cannot cost less


@pytest.mark.system
def test_results_are_reused_at_new_prices_but_not_for_other_work(cli, steady, prices):
    def counts(*more):
        plan = cli("plan", steady, *SERIAL, "--gpu", "L40S,H100", *more, "--json").json
        return plan["simulated"], plan["reused"], plan["candidates"][0]["usd_per_hour"]

    assert [counts(), counts("--gpu-file", prices), counts("--speed", 2.1)] == [
        (2, 0, 3.8),
        (0, 2, 4),
        (2, 0, 8.55),
    ]


@pytest.mark.system
def test_lower_precision_is_opt_in_and_marked(cli, busy_log):
    words = ("plan", busy_log, *LLAMA, *SLO, *ONE_CONFIG, "--gpu", "L40S", "--limit", 300)
    assert [row["quality_untested"] for row in cli(*words, "--json").json["candidates"]] == [False]
    result = cli(*words, "--lower-precision")
    assert "L40S TP1 fp8 fp8-KV*" in result.out
    assert "was not tested: evaluate" in result.err


@pytest.mark.system
def test_when_nothing_meets_the_slo_the_closest_is_named_with_the_reason(cli, busy_log):
    words = ("plan", busy_log, *ONE_CONFIG, "--gpu", "L4,L40S", "--limit", 200)
    plan = cli(*words, *LLAMA, "--tpot-ms", 10, "--json").json
    assert plan["candidates"] == []
    assert "Closest is L40S TP1, limited by decode speed. No number of replicas helps" in plan["answers"][0]
    assert "With 1 replica" in cli(*words, *LLAMA, *SLO, "--replicas", 1).out
    assert "do not fit" in cli(*words, "--model", "llama-3.3-70b", *SLO).out
    # An idle L40S takes about 23 ms a token, and 28 at the slow end.
    assert "Nothing is sure to meet the SLO" in cli(*words, *LLAMA, "--tpot-ms", 26).out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "needs an SLO"),
        ((*SLO, "--gpu", "H300"), "Unknown GPU"),
        ((*SLO, "--current", "twelve H100s"), "REPLICASxGPU"),
        ((*SLO, "--current", "2xH100 --max-num-seq 4"), "Did you mean max_num_seqs"),
        ((*SLO, "--current", "2xH100 -tp 3"), "would not start"),
        ((*SLO, "--api-price", "cheap"), "INPUT/OUTPUT"),
        ((*SLO, "--api-price", "0.6/0.06/2.4"), "cannot cost more"),
        (("--slo", "absent.toml"), "an SLO file"),
        ((*SLO, "--growth", "nan"), "growth"),
        ((*SLO, "--max-model-len", 50), "exceed max_model_len"),
        ((*SLO, "--limit", 1), "arrive over time"),
        ((*SLO, "--loop"), "--server"),
    ],
)
def test_bad_questions_are_refused(cli, steady, words, message):
    assert message in cli("plan", steady, *LLAMA, *words, status=2).err


@pytest.mark.system
def test_verify_writes_what_the_busiest_replica_got(cli, sql, trace_file, tmp_path):
    # Round robin over two replicas gives every long prompt to the second.
    log = trace_file([(i * 0.7, 1000 if i % 2 else 10, 10) for i in range(2000)])
    words = (
        *SERIAL,
        "--gpu",
        "H100,L4",
        "--max-model-len",
        4096,
        "--routing",
        "round-robin",
        "--verify",
        "--out",
        tmp_path / "checks",
    )
    plan = cli("plan", log, *words, "--json").json
    assert len(plan["verify"]) == 2
    content = tomllib.loads(Path(plan["verify"][0]).read_text())
    assert content["server"] == {
        "kind": "runpod",
        "model": "meta-llama/Llama-3.1-8B-Instruct",
        "gpu": "L4",
        "gpu_count": 1,
        "disk_gb": 17 + 60,
    }
    assert content["configs"]["finalist"]["max_num_seqs"] == 1
    (share,) = sql(
        "SELECT min(prompt_tokens) AS least, count(*) AS n FROM trace_requests WHERE trace = "
        f"'{content['name']}'"
    )
    assert share["least"] == 1000
    dry = cli("run", plan["verify"][0], "--dry-run", "--json").json
    assert dry["requests"] >= share["n"] >= 429
