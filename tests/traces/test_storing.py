"""Sources, appending, versions and export."""

import gzip
import io
import json
import sys
from pathlib import Path

import pytest

from tracefit import sample_traces
from tracefit.analysis.reports.sharing import write_mooncake
from tracefit.analysis.store import open_store
from tracefit.analysis.store.loading import load_trace
from tracefit.analysis.store.traces import resolve_trace
from tracefit.replay.core.errors import InputError
from tracefit.replay.workload.prefixes import ideal_reuse
from tracefit.sample_traces import generate

pytestmark = pytest.mark.system

LOGS = Path(__file__).parents[1] / "data" / "logs"
SAMPLES = Path(sample_traces.__file__).parent


def table(*seconds):
    """A request at each second, whose prompt length is that second."""
    return "timestamp,prompt_tokens,output_tokens\n" + "".join(
        f"{1773493200 + s}.25,{s},1\n" for s in seconds
    )


def prompts(trace):
    assert trace.requests["request_id"].is_unique().all()
    return trace.requests["prompt_tokens"].to_list()


def test_folders_globs_and_standard_input(cli, write, tmp_path, monkeypatch):
    write(table(1, 2), "day/a.csv")
    write(gzip.compress(table(4).encode()), "day/b.csv.gz")
    write("junk", "day/.DS_Store")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(table(8).encode()))))
    assert cli("ingest", tmp_path / "day", "--json").json["prompt_tokens"] == 7
    assert cli("ingest", tmp_path / "**" / "*.gz", "--name", "g", "--json").json["prompt_tokens"] == 4
    assert cli("ingest", "-", "--json").json["prompt_tokens"] == 8
    assert "No log at" in cli("ingest", tmp_path / "*.none", status=2).err


def test_s3_keys_prefixes_and_globs(cli, s3):
    s3.create_bucket(Bucket="logs")
    s3.put_object(Bucket="logs", Key="prod/03/a.csv.gz", Body=gzip.compress(table(1, 2).encode()))
    s3.put_object(Bucket="logs", Key="prod/03/b.csv", Body=table(4))
    for name, tokens in (("prod/03/b.csv", 4), ("prod/", 7), ("prod/*/*.gz", 3)):
        assert cli("ingest", f"s3://logs/{name}", "--replace", "--json").json["prompt_tokens"] == tokens
    assert "No log at" in cli("ingest", "s3://logs/none", status=2).err


def test_appending_keeps_a_row_as_often_as_the_file_that_holds_it_most(stored, write, sql):
    assert prompts(stored(write(table(3, 5, 5)))) == [3, 5, 5]
    assert prompts(stored(write(table(5, 7, 9)), write(table(7, 7, 9)))) == [3, 5, 5, 7, 7, 9]
    assert stored(write(table(5, 5, 7))).version == 2
    assert prompts(stored(write(table(6)))) == [3, 5, 5, 6, 7, 7, 9]
    assert sql("SELECT count(*) AS n FROM parts.trace_requests") == [{"n": 3 + 3 + 4}]
    latest = stored(write(table(1)))
    assert latest.requests["arrival_s"].to_list() == [0, 2, 4, 4, 5, 6, 6, 8]
    assert [len(prompts(load_trace(open_store(), "t", v))) for v in (1, 2, 3, 4)] == [3, 6, 7, 8]
    assert sql("SELECT count(*) AS n, min(version) AS v FROM trace_requests") == [{"n": 8, "v": 4}]


def test_requests_keep_their_order_across_slices(stored, write, monkeypatch):
    monkeypatch.setattr("tracefit.replay.traces.staging._SLICE_ROWS", 4)
    monkeypatch.setattr("tracefit.replay.traces.staging._MARK_EVERY", 2)
    assert prompts(stored(write(table(*range(1, 30, 2))))) == list(range(1, 30, 2))
    late = [28, 20, 20, 20, 20, 20, 22, 40]
    assert prompts(stored(write(table(*late)))) == sorted([*range(1, 30, 2), *late])


def test_overlapping_logs_are_matched_on_their_request_ids(cli, write):
    records = (LOGS / "litellm_standard.jsonl").read_text().splitlines(keepends=True)
    cli("ingest", write("".join(records[:7])), "--name", "t", "--append")
    got = cli("ingest", write("".join(records[3:] + records[-1:])), "--name", "t", "--append", "--json").json
    assert (got["requests"], got["prompt_tokens"], got["added"]) == (7, 25834, 3)
    assert got["skipped"]["duplicate"] == 4


