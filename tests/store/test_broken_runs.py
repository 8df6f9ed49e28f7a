"""A broken run gives no answer that looks whole, and its diagnostics say why."""

import json
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from tests.made_runs import made_run, request
from tracefit import replay
from tracefit.analysis.metrics.slo import Slo
from tracefit.analysis.metrics.summary import summarize
from tracefit.analysis.store import diagnostics
from tracefit.analysis.store.runs import Label, Recording, save_run
from tracefit.replay.client.messages import Result
from tracefit.replay.core.diagnostic import Diagnostic
from tracefit.replay.core.errors import RunError
from tracefit.replay.runs.run import Tables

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


def killed_with(store, *replies):
    """A run whose writer died with these replies in its journal, each as (cached tokens, token times)."""
    this = Recording(store, "killed")
    this.folder.mkdir()
    store.append_row("run_starts", {"run_id": "killed", "planned_requests": 9, "lead_in_requests": 0})
    made_run(GOOD).workload.requests.select("request_id", "tenant").write_parquet(
        this.folder / "tenants.parquet"
    )
    with (this.folder / "journal").open("wb") as journal:
        for number, (cached, times) in enumerate(replies):
            record = msgspec.msgpack.encode(Result(number, "ok", 100, cached, 0, 0, 0, 0, times, True, ""))
            journal.write(len(record).to_bytes(4, "little") + record)


def test_impossible_counts_in_a_journal_fail_their_requests_and_block_no_command(store, sql):
    times = np.array([10, 20]).tobytes()
    killed_with(store, *((cached, times) for cached in (64, 4_294_967_295, 10_000, -500)))
    rows = sql("SELECT status, cached_tokens FROM requests ORDER BY request_id")
    assert [tuple(row.values()) for row in rows] == [("ok", 64), *[("bad_usage", None)] * 3]
    assert sql("SELECT status, failed FROM run_summary") == [{"status": "interrupted", "failed": 3}]


def test_a_journal_that_cannot_be_read_is_set_aside_and_its_run_says_so(store, sql):
    killed_with(store, (0, b"odd"))
    assert sql(
        "SELECT status FROM runs JOIN diagnostics USING (run_id) WHERE code = 'journal_unreadable'"
    ) == [{"status": "interrupted"}]
    assert (store.root / "damaged" / "killed" / "journal").exists() and not list(store.live.iterdir())


def test_a_run_is_summarized_again_under_another_slo_and_is_never_read_twice():
    workload = replay.select(replay.shape_trace("100/10", 20, rate=1), replay.Selection())
    run = replay.simulate(workload, replay.Load(), replay.Deployment.from_flags("llama-3.1-8b", "H100", {}))
    loose, strict = (summarize(run, Slo(ttft_ms=limit)) for limit in (10_000, 0.01))
    assert (loose.requests, loose.slo_attainment, strict.requests, strict.slo_attainment) == (20, 1, 20, 0)
    with pytest.raises(replay.InputError, match="read already"):
        run.collect()
