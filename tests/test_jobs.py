"""Every job from Python, and the options that commands make of their requests."""

import re
from pathlib import Path

import pytest

from tracefit import analysis, replay, sample_traces
from tracefit.flows.cli.commands.plan import RARE

SUPPORT = Path(sample_traces.__file__).parent / "support.csv"
SERVER = {"model": "llama-3.1-8b", "gpu": "H100-SXM"}
WORDS = ("--model", "llama-3.1-8b", "--gpu", "H100-SXM")


@pytest.fixture
def store(tmp_path):
    """A path, and not the store that commands use."""
    analysis.ingest(tmp_path / "own", SUPPORT, "prod")
    return tmp_path / "own"


def test_a_job_takes_the_options_of_its_command_and_gives_the_same_answer(cli, store, capsys):
    run = analysis.simulate(
        store, "prod", **SERVER, limit=50, speed=4, max_num_seqs=2, ttft_ms=500, replicas=2
    )
    assert capsys.readouterr().out == ""
    options = ("--limit", 50, "--speed", 4, "--max-num-seqs", 2, "--ttft-ms", 500, "--replicas", 2)
    printed = cli("simulate", SUPPORT, *WORDS, *options, "--json").json
    assert printed.keys() == run.as_json().keys()
    figures = ("requests", "load", "ttft_p95_ms", "slo_attainment", "gpu_count")
    assert [run.summary[name] for name in figures] == [printed[name] for name in figures]
    assert (run.summary["gpu_count"], run.frames["requests"].height) == (2, 50)
    assert str(run).startswith(f"Run {run.run_id}\n\nSIMULATED: 50 requests at 4× speed")
    assert "| TTFT |" in run._repr_markdown_()


def test_the_jobs_follow_each_other_in_a_notebook(store, tmp_path, server):
    assert analysis.fit(store, "prod", out=tmp_path / "profile.json").profile.requests == 877
    assert analysis.kv(store, **SERVER, shape="1000/1000").fits
    assert analysis.cache(store, "prod", prefix_reuse=0.5).frames["curve"]["hit_rate"].max() > 0.45
    small = {"limit": 60, "max_num_seqs": 64, "max_num_batched_tokens": 2048, "tensor_parallel_size": 1}
    plan = analysis.plan(store, "prod", **SERVER, ttft_ms=500, **small)
    assert plan.frames["candidates"].select("gpu", "replicas").row(0) == ("H100-SXM", 1)
    assert analysis.report(store, plan.plan_id, markdown=True).document().decision in str(plan)
    run = analysis.simulate(store, "prod", **SERVER, limit=60, speed=50, max_num_seqs=1, ttft_ms=500)
    assert analysis.explain(store, run.run_id).frames["incidents"]["cause"].to_list() == ["sequence_slots"]
    assert analysis.replay(store, "prod", url=server.url, limit=3, concurrency=3).summary["requests"] == 3
    assert analysis.export(store, "prod", out=tmp_path / "prod.jsonl").requests == 877
    assert analysis.sync(store, tmp_path / "remote").sent > 0


def test_a_question_is_a_request_too(store):
    flags = {"max_num_seqs": 64, "max_num_batched_tokens": 2048, "tensor_parallel_size": 1}
    question = analysis.Question(trace="prod", **SERVER, ttft_ms=500, selection={"limit": 40}, flags=flags)
    assert analysis.plan(store, question, spares=2).plan.best.replicas == 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"limit": 0}, "limit: Input should be greater than 0"),
        ({"max_num_seq": 1}, "Did you mean max_num_seqs"),
    ],
)
def test_a_bad_option_is_an_input_error(store, options, cause):
    with pytest.raises(replay.InputError, match=cause):
        analysis.simulate(store, "prod", **SERVER, **options)


def test_vllm_s_flags_are_read_as_a_serve_line_reads_them(cli):
    line = "-tp 2 --max-model-len 8K --no-enable-prefix-caching --trust-remote-code --kv_cache_dtype=fp8"
    flags = cli("kv", *line.split(), SUPPORT, *WORDS, "--json").json
    assert (flags["tensor_parallel_size"], flags["max_model_len"], flags["kv_bytes_per_token"]) == (
        2,
        8192,
        65_536,
    )
    assert flags == cli("kv", SUPPORT, *WORDS, "--serve", line, "--json").json


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("simulate", SUPPORT, *WORDS, "--windw", "5m"), "Unknown option: --windw. Did you mean --window?"),
        (("simulate", SUPPORT, "other", *WORDS), "2 words follow no option"),
        (("simulate", *WORDS), "Name the trace"),
        (("sync", "--max-num-seqs", 8), "Unknown option: --max-num-seqs"),
    ],
)
def test_a_word_that_is_no_option_is_refused(cli, words, cause):
    assert cause in cli(*words, status=2).err


def test_the_help_of_plan_has_at_most_45_options_and_the_manual_has_the_rest(cli):
    shown = re.findall(r"^│ [* ]*(--[a-z0-9-]+)", cli("plan", "--help").out, re.MULTILINE)
    assert 30 < len(shown) <= 45
    assert {"--ttft-ms", "--tpot-ms", "--model", "--gpu"} <= set(shown[:10])
    manual = (Path(__file__).parents[1] / "docs" / "planning.md").read_text(encoding="utf-8")
    assert [name for name in RARE if f"--{name.replace('_', '-')}" not in manual] == []


def test_two_runs_are_compared_without_an_interval(cli):
    closed = ("simulate", SUPPORT, *WORDS, "--limit", 40, "--concurrency", 8, "--json")
    one, eight = (cli(*closed, "--max-num-seqs", count).json for count in (1, 8))
    rows = cli("compare", one["run_id"], eight["run_id"], "--json").json["comparisons"]
    (row,) = (row for row in rows if row["deciding"])
    assert (row["metric"], row["low_pct"], row["decision_eligible"]) == ("output_tok_s", None, False)
    assert row["change_pct"] == pytest.approx(100 * (eight["output_tok_s"] / one["output_tok_s"] - 1))
    assert "with no interval" in cli("compare", one["run_id"], eight["run_id"]).out
    assert "no run none" in cli("compare", one["run_id"], "none", status=2).err
