"""One request counts once, sums are not requests, and no part of a count is dropped."""

import shlex
from itertools import accumulate

import pytest

from tests.traces.conftest import START, codes, counts, lines
from tracefit.replay.core.errors import InputError

CALLS = [(913, 41), (377, 260), (1502, 87), (640, 133), (2210, 19), (95, 402), (1188, 76), (733, 218)]


def call(n, prompt, output, **more):
    return {"timestamp": START + 7.013 * n, "prompt_tokens": prompt, "completion_tokens": output, **more}


def step(name, parent, at, took, prompt, output):
    usage = {"input_tokens": prompt, "output_tokens": output}
    return {
        "id": name,
        "parent_id": parent,
        "started_at": START + at,
        "ended_at": START + at + took,
        "usage": usage,
    }


TREE = [
    step("root", None, 0, 20, 1290, 301),
    step("chain", "root", 1, 5, 913, 41),
    step("first", "chain", 1.1, 4, 913, 41),
    step("tool", "root", 7, 12, None, None),
    step("second", "tool", 8, 9, 377, 260),
]


def test_lines_of_one_reply_count_once_with_its_first_time_and_its_finished_count(read):
    chunks = [
        call(n, 900, output, response_id="resp_0123456789") for n, output in enumerate((1, 60, 212, 212))
    ]
    frame, reading = read(lines(*chunks, call(9, 5, 5, response_id="resp_9876543210")))
    assert counts(frame) == [(900, 212), (5, 5)]
    assert (frame["t_us"][0], reading.skipped, codes(reading)) == (START * 10**6, {"duplicate": 3}, [])


def test_an_id_that_several_prompts_share_is_not_a_request_s(read):
    log = lines(*(call(n, *each, request_id=f"agent-task-number-{n // 4}") for n, each in enumerate(CALLS)))
    assert counts(read(log)[0]) == CALLS
    assert counts(read(log, map=["id=request_id"])[0]) == CALLS


def test_a_parent_that_adds_up_its_children_is_no_request_in_a_log_of_unknown_format(read):
    frame, reading = read(lines(*TREE))
    assert (counts(frame), reading.skipped, codes(reading)) == (CALLS[:2], {"wrapper_of_another_span": 3}, [])


def test_a_parent_with_counts_of_its_own_is_kept(read):
    turns = [step(f"m{n}", f"m{n - 1}", 10.1 * n, 3, 500, 128) for n in range(4)]
    frame, reading = read(lines(*turns))
    assert (frame.height, codes(reading)) == (4, [])
    frame, reading = read(lines(step("outer", None, 0, 9, 913, 41), step("inner", "outer", 1.1, 6, 377, 260)))
    assert (counts(frame), codes(reading)) == (CALLS[:2], ["nested_calls"])


def test_two_spans_with_one_response_id_are_one_call(read):
    def span(name):
        usage = {"gen_ai.usage.input_tokens": 9, "gen_ai.usage.output_tokens": 4}
        attributes = usage | {"gen_ai.response.id": "chatcmpl-0123456789abcdef"}
        return {"context": {"trace_id": name, "span_id": name}, "start_time": START, "attributes": attributes}

    assert counts(read(lines(span("a"), span("b")))[0]) == [(9, 4)]


def test_copies_that_nothing_ties_together_are_asked_about(read):
    log = lines(*(call(n + late, *each) for n, each in enumerate(CALLS) for late in (0, 0.001)))
    with pytest.raises(InputError, match="--repeats drop or --repeats keep"):
        read(log)
    assert (counts(read(log, repeats="drop")[0]), read(log, repeats="keep")[0].height) == ([*CALLS], 16)


def totals(calls, prefix="", **more):
    sums = zip(*(accumulate(side) for side in zip(*calls, strict=True)), strict=True)
    return [
        {
            "timestamp": START + 7.013 * n,
            f"{prefix}input_tokens": prompt,
            f"{prefix}output_tokens": output,
            **more,
        }
        for n, (prompt, output) in enumerate(sums)
    ]


@pytest.mark.parametrize(("prefix", "size"), [("", 8), ("total_", 3), ("cumulative_", 2)])
def test_running_totals_become_differences(read, prefix, size):
    log = lines(*totals(CALLS[:size], prefix))
    frame, reading = read(log)
    assert (counts(frame), codes(reading)) == (CALLS[:size], ["running_totals"])
    assert counts(read(log, counts="own")[0])[1] == (913 + 377, 41 + 260)


def test_each_session_has_its_own_running_total_which_may_stand_still(read):
    first, second = totals(CALLS[:5], session_id="a"), totals(CALLS[3:], session_id="b")
    frame, reading = read(lines(*first, first[-1] | {"timestamp": START + 99}, *reversed(second)))
    assert sorted(counts(frame)) == sorted(CALLS[:5] + CALLS[3:])
    assert reading.skipped == {"duplicate": 1}


def test_a_running_total_that_began_before_the_log_is_only_its_base(read):
    frame, reading = read(lines(*totals([(900_000, 70_000), *CALLS])))
    assert (counts(frame), reading.skipped) == (CALLS, {"no_usage": 1})


