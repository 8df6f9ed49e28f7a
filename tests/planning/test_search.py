"""The search against trying everything, with the simulator that `tracefit simulate` uses."""

import itertools
import math
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from tests.simulator.drive import deployment, workload
from tracefit.analysis.metrics.slo import Slo
from tracefit.analysis.metrics.summary import summarize
from tracefit.analysis.store import open_store
from tracefit.analysis.store.traces import resolve_workload
from tracefit.analysis.whatif.demand import Task, Window, demand_of
from tracefit.analysis.whatif.runner import run_trial
from tracefit.analysis.whatif.search import Check, Search, Trials
from tracefit.analysis.whatif.sizing import Batch, size_batch, size_fleet
from tracefit.replay.deployment.serve_line import from_words, to_words
from tracefit.replay.simulator.fleet import Deployment
from tracefit.replay.simulator.prediction import ranges_of
from tracefit.replay.simulator.simulate import simulate
from tracefit.replay.workload.options import Load, Selection

BUDGETS = (128, 192, 256, 320, 384, 512, 768, 1024, 2048, 4096, 16_384)
SEQS = (8, 16, 32, 64, 128, 192, 256, 512)


def seeded_log(path, seed, *, sessions):
    """Half a minute of traffic. The turns of a session repeat the ones before."""
    rng = np.random.default_rng(seed)
    rate, users = rng.uniform(16, 28), rng.integers(0, 150, 600)
    prompts = rng.lognormal(7, 0.6, 150).clip(50, 2500).astype(int)
    lines = ["timestamp,prompt_tokens,output_tokens,session_id"]
    for arrival, user in zip(rng.exponential(1 / rate, 600).cumsum(), users, strict=True):
        output = rng.integers(10, 90)
        lines.append(f"{1.7e9 + arrival:.3f},{prompts[user]},{output},{f's{user}' if sessions else ''}")
        prompts[user] += output + rng.integers(10, 80)
    path.write_text("\n".join(lines))
    return path


def holds(requests, limits, flags):
    """A plan's rule, in fresh simulations: the SLO at the slow end, and with 10% more traffic as expected."""
    for is_slow, speed in ((True, 1), (False, 1.1), (False, 1)):
        fleet = Deployment.from_flags("llama-3.1-8b", "L40S", flags, check=False)
        if fleet.refusal():
            return False
        ranges, slo = ranges_of(fleet), Slo(**limits)
        if is_slow:
            costs = fleet.step_costs(ranges.tpot[1])
            vars(fleet)["step_costs"] = lambda costs=costs: costs
        run = simulate(requests, Load(speed=speed), fleet, token_times="itl_ms" in limits)
        if is_slow:  # first tokens have a wider range than steps, and the rest of a reply follows them
            tables = run.collect()
            overloaded = summarize(replace(run)).overloaded  # a backlog is of the steps alone
            later = (pl.col("first_us") - pl.col("arrival_us")) * (ranges.ttft[1] / ranges.tpot[1] - 1)
            rows = tables.requests.with_columns(pl.col("first_us", "last_us") + later.cast(pl.Int64))
            run.batches = [replace(tables, requests=rows)]
        summary = summarize(run, slo)
        if not (replace(summary, overloaded=overloaded) if is_slow else summary).meets(slo):
            return False
    return True


