"""Guessed and mapped columns, and what each format keeps beside its counts."""

import json
from pathlib import Path

import pytest

from tests.traces.conftest import lines
from tracefit.replay.core.errors import InputError

LOGS = Path(__file__).parents[1] / "data" / "logs"


def test_guesses_are_said(read):
    frame, reading = read(
        "Created At,tokens_in,tokens_out,team,status\n1773493201,9,4,a,200\n1773493202,9,4,a,503"
    )
    assert frame.select("prompt_tokens", "output_tokens", "tenant").rows() == [(9, 4, "a")]
    assert reading.skipped == {"failed": 1}
    assert "prompt_tokens=tokens_in" in reading.notes[0]


def test_text_in_a_column_with_a_name_s_name_is_not_taken_for_one(read):
    frame, _ = read(
        "user,team,conversation,prompt_tokens,output_tokens\nx,NA,please cancel my order today,9,4"
    )
    assert frame["tenant"].to_list() == ["NA"]
    assert "session" not in frame.columns


def test_spaces_around_a_name_do_not_make_another_tenant(read):
    frame, _ = read("prompt_tokens, tenant, output_tokens\n1, acme, 2\n3,acme ,4\n")
    assert frame["tenant"].to_list() == ["acme", "acme"]


def test_an_arrival_is_an_end_time_minus_a_duration(read):
    log = lines({"done": 1773493210, "x": {"took": 2500, "n": [7, 3]}})
    pairs = ["end=done", "prompt_tokens=x.n.0", "output_tokens=x.n.1"]
    frame, _ = read(log, map=[*pairs, "duration_ms=x.took"])
    assert frame.select("t_us", "prompt_tokens", "output_tokens").rows() == [(1773493207_500_000, 7, 3)]
    with pytest.raises(InputError, match=r"duration_ms=x\.took"):
        read(log, map=[*pairs, "duration=x.took"])


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({}, "--map prompt_tokens=COLUMN"),
        ({"map": ["prompt_tokens=alpah", "output_tokens=beta"]}, "Did you mean alpha"),
        ({"map": ["size=alpha"]}, "The fields are"),
        ({"format": "azure"}, "lacks the fields"),
        ({"format": "nginx"}, "Choose from"),
    ],
)
def test_unknown_columns_name_the_remedy(read, options, remedy):
    with pytest.raises(InputError, match=remedy):
        read("alpha,beta\n1,2\n", **options)


def test_column_names_stay_text(read):
    name = 'it\'s "x"); DROP TABLE staged; --'
    frame, _ = read(lines({name: {name: 5}, "b": 6}), map=[f"prompt_tokens={name}.{name}", "output_tokens=b"])
    assert frame["prompt_tokens"].to_list() == [5]


@pytest.mark.parametrize(
    ("record", "want"),
    [
        ({"input_tokens": 10, "cache_read_input_tokens": 90, "output_tokens": 5}, (100, 5)),
        ({"prompt_tokens": 100, "cached_tokens": 90, "output_tokens": 5}, (100, 5)),
        ({"prompt_tokens": 100, "output_tokens": 5, "reasoning_tokens": 3, "total_tokens": 108}, (100, 8)),
        ({"prompt_tokens": 100, "output_tokens": 5, "reasoning_tokens": 3, "total_tokens": 105}, (100, 5)),
    ],
)
def test_a_table_counts_cached_and_reasoning_tokens_once(read, record, want):
    assert read(lines(record))[0].select("prompt_tokens", "output_tokens").row(0) == want


def test_logged_latencies_and_cached_tokens_are_kept(read):
    frame, _ = read(LOGS / "litellm_standard.jsonl")
    kept = frame.select("prompt_tokens", "cached_tokens", "logged_ttft_ms", "logged_e2e_ms", "tenant").rows()
    assert (1368, 1024, 74, 15875, "team-a") in kept
    assert (3200, 0, None, 4175, "team-a") in kept  # not streamed, so it has no first token
    spans, _ = read(LOGS / "otel_vllm.json")
    assert spans.select("logged_ttft_ms", "logged_e2e_ms").row(0) == pytest.approx((70, 5100))
    assert read(LOGS / "langfuse_api.json")[0]["cached_tokens"].sum() == 2960 + 2736


