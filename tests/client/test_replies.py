"""Recordings of real vLLM servers, and other engines' habits, read however their bytes are split."""

import json
import random
import re
from pathlib import Path

import pytest

from tracefit.replay.client.reply import Reply

WIRE = Path(__file__).parents[1] / "data" / "wire"
RECORDINGS = sorted(WIRE.glob("*/*.http"))
# What each failing recording shows, and the tokens that came first. All others are ok, with every token.
FAILURES = {
    "completion_eos_honoured": ("short_output", 1),
    "completion_not_streamed": ("not_streamed", 0),
    "error_aborted_mid_stream": ("aborted", 6),
    "error_bad_json": ("http_400", 0),
    "error_empty_prompt": ("http_400", 0),
    "error_engine_exception_mid_stream": ("error_in_stream", 7),
    "error_engine_killed_mid_stream": ("error_in_stream", 3),
    "error_max_tokens_zero": ("http_400", 0),
    "error_min_over_max": ("http_400", 0),
    "error_missing_key": ("http_401", 0),
    "error_negative_token": ("http_400", 0),
    "error_out_of_vocab": ("error_in_stream", 0),
    "error_prompt_too_long": ("http_400", 0),
    "error_request_engine_dead": ("http_500", 0),
    "error_sigterm_mid_stream": ("aborted", 4),
    "error_worker_killed_mid_stream": ("error_in_stream", 3),
    "error_wrong_model": ("http_404", 0),
    "limit_over_max_model_len": ("short_output", 3),
    "limit_over_max_model_len_min_tokens": ("http_400", 0),
    "limit_prompt_fills_model_len": ("http_400", 0),
}
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n"


def read(pieces, prompt_tokens, output_tokens):
    """Piece i is read at time i."""
    reply = Reply(prompt_tokens, output_tokens)
    for t_us, piece in enumerate(pieces):
        if not reply.done:
            reply.feed(piece, t_us)
    result = reply.outcome(), list(reply.token_us)
    assert read_in_bulk(pieces, prompt_tokens, output_tokens) == result
    return result


def read_in_bulk(pieces, prompt_tokens, output_tokens):
    """As the client's loop does: of reads in a row that end as expected, only the last is parsed."""
    reply, held, endings = Reply(prompt_tokens, output_tokens), [], iter(())
    for t_us, piece in enumerate([*pieces, b""]):
        if piece.endswith(next(endings, ())):
            held.append(t_us)
            continue
        if held:
            reply.skipped(held[:-1])
            reply.feed(pieces[held[-1]], held[-1])
            held = []
        if piece and not reply.done:
            reply.feed(piece, t_us)
        endings = iter(()) if reply.done else reply.next_endings(piece)
    return reply.outcome(), list(reply.token_us)


