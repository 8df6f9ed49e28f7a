"""`tracefit explain` on logs and runs."""

import numpy as np
import polars as pl
import pytest

from tests.explain.planted import MIDNIGHT, planted
from tests.explain.test_planted import setting
from tests.simulator.drive import emulator
from tracefit.analysis.explanation.incidents import explain_regression
from tracefit.analysis.explanation.outcomes import simulated
from tracefit.analysis.store import open_store

SERVER = ("--model", "llama-3.1-8b", "--gpu", "H100")
LIMITS = ("--ttft-ms", 1000, "--tpot-ms", 20)


def words(case):
    return [word for name, value in case.flags.items() for word in (f"--{name.replace('_', '-')}", value)]


@pytest.fixture
def logged(tmp_path):
    def write(case, delay_ms=0):
        """As a gateway logs a server that is a tenth slower than the simulator thinks, with noise."""
        served = simulated(*setting(case), slowdown=1.1)
        noise = np.random.default_rng(0).lognormal(0, 0.05, served.height)
        log = case.log.with_columns(
            ttft_ms=served["ttft_ms"] * noise + delay_ms, latency_ms=served["e2e_ms"] * noise + delay_ms
        )
        log.write_csv(tmp_path / "gateway.csv")
        return tmp_path / "gateway.csv"

    return write


def test_a_logged_incident_has_a_clock_time_a_culprit_and_victims(cli, logged):
    case = planted("prefill", 0)
    asked = ("explain", logged(case), *SERVER, *words(case), *LIMITS)
    result = cli(*asked, "--json").json
    (incident,) = result["incidents"]
    assert (result["source"], incident["cause"], incident["tenant"]) == ("logged", "prefill", case.tenant)
    assert incident["start_s"] == pytest.approx(case.start_s, abs=10)
    assert incident["load_change"]["prompt_tokens"] > 5
    assert [each["tenant"] for each in incident["tenants"] if each["caused"]] == [case.tenant]
    assert sum(each["missed"] > 0 for each in incident["tenants"]) == 3
    assert {"replicas", "limit"} <= {remedy["kind"] for remedy in incident["remedies"]}
    minute = incident["start_at"][11:16]
    assert minute in ("13:59", "14:00", "14:01")
    text = cli(*asked, "--at", minute).out
    assert f"2026-03-02 {minute}" in text and "caused it" in text and "suffered" in text
    assert "It runs from 2026-03-02 13:58" in cli(*asked, "--at", "9:00", status=2).err


@pytest.mark.parametrize(("cause", "seed"), [("prefill", 2), ("sequence_slots", 1), ("kv_cache", 0)])
def test_the_long_waits_of_an_incident_do_not_make_its_arrivals_look_like_ends(cli, sql, logged, cause, seed):
    case = planted(cause, seed)
    cli("ingest", logged(case))
    arrivals = [row["at"] for row in sql("SELECT epoch(arrived_at) AS at FROM trace_requests ORDER BY 1")]
    assert arrivals == pytest.approx(case.log["timestamp"], abs=1e-3, rel=0)


def test_end_times_that_a_queue_leaves_in_doubt_are_asked_about(cli, logged):
    log = pl.read_csv(path := logged(planted("kv_cache", 1))).drop("ttft_ms")
    log.with_columns(pl.col("timestamp") + pl.col("latency_ms") / 1000).sort("timestamp").write_csv(path)
    error = " ".join(cli("ingest", path, status=2).err.split())
    assert "Add --map arrival=timestamp or --map end=timestamp" in error


def test_latencies_that_the_traffic_does_not_explain_are_said_to_lie_elsewhere(cli, logged):
    case = planted("prefill", 1, healthy=True)
    stalled = (case.log["timestamp"] - MIDNIGHT - 14 * 3600).is_between(0, 60)
    asked = ("explain", logged(case, stalled.cast(pl.Int32) * 3000), *SERVER, *words(case), *LIMITS)
    (incident,) = cli(*asked, "--json").json["incidents"]
    assert (incident["cause"], incident["tenant"], incident["remedies"]) == ("unexplained", None, [])
    assert (incident["start_s"], incident["end_s"]) == pytest.approx((120, 180), abs=2)
    assert "the cause lies elsewhere" in cli(*asked).out


def test_the_usual_load_of_a_day_that_is_overloaded_throughout_is_not_that_of_its_first_minutes(
    cli, tmp_path
):
    rng = np.random.default_rng(0)
    times = np.sort(np.append(rng.uniform(0, 240, 240), rng.uniform(240, 2400, 4750)))  # 1, then 2.2 a second
    log = pl.DataFrame({"timestamp": MIDNIGHT + times, "prompt_tokens": 100, "output_tokens": 100})
    log.write_csv(tmp_path / "day.csv")
    asked = ("explain", tmp_path / "day.csv", *SERVER, "--max-num-seqs", 1, "--ttft-ms", 5000, "--json")
    (incident,) = cli(*asked).json["incidents"]
    assert incident["start_s"] == pytest.approx(240, abs=60)
    assert incident["load_change"]["requests"] == pytest.approx(2.2 / (4990 / 2400), abs=0.1)


