"""The search against trying everything, with the simulator that `tracefit simulate` uses."""

import itertools

import numpy as np
import pytest

from tests.simulator.drive import deployment, workload
from tracefit.analysis.metrics.slo import Slo
from tracefit.analysis.metrics.summary import summarize
from tracefit.analysis.planning import space
from tracefit.analysis.store import open_store
from tracefit.analysis.store.traces import resolve_workload
from tracefit.analysis.whatif.demand import Task, Window, demand_of
from tracefit.analysis.whatif.runner import run_trial
from tracefit.analysis.whatif.search import Search, Trials
from tracefit.analysis.whatif.sizing import size_fleet
from tracefit.replay.simulator.fleet import Deployment
from tracefit.replay.simulator.prediction import ranges_of
from tracefit.replay.simulator.simulate import simulate
from tracefit.replay.workload.options import Load, Selection

NAMES = ("tensor_parallel_size", "max_num_seqs", "max_num_batched_tokens", "routing")


def seeded_log(path, seed):
    """A minute of traffic. With an odd seed it has sessions, whose turns repeat the ones before."""
    rng = np.random.default_rng(seed)
    rate, sessions = rng.uniform(8, 16), rng.integers(0, 150, 700)
    prompts, lines = rng.integers(200, 1500, 150), ["timestamp,prompt_tokens,output_tokens,session_id"]
    for arrival, session in zip(rng.exponential(1 / rate, 700).cumsum(), sessions, strict=True):
        output = rng.integers(20, 120)
        lines.append(f"{1.7e9 + arrival:.3f},{prompts[session]},{output},{f's{session}' * (seed % 2)}")
        prompts[session] += output + rng.integers(10, 80)
    path.write_text("\n".join(lines))
    return {"ttft_ms": float(rng.integers(300, 900)), "tpot_ms": float(rng.integers(32, 50))}


@pytest.mark.system
@pytest.mark.parametrize("seed", range(5))
def test_the_plan_finds_what_trying_everything_finds(cli, prices, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(space, "MAX_NUM_SEQS", (8, 64))
    monkeypatch.setattr(space, "BUDGETS", (512, 4096))
    monkeypatch.setattr(space, "WITHIN_A_MACHINE", (1, 2))
    limits = seeded_log(tmp_path / "log.csv", seed)
    words = ("--ttft-ms", limits["ttft_ms"], "--tpot-ms", limits["tpot_ms"], "--gpu-file", prices, "--json")
    plan = cli("plan", tmp_path / "log.csv", "--model", "llama-3.1-8b", *words).json
    requests = resolve_workload(open_store(None), "log", Selection())

    def meets(gpu, flags, slow):
        fleet = Deployment.from_flags("llama-3.1-8b", gpu, flags | {"max_model_len": 4096})
        ranges = ranges_of(fleet)
        costs = fleet.step_costs(ranges.tpot[1] if slow else 1)
        vars(fleet)["step_costs"] = lambda: costs
        slo = Slo(
            **limits | {"ttft_ms": limits["ttft_ms"] * (ranges.tpot[1] / ranges.ttft[1] if slow else 1)}
        )
        return summarize(simulate(requests, Load(), fleet, token_times=False), slo).meets(slo)

    fewest, costs = {}, []
    routers = ("least-loaded", "sticky", "prefix-aware")[: 3 if seed % 2 else 1]
    for (gpu, price), *values in itertools.product(
        (("L40S", 1), ("H100-SXM", 3.5)), (1, 2), (8, 64), (512, 4096), routers
    ):
        flags = dict(zip(NAMES, values, strict=True))
        count = next((n for n in range(1, 9) if meets(gpu, flags | {"replicas": n}, slow=True)), np.inf)
        fewest[gpu, *values] = count
        costs.append(price * values[0] * count)
    rows = plan["candidates"]
    assert rows[0]["usd_per_hour"] == min(costs) < max(costs)
    assert [row["usd_per_hour"] for row in rows] == sorted(row["usd_per_hour"] for row in rows)
    for row in rows:
        flags = {name: row[name] for name in NAMES}
        assert row["replicas"] == fewest[row["gpu"], *flags.values()]
        assert meets(row["gpu"], flags | {"replicas": row["replicas_expected"]}, slow=False)
    dropped = [row for row in plan["rejected"] if row["dropped"]]
    assert len(dropped) > len(rows)
    assert all(row["reason"] for row in dropped)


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
        assert together.trial(counts[-1], "slow").summary == alone.trial(counts[-1], "slow").summary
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
    fleet = size_fleet(requests, Deployment.from_flags("llama-3.1-8b", "L4", flags), Slo(**limits))
    assert (fleet.sizing.replicas, fleet.usd_per_month) == (replicas, replicas and replicas * 0.45 * 730)
    assert replicas or "p95 worst gap is 100 ms against 99" in fleet.sizing.reason
