"""The plan's flows on a real Prefect server and a real Dask cluster, and its report."""

import json
import socket
from pathlib import Path

import pytest

from tests.planning.dask_cluster import two_dask_workers

pytestmark = pytest.mark.system

QUESTION = ("--model", "llama-3.1-8b", "--ttft-ms", 600, "--tpot-ms", 50)


def test_two_dask_workers_rank_as_one_process_does(cli, prefect, busy_log, prices, tmp_path):
    words = ("plan", busy_log, *QUESTION, "--gpu-file", prices, "--json")
    local = cli(*words, "--store", tmp_path / "other").json
    with two_dask_workers() as address:
        spread = cli(*words, "--dask", address).json
    assert spread["simulated"] == local["simulated"] >= 3
    for kind in ("candidates", "rejected"):
        assert [row | {"plan_id": ""} for row in spread[kind]] == [
            row | {"plan_id": ""} for row in local[kind]
        ]


def test_the_loop_corrects_a_plan_that_was_too_hopeful(cli, sql, prefect, trace_file, busy_log, tmp_path):
    """The server is a simulated GPU that is slower than its name says, and the planner is not told."""
    (tmp_path / "slow.toml").write_text("[L40S]\nbandwidth_gb_s = 600\ntflops = 200\n")
    (tmp_path / "server.toml").write_text('[server]\nkind = "simulator"\ngpu_file = "slow.toml"\n')
    words = (
        "plan",
        busy_log,
        *QUESTION,
        "--gpu",
        "L40S",
        "--tensor-parallel-size",
        1,
        "--max-num-batched-tokens",
        2048,
    )
    plan = cli(*words, "--loop", "--server", tmp_path / "server.toml", "--json").json
    first = sql(f"FROM plan_candidates WHERE plan_id = '{plan['first_plan_id']}'")[0]
    truth = cli(*words, "--gpu-file", tmp_path / "slow.toml", "--json").json["candidates"][0]
    best = plan["candidates"][0]
    assert (first["calibrated"], best["calibrated"]) == (False, True)
    assert first["replicas"] < truth["replicas_expected"] <= best["replicas"]
    assert best["replicas_expected"] == pytest.approx(truth["replicas_expected"], rel=0.15)
    errors = sql(
        f"FROM predicted_vs_measured WHERE run_id = '{plan['measured_runs'][0]}' AND metric = 'tpot_p50_ms' "
        "ORDER BY fitted_to_it"
    )
    assert errors[0]["error_pct"] < -25
    assert abs(errors[1]["error_pct"]) < 3
    assert any("not to a real GPU" in warning for warning in plan["warnings"])
    with open(plan["report"]) as page:
        assert "Predicted against measured" in page.read()


def test_the_example_probe_calibrates_well(cli, prefect, busy_log, tmp_path):
    (tmp_path / "slow.toml").write_text("[H100]\nbandwidth_gb_s = 2400\ntflops = 600\n")
    probe = (Path(__file__).parents[2] / "sample_traces" / "probe.toml").read_text()
    (tmp_path / "probe.toml").write_text(
        probe.replace('kind = "local"', 'kind = "simulator"\ngpu_file = "slow.toml"')
    )
    cli("run", tmp_path / "probe.toml")
    cli("calibrate", "probe", "--out", tmp_path / "fit.json")
    words = ("simulate", busy_log, *QUESTION, "--gpu", "H100", "--speed", 0.6, "--json")
    truth, ours = (
        cli(*words, "--gpu-file", tmp_path / "slow.toml").json,
        cli(*words, "--calibration", tmp_path / "fit.json").json,
    )
    for metric in ("ttft_p50_ms", "ttft_p95_ms", "tpot_p50_ms", "tpot_p95_ms"):
        assert ours[metric] == pytest.approx(truth[metric], rel=0.05)


def test_a_dask_address_that_does_not_answer_is_named(cli, prefect, busy_log, monkeypatch):
    monkeypatch.setattr("tracefit.flows.plan._CONNECT_S", 1)
    with socket.socket() as ours:  # bound, so that it is nobody else's, and not listening
        ours.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{ours.getsockname()[1]}"
        assert (
            f"No Dask worker answers at {address}"
            in cli("plan", busy_log, *QUESTION, "--dask", address, status=1).err
        )


def test_the_report_leads_with_the_answer_and_keeps_names_as_text(cli, sql, busy_log, tmp_path):
    name = "<b>x</b>'--"
    (tmp_path / "gpus.toml").write_text(
        f"[{json.dumps(name)}]\nmemory_gib = 48\nbandwidth_gb_s = 900\ntflops = 300\nprice_per_hour = 1\n"
    )
    words = (
        "--gpu-file",
        tmp_path / "gpus.toml",
        "--tensor-parallel-size",
        1,
        "--max-num-seqs",
        64,
        "--hourly",
        "--verify",
    )
    plan = cli("plan", busy_log, *QUESTION, *words, "--json").json
    page = (tmp_path / cli("report", "--json").json["report"]).read_text().partition("<script")[0]
    assert page.index("Simulated, not") < page.index("<h1>Run ") < page.index("How far to trust it")
    assert f"${plan['candidates'][0]['usd_per_month']:,.0f} a month" in page
    assert all(
        title in page
        for title in ("Cost against latency", "Replicas hour by hour", "What this does not show")
    )
    assert "<b>" not in page
    assert "&lt;b&gt;x" in page