def test_row_numbers_are_not_taken_for_request_ids(read):
    first, second = (f"request_id,prompt_tokens,output_tokens\n0,{n},1\n1,{n},1\n" for n in (5, 6))
    assert read(first, second, second)[0]["prompt_tokens"].to_list() == [5, 5, 6, 6]


def test_a_jittered_trace_still_knows_its_requests(stored, write):
    log = write(table(1, 1, 2, 2, 3, 3))
    first = stored(log, jitter=True)
    assert first.requests["arrival_s"].n_unique() == 6
    assert stored(log, jitter=True, seed=5).requests.equals(first.requests)


def test_a_name_is_never_changed_without_being_told(cli, write):
    first, second = write(table(1, 2)), write(table(3))
    cli("ingest", first, "--name", "t")
    assert cli("ingest", first, "--name", "t", "--json").json["version"] == 1
    assert "--append" in cli("ingest", second, "--name", "t", status=2).err
    untimed = LOGS / "anthropic_batch_results.jsonl"
    assert "name of its own" in cli("ingest", untimed, "--name", "t", "--append", status=2).err
    got = cli("ingest", second, "--name", "t", "--replace", "--json").json
    assert (got["version"], got["requests"]) == (2, 1)


def test_a_trace_is_loaded_from_a_stores_path(write, store_path):
    resolve_trace(open_store(), write(table(1, 2), "prod.csv"))
    assert prompts(load_trace(str(store_path), "prod")) == [1, 2]


def test_a_log_that_is_run_never_mixes_with_a_trace_of_its_name(write):
    store = open_store()
    first, second = write(table(1, 2), "a/prod.csv"), write(table(3), "b/prod.csv")
    traces = [resolve_trace(store, source) for source in (first, second, second, first, "prod")]
    assert [prompts(trace) for trace in traces] == [[1, 2], [3], [3], [1, 2], [1, 2]]
    assert {trace.version for trace in traces} == {1}
    assert traces[1].name == traces[2].name != "prod"
    with pytest.raises(InputError, match="The store has: prod"):
        resolve_trace(store, "prodd")


def test_microseconds_and_high_hash_bits_survive(stored, write):
    hashes = [5, 5 + 2**32, 5 + 2**63, 6 + 2**63]
    records = (
        {"timestamp": ms, "input_length": 512, "output_length": 1, "hash_ids": [block]}
        for ms, block in zip((1, 2, 9, 11.001), hashes, strict=True)
    )
    trace = stored(write("\n".join(map(json.dumps, records))))
    assert trace.requests["arrival_s"].to_list() == [0, 0.001, 0.008, 0.010001]
    assert ideal_reuse(trace.requests, 512) == 0


@pytest.mark.parametrize("ids", [["9f", "a0", "9f", "b1"], [2**63, 2**63 + 1, 2**63, 7]])
def test_hashes_that_are_no_signed_integers_keep_their_identity(stored, write, ids):
    records = ({"timestamp": 0, "input_length": 512, "output_length": 1, "hash_ids": [each]} for each in ids)
    assert ideal_reuse(stored(write("\n".join(map(json.dumps, records)))).requests, 512) == 0.25


def test_export_reads_back_with_the_same_times_lengths_and_reuse(stored, tmp_path):
    trace = stored(SAMPLES / "agentic.jsonl")
    write_mooncake(trace, tmp_path / "out.jsonl")
    again = stored(tmp_path / "out.jsonl", name="again")
    columns = ["arrival_s", "prompt_tokens", "output_tokens"]
    assert again.requests.select(columns).equals(trace.requests.select(columns))
    assert ideal_reuse(again.requests, 512) == ideal_reuse(trace.requests, 512) > 0.5


def test_export_gives_unshared_prompts_a_fresh_hash_for_each_block_begun(stored, write, tmp_path):
    write_mooncake(stored(write(table(512, 513))), tmp_path / "out.jsonl")
    assert [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()] == [
        {"timestamp": 0, "input_length": 512, "output_length": 1, "hash_ids": [0]},
        {"timestamp": 1000, "input_length": 513, "output_length": 1, "hash_ids": [1, 2]},
    ]


def test_the_sample_logs_are_what_their_generator_writes(tmp_path):
    generate.write(tmp_path)
    for name in ("chat.csv", "summarization.csv", "reasoning.csv", "agentic.jsonl"):
        assert (tmp_path / name).read_text() == (SAMPLES / name).read_text()