@pytest.mark.parametrize("sizes", [range(100, 1000, 100), [2**n for n in range(4, 13)], range(1, 10)])
def test_a_sweep_of_lengths_is_no_running_total(read, sizes):
    calls = [(4 * size, size) for size in sizes]
    assert counts(read(lines(*(call(n, *each) for n, each in enumerate(calls))))[0]) == calls


BUCKET = {"uncached_input_tokens": 1500, "output_tokens": 500}
REPORTS = {
    "counted": "day,model,api_requests,tokens_in,tokens_out\n2026-03-01,m,1,9,9\n2026-03-02,m,4,9,9",
    "periods": lines(
        *(
            {
                "starting_at": f"2026-03-0{d}T00:00:00Z",
                "ending_at": f"2026-03-0{d + 1}T00:00:00Z",
                "results": [BUCKET],
            }
            for d in (1, 2)
        )
    ),
    "sizes": "date,input_tokens,output_tokens\n2026-03-01,812000,90100\n2026-03-02,655000,71000",
    "summary": lines({"completed": 200, "total_input_tokens": 41000, "total_output_tokens": 9000}),
}


@pytest.mark.parametrize("kind", REPORTS)
def test_a_usage_report_is_refused_unless_the_user_insists(read, kind):
    with pytest.raises(
        InputError, match=r"(?s)sum of many requests.*a row for each request.*--map requests=none"
    ):
        read(REPORTS[kind])
    assert read(REPORTS[kind], map=["requests=none"])[0].height


@pytest.mark.parametrize(
    "usage",
    [
        {"inputTokens": 10, "cacheReadInputTokens": 80, "cacheWriteInputTokens": 10, "outputTokens": 9},
        {"input": 10, "cacheRead": 80, "cacheWrite": 10, "output": 9},
        {"input": 10, "output": 4, "reasoning": 5, "cache": {"read": 90, "write": 0}, "total": 109},
        {"prompt_n": 20, "cache_n": 80, "predicted_n": 9},
        {
            "prompt_tokens": 100,
            "prompt_cache_hit_tokens": 80,
            "prompt_cache_miss_tokens": 20,
            "completion_tokens": 9,
        },
        {
            "input_tokens": 100,
            "input_token_details": {"cache_read": 80},
            "output_tokens": 9,
            "max_output_tokens": 64,
        },
        {
            "prompt_token_count": 90,
            "tool_use_prompt_token_count": 10,
            "candidates_token_count": 4,
            "thoughts_token_count": 5,
        },
        {"promptTokenCount": 100, "candidatesTokenCount": 9, "thoughtsTokenCount": 5, "totalTokenCount": 109},
        {"prompt_eval_count": 100, "eval_count": 9},
        {
            "billed_units": {"input_tokens": 31, "output_tokens": 8},
            "tokens": {"input_tokens": 100, "output_tokens": 9},
        },
    ],
    ids=range(10),
)
def test_each_api_s_parts_make_the_whole(read, usage):
    frame, reading = read(lines({"reply": {"usage": usage}}))
    assert (counts(frame), codes(reading)) == ([(100, 9)], [])


def test_in_a_log_of_several_providers_each_record_s_total_shows_its_parts(read):
    log = "prompt_tokens,cached_tokens,completion_tokens,reasoning_tokens,total_tokens\n"
    frame, reading = read(log + "100,80,9,5,109\n20,80,9,5,109\n100,0,4,5,109\n20,80,4,5,109\n")
    assert (counts(frame), codes(reading)) == ([(100, 9)] * 4, [])


def test_a_part_that_first_appears_after_the_sample_is_added(read):
    usage = {"input_tokens": 5, "output_tokens": 1}
    frame, _ = read(lines(*[{"usage": usage}] * 2001, {"usage": usage | {"cache_read_input_tokens": 95}}))
    assert counts(frame)[-1] == (100, 1)


def test_a_total_that_the_parts_do_not_reach_is_reported_with_its_line(read):
    frame, reading = read(lines(call(0, 9, 4, total_tokens=13), call(1, 9, 4, total_tokens=90)))
    assert (counts(frame), codes(reading)) == ([(9, 4)] * 2, ["total_differs"])
    assert "log0, line 2" in reading.warnings[0]


def test_totals_that_show_hidden_tokens_are_asked_about(read):
    log = lines(*(call(n, 9, 4 + n, total_tokens=113 + n) for n in range(6)))
    with pytest.raises(InputError, match="600 tokens are in neither"):
        read(log)
    assert counts(read(log, map=["output_tokens=none"])[0]) == [(9, 104 + n) for n in range(6)]
    assert counts(read(log, map=["total_tokens=none"])[0]) == [(9, 4 + n) for n in range(6)]


