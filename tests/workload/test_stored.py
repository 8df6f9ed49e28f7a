"""Choosing from a stored trace reads less, and chooses what choosing from all of it does."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from tracefit.analysis.store import loading, open_store
from tracefit.analysis.store.loading import load_trace
from tracefit.analysis.store.traces import resolve_workload, save_trace
from tracefit.analysis.traffic.fit import load_to_fit
from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.diagnostics import STRAY_ARRIVAL, TOKENS_ESTIMATED
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload.fit import fit
from tracefit.replay.workload.options import Load, Selection
from tracefit.replay.workload.profile import Profile
from tracefit.replay.workload.select import select
from tracefit.replay.workload.synth import synth

START = datetime(2026, 3, 1, tzinfo=UTC)
NOW = START + timedelta(seconds=300)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """300 requests, a second apart, in three parts."""
    rng = np.random.default_rng(0)
    rows = {
        "arrival_s": np.arange(300.0),
        "arrived_at": [START + timedelta(seconds=s) for s in range(300)],
        "prompt_tokens": rng.integers(1, 900, 300),
        "output_tokens": rng.integers(1, 90, 300),
        "session": [f"s{n}" if n else None for n in rng.integers(0, 40, 300)],
        "logged_e2e_ms": rng.uniform(0, 3000, 300),
        "tenant": rng.choice(["a", "b"], 300),
    }
    store = open_store(tmp_path_factory.mktemp("stored"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tracefit.replay.traces.staging._SLICE_ROWS", 100)
        patch.setattr("tracefit.replay.traces.staging._MARK_EVERY", 10)
        save_trace(store, Trace.from_frame("t", pl.DataFrame(rows)))
    assert len(store.parts("trace_requests")) == 3
    return store


@pytest.mark.parametrize(
    "chosen",
    [
        {"limit": 7},
        {"tenant": "b", "since": "200s", "window": "busiest:30s", "lead_in": "9s"},
        {"tenant": "b", "limit": 7},
        {"growth": 2.5, "since": "200s", "until": "20s", "window": "10s:30s", "lead_in": "9s"},
        {"since": "100s", "lead_in": "5s"},
        {"since": "250s", "until": "50s", "window": "busiest:30s", "lead_in": "1m", "limit": 20},
        {"until": "100s", "window": "90s:20s"},
        {"fraction": "1/3", "since": "150s", "lead_in": "30s", "seed": 4},
    ],
)
def test_the_same_requests_are_chosen(store, chosen):
    ours = resolve_workload(store, "t", Selection(**chosen), now=NOW)
    whole = select(load_trace(store, "t"), Selection(**chosen), now=NOW)
    assert ours.requests.equals(whole.requests)
    assert replace(ours, requests=None) == replace(whole, requests=None)


def test_only_the_parts_with_the_chosen_requests_are_read(store, monkeypatch):
    read = []
    monkeypatch.setattr(loading, "_CHEAP_ROWS", 100)
    rows_of = loading.catalog.rows_of
    monkeypatch.setattr(
        loading.catalog, "rows_of", lambda table, files: read.extend(files) or rows_of(table, files)
    )
    for chosen, codes in (({"limit": 7}, {"peak_not_sought"}), ({"since": "20s"}, set())):
        read.clear()
        workload = resolve_workload(store, "t", Selection(**chosen, prefix_reuse=0), now=NOW)
        assert (len(set(read)), {warning.code for warning in workload.warnings}) == (1, codes)


def test_an_empty_period_names_all_that_the_trace_covers(store):
    with pytest.raises(InputError, match=r"300 requests over 4\.98m, from 2026-03-01 00:00:00 to .*00:04:59"):
        resolve_workload(store, "t", Selection(since="2027-01-01"))


def test_a_fit_of_its_few_columns_is_the_fit_of_all(store):
    assert fit(load_to_fit(store, "t", None, None, None)) == fit(load_trace(store, "t"))


def test_a_stray_arrival_that_an_earlier_release_stored_is_refused_until_it_is_left_out(store):
    trace = load_trace(store, "t")
    early = trace.requests[:1].with_columns(
        pl.col("arrived_at") - timedelta(days=2), pl.col("arrival_s") - 2 * 86_400
    )
    warning = STRAY_ARRIVAL(count=1, gap="2d", where="t.csv", time="2026-02-27", flags="--since 2026-03-01")
    trace = replace(trace, requests=pl.concat([early, trace.requests]), warnings=(warning,))
    with pytest.raises(InputError, match="Some have wrong times, or belong to another period"):
        select(trace, Selection()).prepare(Load(), None)
    kept = select(trace, Selection(since="2026-03-01")).prepare(Load(), None)
    assert (kept.requests.height, STRAY_ARRIVAL.among(kept.warnings)) == (300, False)


def test_estimated_lengths_stay_labelled_through_a_profile(store):
    trace = replace(load_trace(store, "t"), warnings=(TOKENS_ESTIMATED(ratio=3.5),))
    profile = Profile.model_validate_json(fit(trace).to_json())
    assert synth(profile).warnings == trace.warnings