@pytest.mark.system
@pytest.mark.parametrize(
    ("seed", "limits"),
    [
        (0, {"ttft_ms": 1500, "tpot_ms": 55}),
        (1, {"ttft_ms": 2500, "worst_gap_ms": 80, "attainment": 0.99}),
        (2, {"ttft_ms": 2000, "itl_ms": 70}),
        (3, {"e2e_ms": 5000}),
        (4, {"ttft_ms": 600}),
        (5, {"ttft_ms": 1500, "worst_gap_ms": 100}),
    ],
)
def test_no_config_of_a_fine_grid_is_5_percent_cheaper_and_the_safe_range_holds(cli, tmp_path, seed, limits):
    has_sessions = seed == 5
    log, words = seeded_log(tmp_path / "log.csv", seed, sessions=has_sessions), to_words(limits)
    plan = cli("plan", log, "--model", "llama-3.1-8b", "--gpu", "L40S", *words, "--json").json
    requests, rows = resolve_workload(open_store(None), "log", Selection()), plan["candidates"]
    for row in rows:
        assert holds(requests, limits, from_words(row["flags"]) | {"replicas": row["replicas"]})
    best = from_words(rows[0]["flags"]) | {"replicas": rows[0]["replicas"]}
    for end in ("low", "high"):
        assert holds(requests, limits, best | {"max_num_seqs": plan[f"safe_max_num_seqs_{end}"]})

    gpus = math.ceil(rows[0]["gpu_count"] / 1.05) - 1  # the most that cost over 5% less
    assert gpus >= 1
    layouts = [{"tensor_parallel_size": size, "replicas": gpus // size} for size in (1, 2) if gpus >= size]
    if has_sessions:
        layouts = [layouts[0] | {"routing": router} for router in ("least-loaded", "sticky", "prefix-aware")]
    grid = (
        layout | {"max_num_seqs": seqs, "max_num_batched_tokens": budget}
        for layout, seqs, budget in itertools.product(layouts, SEQS, BUDGETS)
    )
    assert [flags for flags in grid if holds(requests, limits, flags)] == []


def test_a_trial_is_not_reused_for_a_max_num_seqs_with_smaller_cuda_graphs():
    """No limit is reached, but a step of 512 tokens is in a CUDA graph only from a max_num_seqs of 256 on."""
    requests = workload(np.arange(60.0), 512, 4)
    task = Task.of(demand_of(requests, 2048), Slo(ttft_ms=1000))
    shared, flags = Trials(task), {"max_model_len": 2048, "max_num_batched_tokens": 512}
    found = []
    for seqs in (256, 64):
        fleet = Deployment.from_flags("llama-3.1-8b", "B200", flags | {"max_num_seqs": seqs})
        found.append(Search(shared, fleet).trial(1, Check(task.whole)).summary.ttft_p95_ms)
        assert found[-1] == pytest.approx(summarize(simulate(requests, Load(), fleet)).ttft_p95_ms, abs=0.01)
    assert found[0] < found[1]


@pytest.mark.parametrize("flags", [{}, {"stream_interval": 3}, {"max_num_batched_tokens": 256}], ids=str)
def test_a_trial_counts_the_slow_gaps_that_the_token_times_show(flags):
    rng = np.random.default_rng(0)
    requests = workload(
        rng.exponential(0.1, 200).cumsum(), rng.integers(50, 1500, 200), rng.integers(1, 300, 200)
    )
    fleet = Deployment.from_flags("llama-3.1-8b", "L40S", flags | {"max_model_len": 2048})
    run = simulate(requests, Load(), fleet)
    gaps = np.concatenate([np.diff(times) for times in run.collect().requests["token_us"]])
    gaps = gaps[gaps > 0]
    slo = Slo(itl_ms=(np.median(gaps) + 0.5) / 1000)
    trial = run_trial(Window.of(requests, slo), fleet, Load(), to_the_end=True)
    low, high = (
        (gaps <= 1000 * slo.itl_ms + us).mean() for us in (-1, 1)
    )  # token times are whole microseconds
    assert 0.49 < low <= trial.summary.itl_attainment <= high < 0.51
    assert not trial.meets


def test_a_config_beside_a_cliff_loses_to_one_that_costs_the_same():
    """Steps of 10 ms and 0.1 ms a token: a gap of 230 ms allows a budget of 2,200, just above 2,048."""
    requests = workload(
        np.repeat(np.arange(0, 200, 4.0), 2) + np.tile([0, 0.2], 50), np.tile([10, 6000], 50), 60
    )
    task = Task.of(demand_of(requests, 8192), Slo(worst_gap_ms=230, ttft_ms=780))
    flags = {"step_ms": 10, "token_ms": 0.1, "max_model_len": 8192, "max_num_seqs": 16, "replicas": 1}
    fleet = Deployment.from_flags("llama-3.1-8b", "H100", flags)
    (sizing,) = size_batch(task, Batch([fleet], ("max_num_batched_tokens",)))
    assert (sizing.replicas, sizing.beside_a_cliff) == (1, False)
    for factor in (0.8, 1.25):
        beside = fleet.with_flags(max_num_batched_tokens=round(sizing.max_num_batched_tokens * factor))
        assert summarize(simulate(requests, Load(), beside), task.slo).meets(task.slo)


@pytest.mark.parametrize("hashed", [False, True])
@pytest.mark.parametrize("utilization", [0.39, 0.9])  # a cache that fills, and one that does not
def test_sharing_trials_between_values_of_max_num_seqs_changes_nothing(hashed, utilization):
    rng = np.random.default_rng(0)
    hashes = (
        {"hash_block_size": 512, "hash_ids": [[int(i)] for i in rng.integers(0, 40, 300)]} if hashed else {}
    )
    requests = workload(
        rng.exponential(0.1, 300).cumsum(), rng.integers(600, 1500, 300), rng.integers(5, 300, 300), **hashes
    )
    task = Task.of(demand_of(requests, 2048), Slo(ttft_ms=1000, tpot_ms=60), 64)
    flags, shared = {"max_model_len": 2048, "gpu_memory_utilization": utilization}, Trials(task)
    counts = []
    for seqs in (4, 32, 64, 512):
        config = Deployment.from_flags("llama-3.1-8b", "L40S", flags | {"max_num_seqs": seqs})
        together, alone = Search(shared, config), Search(Trials(task), config)
        counts.append(together.fewest("slow"))
        assert counts[-1] == alone.fewest("slow")
        check = Check(task.whole, "slow")
        assert together.trial(counts[-1], check).summary == alone.trial(counts[-1], check).summary
    assert counts[0] > counts[2]


def test_a_hopeless_trial_stops_early():
    window = Window.of(workload(np.arange(2000) * 0.01, 1000, 10), Slo(ttft_ms=200))
    stopped, whole = (
        run_trial(window, deployment(), Load(), to_the_end=end).summary for end in (False, True)
    )
    assert whole.slo_attainment < stopped.slo_attainment < 0.95
    assert stopped.output_tokens < 0.02 * whole.output_tokens


@pytest.mark.parametrize(
    ("limits", "replicas"),
    [
        ({"e2e_ms": 1050}, 4),  # nobody may wait
        ({"worst_gap_ms": 99}, None),
        ({"itl_ms": 99}, None),
        ({"itl_ms": 100, "ttft_ms": 150}, 4),
        ({"ttft_ms": 1e6, "classes": [{"min_prompt_tokens": 200, "ttft_ms": 150}]}, 4),  # 2% of the requests
    ],
)
def test_a_fleet_is_sized_for_every_limit_and_class(limits, replicas):
    """A replica serves one request at a time, in 10 steps of 100 ms; 3.5 arrive a second."""
    flags = {
        "step_ms": 100,
        "async_scheduling": False,
        "max_num_seqs": 1,
        "max_model_len": 512,
        "replicas": 9,
    }
    requests = workload(np.arange(200) / 3.5, np.where(np.arange(200) % 50 == 49, 200, 100), 10)
    fleet = size_fleet(
        Task.of(demand_of(requests, 512), Slo(**limits)), Deployment.from_flags("llama-3.1-8b", "L4", flags)
    )
    assert (fleet.sizing.replicas, fleet.usd_per_month) == (replicas, replicas and replicas * 0.45 * 730)
    why = "0.0% of the gaps" if "itl_ms" in limits else "p95 worst gap is 100 ms against 99"
    assert replicas or why in fleet.sizing.reason


@pytest.mark.parametrize("seed", range(4))
def test_a_check_of_the_whole_log_that_the_slow_end_decides_is_not_simulated_and_would_pass(seed):
    """The rate changes every five minutes, and the second hour's prompts are of another length."""
    rng = np.random.default_rng(seed)
    arrivals = np.concatenate(
        [300 * i + np.sort(rng.uniform(0, 300, rng.integers(100, 900))) for i in range(24)]
    )
    prompts = rng.integers(100, np.where(arrivals < 3600, 2000, rng.integers(1000, 5000)))
    requests = workload(arrivals, prompts, rng.integers(5, 200, len(arrivals)))
    task = Task.of(demand_of(requests, 8192), Slo(ttft_ms=1200, tpot_ms=50))
    trials, fleet = Trials(task), Deployment.from_flags("llama-3.1-8b", "L40S", {"max_model_len": 8192})
    fleet = fleet.with_flags(replicas=Search(trials, fleet).fewest("slow"))
    assert {check.range_end for *_, check in trials.done if check.window is task.whole} == {"slow"}
    for window, range_end, speed in trials.checks("slow"):
        assert run_trial(window, fleet, Load(speed=speed), range_end).meets


def test_a_long_log_in_stretches_gets_the_plan_that_it_gets_at_once(cli, trace_file, tmp_path, monkeypatch):
    """Its fourth hour has no more work than the others, but bursts that one replica answers too late."""
    rng = np.random.default_rng(0)
    arrivals = np.sort(rng.uniform(0, 6 * 3600, 6000))
    in_bursts = arrivals // 3600 == 3
    arrivals[in_bursts] = arrivals[in_bursts] // 60 * 60
    log = trace_file([(float(t_s), 1500, int(rng.integers(5, 60))) for t_s in arrivals - arrivals[0]])
    pinned = ("-tp", 1, "--max-num-seqs", 64, "--max-num-batched-tokens", 2048, "--current", "1xL40S")
    words = ("plan", log, "--model", "llama-3.1-8b", "--gpu", "L40S", "--ttft-ms", 1200, *pinned, "--json")
    at_once = cli(*words, "--store", tmp_path / "other").json
    monkeypatch.setattr("tracefit.analysis.whatif.demand._MOST_AT_ONCE", 3000)
    in_stretches = cli(*words).json
    assert at_once["candidates"][0]["replicas"] > 1
    assert at_once["current_worst_hour_attainment"] < 0.9
    # Each search for the headroom ends within 5%, and a stretch has less time to work off a queue.
    ours, theirs = (plan["candidates"][0].pop("headroom") for plan in (in_stretches, at_once))
    assert 0.85 < ours / theirs <= 1.05
    for plan in (at_once, in_stretches):
        plan["answers"] = [each for each in plan["answers"] if "% faster" not in each]
        for row in (plan, *plan["candidates"], *plan["rejected"]):
            row |= dict.fromkeys(("plan_id", "made_at"))
    assert in_stretches == at_once

    demand = demand_of(resolve_workload(open_store(None), "trace", Selection()), 8192)
    assert len(demand.stretches) == 6
    assert pl.concat(each.measured for each in demand.stretches).equals(demand.whole.measured)
