"""Preemptions on real vLLM with a small cache, judged against the worker's own log of every step."""

import json
import random
from collections import Counter

import httpx
import pytest

from tracefit.replay.runs.server_metrics import samples

pytestmark = pytest.mark.vllm

_QUEUED = """SELECT phase, sum(ms) / 1000 AS s FROM request_phases
    WHERE inferred AND phase IN ('sequence_slots', 'kv_cache', 'token_budget') GROUP BY phase"""


@pytest.fixture(scope="module")
def small_cache(start_vllm, tmp_path_factory):
    log = tmp_path_factory.mktemp("vllm") / "steps.jsonl"
    log.touch()
    flags = {
        "block_size": 16,
        "num_gpu_blocks_override": 65,
        "max_model_len": 1024,
        "max_num_batched_tokens": 2048,
    }
    with start_vllm(step_ms=18, token_ms=0.1, step_log=log, **flags) as url:
        yield url, log


def true_preemptions(steps):
    """Each as (the victim's prompt length, its tokens so far). The test gives every prompt its own length."""
    prompts, known, found = {}, {}, Counter()
    for step in steps:
        for victim in step["preempted"]:
            found[prompts[victim], known[victim]] += 1
        for request, tokens in step["scheduled"].items():
            prompts.setdefault(request, tokens)  # the budget holds any prompt whole
            known[request] = known.get(request, tokens) + 1  # so each step that runs it gives a token
    return found


def test_victims_are_found_from_token_times(cli, sql, small_cache, trace_file):
    url, log = small_cache
    already = len(log.read_text().splitlines())
    rng = random.Random(5)
    prompts = rng.sample(range(8, 158), 150)
    trace = trace_file([(0, prompt, rng.randint(130, 230)) for prompt in prompts])
    row = cli("replay", trace, "--url", url, "--concurrency", 24, "--json").json
    truth = true_preemptions(map(json.loads, log.read_text().splitlines()[already:]))
    assert row["preemptions"] == truth.total() >= 200
    fit = sql("FROM kv_fit")[0]
    assert (fit["kv_tokens"], fit["fits"]) == (65 * 16, False)
    assert fit["peak_kv_usage"] > 0.95

    rows = sql(
        "SELECT prompt_tokens, tokens_at_risk FROM preemptions JOIN requests USING (run_id, request_id) "
        "WHERE inferred"
    )
    inferred = Counter((r["prompt_tokens"], r["tokens_at_risk"]) for r in rows)
    right = (inferred & truth).total()
    print(f"{truth.total()} preemptions, {inferred.total()} inferred, {right} right")
    assert right / inferred.total() >= 0.98
    assert right / truth.total() >= 0.98
    assert sql("SELECT count(*) AS n FROM preemptions") == [{"n": truth.total()}]
    assert sql("SELECT sum(preemptions) AS n FROM requests") == [{"n": inferred.total()}]


def test_long_prefills_stall_the_batch_and_are_no_preemptions(cli, sql, small_cache, trace_file):
    trace = trace_file([(0, 10, 120), (0, 12, 120), *((0.3 + 0.4 * i, 700, 2) for i in range(6))])
    row = cli("replay", trace, "--url", small_cache[0], "--json").json
    assert row["worst_gap_p99_ms"] > 80  # four times a plain step
    assert row["preemptions"] == 0
    assert sql("FROM preemptions") == []


def test_the_inferred_queue_time_is_what_vllm_counts_itself(cli, sql, small_cache, trace_file):
    def queued_s():
        page = samples(httpx.get(f"{small_cache[0]}/metrics").text)
        return sum(value for name, _, value in page if name == "vllm:request_queue_time_seconds_sum")

    rng, before = random.Random(2), queued_s()
    bursts = [
        (3 * (i // 20) + 0.02 * (i % 20), rng.randint(150, 250), rng.randint(10, 30)) for i in range(60)
    ]
    cli("replay", trace_file(bursts), "--url", small_cache[0])
    theirs = queued_s() - before
    ours = {row["phase"]: row["s"] for row in sql(_QUEUED)}
    print(theirs, ours)
    assert theirs > 20
    assert sum(ours.values()) == pytest.approx(theirs, rel=0.10)
    assert ours["kv_cache"] > 0.9 * sum(ours.values())
