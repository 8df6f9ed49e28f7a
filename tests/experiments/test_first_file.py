"""`tracefit init`."""

import tomllib

import pytest


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.system
@pytest.mark.parametrize("timed", [True, False])
def test_the_file_runs_as_it_is(cli, sql, tmp_path, timed):
    rows = "".join(f"{1.8e9 + i / 2}," * timed + f"{500 + i},{20 + i % 50}\n" for i in range(300))
    (tmp_path / 'my "log".csv').write_text("timestamp," * timed + f"prompt_tokens,output_tokens\n{rows}")
    file = cli("init", 'my "log".csv', "--out", "trials/first.toml", "--json").json["file"]
    cli("run", file)
    assert {run["config"] for run in sql("FROM runs WHERE status = 'complete'")} == {
        "baseline",
        "short-steps",
    }


def test_the_file_suits_the_log_and_the_model_and_replaces_nothing(cli, tmp_path, trace_file):
    log = trace_file([(0, 5000, 10), *((i * 10, 100, 10) for i in range(500))])
    assert "tracefit run trace.toml" in cli("init", log, "--model", "llama-3.3-70b").out
    text = (tmp_path / "trace.toml").read_text()
    file = tomllib.loads(text)
    assert file["workload"]["window"] == "busiest:1h"  # ten minutes have only 60 requests
    # 141 GB of weights need two cards of 80 GB.
    assert (file["server"]["gpu_count"], file["server"]["flags"]) == (2, {"max_model_len": 8192})
    cli("run", "trace.toml", "--dry-run")
    assert "--out" in cli("init", log, status=2).err
    assert (tmp_path / "trace.toml").read_text() == text


def test_a_log_too_small_for_a_capacity_search_is_replayed_at_its_pace(cli, trace_file):
    cli("init", trace_file([(0, 100, 10), (700, 100, 10)]))
    cli("run", "trace.toml", "--dry-run")
