"""What a fleet is billed, and its cost at other volumes."""

import json

import numpy as np
import pytest

from tests.planning.test_plan import LLAMA, ONE_CONFIG, SERIAL, SLO
from tracefit.analysis.whatif.bill import bill_of
from tracefit.replay.simulator.fleet import Deployment


def gpu_file(tmp_path, **keys):
    (tmp_path / "gpus.toml").write_text(
        "[H100]\n" + "".join(f"{key} = {value}\n" for key, value in keys.items())
    )
    return tmp_path / "gpus.toml"


@pytest.mark.parametrize(
    ("keys", "flags", "usd"),
    [
        ({}, {}, 10 * 4),
        ({"reserved_price_per_hour": 3, "spot_price_per_hour": 1}, {}, 10 * 3),
        ({"gpus_per_node": 8}, {}, 16 * 4),
        ({"gpus_per_node": 3}, {}, 15 * 4),  # each replica of two strands the third GPU of its node
        ({"gpus_per_node": 8, "owned": 8, "owned_price_per_hour": 0.5}, {}, 8 * 0.5 + 8 * 4),
        ({"owned": 12}, {}, 0),
        ({"host_memory_price_per_gib_hour": 0.01}, {"kv_offloading_size": 100}, 10 * 4 + 5 * 100 * 0.01),
    ],
    ids=str,
)
def test_five_replicas_of_two_gpus_are_billed_as_worked_out_by_hand(tmp_path, keys, flags, usd):
    flags = flags | {"replicas": 5, "tensor_parallel_size": 2}
    fleet = Deployment.from_flags(
        "llama-3.1-8b", "H100", flags, gpu_file=gpu_file(tmp_path, price_per_hour=4, **keys)
    )
    assert bill_of(fleet).usd_per_hour == usd


def test_owned_gpus_win_unless_too_few_are_available(cli, steady, tmp_path):
    """Four replicas are needed, and an L40S costs $0.95."""

    def planned(**keys):
        prices = gpu_file(tmp_path, price_per_hour=3, spot_price_per_hour=1, **keys)
        return cli("plan", steady, *SERIAL, "--gpu", "H100,L40S", "--gpu-file", prices, "--json").json

    best = planned(owned=3)["candidates"][0]
    assert (best["gpu"], best["rented_gpus"], best["usd_per_month"], best["usd_per_month_spot"]) == (
        "H100-SXM",
        1,
        2190,
        730,
    )
    assert planned(owned=4)["candidates"][0]["usd_per_month"] == 0
    short = planned(owned=3, available=3)
    assert [row["gpu"] for row in short["candidates"]] == ["L40S"]
    assert "It needs 4 H100-SXM GPUs, and 3 are available." in " ".join(short["answers"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"spot_price_per_hour": 1}, "needs the on-demand price_per_hour"),
        ({"owned": 4, "available": 2}, "below owned"),
    ],
)
def test_prices_that_do_not_fit_together_are_refused(cli, steady, tmp_path, keys, message):
    error = cli("plan", steady, *SERIAL, "--gpu-file", gpu_file(tmp_path, **keys), status=2).err
    assert message in " ".join(error.split())


@pytest.mark.system
def test_the_break_even_and_the_curve_are_those_of_plans_at_their_volumes(cli, busy_log, prices):
    """Two spares make a small fleet dear, so the fleet of today says little about the break-even."""
    words = (
        "plan",
        busy_log,
        *LLAMA,
        *SLO,
        *ONE_CONFIG,
        "--gpu",
        "L40S",
        "--gpu-file",
        prices,
        "--spares",
        2,
    )
    unpriced = cli(*words, "--json").json
    usd = unpriced["candidates"][0]["usd_per_month"]
    price = 0.85 * usd / unpriced["tokens_per_month"] * 1e6
    words += ("--api-price", f"{price:.6f}/{price:.6f}", "--json")
    plan = cli(*words).json
    volume = plan["api_break_even"]
    assert volume > usd / plan["api_usd_per_month"] > 1
    assert plan["api_break_even_tokens_per_month"] == pytest.approx(volume * plan["tokens_per_month"])

    def cost_over_the_apis(growth):
        there = cli(*words, "--growth", growth).json
        return there["candidates"][0]["usd_per_month"] / there["api_usd_per_month"]

    assert 0.97 < cost_over_the_apis(volume) <= 1
    assert cost_over_the_apis(1.3 * volume) <= 1
    doubled = cli(*words, "--growth", 2).json["candidates"][0]
    (point,) = (each for each in plan["cost_curve"] if each["volume"] == 2)
    assert (point["replicas"], point["usd_per_month"]) == (doubled["replicas"], doubled["usd_per_month"])


@pytest.mark.system
def test_todays_fleet_runs_out_where_a_simulation_of_more_users_misses(cli, busy_log):
    plan = cli(
        "plan", busy_log, *LLAMA, *SLO, *ONE_CONFIG, "--gpu", "H100", "--current", "3xH100", "--json"
    ).json
    words = (
        "simulate",
        busy_log,
        *LLAMA,
        *SLO,
        *ONE_CONFIG,
        "--gpu",
        "H100",
        "--replicas",
        3,
        "--routing",
        "random",
    )
    at, beyond = (
        cli(*words, "--growth", plan["current_runs_out_at"] * more, "--json").json for more in (1, 1.15)
    )
    assert at["slo_attainment"] >= 0.95 > beyond["slo_attainment"]


@pytest.mark.system
@pytest.mark.parametrize("window", [(), ("--window", "10m:4m")], ids=str)
def test_cache_explain_and_plan_find_the_same_fleet_and_no_lossy_one_unasked(cli, tmp_path, window):
    """Twenty minutes of agents, whose turns each add a block to the session's context."""
    rng = np.random.default_rng(0)
    rows = [
        {
            "timestamp": round(1000 * (start + 15 * turn)),
            "input_length": 512 * (8 + turn),
            "output_length": 40,
        }
        | {"hash_ids": [100 * session + block for block in range(8 + turn)]}
        for session, start in enumerate(rng.uniform(0, 1200, 500))
        for turn in range(6)
    ]
    (tmp_path / "agents.jsonl").write_text(
        "\n".join(map(json.dumps, sorted(rows, key=lambda row: row["timestamp"])))
    )
    words = (tmp_path / "agents.jsonl", *LLAMA, "--ttft-ms", 1200, *ONE_CONFIG, "--gpu", "L40S", *window)
    words += ("--routing", "round-robin", "--json")
    plan, cache, explained = (cli(job, *words).json for job in ("plan", "cache", "explain"))
    best, unchanged = plan["candidates"][0], cache["options"][0]
    assert best["replicas"] == unchanged["replicas"] == explained["resized_replicas"] > 1
    assert best["usd_per_month"] == unchanged["usd_per_month"]
    assert "fp8" not in json.dumps([plan["candidates"], cache["options"], explained["incidents"]])
    offload = next(each for each in cache["options"] if each["change"] == "CPU offload")
    assert offload["flags"] == {"kv_offloading_size": 67}  # one and a half times an L40S's 44.4 GiB
    assert offload["usd_per_month"] == pytest.approx(offload["replicas"] * 730 * (0.95 + 67 * 0.005))
    assert ("the chosen window alone" in " ".join(plan["answers"])) == bool(window)
    if window:
        assert "fp8 KV cache" in [
            each["change"] for each in cli("cache", *words, "--lower-precision").json["options"]
        ]