def test_records_with_their_counts_elsewhere_are_asked_about(read):
    other = {"timestamp": START + 2000, "reply": {"meta": {"input_tokens": 70, "output_tokens": 7}}}
    log = lines(*(call(n, *each) for n, each in enumerate(CALLS)), other)
    with pytest.raises(InputError, match="If they are requests of their own") as refusal:
        read(log)
    both, own = (shlex.split(line)[1::2] for line in str(refusal.value).splitlines()[1::2])
    assert (counts(read(log, map=both)[0]), counts(read(log, map=own)[0])) == ([*CALLS, (70, 7)], [*CALLS])


MARKS = [
    ("error_type", None, "RateLimitError", "failed"),
    ("error", "", {"message": "x"}, "failed"),
    ("success", True, False, "failed"),
    ("http_status", 200, 0, "failed"),
    ("outcome", "ok", "upstream_error", "failed"),
    ("finish_reason", "length", "abort", "failed"),
    ("cached", False, True, "response_cache_hit"),
    ("cache_status", "MISS", "SEMANTIC HIT", "response_cache_hit"),
]


@pytest.mark.parametrize(("name", "good", "bad", "reason"), MARKS, ids=[mark[0] for mark in MARKS])
@pytest.mark.parametrize(
    "layout", [{}, {"call_type": "acompletion", "startTime": START}], ids=["table", "litellm"]
)
def test_failures_and_cache_hits_are_skipped_in_any_format(read, layout, name, good, bad, reason):
    frame, reading = read(
        lines(call(0, 9, 4, **layout, **{name: good}), call(1, 7, 3, **layout, **{name: bad}))
    )
    assert (counts(frame), reading.skipped) == ([(9, 4)], {reason: 1})


def test_a_prefix_cache_hit_and_the_user_s_own_data_are_no_outcome(read):
    order = {"order": {"status": "cancelled"}}
    log = lines(
        call(0, 90, 4, cache_hit=True, cached_tokens=64, **order),
        call(1, 7, 3, cache_hit=False, cached_tokens=0),
    )
    assert read(log)[0].height == 2


def test_only_requests_without_counts_make_the_real_traffic_heavier(read):
    replies = [call(n, *each, type="reply") for n, each in enumerate(CALLS)]
    others = [{"timestamp": START, "type": kind} for kind in ("user", "tool_result")] + [{"note": "x"}]
    _, reading = read(lines(*replies, *others))
    assert (reading.skipped, reading.unserved) == ({"not_generation": 3}, {})
    _, reading = read(lines(*replies, call(9, None, None, type="reply"), call(9, None, None, type="stream")))
    assert (reading.skipped, reading.unserved) == ({"no_usage": 2}, {"no_usage": 2})


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt_chars": 400, "completion_chars": 1}, "count characters, not tokens"),
        ({"prompt_length": 400, "response_length": 1}, "may count characters or tokens"),
        ({"timestamp": 0, "input": "x" * 400, "input_length": 400, "output_length": 1}, "count characters"),
    ],
)
def test_characters_are_refused_or_with_a_ratio_an_estimate(read, record, cause):
    with pytest.raises(InputError, match=f"{cause}.*--chars-per-token"):
        read(lines(record))
    frame, reading = read(lines(record), chars_per_token=4)
    assert (counts(frame), codes(reading)) == ([(100, 1)], ["tokens_estimated"])


def test_vllm_s_completion_of_two_prompts_is_two_requests(read):
    def at(text):
        return f"(APIServer pid=7) DEBUG 03-14 13:00:01 [request_logger.py:56] {text}\n"

    log = "".join(
        at(f"Request cmpl-a-{n} details: prompt: 'x', prompt_token_ids: {ids}, prompt_embeds shape: None.")
        for n, ids in enumerate(([1, 2], [1, 2, 3]))
    )
    for ids in ([7], [7, 8, 9, 10]):
        log += at(f"Generated response cmpl-a details: output_token_ids: {ids}")
        log += at("Generated response cmpl-a: output: 'y', finish_reason: stop")
    assert counts(read(log)[0]) == [(2, 1), (3, 4)]


def test_a_request_arrives_with_its_first_line_and_a_chain_beside_its_calls_is_their_sum(read):
    asked = {"timestamp": START, "type": "received", "rid": "0123456789abcdef"}
    answered = call(1, 9, 4, type="llm", rid="0123456789abcdef")
    frame, reading = read(lines(asked, answered, call(2, 9, 4, type="chain")))
    assert frame.select("t_us", "prompt_tokens").rows() == [(START * 10**6, 9)]
    assert (reading.skipped, codes(reading)) == ({"not_generation": 1, "wrapper_of_another_span": 1}, [])


def test_a_data_set_s_prompt_that_is_sent_again_is_another_request(read):
    log = lines(*(call(n, *CALLS[n % 2], id=f"sharegpt-00012{n % 2}") for n in range(4)))
    assert counts(read(log)[0]) == CALLS[:2] * 2


def test_a_list_of_incomplete_requests_is_failures(read):
    log = lines({"requests": {"successful": [call(0, 9, 4)], "incomplete": [call(1, 7, 1)]}})
    frame, reading = read(log)
    assert (counts(frame), reading.skipped) == ([(9, 4)], {"failed": 1})
