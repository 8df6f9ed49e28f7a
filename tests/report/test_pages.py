"""Each kind of report, in a real browser."""

import html
import json
import re

import pytest

from tests.report.browser import visit

HOSTILE = "</script><img src=x onerror=alert(1)>"
TRAFFIC = ["Load by tenant", "Prompt and output lengths", "Fitted against real"]


def shown(cli, tmp_path, *words):
    """The page's text, once every chart has drawn with no request and no complaint."""
    out = tmp_path / "report.html"
    cli("report", *words, "--out", out)
    with visit(out) as seen:
        assert seen.marks() and all(seen.marks()), seen.marks()
        assert seen.console == seen.requests == []
        assert seen.page.locator("img").count() == 0 and "<span" not in seen.page.inner_text("body")
        return seen.page.inner_text("body")


@pytest.mark.system
def test_the_browser_would_notice_a_request_and_an_error(tmp_path):
    (tmp_path / "bad.html").write_text('<img src="http://127.0.0.1:1234/a.png"><script>nope()</script>')
    with visit(tmp_path / "bad.html") as seen:
        assert seen.requests == ["http://127.0.0.1:1234/a.png"]
        assert any("nope" in line for line in seen.console)


@pytest.mark.system
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("demo", ["EMULATED, NOT MEASURED", "95% interval", "$", "Latency", "the queue", *TRAFFIC]),
        ("capacity", ["SIMULATED, NOT MEASURED", "at capacity"]),
        ("sweep", ["SIMULATED, NOT MEASURED", "knee"]),
        ("shapes", ["SIMULATED, NOT MEASURED", "shape map"]),
        ("support", TRAFFIC),
        ("run", ["Latency", "the queue", *TRAFFIC]),
        ("plan", ["SIMULATED, NOT MEASURED", "a month", "a year"]),
    ],
)
def test_each_kind_of_report_draws_offline(cli, tmp_path, released_store, name, expected):
    words = ["--kind", name] if name in ("run", "plan") else [name]
    text = shown(cli, tmp_path, *words, "--store", released_store)
    assert [part for part in (*expected, "What this does not show") if part.lower() not in text.lower()] == []


@pytest.mark.system
def test_hostile_names_show_as_text(cli, tmp_path):
    rows = "".join(f'{1.8e9 + i / 4},100,{10 + i},"{HOSTILE}"\n' for i in range(30))
    (tmp_path / "log.csv").write_text(f"timestamp,prompt_tokens,output_tokens,tenant\n{rows}")
    name = json.dumps(HOSTILE)
    (tmp_path / "e.toml").write_text(
        f'name = {name}\n[workload]\ntrace = "log.csv"\nconcurrency = 4\n'
        '[server]\nkind = "simulator"\nmodel = "llama-3.1-8b"\ngpu = "L40S"\n'
        f"[configs.plain]\nmax_num_seqs = 1\n[configs.{name}]\nmax_num_seqs = 4"
    )
    cli("run", tmp_path / "e.toml")
    text = shown(cli, tmp_path)
    assert f"Experiment {HOSTILE}" in text
    assert f"{HOSTILE} is better" in text or f"{HOSTILE} against" in text


@pytest.mark.system
def test_a_report_on_ten_million_tokens_is_under_5_mb(cli, tmp_path):
    cli("synth", "--shape", "1000/250", "--spread", 0.8, "--rate", 30, "--requests", 41_000, "--name", "big")
    run = cli("simulate", "big", "--model", "llama-3.1-8b", "--gpu", "H100-SXM", "--json").json
    assert run["output_tokens"] > 10_000_000
    shown(cli, tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 5_000_000


@pytest.mark.system
def test_the_answer_comes_first_and_the_sql_of_each_chart_runs(cli, tmp_path, released_store):
    cli("report", "demo", "--out", tmp_path / "demo.html", "--store", released_store)
    body = (tmp_path / "demo.html").read_text().partition("<body>")[2].partition("<script")[0]
    answer = re.search(r'<p class="answer">(.*?)</p>', body)
    assert "95% interval" in answer[1] and "$" in answer[1]
    assert (
        body.index("Emulated, not measured")
        < answer.start()
        < body.index("How far to trust")
        < body.index("chart-0")
    )
    queries = re.findall(r"<pre>(.*?)</pre>", body, re.DOTALL)
    assert len(queries) >= body.count('class="chart"') >= 7
    for query in queries:
        assert cli("sql", html.unescape(query), "--json", "--store", released_store).json, query


def test_a_report_on_nothing_says_what_to_do(cli, released_store):
    assert "tracefit list" in cli("report", "nope", "--store", released_store, status=2).err
