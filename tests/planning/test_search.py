"""The search against trying everything, with the simulator that `tracefit simulate` uses."""

import itertools
from dataclasses import asdict

import numpy as np
import pytest

from tests.simulator.drive import deployment, workload
from tracefit.analysis.metrics.summary import summarize
from tracefit.analysis.planning import layouts, space, trial
from tracefit.analysis.planning.sizing import Task, size_family
from tracefit.analysis.slo import Slo
from tracefit.analysis.store import open_store
from tracefit.analysis.store.traces import resolve_trace
from tracefit.replay.simulator.deployment import Deployment
from tracefit.replay.simulator.engine.simulation import Traffic
from tracefit.replay.simulator.prediction import ranges_of
from tracefit.replay.simulator.simulate import simulate
from tracefit.replay.workload.options import Load, Selection
from tracefit.replay.workload.select import select


@pytest.mark.system
def test_the_plan_finds_what_trying_everything_finds(cli, busy_log, prices, monkeypatch):
    monkeypatch.setattr(space, "MAX_NUM_SEQS", (8, 64))
    monkeypatch.setattr(space, "BUDGETS", (512, 4096))
    monkeypatch.setattr(layouts, "WITHIN_A_MACHINE", (1, 2))
    plan = cli(
        "plan",
        busy_log,
        "--model",
        "llama-3.1-8b",
        "--ttft-ms",
        600,
        "--tpot-ms",
        50,
        "--gpu-file",
        prices,
        "--json",
    ).json
    requests = select(resolve_trace(open_store(None), busy_log), Selection())

    def meets(gpu, flags, slow):
        fleet = Deployment.from_flags("llama-3.1-8b", gpu, flags | {"max_model_len": 4096})
        ranges = ranges_of(fleet)
        vars(fleet)["step_cost"] = fleet.step_cost.scaled(ranges.tpot[1] if slow else 1)
        slo = Slo(ttft_ms=600 * (ranges.tpot[1] / ranges.ttft[1] if slow else 1), tpot_ms=50)
        return summarize(simulate(requests, Load(), fleet, token_times=False), slo).meets(slo)

    fewest, costs = {}, []
    names = ("tensor_parallel_size", "max_num_seqs", "max_num_batched_tokens")
    for (gpu, price), *values in itertools.product(
        (("L40S", 1), ("H100-SXM", 3.5)), (1, 2), (8, 64), (512, 4096)
    ):
        flags = dict(zip(names, values, strict=True))
        counts = [
            next(n for n in range(1, 40) if meets(gpu, flags | {"replicas": n}, slow))
            for slow in (True, False)
        ]
        fewest[gpu, *values] = counts
        costs.append(price * values[0] * counts[0])
    rows = plan["candidates"]
    assert rows[0]["usd_per_hour"] == min(costs) < max(costs)
    assert [row["usd_per_hour"] for row in rows] == sorted(row["usd_per_hour"] for row in rows)
    assert len(rows) >= 12
    for row in rows:
        assert [row["replicas"], row["replicas_expected"]] == fewest[
            row["gpu"], *(row[name] for name in names)
        ]
    assert any(row["replicas"] > row["replicas_expected"] for row in rows)


@pytest.mark.parametrize("hashed", [False, True])
@pytest.mark.parametrize("utilization", [0.39, 0.9])  # a cache that fills, and one that does not
def test_sharing_trials_between_seat_counts_changes_nothing(hashed, utilization):
    rng = np.random.default_rng(0)
    hashes = (
        {"hash_block_size": 512, "hash_ids": [[int(i)] for i in rng.integers(0, 40, 300)]} if hashed else {}
    )
    requests = workload(
        rng.exponential(0.1, 300).cumsum(), rng.integers(600, 1500, 300), rng.integers(5, 300, 300), **hashes
    )
    task = Task(Traffic.of(requests), None, Slo(ttft_ms=1000, tpot_ms=60), 1.0, 64)
    flags = {"max_model_len": 2048, "gpu_memory_utilization": utilization}
    family = [
        Deployment.from_flags("llama-3.1-8b", "L40S", flags | {"max_num_seqs": n}) for n in (4, 32, 64, 512)
    ]
    together = [*map(asdict, size_family(task, family))]
    assert together == [asdict(size_family(task, [each])[0]) for each in family]
    assert together[0]["limited_by"] == "max_num_seqs"
    assert (together[-1]["limited_by"] == "KV cache") == (utilization < 0.5)


def test_a_hopeless_trial_stops_early():
    traffic, slo = Traffic.of(workload(np.arange(2000) * 0.01, 1000, 10)), Slo(ttft_ms=200)
    stopped, whole = (
        trial.run_trial(traffic, deployment(), slo, Load(), to_the_end=end).summary for end in (False, True)
    )
    assert whole.slo_attainment < stopped.slo_attainment < 0.95
    assert stopped.output_tokens < 0.02 * whole.output_tokens
