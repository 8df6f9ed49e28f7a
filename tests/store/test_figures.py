"""The views' figures, against hand calculations."""

import itertools

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.made_runs import made_run, request, stored_run
from tracefit.analysis.metrics import definitions
from tracefit.analysis.metrics.slo import Slo
from tracefit.analysis.metrics.summary import summarize
from tracefit.analysis.metrics.token_times import token_times, with_gaps
from tracefit.analysis.store.runs import Label, save_run
from tracefit.replay.core.prices import usd
from tracefit.replay.workload.options import Load

THREE = [
    request(0, [100, 110, 110, 160], tenant="a", sent_us=30_000),
    request(1000, [1400], tenant="b", prompt_tokens=300),
    request(1500, [1600, 2000], status="aborted"),
]


@pytest.fixture
def complete(monkeypatch):
    """One failure in three leaves a run complete, so that the figures can be worked out by hand."""
    monkeypatch.setattr("tracefit.analysis.metrics.summary.INVALID_FAILED_SHARE", 0.5)


def test_the_views_follow_the_definitions(store, sql, complete):
    stored_run(store, THREE, price_per_hour=7.2, slo=Slo(ttft_ms=500, tpot_ms=19))
    first = sql("SELECT wait_ms, ttft_ms, tpot_ms, worst_gap_ms, e2e_ms FROM requests WHERE request_id = 0")
    assert first == [{"wait_ms": 30, "ttft_ms": 100, "tpot_ms": 20, "worst_gap_ms": 50, "e2e_ms": 160}]
    tokens = sql("SELECT t_ms, gap_ms, merged FROM tokens WHERE request_id = 0 ORDER BY token_index")
    assert [tuple(t.values()) for t in tokens] == [
        (100, None, False),
        (110, 10, True),
        (110, 0, True),
        (160, 50, False),
    ]
    row = sql("FROM run_summary")[0]
    assert (row["requests"], row["failed"], row["output_tok_s"], row["input_tok_s"]) == (3, 1, 2.5, 200)
    assert (row["ttft_p50_ms"], row["ttft_p99_ms"], row["tpot_mean_ms"]) == (250, pytest.approx(397), 20)
    assert row["slo_attainment"] == pytest.approx(1 / 3)  # only the one-token reply, on TTFT alone
    assert (row["usd_per_m_output"], row["cost_basis"]) == (pytest.approx(800), "window")


def test_itl_is_over_all_gaps_and_tokens_that_come_together_make_one(store, sql, complete):
    """The replies that succeed have gaps of 10 and 50 ms, and of 20, 20 and 30 ms."""
    requests, slo = [*THREE, request(2000, [2100, 2120, 2140, 2170])], Slo(itl_ms=20, attainment=0.7)
    stored_run(store, requests, slo=slo)
    expected = {"itl_mean_ms": 26, "itl_p50_ms": 20, "itl_p99_ms": 49.2, "itl_attainment": 0.6}
    assert sql(f"SELECT {', '.join(expected)} FROM run_summary") == [pytest.approx(expected)]
    summary = summarize(made_run(requests), slo)
    assert {name: getattr(summary, name) for name in expected} == pytest.approx(expected)
    assert summary.slo_attainment == 0.75 and not summary.meets(slo)
    assert summarize(made_run(requests), looser := Slo(itl_ms=30, attainment=0.7)).meets(looser)


def test_macros_take_the_analysts_own_limits_and_price(store, sql, complete):
    stored_run(store, THREE)
    assert sql("SELECT good_requests, good_output_tok_s FROM goodput(200, 25)") == [
        {"good_requests": 1, "good_output_tok_s": 2}
    ]
    assert sql("SELECT slo_attainment FROM goodput(ttft_ms := 500, tpot_ms := NULL)") == [
        {"slo_attainment": pytest.approx(2 / 3)}
    ]
    assert sql("SELECT usd_per_m_output AS usd FROM cost_at(3.6) WHERE cost_basis = 'window'") == [
        {"usd": pytest.approx(400)}
    ]


def test_the_split_prices_and_the_tenants_each_sum_to_the_bill(store, sql, complete):
    stored_run(store, THREE, price_per_hour=7.2)
    row = sql("FROM cost WHERE cost_basis = 'window'")[0]
    # Busy for 130 + 400 ms, of which the two gaps at the steady 10 ms are output.
    assert row["input_share"] == pytest.approx(510 / 530)
    assert (400 * row["split_usd_per_m_input"] + 5 * row["split_usd_per_m_output"]) / 1e6 == pytest.approx(
        0.004
    )
    tenants = sql("SELECT usd FROM cost_by_tenant WHERE cost_basis = 'window' ORDER BY tenant")
    assert tenants[0]["usd"] == pytest.approx(0.004 * (510 / 530 / 4 + 20 / 530 * 4 / 5))
    assert sum(tenant["usd"] for tenant in tenants) == pytest.approx(0.004)


def test_a_tenant_pays_a_tenth_for_a_cached_token(store, sql):
    both = [
        request(0, [1000], tenant="a", cached_tokens=100),
        request(1000, [2000], tenant="b", cached_tokens=0),
    ]
    stored_run(store, both, price_per_hour=3600 * 5.5)
    rows = sql("SELECT cached_tokens, usd FROM cost_by_tenant WHERE cost_basis = 'window' ORDER BY tenant")
    assert [tuple(row.values()) for row in rows] == [(100, pytest.approx(1)), (0, pytest.approx(10))]


@given(st.lists(st.lists(st.integers(0, 10**10), max_size=6), min_size=1, max_size=6))
def test_token_times_survive_packing(gaps):
    times = [list(itertools.accumulate(each)) for each in gaps]
    run = made_run([request(0, [t / 1000 for t in each]) for each in times])
    assert token_times(with_gaps(run.collect().requests))[0].tolist() == [t for each in times for t in each]


