"""What a planner signs: every hour, the router, the parts of a saving, and no silent change."""

import json
import shlex
import subprocess

import numpy as np
import pytest

from tests.planning.test_plan import LLAMA, ONE_CONFIG, SERIAL, SLO
from tracefit.analysis.document.model import Document
from tracefit.analysis.document.result import to_text


@pytest.fixture
def agents(tmp_path):
    """60 sessions of 8 turns, 20 s apart. Each turn adds a block of 512 tokens to a context of 12 blocks."""
    rows = [
        {
            "timestamp": 1000 * (session + 20 * turn),
            "input_length": 512 * (12 + turn),
            "output_length": 20,
            "hash_ids": [100 * session + block for block in range(12 + turn)],
        }
        for session in range(60)
        for turn in range(8)
    ]
    rows.sort(key=lambda row: row["timestamp"])
    (tmp_path / "agents.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path / "agents.jsonl"


@pytest.mark.parametrize("tried_whole", [pytest.param(30_000, marks=pytest.mark.system), 100])
def test_the_answer_holds_in_an_hour_that_is_harder_than_the_busiest(
    cli, sql, trace_file, monkeypatch, tried_whole
):
    """The first hour needs 2 replicas. The third has a twentieth of its requests, in bursts of 5."""
    monkeypatch.setattr("tracefit.analysis.whatif.search._MOST_SEARCHED_WHOLE", tried_whole)
    times = [
        *np.arange(0, 3600, 0.6),
        *np.arange(3600, 7200, 60.0),
        *np.repeat(np.arange(7200, 10_800, 60.0), 5),
    ]
    log = trace_file([(t, 100, 10) for t in times])
    plan = cli(
        "plan", log, *SERIAL, "--gpu", "L40S,H100", "--current", "2xL40S --routing least-loaded", "--json"
    ).json
    best = plan["candidates"][0]
    assert [row["replicas"] for row in plan["candidates"]] == [5, 5]
    assert (best["replicas"], plan["worst_hour_attainment"], best["worst_hour_attainment"]) == (5, 1, 1)
    today = [plan[f"current_{name}"] for name in ("slo_attainment", "worst_hour_attainment", "meets_slo")]
    assert today == [1, 0.4, False]
    cli("simulate", log, *LLAMA, "--gpu", "L40S", "--replicas", best["replicas"], *best["flags"])
    hours = sql(
        "SELECT avg((ttft_ms <= 150)::INTEGER) AS met FROM requests GROUP BY floor(arrival_ms / 3.6e6)"
    )
    assert hours == [{"met": 1}] * 3


@pytest.mark.system
def test_one_miss_in_an_hour_of_few_requests_is_shown_and_buys_no_replica(cli, trace_file):
    log = trace_file([(t, 100, 10) for t in [*range(0, 3600, 2), 4000, 4000]])
    plan = cli("plan", log, *SERIAL, "--gpu", "L4", "--json").json
    assert (plan["candidates"][0]["replicas"], plan["worst_hour"], plan["worst_hour_attainment"]) == (
        1,
        1,
        0.5,
    )
    assert "50.0% of 2 requests; an hour with so few may have one miss" in " ".join(plan["answers"])


@pytest.mark.system
def test_the_router_is_searched_and_named_where_prompts_repeat(cli, agents):
    words = ("plan", agents, *LLAMA, "--ttft-ms", 1500, *ONE_CONFIG, "--gpu", "L40S", "--json")
    plan = cli(*words, "--api-price", "1/0/0.1").json
    best, by_router = plan["candidates"][0], {row["routing"]: row for row in plan["candidates"]}
    assert by_router.keys() == {"least-loaded", "sticky", "prefix-aware"}
    reuse = 1 - 19 / sum(range(12, 20))  # each session has 19 blocks of its own
    assert best["prefix_hit_rate"] > by_router["least-loaded"]["prefix_hit_rate"]
    assert f"Put it behind a {best['routing']} router" in " ".join(plan["answers"])
    run = cli(
        "simulate", agents, *LLAMA, "--gpu", "L40S", "--replicas", best["replicas"], *best["flags"], "--json"
    )
    assert best["prefix_hit_rate"] == pytest.approx(run.json["prefix_hit_rate"])
    uncached = cli(*words, "--api-price", "1/0", "--routing", "round-robin").json
    assert plan["api_usd_per_month"] / uncached["api_usd_per_month"] == pytest.approx(
        1 - 0.9 * reuse, abs=1e-3
    )
    assert [row["routing"] for row in uncached["candidates"]] == ["round-robin"]


@pytest.mark.system
def test_growth_adds_users_and_keeps_the_time(cli, agents):
    words = ("plan", agents, *LLAMA, "--ttft-ms", 1500, *ONE_CONFIG, "--gpu", "H100", "--routing", "sticky")
    plans = [cli(*words, "--growth", growth, "--json").json for growth in (1, 3)]
    assert [(plan["requests"], plan["growth"], plan["speed"]) for plan in plans] == [
        (480, 1, 1),
        (1440, 3, 1),
    ]


@pytest.mark.system
def test_a_few_long_prompts_that_force_the_fleet_are_named_with_what_else_would_do(cli, trace_file, tmp_path):
    """A tenth of the prompts take 2 s by themselves, against a limit of 2.05 s, and come in fours."""
    log = trace_file([(i / 2, 20_000 if i % 40 < 4 else 100, 2) for i in range(800)])
    steps = (*LLAMA, "--gpu", "H100", "--token-ms", 0.1, "--attainment", 0.99, *ONE_CONFIG, "--json")
    plan = cli("plan", log, *steps, "--ttft-ms", 2050).json
    assert (plan["candidates"][0]["replicas"], plan["long_prompt_share"]) == (4, 0.1)
    limit, priority, pool = plan["long_prompt_alternatives"]
    assert priority["replicas"] <= limit["replicas"] < 4
    assert "--long-replicas" in pool["flags"]
    assert "A few long prompts force this fleet" in " ".join(plan["answers"])
    (tmp_path / "slo.toml").write_text(
        f"[slo]\nttft_ms = 2050\n[[slo.class]]\nmin_prompt_tokens = {plan['long_prompt_tokens']}\n"
        f"ttft_ms = {plan['long_prompt_ttft_ms']}\npriority = 1\n"
    )
    again = cli("plan", log, *steps, "--slo", tmp_path / "slo.toml", "--verify").json
    assert (again["candidates"][0]["replicas"], again["long_prompt_tokens"]) == (priority["replicas"], None)
    assert "--scheduling-policy priority" in again["candidates"][0]["serve_command"]
    cli("run", again["verify"][0], "--dry-run")


@pytest.mark.system
def test_a_config_that_no_size_saves_says_so_and_the_saving_still_adds_up(cli, busy_log, prices):
    current = ("--current", "20xL40S --max-num-batched-tokens 8 --max-num-seqs 8", "--limit", 200)
    plan = cli("plan", busy_log, *LLAMA, *SLO, "--gpu", "H100", "--gpu-file", prices, *current, "--json").json
    assert (plan["resized_replicas"], plan["saving_by_resizing"]) == (None, 0)
    assert "No number of replicas helps" in plan["resized_reason"]
    assert plan["resized_reason"] in " ".join(plan["answers"])
    assert plan["saving_by_retuning"] > 10 * 730
    assert plan["saving_by_retuning"] + plan["saving_by_moving"] == plan["saving_usd_per_month"]
    assert {row["gpu"] for row in plan["candidates"]} == {"H100-SXM"}


def test_the_context_is_kept_and_a_shorter_one_is_an_alternative_with_its_saving(cli, trace_file):
    """An L4 has no room for 131,072 tokens. Two replicas of it cost $657 a month, and two H100 $4,365."""
    words = ("plan", trace_file([(i, 100, 10) for i in range(50)]), *SERIAL, "--gpu", "L4,H100", "--json")
    plan = cli(*words).json
    best, shorter = plan["candidates"]
    assert (best["gpu"], best["max_model_len"], "--max-model-len" in best["serve_command"]) == (
        "H100-SXM",
        131_072,
        False,
    )
    assert (shorter["gpu"], shorter["held_back"], shorter["max_model_len"] < 131_072) == ("L4", True, True)
    assert "in place of 131,072 would save $3,708 a month" in " ".join(plan["answers"])
    auto = cli(*words, "--max-model-len", "auto").json
    assert all("--max-model-len auto" in row["serve_command"] for row in auto["candidates"])
    pinned = cli(*words, "--max-model-len", 131_072).json
    assert [(row["gpu"], row["max_model_len"]) for row in pinned["candidates"]] == [("H100-SXM", 131_072)]
    (said,) = (answer for answer in pinned["answers"] if "context" in answer.split(". ")[0] or "L4" in answer)
    assert said.startswith("No fleet of L4")
    assert "131,072" in said


def test_a_line_for_more_gpus_drops_the_list_of_devices_and_is_pasted_as_it_is_printed(cli, trace_file):
    today = """1xH100 CUDA_VISIBLE_DEVICES=0 vllm serve llama-3.1-8b -tp 1 --chat-template 'a --b c' """
    today += "--served-model-name " + " ".join(f"name-{number}" for number in range(6))
    words = ("plan", trace_file([(i, 100, 10) for i in range(20)]), "--gpu", "H200", "--ttft-ms", 900)
    words += (*ONE_CONFIG[:4], "--tensor-parallel-size", 4, "--replicas", 1, "--current", today)
    best = cli(*words, "--json").json["candidates"][0]
    assert best["serve_command"].startswith("vllm serve")
    assert "CUDA_VISIBLE_DEVICES=0 (dropped)" in best["changed_flags"]

    printed = to_text(Document("", "", commands=[f"# a comment\n{best['serve_command']}"]), whole=False)
    assert max(map(len, printed.splitlines())) <= 100 < len(best["serve_command"])
    pasted = subprocess.run(
        ["sh", "-c", f"""vllm() {{ printf '%s\\n' "$@"; }}\n{printed}"""], capture_output=True, text=True
    )
    assert pasted.stdout.splitlines() == shlex.split(best["serve_command"])[1:]
