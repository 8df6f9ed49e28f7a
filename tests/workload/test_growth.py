"""Growth adds users, and sessions are found in a prefix tree."""

import numpy as np
import polars as pl
import pytest

from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload.growth import grow
from tracefit.replay.workload.options import Selection
from tracefit.replay.workload.prefixes import ideal_reuse, session_numbers
from tracefit.replay.workload.select import select


def chats(sessions=300, seconds=7200, seed=0):
    """Four turns 20 s apart, after a common system prompt. The second hour has a third of the sessions."""
    rng, rows = np.random.default_rng(seed), []
    for number in range(sessions):
        start = rng.uniform(0, seconds / 2) + seconds / 2 * (number % 3 == 0)
        for turn in range(4):
            hashes = [0, 1, *range(100 * number + 10, 100 * number + 12 + 2 * turn)]
            rows.append((start + 20 * turn, 16 * len(hashes), 5, f"t{number % 2}", f"s{number}", hashes, 7.0))
    names = ["arrival_s", "prompt_tokens", "output_tokens", "tenant", "session", "hash_ids", "think_s"]
    return Trace.from_frame("chats", pl.DataFrame(rows, names, orient="row"), 16)


def unnamed(trace):
    return Trace.from_frame("t", trace.requests.drop("session"), trace.hash_block_size)


@pytest.mark.parametrize("factor", [0.25, 1.5, 3])
def test_added_sessions_keep_their_pace_and_share_only_the_system_prompt(factor):
    source = chats()
    grown = grow(source, factor, seed=1).requests
    assert grown.height == factor * 1200
    assert grown.equals(grow(source, factor, seed=1).requests)
    assert not grown.equals(grow(source, factor, seed=2).requests)
    sessions = grown.group_by("session").agg(pl.len(), pl.col("tenant").n_unique())
    assert sessions.drop("session").unique().rows() == [(4, 1)]
    gaps = grown.select(pl.col("arrival_s").diff().over("session")).drop_nulls()
    assert gaps.to_numpy() == pytest.approx(20, abs=1e-5)
    users = grown.explode("hash_ids").group_by("hash_ids").agg(pl.col("session").n_unique())
    assert sorted(users.filter(pl.col("session") > 1)["hash_ids"]) == [0, 1]
    assert (grown["arrival_s"] < 3600).mean() == pytest.approx(2 / 3, abs=0.06)


def test_copies_do_not_burst_together():
    def dispersion(trace):
        counts = np.bincount((trace.requests["arrival_s"].to_numpy() // 5).astype(int))
        return counts.var() / counts.mean()

    bursts = np.repeat(np.random.default_rng(0).uniform(0, 7200, 200), 10)
    source = Trace.from_frame(
        "t", pl.DataFrame({"arrival_s": bursts, "prompt_tokens": 9, "output_tokens": 9})
    )
    assert dispersion(grow(source, 4)) == pytest.approx(dispersion(source), rel=0.2)  # in step, it is 4 times


def test_a_session_as_long_as_the_trace_is_not_copied_in_step():
    source = chats(sessions=1)
    grown = grow(source, 3)
    assert grown.requests["arrival_s"].n_unique() == 12
    assert grown.requests["arrival_s"].max() == pytest.approx(60)
    assert "not 1.3×" in grow(source, 1.3).warnings[0]


def test_sessions_are_inferred_from_hashes():
    source = chats()
    found = session_numbers(unnamed(source).requests, 16)
    assert np.array_equal(found, session_numbers(source.requests, 16))
    assert len(set(found)) == 300


def test_short_questions_after_one_system_prompt_are_no_session():
    lengths = np.random.default_rng(0).integers(33, 48, 50)
    rows = {"prompt_tokens": lengths, "output_tokens": 1, "hash_ids": [[0, 1, 2 + i] for i in range(50)]}
    assert len(set(session_numbers(Trace.from_frame("t", pl.DataFrame(rows)).requests, 16))) == 50


@pytest.mark.parametrize("chosen", [{"growth": 3}, {"growth": 0.3}, {"fraction": 0.3}])
def test_reuse_holds_without_session_ids(chosen):
    workload = select(unnamed(chats()), Selection(**chosen))
    # A session sends 4 + 6 + 8 + 10 blocks, of which 8 are new.
    assert ideal_reuse(workload.requests, 16) == pytest.approx(20 / 28, abs=0.002)


def test_a_tenant_and_growth_come_before_the_window():
    workload = select(chats(), Selection(tenant="t1", growth=2, window="10m:20m", seed=3))
    assert workload.label == "window=10m:20m tenant=t1 growth=2.0 seed=3"
    assert workload.requests["tenant"].unique().to_list() == ["t1"]
    assert workload.requests.height == pytest.approx(2 * 400 / 3, rel=0.25)
    assert select(chats(), Selection(tenant="t0, t1", growth=1)).requests.height == 1200


def test_an_unknown_tenant_and_growth_without_times_are_refused():
    with pytest.raises(InputError, match=r"no request of the tenant 't2'.*'t1', 't0'"):
        select(chats(), Selection(tenant="t2"))
    untimed = Trace.from_frame("t", pl.DataFrame({"prompt_tokens": [1, 2], "output_tokens": 1}))
    with pytest.raises(InputError, match="has no tenants"):
        select(untimed, Selection(tenant="a"))
    with pytest.raises(InputError, match="do not arrive over time"):
        select(untimed, Selection(growth=2))
