"""`tracefit replay`, end to end, against a server that can be told to misbehave."""

import itertools
import os
import signal
import ssl
import subprocess
import sys
import threading
import time

import psutil
import pytest
import trustme

from tests.fake_server import FakeServer
from tests.waiting import TRACEFIT, alive, wait_for


def test_every_token_is_stored_with_forced_lengths_and_microsecond_arrivals(cli, sql, server, trace_file):
    trace = trace_file([(0.001, 10, 3), (0.002, 20, 1), (0.0095, 30, 4), (0.01125, 4000, 2)])
    row = cli("replay", trace, "--url", f"{server.url}/v1/", "--price", 3.6, "--json").json
    assert (row["status"], row["source"], row["requests"], row["failed"], row["output_tokens"]) == (
        "complete",
        "measured",
        4,
        0,
        10,
    )
    assert row["usd_per_m_output"] == pytest.approx(1000 / row["output_tok_s"])
    sent = sorted(
        (len(b["prompt"]), b["max_tokens"], b["min_tokens"], b["ignore_eos"], b["temperature"])
        for b in server.bodies
    )
    assert sent == [(10, 3, 3, True, 0), (20, 1, 1, True, 0), (30, 4, 4, True, 0), (4000, 2, 2, True, 0)]
    requests = sql("FROM requests ORDER BY request_id")
    assert [r["arrival_ms"] for r in requests] == [0, 1, 8.5, 10.25]
    assert all(r["ttft_ms"] >= r["wait_ms"] + 1.9 and r["wait_ms"] >= 0 for r in requests)  # a step is 2 ms
    assert requests[1]["tpot_ms"] is None
    tokens = sql("SELECT token_index, t_ms FROM tokens WHERE request_id = 2 ORDER BY token_index")
    assert [t["token_index"] for t in tokens] == [0, 1, 2, 3]
    assert tokens[-1]["t_ms"] == pytest.approx(8.5 + requests[2]["e2e_ms"])
    assert sql("SELECT clock FROM runs") == [{"clock": "kernel" if sys.platform == "linux" else "monotonic"}]


def test_each_failure_is_a_row_with_its_reason_and_is_not_retried(cli, sql, server, trace_file):
    faults = [None, "500", "error_body", "short", "prompt", "hang_up", "stall"]
    server.fault = lambda body: faults[len(body["prompt"]) - 10]
    trace = trace_file([(0, 10 + i, 5) for i in range(len(faults))])
    result = cli(
        "replay", trace, "--url", server.url, "--stall-timeout-s", 1, "--ttft-ms", 10**6, "--json", status=1
    )
    assert [r["status"] for r in sql("FROM requests ORDER BY request_id")] == [
        "ok", "http_500", "error_in_stream", "short_output", "prompt_mismatch", "disconnected", "timeout",
    ]  # fmt: skip
    assert len(server.bodies) == len(faults)
    assert (result.json["status"], result.json["output_tokens"]) == ("invalid", 5)
    assert result.json["slo_attainment"] == pytest.approx(1 / 7)
    assert "6 of 7 requests failed" in result.err


def test_connections_that_the_server_closes_while_idle_cause_no_failure(cli, server, trace_file):
    server.idle_s = 0.13  # the client connects 0.25 s ahead
    row = cli(
        "replay", trace_file([(0, 10, 2), (0.7, 11, 2), (1.4, 12, 2)]), "--url", server.url, "--json"
    ).json
    assert (row["failed"], len(server.bodies)) == (0, 3)


def test_a_second_run_shares_no_prefix_with_the_first_unless_the_cache_is_warm(cli, server, trace_file):
    words = ("replay", trace_file([(0, 600, 2, [1, 2])]), "--url", server.url)
    cli(*words, "--warmup", 2)
    cli(*words)
    assert len({tuple(body["prompt"][:16]) for body in server.bodies}) == 4
    assert cli(*words, "--cache", "warm", "--json").json["requests"] == 1
    assert server.bodies[-2]["prompt"] == server.bodies[-1]["prompt"]