def test_a_token_takes_under_two_and_a_half_bytes(store):
    rng = np.random.default_rng(1)
    gaps_ms = (
        20
        + rng.normal(0, 2, (3000, 210))
        + (rng.random((3000, 210)) < 0.05) * rng.uniform(0, 200, (3000, 210))
    )
    stored_run(store, [request(i * 200, i * 200 + gaps.cumsum()) for i, gaps in enumerate(gaps_ms)])
    assert sum(part.stat().st_size for part in store.generation().rglob("*.parquet")) / gaps_ms.size < 2.5


@pytest.mark.parametrize(
    ("service_ms", "load", "overloaded"),
    [(90, Load(), False), (110, Load(), True), (110, Load(concurrency=4), False)],
)
def test_a_timed_run_whose_queue_keeps_growing_is_overloaded(service_ms, load, overloaded):
    requests = [request(i * 100, [max(i * 100, i * service_ms) + service_ms]) for i in range(200)]
    assert summarize(made_run(requests, load)).overloaded is overloaded


def test_one_burst_that_drains_is_no_overload():
    requests = [request(i * 100, [i * 100 + (3000 if 60 <= i < 110 else 50)]) for i in range(200)]
    assert not summarize(made_run(requests)).overloaded


def test_a_long_drain_gets_a_warning(store, sql):
    stored_run(store, [request(0, [10, 20]), request(1000, [1010, 1500])])
    assert any("--lead-in" in warning for warning in sql("FROM runs")[0]["warnings"])


def steps(numbers, place, stall_after=None):
    """Token times of a stream that is served `place`-th in steps of 10 ms; one step may take 500 ms more."""
    return [
        10 * n + place / 10 + (500 if stall_after is not None and n > stall_after else 0) for n in numbers
    ]


def preemptions(store, sql, requests, counted):
    samples = [{"t_us": t, "replica": 0, "preemptions_total": n} for t, n in ((0, 0), (1_000_000, counted))]
    save_run(store, made_run(requests, metrics=samples))
    return [
        tuple(row.values())
        for row in sql("SELECT basis, request_id, stall_ms, tokens_at_risk FROM preemptions ORDER BY ALL")
    ]


def test_a_stream_that_skips_steps_is_the_victim_and_the_rest_of_the_counter_is_unattributed(store, sql):
    requests = [request(0, steps(range(1, 20), 0)), request(0, steps([1, 2, 3, 9, 10], 1))]
    assert preemptions(store, sql, requests, 2) == [
        ("inferred", 1, 60, 103),
        ("unattributed", None, None, None),
    ]
    assert [r["preemptions"] for r in sql("FROM requests ORDER BY request_id")] == [0, 1]


def test_neither_a_prefill_stall_nor_a_merged_event_is_taken_for_a_victim(store, sql):
    merged = steps([1, 2, 5, 5, 5, *range(6, 20)], 1, stall_after=10)
    requests = [request(0, steps(range(1, 20), 0, stall_after=10)), request(0, merged)]
    assert preemptions(store, sql, requests, 1) == [("unattributed", None, None, None)]


def test_sql_and_python_have_the_same_definitions(store):
    rng, slo = np.random.default_rng(3), Slo(ttft_ms=30, tpot_ms=10)
    requests = [  # on a grid of 10 ms, so that many lie exactly on a limit
        request(
            i,
            i + 10 * rng.integers(1, 5) + 10 * np.cumsum(rng.integers(0, 3, rng.integers(1, 70))),
            status=status,
        )
        for i, status in enumerate(rng.choice(["ok", "aborted"], 300, p=[0.95, 0.05]).tolist())
    ]
    summary = summarize(made_run(requests), slo)
    save_run(store, made_run(requests), Label(slo=slo, price_per_hour=2.5))
    arrival, first, last, tokens = (
        np.array([each[name] for each in requests])
        for name in ("arrival_us", "first_us", "last_us", "output_tokens")
    )
    with_the_first = np.array([each["token_us"].count(each["first_us"]) - 1 for each in requests])
    rows = store.query("FROM requests ORDER BY request_id")
    for column, microseconds in (
        ("ttft_ms", definitions.latency(arrival, first)),
        ("e2e_ms", definitions.latency(arrival, last)),
        ("tpot_ms", definitions.tpot(first, last, tokens - with_the_first)),
    ):
        np.testing.assert_array_equal(rows[column].to_numpy(), microseconds / 1000)
    ok = rows.filter(status="ok")
    assert summary.tpot_p95_ms == pytest.approx(ok.select(pl.col("tpot_ms").quantile(0.95, "linear")).item())
    assert (
        0.1 < summary.slo_attainment == store.query("SELECT slo_attainment FROM goodput(30, 10)").item() < 0.9
    )
    assert store.query("SELECT usd FROM cost WHERE cost_basis = 'window'").item() == usd(
        2.5, summary.duration_s
    )
    times = store.query("SELECT t_ms FROM tokens ORDER BY request_id, token_index")["t_ms"]
    assert times.to_list() == [t / 1000 for each in requests for t in each["token_us"]]
    for usage, counted in itertools.product([None, 0.949, 0.95], [None, 0, 1]):
        in_sql = store.query("SELECT cache_full(?::DOUBLE, ?::INTEGER)", [usage, counted]).item()
        assert in_sql is definitions.cache_full(usage, counted)
    for attained in (0.949, 0.1 + 0.85, 0.95 - 1e-12):
        assert store.query("SELECT reaches_target(?, 0.95)", [attained]).item() is definitions.reaches(
            attained, 0.95
        )
