"""A public trace is served by a simulated fleet and scraped every 15 s. The plans from both should agree."""

import numpy as np
import polars as pl
import pytest

from tests.services import prometheus
from tests.traces.scrapes import History
from tracefit import analysis
from tracefit.analysis.planning import what_ifs
from tracefit.analysis.planning.question import PlanRequest
from tracefit.analysis.planning.space import read_problem
from tracefit.analysis.whatif.demand import Task
from tracefit.analysis.whatif.sizing import size_fleet

pytestmark = pytest.mark.system
START = 1_772_323_200  # 1 March 2026
# The step times are given, so that all of a range comes from what the metrics leave open.
PINNED = {
    "model": "llama-3.1-8b",
    "gpu": "H100-SXM",
    "tensor_parallel_size": 1,
    "max_num_seqs": 128,
    "max_num_batched_tokens": 2048,
}


@pytest.mark.parametrize(
    ("log", "server", "replicas", "slo"),
    [
        ("azure2023_code.csv", {"step_ms": 11, "token_ms": 0.07}, 8, {"ttft_ms": 1000}),
        ("azure2023_conv.csv", {"step_ms": 22, "token_ms": 0.15}, 4, {"ttft_ms": 1000}),
        ("mooncake_conversation.jsonl", {"step_ms": 8, "token_ms": 0.05}, 6, {"ttft_ms": 5000}),
    ],
)
def test_the_plan_from_the_metrics_is_near_that_from_the_log(shared, tmp_path, log, server, replicas, slo):
    store, server = analysis.open_store(), server | PINNED | {"routing": "least-loaded"}

    def sized(trace, **more):
        """The step of a plan that finds the replicas. The cost curve would take several times as long."""
        request = PlanRequest.of(trace=trace, tpot_ms=50, **server | slo | more)
        problem = read_problem(store, request, str)
        task = Task.of(problem.demand, problem.slo, request.max_replicas, request.headroom)
        fleet = problem.space.fleet(problem.space.gpus[0])
        return size_fleet(task, fleet, 0, with_range=True).sizing, problem, task

    analysis.ingest(store, shared / "traces" / log, "log")
    analysis.simulate(store, "log", replicas=replicas, **server)
    served = store.query(
        f"SELECT replica, {START} + arrival_us / 1e6 AS arrived, {START} + first_us / 1e6 AS first, "
        f"{START} + last_us / 1e6 AS last, prompt_tokens AS prompt, output_tokens AS output, "
        "coalesce(cached_tokens, 0) AS cached FROM parts.requests"
    )
    history, kv_tokens = History(), store.query("SELECT kv_tokens FROM runs").item()
    for pod in range(replicas):
        own, scrapes = (
            served.filter(pl.col("replica") == pod),
            START + np.arange(-15 * (1 + pod / replicas), 3900, 15),
        )
        history.add_pod(
            {"instance": pod}, scrapes, {c.name: c.to_numpy() for c in own}, blocks=kv_tokens // 16
        )
    with prometheus(tmp_path, history=history.write(tmp_path / "history")) as url:
        analysis.ingest(
            store, f"prometheus+{url}", "metrics", since="2026-02-28T23:59", until="2026-03-01T01:10"
        )
    logged, (ours, problem, task) = sized("log")[0], sized("metrics", current=server["gpu"])
    today = what_ifs.today(task, problem.space.current, problem.logged_peak)
    errors = {row["metric"]: row["error_pct"] for row in today.current_errors}
    print(
        log, [(each.replicas_fast, each.replicas_expected, each.replicas) for each in (logged, ours)], errors
    )
    assert logged.replicas > 2 and abs(ours.replicas - logged.replicas) <= max(1, 0.2 * logged.replicas)
    assert ours.replicas_fast <= logged.replicas_expected <= logged.replicas <= ours.replicas
    assert (today.current_replicas, problem.space.current.replica.kv_tokens) == (replicas, kv_tokens)
    # The code trace overloads its fleet in bursts of a second or two, which the scrapes partly hide.
    assert max(map(abs, errors.values())) < (20 if "code" in log else 5)
