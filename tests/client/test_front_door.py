"""Replaying through routers and gateways, and with prompts of the user's own text."""

import json
import re

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from tests.fake_server import FakeServer

pytestmark = pytest.mark.system

PROSE = " ".join(f"{a}{b}{c} PRIVATE{a}," for a in "bdfgklmnprst" for b in "aeiou" for c in "bdgklmnpt")


@pytest.fixture(scope="module")
def tokenizer_file(tmp_path_factory):
    """Byte-level BPE, like those of real models, in which some words take several tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    words = [word for word in PROSE.split() if word.islower()]
    tokenizer.train_from_iterator(
        [*words, *(f" {word}" for word in words)],
        trainers.BpeTrainer(vocab_size=2000, initial_alphabet=alphabet, show_progress=False),
    )
    tokenizer.save(str(path := tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"))
    return path


def like_litellm(server, tokenizer_file):
    """Its answers, as recorded from version 1.108 in front of vLLM."""
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    server.card = {"owned_by": "openai"}
    server.count = lambda text: len(tokenizer.encode(text)) + 1  # and the start of the text
    behind = {"model_name": "fake", "litellm_params": {"model": f"hosted_vllm/{tokenizer_file}"}}
    server.pages = {"/model/info": {"data": [behind]}}
    server.refusal = lambda _, body: isinstance(body.get("prompt"), list) and (500, "Unmapped prompt format")
    return tokenizer


def codes(sql):
    return {row["code"] for row in sql("FROM diagnostics")}


def test_one_trial_is_enough_where_token_ids_are_taken(cli, server, trace_file):
    cli("replay", trace_file([(0, 10, 2)]), "--url", server.url)
    assert (len(server.trials), len(server.bodies)) == (1, 1)


def test_refused_ids_become_text_of_the_exact_length_and_no_route_that_bills_is_called(
    cli, sql, server, trace_file, tokenizer_file
):
    like_litellm(server, tokenizer_file)
    server.fault = lambda body: "500" if body["max_tokens"] == 3 else None  # a failure makes us ask how it is
    cli("replay", trace_file([(0, 10 + i, 2 + (i == 0)) for i in range(12)]), "--url", server.url)
    assert sorted(server.count(body["prompt"]) for body in server.bodies) == list(range(10, 22))
    assert "/health" not in [path for path, _ in server.asked]
    assert {"text_prompts", "engines_hidden"} <= codes(sql)


def test_the_tokenizer_is_asked_for_only_if_the_models_own_is_not_found(
    cli, server, trace_file, tokenizer_file
):
    like_litellm(server, tokenizer_file)
    server.pages, server.card["root"] = {}, "/no/such/tokenizer.json"
    words = ("replay", trace_file([(0, 10, 2)]), "--url", server.url)
    assert "--tokenizer" in cli(*words, status=2).err and not server.bodies
    assert cli(*words, "--tokenizer", tokenizer_file, "--json").json["failed"] == 0


def test_a_gateway_that_serves_only_chat_is_used_and_one_that_serves_nothing_is_not(
    cli, server, trace_file, tokenizer_file
):
    like_litellm(server, tokenizer_file)
    server.refusal = lambda path, _: "chat" not in path and (404, "no such route")
    words = ("replay", trace_file([(0, 10, 2)]), "--url", server.url, "--json")
    assert cli(*words).json["failed"] == 0 and "messages" in server.bodies.pop()
    server.refusal = lambda *_: (404, "no such route")
    assert "no such route" in cli(*words, status=1).err and not server.bodies


def test_speculation_drops_min_tokens_and_needs_real_text(
    cli, sql, server, trace_file, tokenizer_file, tmp_path
):
    refusal = "The min_tokens, min_p, and logit_bias sampling parameters are not yet supported"
    server.refusal = lambda _, body: body.get("min_tokens", 0) > 1 and (400, refusal)
    server.metrics = lambda: (
        f"vllm:spec_decode_num_draft_tokens_total {500 + 10 * len(server.bodies)}\n"
        f"vllm:spec_decode_num_accepted_tokens_total {100 + 7 * len(server.bodies)}\n"
    )
    (tmp_path / "text.txt").write_text(PROSE)
    words = ("replay", trace_file([(0, 20, 5)] * 2), "--url", server.url, "--json")
    row = cli(*words, status=1).json
    assert (row["status"], row["failed"], row["acceptance_rate"]) == ("invalid", 0, pytest.approx(0.7))
    simulated = (
        "simulate",
        "trace",
        "--model",
        "qwen3-8b",
        "--gpu",
        "H100",
        "--acceptance-from",
        row["run_id"],
    )
    assert "is invalid" in cli(*simulated, status=2).err
    cli(*words, "--prompts", tmp_path / "text.txt", "--tokenizer", tokenizer_file)
    errors = sql("SELECT run_id, code FROM diagnostics WHERE severity = 'error'")
    assert errors == [{"run_id": row["run_id"], "code": "speculation_on_random_tokens"}]
    assert [run["prompts"] for run in sql("FROM runs ORDER BY started_at")] == ["random", "corpus"]


@pytest.mark.parametrize(("as_text", "name"), [(False, "text.txt"), (True, "chats.jsonl")])
def test_a_corpus_gives_exact_lengths_and_prefixes_and_is_never_stored(
    cli, server, trace_file, tokenizer_file, tmp_path, store_path, as_text, name
):
    tokenizer = like_litellm(server, tokenizer_file) if as_text else Tokenizer.from_file(str(tokenizer_file))
    chat = json.dumps({"id": "NOT-TEXT", "messages": [{"role": "user", "content": PROSE}]})
    (tmp_path / name).write_text(chat if as_text else PROSE, encoding="utf-8-sig")
    refuses_ids, seen = server.refusal, []

    def refusal(path, body):  # LiteLLM's errors quote the prompt
        seen.append(b"".join(path.read_bytes() for path in store_path.glob("live/*/*")))
        return refuses_ids(path, body) or (body["max_tokens"] == 9 and (500, f"for {body['prompt']}"))

    server.refusal = refusal
    rows = [(0, 1400, 2, [1, 2, 3]), (0.1, 1300, 3, [1, 2, 4]), (0.2, 600, 9, [5, 6]), *[(0.3, 30, 2)] * 9]
    words = ("--prompts", tmp_path / name, "--tokenizer", tokenizer_file, "--json")
    result = cli("replay", trace_file(rows), "--url", server.url, *words)
    assert result.json["failed"] == 1  # so every other count was exact
    prompts = [body["prompt"] for body in sorted(server.bodies, key=lambda body: -len(body["prompt"]))]
    first, second, third = (tokenizer.encode(each).ids if as_text else each for each in prompts[:3])
    assert first[:1024] == second[:1024] and first[1024:1026] != second[1024:1026] and first[:8] != third[:8]
    assert " ".join(map(str, first[20:400])) in " ".join(
        map(str, tokenizer.encode(f" {PROSE} {PROSE}" if as_text else PROSE * 2).ids)
    )
    stored = [path.read_bytes() for path in store_path.rglob("*") if path.is_file()]
    assert "PRIVATE" not in str([seen, stored, result]) and "NOT-TEXT" not in str(prompts)


def test_headers_go_to_the_gateway_alone_and_are_never_kept(cli, server, trace_file, monkeypatch):
    monkeypatch.setenv("MY_KEY", "Bearer sk-planted")
    server.api_key, server.fault = "sk-planted", lambda body: "500" if len(body["prompt"]) == 11 else None
    with FakeServer() as replica:
        words = (
            "--header",
            "X-Team=a=b",
            "--header-env",
            "authorization=MY_KEY",
            "--metrics-url",
            replica.url,
        )
        result = cli("replay", trace_file([(0, 11, 2), *[(0, 10, 2)] * 10]), "--url", server.url, *words)
    assert {headers["X-Team"] for _, headers in server.asked} == {"a=b"}
    assert {(headers["X-Team"], headers["Authorization"]) for _, headers in replica.asked} == {(None, None)}
    assert "Bearer ***" in result.err and "planted" not in result.err + cli("sql", "FROM runs", "--json").out
    for bad in (("--header", "X\r\nY=1"), ("--header", "X=a\nb"), ("--header-env", "X=sk-planted")):
        assert "planted" not in cli("replay", "trace", "--url", server.url, *bad, status=2).err


ROUTERS = {
    "production-stack": {"/metrics": 'router_cpu_usage_percent 3\nvllm:num_requests_running{server="a"} 1\n'},
    "vllm-router": {"/workers": {"workers": []}},
}


@pytest.mark.parametrize("router", ROUTERS)
def test_a_router_is_not_polled_and_its_replicas_are(cli, sql, server, trace_file, router):
    server.pages, server.version = ROUTERS[router], "0.1.8"
    words = ("replay", trace_file([(0, 10, 2)] * 2), "--url", server.url)
    cli(*words)
    assert sql("SELECT engine_version FROM runs") == [{"engine_version": None}] and "engines_hidden" in codes(
        sql
    )
    assert "one engine" in cli(*words, "--metrics-url", server.url, status=2).err
    with FakeServer() as one, FakeServer() as two:
        for number, replica in enumerate((one, two), 1):
            replica.settings = {"tensor_parallel_size": 2}
            replica.metrics = lambda n=number: (
                f"vllm:kv_cache_usage_perc 0.{n}\n"
                f"vllm:num_preemptions_total {90 * n + n * len(server.bodies)}\n"
            )
        row = cli(*words, "--metrics-url", one.url, "--metrics-url", f"{two.url}/metrics", "--json").json
    assert (row["gpu_count"], row["preemptions"]) == (4, 6)
    assert [run["engine_version"] for run in sql("FROM runs ORDER BY started_at")] == [None, "0.35.0"]
    samples = sql("SELECT DISTINCT replica, kv_usage FROM server_metrics ORDER BY 1")
    assert [tuple(sample.values()) for sample in samples] == [(0, 0.1), (1, 0.2)]
    assert [path for path, _ in server.asked].count("/metrics") <= 2  # once before each of the first two


@pytest.mark.parametrize(("owner", "engine"), [("sglang", "sglang"), ("tensorrt_llm", "tensorrt-llm")])
def test_another_engine_is_labelled_as_what_it_is(cli, sql, server, trace_file, owner, engine):
    server.card = {"owned_by": owner}
    cli("replay", trace_file([(0, 10, 2)]), "--url", server.url)
    assert (sql("FROM runs")[0]["engine"], server.bodies[0]["ignore_eos"]) == (engine, True)


def replying(*texts):
    """Floats are pauses. Only the last event has the counts."""

    def events(body):
        counts = {"prompt_tokens": len(body["prompt"]), "completion_tokens": body["max_tokens"]}
        pieces = [text if isinstance(text, float) else {"choices": [{"text": text}]} for text in texts]
        return [*pieces, {"choices": [{"finish_reason": "length"}]}, {"choices": [{}], "usage": counts}]

    return events


def test_an_empty_first_chunk_is_not_the_first_token(cli, server, trace_file):
    server.events = replying("", 0.2, " a", 0.01, " b")
    row = cli("replay", trace_file([(0, 10, 2)]), "--url", server.url, "--json").json
    assert row["failed"] == 0 and row["ttft_p50_ms"] >= 200


def test_a_proxy_that_buffers_is_named(cli, sql, server, trace_file):
    server.events = replying(0.1, *[" a"] * 40)
    result = cli("replay", trace_file([(0.15 * i, 10, 40) for i in range(3)]), "--url", server.url)
    assert "stream_buffered" in codes(sql) and re.search("proxy_buffering off", result.err)


def test_sglangs_flags_are_read_and_a_cache_that_is_on_is_not_called_disabled(cli, sql, server, trace_file):
    info = {"disable_radix_cache": False, "tp_size": 2, "api_key": "PLANTED", "version": "0.5.9"}
    server.card, server.pages = {"owned_by": "sglang"}, {"/server_info": info, "/version": None}
    words = ("replay", trace_file([(0, 10, 2)]), "--url", server.url, "--cache", "disabled")
    assert "disable_radix_cache is False" in cli(*words, status=1).err
    info["disable_radix_cache"] = True
    cli(*words)
    (run,) = sql("FROM runs")
    assert (run["cache"], run["unverified"], run["gpu_count"]) == ("disabled", [], 2)
    assert run["engine_version"] == "0.5.9" and "PLANTED" not in str(run)
    server.card = {"owned_by": "tensorrt_llm"}
    assert "prefix cache of tensorrt-llm" in cli(*words, status=2).err
