"""A flow that runs late, or a second time, works on the period that it was scheduled for."""

from datetime import UTC, datetime, timedelta

import pytest
from prefect import flow

from tests.flows.conftest import scheduled_for, write_log
from tracefit.analysis import Question
from tracefit.flows import fit_flow, nightly_flow, plan_flow

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("prefect")]
NIGHT, DAY = datetime(2026, 3, 3, 2, tzinfo=UTC), timedelta(days=1)
PEAK = NIGHT - timedelta(hours=5)
EXPERIMENT = """
name = "night"
workload = { trace = "prod", since = "1d", window = "busiest:1m" }
server = { kind = "simulator", model = "llama-3.1-8b", gpu = "H100-SXM", price_per_hour = 2.5 }
configs = { usual = {} }
"""


@pytest.fixture(autouse=True)
def prod(cli, tmp_path):
    """The day before NIGHT has a peak of 40 requests, and 10 more. The days around it have others."""
    for start, requests in ((PEAK - DAY, 20), (PEAK, 40), (PEAK + timedelta(hours=1), 10), (PEAK + DAY, 55)):
        write_log(tmp_path / "logs" / f"{requests}.csv", start, requests=requests)
    cli("ingest", tmp_path / "logs", "--name", "prod")


def test_subflows_at_any_depth_count_from_the_root_runs_scheduled_time(api):
    question = Question(
        trace="prod",
        model="llama-3.1-8b",
        gpu=["H100-SXM"],
        ttft_ms=500,
        selection={"since": "1d"},
        flags={"max_num_seqs": 64, "max_num_batched_tokens": 2048},
    )
    nested = flow(lambda: fit_flow("prod", since="1d"), name="between")
    fitted, plan = scheduled_for(NIGHT, lambda: (nested(), plan_flow(question)))
    assert (fitted["requests"], fitted["drift"]["requests_before"]) == (50, 20)
    assert (plan["requests"], plan["period_since"], plan["period_until"]) == (40, NIGHT - DAY, NIGHT)
    (artifact,) = api("artifacts/filter", artifacts={"key": {"any_": ["tracefit-plan-prod"]}})
    assert "has 50 requests" in artifact["data"] and "2026-03-02 21:00:00 to 22:00:09" in artifact["data"]


def test_a_night_that_is_run_again_supersedes_the_first_and_no_other_night(cli, sql, tmp_path, no_report):
    (file := tmp_path / "night.toml").write_text(EXPERIMENT)
    scheduled_for(NIGHT, lambda: nightly_flow(file))
    scheduled_for(NIGHT + DAY, lambda: nightly_flow(file))
    write_log(late := tmp_path / "late.csv", PEAK + timedelta(seconds=40), requests=5)
    scheduled_for(NIGHT, lambda: nightly_flow(file, [str(late)]))

    def rows(query):
        return [tuple(row.values()) for row in sql(query)]

    assert rows("SELECT execution, superseded_by FROM experiments ORDER BY 1") == [
        (1, 3),
        (2, None),
        (3, None),
    ]
    assert rows("SELECT execution, requests FROM cost_by_tenant ORDER BY 1") == [(2, 55), (3, 45)]
    for view in ("cost", "cost_at(1)", "counted_runs"):
        assert rows(f"SELECT execution FROM {view} ORDER BY 1") == [(2,), (3,)]
    periods = rows(
        "SELECT epoch(period_start), epoch(period_end - period_start) FROM runs ORDER BY execution"
    )
    assert periods == [(PEAK.timestamp(), 39), ((PEAK + DAY).timestamp(), 54), (PEAK.timestamp(), 44)]
    assert rows("SELECT trace, requests FROM profiles ORDER BY fitted_at") == [
        ("prod", n) for n in (50, 55, 55)
    ]
    assert rows("SELECT requests FROM cells WHERE execution = 1") == [(40,)]  # it can still be looked at