def splits(data):
    yield [data]
    yield [data[i : i + 1] for i in range(len(data))]
    chunks = re.split(rb"(?<=\n\n\r\n)", data)  # as they come on a quiet line
    yield chunks
    yield [b"".join(chunks[i : i + 2]) for i in range(0, len(chunks), 2)]
    for cut in (1, 3, 5, -1, -2, -4):  # one chunk in two reads, among whole ones
        yield [*chunks[:2], *(p for c in chunks[2:3] for p in (c[:cut], c[cut:])), *chunks[3:]]
    rng = random.Random(len(data))
    for _ in range(30):
        cuts = sorted(rng.sample(range(1, len(data)), rng.randint(1, 12)))
        yield [data[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]


def events(*values):
    return [HEAD, *(f"data: {v if isinstance(v, str) else json.dumps(v)}\n\n".encode() for v in values)]


def chat(finish=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_recording_has_one_outcome_however_it_is_split(path):
    asked = json.loads((path.parent / "asked.json").read_text())[path.stem]
    expected = FAILURES.get(path.stem, ("ok", asked["output_tokens"]))
    for pieces in splits(path.read_bytes()):
        status, times = read(pieces, **asked)
        assert (status, len(times)) == expected
        assert times == sorted(times)


def test_every_recorded_stream_is_among_the_fixtures(shared):
    streams = [p for p in shared.glob("vllm/wire/*/*.http") if b"text/event-stream" in p.read_bytes()]
    assert streams
    for path in streams:
        assert (WIRE / path.parent.name / path.name).read_bytes() == path.read_bytes()


def test_tokens_of_one_event_share_its_time():
    data = (WIRE / "v0.35.0-standin" / "completion_request_stream_interval.http").read_bytes()
    _, times = read(data.splitlines(keepends=True), 5, 10)
    assert [times.count(t) for t in sorted(set(times))] == [1, 4, 4, 1]


def test_a_role_is_no_token_and_reasoning_is_one():
    stream = events(
        chat(role="assistant", content=""),
        chat(reasoning_content="hm"),
        chat("length", content="yes"),
        "[DONE]",
    )
    assert read(stream, 5, 2) == ("ok", [2, 3])


def test_a_stream_with_late_counts_and_no_done_is_whole():
    last = chat("length") | {"usage": {"prompt_tokens": 5, "completion_tokens": 3}}
    assert read(events(chat(content="a"), chat(content="bc"), last), 5, 3) == ("ok", [1, 2, 3])


def test_a_final_event_without_a_token_does_not_hide_a_short_reply():
    usage = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 1}}
    assert read(events(chat(content="a"), chat("length"), usage, "[DONE]"), 5, 2) == ("short_output", [1])


@pytest.mark.parametrize(
    ("pieces", "status"),
    [
        (events(chat(content="a")), "disconnected"),
        ([], "disconnected"),
        (events("{not json"), "bad_reply"),
        ([b"SSH-2.0-OpenSSH\r\n"], "bad_reply"),
        (events(chat(content="a") | {"usage": {"completion_tokens": 10**12}}), "long_output"),
        (events({"object": "error", "message": "old style"}, "[DONE]"), "error_in_stream"),
    ],
)
def test_a_broken_stream_has_a_reason(pieces, status):
    assert read(pieces, 5, 2)[0] == status


def test_comments_and_crlf_are_read_as_the_standard_allows():
    stream = [
        piece.replace(b"\n\n", b"\r\n\r\n: ping\r\n\r\n")
        for piece in events(chat("length", content="a"), "[DONE]")
    ]
    assert read(stream, 5, 1) == ("ok", [1])


def text(piece, count=None):
    usage = {"usage": {"prompt_tokens": 5, "completion_tokens": count}} if count is not None else {}
    return {"choices": [{"text": piece}]} | usage


END = {"choices": [{"finish_reason": "length"}]}


def counted(tokens):
    """As LiteLLM sends it: after the end, and with a choice."""
    return {"choices": [{"index": 0}], "usage": {"prompt_tokens": 5, "completion_tokens": tokens}}


@pytest.mark.parametrize(
    ("stream", "times"),
    [
        ([text(""), text("a"), text("b"), END, counted(2)], [2, 3]),
        ([text(""), text("a"), text("b"), END, counted(3)], [1, 2, 3]),  # half of a character is a token
        ([text(""), text(""), text("é"), END, counted(2)], [2, 3]),
        ([text(""), text("a"), text("b"), END], [2, 3]),  # with no count, but what was asked for
        ([text(""), text("a", 1), text("b", 2), END], [2, 3]),
        ([text("", 0), text("a", 1), text("b", 2), END], [2, 3]),
        ([text("a", 0), text("b", 0), END, counted(2)], [1, 2]),  # a gateway that counts only at the end
        ([text("a", 1), text("bcd", 4), text("ef", 6), END], [1, 2, 2, 2, 3, 3]),
        (
            [
                text(""),
                text("a"),
                text("bcdefg"),
                {"choices": [{"text": "hijk", "finish_reason": "length"}]},
                counted(8),
            ],
            [2, 3, 3, 3, 3, 4, 4, 4],
        ),
    ],
)
def test_the_replys_own_count_says_which_events_were_tokens(stream, times):
    assert read(events(*stream, "[DONE]"), 5, len(times)) == ("ok", times)