def test_a_wrapper_is_found_across_files_and_through_spans_without_usage(read):
    def span(name, parent, tokens):
        usage = [
            {"key": f"gen_ai.usage.{side}_tokens", "value": {"intValue": tokens}}
            for side in ("input", "output")
        ]
        fields = {
            "traceId": "t",
            "spanId": name,
            "parentSpanId": parent,
            "startTimeUnixNano": "1773493201000000000",
        }
        return {
            "resourceSpans": [{"scopeSpans": [{"spans": [fields | {"attributes": usage if tokens else []}]}]}]
        }

    frame, reading = read(lines(span("app", "", 9), span("http", "app", 0)), lines(span("vllm", "http", 7)))
    assert frame["prompt_tokens"].to_list() == [7]
    assert reading.skipped == {"wrapper_of_another_span": 1, "not_generation": 1}


def test_a_streamed_reply_in_the_vllm_log_is_the_sum_of_its_deltas(read):
    def at(clock, text):
        return f"(APIServer pid=7) DEBUG {clock} [request_logger.py:56] {text}\n"

    log = ""
    for name, clock in (("a", "12-31 23:59:59"), ("b", "01-01 00:00:02")):
        log += at(
            clock,
            f"Request {name} details: prompt: 'x', prompt_token_ids: [1, 2], prompt_embeds shape: None.",
        )
        log += at(clock, f"Generated response {name} (streaming delta) details: output_token_ids: [5, 6]") * 2
        log += at(clock, f"Generated response {name} (streaming complete) details: output_token_ids: None")
    frame, _ = read(log)
    assert frame["output_tokens"].to_list() == [4, 4]
    assert frame["t_us"].diff()[1] == 3e6


def test_bailian_turns_join_their_first_turn_s_session(read):
    def turn(chat, parent):
        return {
            "chat_id": chat,
            "parent_chat_id": parent,
            "timestamp": chat,
            "input_length": 9,
            "output_length": 1,
        }

    frame, _ = read(lines(turn(0, -1), turn(1, -1), turn(2, 0), turn(3, 2)))
    assert frame["session"].to_list() == ["0", "1", "0", "0"]


def test_hashes_of_two_weka_sessions_never_meet(read):
    request = {"t": 0, "in": 128, "out": 1, "hash_ids": [1, 2]}
    frame, _ = read(*(json.dumps({"id": name, "block_size": 64, "requests": [request]}) for name in "ab"))
    assert frame["hash_ids"].explode().n_unique() == 4


def test_the_block_size_follows_the_counts_of_hashes_or_is_asked_for(read):
    def log(hashes):
        return lines(
            {"timestamp": 0, "input_length": 640, "output_length": 1, "hash_ids": list(range(hashes))}
        )

    assert read(log(2))[1].hash_block_size == 512
    assert read(log(10))[1].hash_block_size == 64
    with pytest.raises(InputError, match="--hash-block-size"):
        read(log(7))
    assert read(log(7), hash_block_size=100)[1].hash_block_size == 100


def test_filters_count_what_they_leave_out(read):
    log = "model,tenant,prompt_tokens,output_tokens\nm,o'neil,1,1\nm,b,2,2\nn,o'neil,3,3\n,b,4,4\n"
    frame, reading = read(log, model=["m"], tenant=["o'neil"])
    assert (frame.height, reading.skipped) == (1, {"other_model": 2, "other_tenant": 1})
    assert "lengths only" in reading.notes[-1]
    with pytest.raises(InputError, match="It has: m, n"):
        read(log, model=["x"])


def test_a_coarse_clock_is_flagged_and_jitter_stays_in_order_within_its_tick(read):
    log = "timestamp,prompt_tokens,output_tokens\n" + "".join(
        f"{1773493200 + n // 20},{n + 1},1\n" for n in range(200)
    )
    plain, reading = read(log)
    assert "ticks every 1 s" in reading.warnings[0]
    spread, reading = read(log, jitter=True)
    assert not reading.warnings
    assert spread["prompt_tokens"].to_list() == list(range(1, 201))
    moved = spread["t_us"] - plain["t_us"]
    assert moved.is_between(0, 999_999).all()
    assert moved.mean() == pytest.approx(500_000, rel=0.2)
    assert read(log, jitter=True)[0].equals(spread)
    assert not read(log, jitter=True, seed=1)[0].equals(spread)


def test_text_is_counted_with_a_tokenizer_and_never_stored(cli, write, store_path, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.enable_truncation(2)
    words.save(str(tmp_path / "tokenizer.json"))
    chat = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "my xylophone is broken"}]
    log = write(lines({"messages": chat, "response": "buy another one"}))
    assert "--tokenizer" in cli("ingest", log, status=2).err
    got = cli("ingest", log, "--tokenizer", tmp_path / "tokenizer.json", "--json").json
    assert (got["prompt_tokens"], got["output_tokens"]) == (6, 3)
    assert not any(b"xylophone" in path.read_bytes() for path in store_path.rglob("*") if path.is_file())
