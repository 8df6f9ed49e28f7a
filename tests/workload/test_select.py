from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload.arrays import NO_REQUEST
from tracefit.replay.workload.options import Selection
from tracefit.replay.workload.prefixes import hash_reuse, ideal_reuse, link_prefixes
from tracefit.replay.workload.select import select

START = datetime(2026, 3, 2, tzinfo=UTC)


def trace(seconds, block=None, **columns):
    frame = pl.DataFrame(
        {"arrival_s": seconds, "arrived_at": [START + timedelta(seconds=s) for s in seconds]}
    )
    lengths = {"prompt_tokens": [100] * len(seconds), "output_tokens": [10] * len(seconds)}
    return Trace.from_frame("t", frame.hstack(pl.DataFrame(lengths | columns)), block)


def ids(workload):
    return workload.measured["request_id"].to_list()


def reused(workload):
    return hash_reuse(workload.requests, workload.hash_block_size)["reused"].to_list()


def test_the_busiest_window_has_the_most_token_work_not_the_most_requests():
    traffic = trace([0, 1, 2, 100, 105, 200], output_tokens=[10, 10, 10, 50, 50, 10])
    workload = select(traffic, Selection(window="busiest:10s"))
    assert (ids(workload), workload.label) == ([3, 4], "window=busiest:10s")
    assert workload.requests["arrival_s"].to_list() == [0, 5]


def test_a_quiet_head_is_compared_with_the_peak():
    traffic = trace([0.0, *(1000 + n / 10 for n in range(92)), 2000.0])
    warning = select(traffic, Selection(window="0:10s")).warnings[0]
    assert "92.00× as much" in warning
    assert "--window busiest:10s" in warning


def test_the_lead_in_is_flagged_and_never_counts_towards_the_limit():
    workload = select(trace(list(range(0, 100, 10))), Selection(window="50s:1m", lead_in="20s", limit=2))
    assert workload.requests.select("arrival_s", "lead_in").rows() == [
        (-20, True),
        (-10, True),
        (0, False),
        (10, False),
    ]


def test_since_and_until_take_ages_and_zones():
    traffic, now = trace([0, 3600, 7200, 10800]), START + timedelta(hours=3)
    assert ids(select(traffic, Selection(since="2h", until="2026-03-02T05:00+02:00"), now=now)) == [1, 2]
    with pytest.raises(InputError, match="from 2026-03-02 00:00:00 to 2026-03-02 03:00:00"):
        select(traffic, Selection(since="1d"), now=now + timedelta(days=2))


@pytest.mark.parametrize(
    "options",
    [
        {"window": "10m"},
        {"window": "busiest:0s"},
        {"fraction": "1/0"},
        {"fraction": 2},
        {"since": "soon"},
        {"since": "99999999w"},
    ],
)
def test_bad_choices_name_their_option(options):
    with pytest.raises(InputError, match=f"^{next(iter(options))}: "):
        select(trace([0, 1]), Selection(**options))


def test_a_fraction_takes_whole_sessions_at_their_recorded_times():
    traffic = trace(list(range(3600)), session=[str(n % 1200) for n in range(3600)])
    chosen = select(traffic, Selection(fraction="1/12")).requests
    assert set(chosen["session"].unique_counts()) == {3}
    assert chosen.height == pytest.approx(300, rel=0.3)
    assert (chosen["request_id"] - chosen["arrival_s"]).n_unique() == 1
    assert chosen["request_id"].to_list() != ids(select(traffic, Selection(fraction="1/12", seed=1)))


def test_a_turn_extends_the_one_before_at_exactly_its_logged_length():
    lengths = [640, 700, 1300, 200]
    traffic = trace(
        [0, 1, 10, 20], prompt_tokens=lengths, session=["a", "b", "a", "a"], logged_e2e_ms=[4000] * 4
    )
    workload = select(traffic, Selection())
    assert workload.requests["prompt_tokens"].to_list() == lengths
    assert reused(workload) == [0, 0, 640, 0]
    assert workload.requests["think_s"].to_list() == [None, None, 6, 6]


def test_logged_cached_counts_are_reproduced():
    traffic = trace([0, 1, 2, 3], prompt_tokens=[2000, 300, 1500, 900], cached_tokens=[0, 128, 1024, 0])
    assert reused(select(traffic, Selection())) == [0, 128, 1024, 0]


def test_unknown_reuse_is_flagged_until_it_is_stated():
    traffic = trace(list(range(500)), prompt_tokens=[1000] * 500)
    assert "reuse is unknown" in select(traffic, Selection()).warnings[0]
    assert select(traffic, Selection(prefix_reuse=0)).warnings == ()
    stated = select(traffic, Selection(prefix_reuse=0.3))
    assert ideal_reuse(stated.requests, stated.hash_block_size) == pytest.approx(0.3, abs=0.002)


def test_a_partial_block_counts_at_its_true_length():
    traffic = trace([0, 1], 512, prompt_tokens=[1024, 600], hash_ids=[[1, 2], [1, 2]])
    assert reused(select(traffic, Selection())) == [0, 600]


@given(
    st.lists(st.tuples(st.integers(1, 12), st.integers(0, 12), st.integers(1, 9)), min_size=1, max_size=20)
)
def test_each_request_repeats_what_it_asks_for_as_far_as_anything_that_long_came_before(requests):
    sizes, wanted, distances = np.array(requests).T
    hashes, _ = link_prefixes(sizes * 64, wanted * 64, np.full(len(sizes), NO_REQUEST), 64, distances)
    seen = set()
    for row, blocks in enumerate(hashes.to_list()):
        assert len(seen & set(blocks)) == min(wanted[row], sizes[row], max(sizes[:row], default=0))
        seen |= set(blocks)
