"""What counts once within a log counts once across appends; and logs that are tables in memory."""

import duckdb
import polars as pl
import pyarrow as pa
import pytest

from tests.traces.conftest import START, counts, lines
from tests.traces.test_counting import CALLS, TREE, call, totals
from tracefit import analysis
from tracefit.replay.core.errors import InputError

pytestmark = pytest.mark.system


@pytest.mark.parametrize(
    "nights",
    [
        ("first chain second tool", "root"),
        ("first chain second tool root", "root"),
        ("first second", "chain tool root"),
        ("root", "tool second chain first"),
    ],
    ids=["parent last", "parent again", "through a span that comes later", "parent first"],
)
def test_a_parent_and_its_children_count_once_across_appends(stored, write, nights):
    for names in nights:
        trace = stored(write(lines(*(each for each in TREE if each["id"] in names.split()))))
    assert trace.requests.select("prompt_tokens", "output_tokens").sum().row(0) == (1290, 301)


def test_a_reply_that_was_unfinished_last_night_is_finished_tonight(stored, write, sql):
    def reply(n, prompt, output):
        return call(n, prompt, output, response_id=f"resp_0123456789_{prompt}")

    stored(write(lines(reply(0, 11, 5), reply(1, 900, 3), reply(2, 13, 7))))
    trace = stored(write(lines(reply(3, 900, 212), reply(4, 17, 9))))
    assert counts(trace.requests) == [(11, 5), (900, 212), (13, 7), (17, 9)]
    assert trace.requests["arrival_s"][1] == pytest.approx(7.013)
    assert sql("SELECT requests, output_tokens FROM traces") == [{"requests": 4, "output_tokens": 233}]
    assert stored(write(lines(reply(1, 900, 3)))).version == 2


@pytest.mark.parametrize("names", [{}, {"session_id": "a"}])
def test_running_totals_go_on_from_what_the_trace_has(stored, write, names):
    records = totals([*CALLS, (51, 9), (480, 33)], **names)
    stored(write(lines(*records[:8])))
    stored(write(lines(*records[6:9])))
    assert counts(stored(write(lines(records[9]))).requests) == [*CALLS, (51, 9), (480, 33)]


def test_a_request_that_was_stored_without_its_id_is_still_known(stored, write):
    log = write(lines(*(call(n, *each, id=f"gen-0123456789-{n}") for n, each in enumerate(CALLS))))
    assert stored(log, map=["id=none"]).requests["log_id"].null_count() == 8
    assert stored(log).version == 1
    assert stored(log, if_exists="refuse").version == 1


def test_an_append_years_from_the_trace_is_a_stray_and_one_weeks_later_is_not(stored, write):
    def night(days):
        return write(lines(call(0, 9, 4) | {"timestamp": START + days * 86_400 + 0.25}))

    stored(night(0))
    assert stored(night(21)).warnings == ()
    assert stored(night(-3000)).requests["arrival_s"].to_list() == [0, 21 * 86_400]


QUERY = (
    "SELECT to_timestamp(1773493201.5 + i) AS started_at, {input_tokens: 9 + i, output_tokens: 4} AS usage"
)


@pytest.mark.parametrize(
    "kind", [lambda rows: rows, pa.table, pl.DataFrame], ids=["duckdb", "arrow", "polars"]
)
def test_a_warehouse_query_needs_no_file(kind):
    store = analysis.open_store()
    for rows, added in ((2, 2), (3, 1)):
        table = kind(duckdb.sql(f"{QUERY} FROM range({rows}) AS t(i)"))
        assert analysis.ingest(store, table, "prod", if_exists="append").added == added
    trace = analysis.load_trace(store, "prod").requests
    assert counts(trace) == [(9, 4), (10, 4), (11, 4)]
    assert trace["arrived_at"][0].isoformat() == "2026-03-14T13:00:01.500000+00:00"
    with pytest.raises(InputError, match="A dict is not a log"):
        analysis.ingest(store, [{"prompt_tokens": 1}], "prod")