def test_requests_over_max_model_len_are_counted_before_any_load(cli, sql, server, trace_file):
    server.max_model_len = 100
    words = ("replay", trace_file([(0, 500, 10), (0, 90, 10), (0, 10, 95)]), "--url", server.url)
    assert "2 of 3 requests exceed max_model_len 100" in cli(*words, status=2).err
    assert not server.bodies
    assert cli(*words, "--too-long", "skip", "--json").json["skipped"] == 2
    clipped = cli(*words, "--too-long", "clip", "--json").json
    assert (clipped["clipped"], clipped["prompt_tokens"], clipped["output_tokens"]) == (2, 190, 110)


def test_time_held_by_a_cap_counts_in_ttft_and_is_not_the_clients_lateness(cli, sql, server, trace_file):
    cli("replay", trace_file([(0, 10, 100), (0, 10, 2)]), "--url", server.url, "--max-in-flight", 1)
    held = sql("FROM requests WHERE request_id = 1")[0]
    assert held["ttft_ms"] > held["wait_ms"] >= held["late_ms"] + 199


def test_counters_start_at_the_run_and_a_server_without_metrics_works(cli, sql, server, trace_file):
    server.metrics = lambda: (
        f"vllm:gpu_cache_usage_perc 0.5\nvllm:num_preemptions_total {40 + len(server.bodies)}\n"
    )
    words = ("replay", trace_file([(0, 10, 2), (0, 10, 2)]), "--url", server.url, "--json")
    row = cli(*words).json
    assert (row["preemptions"], row["peak_kv_usage"]) == (2, 0.5)
    assert [p["basis"] for p in sql("FROM preemptions")] == ["unattributed"] * 2
    server.metrics = lambda: None
    row = cli(*words).json
    assert (row["status"], row["preemptions"], row["peak_kv_usage"]) == ("complete", None, None)


def test_a_lead_in_is_sent_and_not_measured(cli, sql, server, trace_file):
    trace = trace_file([(t / 10, 10, 2) for t in range(10)])
    cli("replay", trace, "--url", server.url, "--window", "0.55s:1s", "--lead-in", "0.3s")
    assert [(r["request_id"], r["arrival_ms"]) for r in sql("FROM requests ORDER BY 2")] == [
        (6, 0),
        (7, 100),
        (8, 200),
        (9, 300),
    ]
    assert len(server.bodies) == 7