@pytest.mark.system
def test_a_run_is_explained_by_its_id_and_has_no_incident_if_it_met_its_slo(cli, logged):
    case = planted("sequence_slots", 0)
    run = cli("simulate", logged(case), *SERVER, *words(case), *LIMITS, "--json").json["run_id"]
    (incident,) = cli("explain", run, "--json").json["incidents"]
    assert (incident["cause"], incident["tenant"]) == ("sequence_slots", case.tenant)
    assert incident["remedies"][0]["flags"][0] == "--max-num-seqs"
    assert incident["start_at"].startswith("2026-03-02T1")

    lenient = ("explain", run, "--ttft-ms", 1000, "--attainment", 0.9, "--json")
    assert cli("explain", run, "--ttft-ms", 1e6, "--json").json["incidents"] == []
    assert len(cli(*lenient, "--at", f"{incident['start_s']:.0f}s").json["incidents"]) == 1


@pytest.mark.system
def test_bad_input_names_its_remedy(cli, trace_file):
    log = trace_file([(0, 10, 10), (1, 10, 10)])
    assert "--ttft-ms" in cli("explain", log, *SERVER, status=2).err
    assert "--model" in cli("explain", log, *LIMITS, status=2).err
    assert "tracefit list" in cli("explain", "20260101-000000-abcdef", status=2).err
    run = cli("simulate", log, *SERVER, "--json").json["run_id"]
    assert "has no SLO" in cli("explain", run, status=2).err
    assert "--at" in cli("explain", run, *LIMITS, "--window", "busiest:1m", status=2).err


@pytest.mark.system
def test_a_live_run_is_explained_from_the_servers_metrics(cli, tmp_path):
    calm = [(t / 4, 100, 10, "chat") for t in range(64)]
    burst = [(6 + t / 20, 100, 60, "batch") for t in range(30)]
    log = pl.DataFrame(calm + burst, ["timestamp", "prompt_tokens", "output_tokens", "tenant"], orient="row")
    log.with_columns(pl.col("timestamp") + MIDNIGHT).sort("timestamp").write_csv(tmp_path / "log.csv")
    with emulator(*SERVER, "--max-num-seqs", 4) as url:
        run = cli("replay", tmp_path / "log.csv", "--url", url, "--ttft-ms", 400, "--json").json["run_id"]
    (incident,) = cli("explain", run, "--json").json["incidents"]
    assert (incident["cause"], incident["tenant"]) == ("sequence_slots", "batch")
    assert incident["remedies"][0]["restores_slo"]


@pytest.mark.system
def test_a_regression_is_held_to_the_limit_that_it_broke(cli, logged, store_path):
    case = planted("sequence_slots", 0)
    run = cli("simulate", logged(case), *SERVER, *words(case), "--json").json["run_id"]
    finding = {"metric": "ttft_p95_ms", "verdict": "regression", "usual": 100, "limit_pct": 50}
    explanation = explain_regression(open_store(store_path), {"run_id": run, "findings": [finding]})
    assert explanation.subject.slo.words == "TTFT ≤ 150 ms for 95% of requests"
    assert "sequence_slots" in [incident.cause for incident in explanation.incidents]


@pytest.mark.system
def test_an_explanation_can_be_written_for_a_chat(cli, logged, tmp_path):
    case = planted("prefill", 0)
    cli("explain", logged(case), *SERVER, *words(case), *LIMITS, "--out", tmp_path / "why.md")
    text = (tmp_path / "why.md").read_text()
    assert text.startswith(f"## Tenant {case.tenant}") and "| simulated remedy |" in text


def test_incidents_of_one_cause_are_told_once_with_one_remedy_priced_by_the_month(cli, trace_file, tmp_path):
    """A replica serves one request a second. Three bursts bring 2, 3 and 2 a second, for 20 s each."""
    bursts = [start + i / rate for start, rate in ((100, 2), (700, 3), (1300, 2)) for i in range(20 * rate)]
    calm = [t for t in np.arange(0.5, 1800, 3) if not -1 <= (t - 100) % 600 < 22]
    log = trace_file([(t, 100, 10) for t in sorted([*calm, *bursts])])
    (tmp_path / "prices.toml").write_text("[H100]\nprice_per_hour = 2\n")
    serial = (
        "--token-ms",
        0,
        "--step-ms",
        99,
        "--no-async-scheduling",
        "--max-num-seqs",
        1,
        "--ttft-ms",
        300,
    )
    asked = ("explain", log, *SERVER, *serial, "--gpu-file", tmp_path / "prices.toml")
    found = cli(*asked, "--json").json
    assert [each["cause"] for each in found["incidents"]] == ["sequence_slots"] * 3
    needed = [next(r for r in each["remedies"] if r["kind"] == "replicas") for each in found["incidents"]]
    assert [each["extra_usd_per_month"] for each in needed] == [1460, 2920, 1460]
    assert [each["remedies"][0]["flags"][1] for each in found["incidents"]] == ["2", "4", "2"]
    assert (found["remedy"]["flags"], found["remedy"]["restores_slo"]) == (["--max-num-seqs", "4"], True)
    text = cli(*asked).out
    assert text.count("Cause: sequence_slots") == 1 and "took every sequence slot, 3 times" in text
    assert "The remedy costs: $0 a month" in text
    assert "--worst-gap-ms" in cli("explain", log, *SERVER, "--itl-ms", 50, status=2).err
