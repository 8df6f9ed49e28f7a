"""SLOs with classes, against hand calculations and against the SQL."""

import numpy as np
import pytest

from tests.made_runs import made_run, request, stored_run
from tracefit.analysis.metrics.attainment import EMPTY_CLASS, under_slo
from tracefit.analysis.metrics.slo import Slo, SloOptions
from tracefit.analysis.metrics.summary import summarize
from tracefit.analysis.store.runs import stored_summary
from tracefit.replay.core.errors import InputError

FILE = """
[slo]
ttft_ms = 100
attainment = 0.5
[[slo.class]]
name = "gold"
tenant = "o'brien"
worst_gap_ms = 10
attainment = 0.9
priority = -1
[[slo.class]]
min_prompt_tokens = 1000
ttft_ms = 500
e2e_ms = 600
"""
SIX = [
    request(0, [50, 60], tenant="o'brien"),
    request(0, [200, 210], tenant="o'brien", prompt_tokens=1000),  # gold comes first, and inherits 100 ms
    request(0, [500, 600], tenant="b", prompt_tokens=1000),
    request(0, [400, 601], prompt_tokens=2000),
    request(0, [100, 900], prompt_tokens=999),
    request(0, [90]),
]


@pytest.fixture
def read(tmp_path):
    def read(text=FILE, **flags):
        (tmp_path / "slo.toml").write_text(text)
        return SloOptions(slo=tmp_path / "slo.toml", **flags).read_slo()

    return read


def test_each_class_is_judged_by_itself(store, sql, read):
    run_id = stored_run(store, SIX, slo=read())
    rows = sql("SELECT slo_class, requests, slo_attainment, keeps_target FROM slo_by_class ORDER BY 1")
    assert [tuple(row.values()) for row in rows] == [
        ("default", 2, 1, True),
        ("gold", 2, 0.5, False),
        ("prompts from 1,000 tokens", 2, 0.5, True),
    ]
    for summary in (stored_summary(store, run_id), summarize(made_run(SIX), read())):
        assert summary.slo_attainment == pytest.approx(4 / 6)
        assert not summary.meets(read())


@pytest.mark.parametrize(
    "classes", [(), ({"tenant": "a", "e2e_ms": 50}, {"max_prompt_tokens": 5, "tpot_ms": 9})]
)
def test_sql_judges_requests_as_python_does(store, sql, classes):
    rng, slo = np.random.default_rng(5), Slo(ttft_ms=30, worst_gap_ms=20, e2e_ms=90, classes=classes)
    requests = [  # on a grid of 10 ms, so that many lie exactly on a limit
        request(
            0,
            10 * np.cumsum(rng.integers(0, 4, rng.integers(0, 8)) + 0.0),
            tenant=[None, "a", "b"][i % 3],
            prompt_tokens=int(rng.integers(1, 10)),
        )
        for i in range(300)
    ]
    requests = [each | {"status": "ok" if each["token_us"] else "aborted"} for each in requests]
    stored_run(store, requests, slo=slo)
    (row,) = sql("SELECT count(*) AS n, avg(within_slo::INTEGER) AS share FROM request_slo")
    assert row == {"n": 300, "share": summarize(made_run(requests), slo).slo_attainment}
    assert 0.1 < row["share"] < 0.9


def test_classes_give_priorities_and_an_empty_one_is_reported(read):
    workload = under_slo(made_run(SIX).workload, read())
    assert (workload.requests["priority"].to_list(), workload.warnings) == ([-1, -1, 0, 0, 0, 0], ())
    assert EMPTY_CLASS.among(under_slo(made_run(SIX[2:]).workload, read()).warnings)
    assert "priority" not in under_slo(made_run(SIX).workload, Slo(ttft_ms=1)).requests.columns


def test_flags_override_the_file_which_needs_no_heading(read):
    assert read(FILE.replace("[slo]", "").replace("slo.class", "class")) == read()
    assert (read().attainment, read(attainment=0.95).attainment, read(ttft_ms=7).ttft_ms) == (0.5, 0.95, 7)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "needs ttft_ms"),
        ("ttft = 5", "ttft: Extra"),
        (FILE + "max_prompt_tokens = 5", "takes no request"),
        (FILE + "name = 'gold'", "two classes"),
        ("[[class]]\nttft_ms = 1\n[[class]]\ntenant = 'a'", "put it last"),
    ],
)
def test_a_bad_file_is_refused_with_its_fault(read, text, said):
    with pytest.raises(InputError, match=said):
        read(text)


def test_an_experiment_stored_with_a_plain_slo_keeps_its_digest():
    assert Slo(ttft_ms=500).digest_text == "ttft_ms=500.0 tpot_ms=None attainment=0.95"