def test_https_and_a_key_work_and_the_key_is_never_kept(cli, trace_file, tmp_path, store_path, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with FakeServer(tls=context) as server:
        server.api_key, server.max_model_len = "sk-planted-4242", 200_000
        server.fault = lambda body: "500" if len(body["prompt"]) == 11 else None  # its error quotes the key
        trace = trace_file([(0, 11, 3), (0, 150_000, 3), *[(0, 10, 3)] * 10])
        words = ("replay", trace, "--url", server.url, "--concurrency", 2, "--json")
        assert "SSL_CERT_FILE" in cli(*words, status=1).err
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert "needs an API key" in cli(*words, status=2).err
        monkeypatch.setenv("MY_KEY", server.api_key)
        result = cli(*words, "--api-key-env", "MY_KEY")
    assert (result.json["failed"], result.json["output_tokens"]) == (1, 33)
    assert "broke for Bearer ***" in result.err
    assert server.api_key not in result.out + result.err + cli("sql", "FROM runs", "--json").out


def test_two_processes_send_each_request_once_as_one_run(cli, sql, server, trace_file):
    trace = trace_file([(0, 10 + i, 5) for i in range(60)])
    row = cli("replay", trace, "--url", server.url, "--concurrency", 5, "--processes", 2, "--json").json
    assert sorted(len(body["prompt"]) for body in server.bodies) == list(range(10, 70))
    assert (row["requests"], row["failed"], row["peak_in_flight"]) == (60, 0, 5)
    assert len(sql("FROM runs")) == 1


def _client():
    return next(
        (p for p in psutil.Process().children(recursive=True) if "tracefit.replay.client" in p.cmdline()[:4]),
        None,
    )


def test_a_client_that_fell_behind_says_so_and_names_the_remedy(cli, server, trace_file):
    def freeze():
        wait_for(lambda: len(server.bodies) > 3)
        client = _client()
        client.suspend()
        time.sleep(0.5)
        client.resume()

    freezer = threading.Thread(target=freeze)
    freezer.start()
    result = cli("replay", trace_file([(i / 20, 10, 100) for i in range(30)]), "--url", server.url, "--json")
    freezer.join()
    assert result.json["client_late"]
    assert "sent late" in result.err and "read late" in result.err and "--processes" in result.err


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.system
def test_a_killed_run_keeps_its_finished_requests_and_leaves_no_client(sql, server, trace_file, how):
    trace = trace_file([(0, 10, 4), (0, 10, 4), (0, 10, 4), (0.5, 10, 4000), (600, 10, 4)])
    process = subprocess.Popen(
        [*TRACEFIT, "replay", trace, "--url", server.url],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
    )
    wait_for(lambda: len(server.bodies) == 4)
    client = _client()
    assert sql("SELECT status FROM runs") == [{"status": "running"}]
    os.kill(process.pid, how)
    assert b"Traceback" not in process.communicate()[1]
    wait_for(lambda: not alive(client.pid))
    assert sql("SELECT status, requests, output_tokens FROM run_summary") == [
        {"status": "interrupted", "requests": 3, "output_tokens": 12}
    ]
    assert sql("SELECT count(*) AS n FROM tokens") == [{"n": 12}]


def test_a_server_that_goes_away_leaves_every_request_a_row(cli, sql, trace_file):
    with FakeServer() as server:
        count = itertools.count()

        def leave(_):
            if next(count) == 0:
                server.__exit__()

        server.fault = leave
        cli("replay", trace_file([(0, 10, 2)] * 200), "--url", server.url, "--concurrency", 1, status=1)
    counts = {r["status"]: r["n"] for r in sql("SELECT status, count(*) AS n FROM requests GROUP BY 1")}
    assert sum(counts.values()) == 200
    assert counts["connect_failed"] >= 50 and counts["not_sent"] > 100


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        (["--url", "localhost:8000"], 2, "base URL"),
        (["--url", "http://user:secret@127.0.0.1:1"], 2, "--api-key-env"),
        (["--url", "http://127.0.0.1:1"], 1, "Cannot reach"),
        (["--url", "http://127.0.0.1:1", "--speed", "0"], 2, "speed"),
        (["--url", "http://127.0.0.1:1", "--speed", "2", "--concurrency", "2"], 2, "closed loop"),
    ],
)
def test_bad_usage_names_the_cause(cli, trace_file, words, status, text):
    error = cli("replay", trace_file([(0, 10, 2)]), *words, status=status).err
    assert text in error
    assert "secret" not in error


def token(count, text=" x", **usage):
    return {"choices": [{"text": text}], "usage": {"prompt_tokens": 100, "completion_tokens": count, **usage}}


def cached(tokens):
    return [token(1), token(2), token(3, prompt_tokens_details={"cached_tokens": tokens})]


REPLIES = [
    (cached(100), "ok", 100),
    *((cached(n), "bad_usage", None) for n in (4294967295, 10_000, 101, -500, 10**30)),
    ([token(-7), token(2), token(3)], "bad_usage", None),
    (
        [token(3, prompt_tokens=2**40, prompt_tokens_details={"cached_tokens": 2**40})],
        "prompt_mismatch",
        None,
    ),
    ([token(3, "")], "no_text", None),
    ([token(n, None) for n in (1, 2, 3)], "no_text", None),
    ([*[{"choices": [{"text": ""}]}] * 2, token(3) | {"choices": []}], "no_text", None),
    ([{"choices": [{"finish_reason": "length"}]}, token(3) | {"choices": []}], "no_text", None),
    ([token(n, "") for n in (1, 2, 3)], "ok", None),  # special tokens, as in vLLM's recorded replies
]


