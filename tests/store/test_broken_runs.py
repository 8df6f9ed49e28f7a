"""A broken run gives no answer that looks whole, and its diagnostics say why."""

import json
from dataclasses import replace

import pytest

from tests.made_runs import made_run, request
from tracefit.analysis.metrics.summary import summarize
from tracefit.analysis.slo import Slo
from tracefit.analysis.store import diagnostics
from tracefit.analysis.store.runs import Label, save_run
from tracefit.replay.diagnostic import Diagnostic
from tracefit.replay.errors import RunError
from tracefit.replay.run import Tables

GOOD = [request(i, [i + 10, i + 20]) for i in range(20)]
ROOMY = [{"t_us": 0, "replica": 0, "kv_usage": 0.1, "preemptions_total": 0}]
LABEL = Label(price_per_hour=3.6, slo=Slo(ttft_ms=100))
ANSWERS = (
    "SELECT fits FROM kv_fit",
    "SELECT slo_attainment FROM run_summary",
    "SELECT overloaded FROM run_summary",
    "SELECT usd_per_m_output FROM run_summary",
    "SELECT max(usd_per_m_output) FROM cost",
    "SELECT max(split_usd_per_m_input) FROM cost_at(1)",
    "SELECT max(usd) FROM cost_by_tenant",
    "SELECT slo_attainment FROM goodput(100, 100)",
    "SELECT good_request_s FROM goodput(100, 100)",
    "SELECT within_slo FROM shape_breakdown",
)


def test_a_run_whose_server_died_answers_nothing_that_a_whole_one_does(store):
    def half(tables):
        yield Tables(tables.requests.head(10), tables.metrics)
        raise RunError("The server died.")

    run = made_run(GOOD, metrics=ROOMY)
    with pytest.raises(RunError):
        save_run(store, replace(run, batches=half(run.collect())), LABEL)
    assert [store.query(query).item() for query in ANSWERS] == [None] * len(ANSWERS)
    errors = store.query("SELECT code FROM diagnostics WHERE severity = 'error' ORDER BY code")["code"]
    assert errors.to_list() == ["broke_off", "run_failed"]
    whole = save_run(store, run, LABEL)
    assert None not in [store.query(f"{query} WHERE run_id = ?", [whole]).item() for query in ANSWERS]


def test_a_request_that_can_never_fit_does_not_fit_and_any_other_failure_leaves_it_open(store):
    for status in ("ok", "never_fits", "http_500"):
        save_run(store, made_run([*GOOD, request(30, [40] * (status == "ok"), status=status)], metrics=ROOMY))
    found = store.query("SELECT fits FROM kv_fit JOIN runs USING (run_id) ORDER BY started_at")["fits"]
    assert found.to_list() == [True, False, None]


def test_peaks_count_the_requests_that_failed_in_the_server():
    stuck = [request(0, [], status="timeout"), request(0, [5, 50], status="aborted")]
    summary = summarize(made_run([*stuck, request(10, [20, 30]), request(10, [], status="connect_failed")]))
    assert (summary.peak_in_flight, summary.peak_prefill_tokens) == (3, 200)


def test_two_preemptions_within_one_stall_count_it_once(store):
    rows = [
        {"request_id": 0, "t_us": t_us, "stall_us": stall_us, "tokens_at_risk": at_risk, "basis": "exact"}
        for t_us, stall_us, at_risk in ((11_000, 90_000, 101), (50_000, 90_000, 101), (101_000, 90_000, 102))
    ]
    save_run(store, made_run([request(0, [10, 100, 190])], preemptions=rows))
    assert store.query("SELECT stall_ms FROM preemptions ORDER BY t_ms")["stall_ms"].to_list() == [90, 0, 90]


def test_a_diagnostic_keeps_its_code_and_values(store):
    given = Diagnostic("It's 3. Do this.", "some_code", "info", "Do this.", {"count": 3})
    run_id = save_run(store, made_run(GOOD[:1], warnings=[given, "Plain text."]))
    found, plain = diagnostics.of_runs(store, [run_id])[run_id]
    assert (found, vars(found), plain.code) == (given, vars(given), "other")
    assert store.query("SELECT warnings FROM runs").item().to_list() == [given, "Plain text."]
    assert json.loads(store.query("SELECT \"values\" FROM diagnostics WHERE code = 'some_code'").item()) == {
        "count": 3
    }