def test_impossible_counts_and_replies_with_no_text_are_failures(cli, sql, server, trace_file):
    server.events = lambda _: REPLIES[len(server.bodies) - 1][0]
    trace = trace_file([(i, 100, 3) for i in range(len(REPLIES))])
    assert "4294967295 cached" in cli("replay", trace, "--url", server.url, "--concurrency", 1, status=1).err
    rows = sql("SELECT status, cached_tokens FROM requests ORDER BY request_id")
    assert [tuple(row.values()) for row in rows] == [(status, tokens) for _, status, tokens in REPLIES]


def test_tpot_leaves_out_the_tokens_of_the_first_chunk(cli, sql, server, trace_file):
    later = [each for count in range(21, 31) for each in (0.01, token(count))]
    server.events = lambda _: [token(20, " x" * 20), 0.05, *later]
    row = cli("replay", trace_file([(0, 100, 30)]), "--url", server.url, "--json").json
    (request,), (times,) = sql("FROM requests"), sql("SELECT list(t_ms ORDER BY t_ms) AS ms FROM tokens")
    after_the_first = sum(t > times["ms"][0] for t in times["ms"])  # 10, unless two events shared a read
    expected = (request["e2e_ms"] - request["ttft_ms"]) / after_the_first
    assert after_the_first <= 10 and row["tpot_p50_ms"] == request["tpot_ms"] == pytest.approx(expected)


@pytest.mark.parametrize("lead_in", [(), ("--lead-in", "0.3s")])
@pytest.mark.parametrize("others", [(0, 0), (0, 1000), (5000, 1)], ids=["none", "output", "prompts"])
def test_a_run_that_shared_its_server_is_invalid(cli, sql, server, trace_file, lead_in, others):
    """The server counts each request whole when it comes. The last hangs up, and is counted too."""

    def metrics():
        shared = len(server.bodies) >= (7 if lead_in else 4) + 8
        prompts = sum(len(body["prompt"]) for body in server.bodies) + shared * others[0]
        outputs = sum(body["max_tokens"] for body in server.bodies) + shared * others[1]
        return f"vllm:prompt_tokens_total {prompts}\nvllm:generation_tokens_total {outputs}\n"

    server.metrics, server.fault = metrics, lambda body: "hang_up" if body["max_tokens"] == 900 else None
    rows = [(t / 10, 900, 200) for t in range(6)] + [(0.6 + t / 100, 10, 20) for t in range(11)]
    words = ("--url", server.url, "--window", "0.55s:1s", *lead_in, "--price", 2, "--json")
    row = cli("replay", trace_file([*rows, (0.72, 10, 900)]), *words, status=int(any(others))).json
    assert (row["requests"], row["failed"]) == (12, 1)
    assert sql("SELECT status FROM runs") == [{"status": "invalid" if any(others) else "complete"}]
    assert (row["usd_per_m_output"] is None) == any(others)


@pytest.mark.system
def test_two_replays_from_separate_stores_are_both_invalid(cli, server, trace_file, tmp_path):
    """The other has a temporary folder of its own, as on another machine. Otherwise it would wait."""
    both = threading.Barrier(2)
    server.fault = lambda _: both.wait(60) and None  # each request waits for one of the other replay's
    server.metrics = lambda: f"vllm:generation_tokens_total {50 * len(server.bodies)}\n"
    words = ["replay", trace_file([(0, 10, 50)] * 6), "--url", server.url, "--concurrency", "1", "--store"]
    other = subprocess.Popen([*TRACEFIT, *words, tmp_path / "b"], env=os.environ | {"TMPDIR": str(tmp_path)})
    assert "other traffic" in cli(*words, tmp_path / "a", status=1).err
    assert other.wait() == 1
    for name in "ab":
        rows = cli("sql", "SELECT status, failed FROM run_summary", "--json", "--store", tmp_path / name).json
        assert rows == [{"status": "invalid", "failed": 0}]
