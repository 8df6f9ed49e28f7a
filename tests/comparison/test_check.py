"""`tracefit check`, against histories that are written by hand and against a server that slows down."""

import pytest

from tests.made_runs import made_run, request
from tracefit.analysis.experiments.check import judge_run
from tracefit.analysis.store import open_store
from tracefit.analysis.store.runs import save_run


@pytest.fixture
def check(store_path):
    store = open_store(store_path)

    def run(ttft_ms, endpoint="http://a", reset=False, **more):
        made = made_run([request(0, [ttft_ms], **more)], endpoint=endpoint, model="m")
        return judge_run(store, save_run(store, made), reset=reset).verdict

    return run


@pytest.mark.system
def test_the_same_slowdown_fails_a_quiet_history_and_passes_a_noisy_one(check):
    assert [check(ms) for ms in (100, 101, 99, 100)] == ["learning"] * 3 + ["ok"]
    assert [check(115), check(115), check(50)] == ["regression", "regression", "ok"]
    assert [check(ms, "http://noisy") for ms in (100, 120, 85, 115)] == ["learning"] * 3 + ["ok"]


def test_a_failure_is_a_regression_a_late_client_is_not_and_reset_starts_anew(check):
    for ms in (100, 101, 99):
        check(ms)
    assert check(100, status="http_500") == "regression"
    assert check(200, late_us=100_000) == "doubtful"
    assert [check(200, reset=True), check(200)] == ["reset", "learning"]


@pytest.mark.system
def test_the_command_exits_1_on_a_regression_and_shares_no_address(cli, server, trace_file):
    words = (
        "check",
        trace_file([(0, 10, 10)] * 2, "acme-corp"),
        "--url",
        server.url,
        "--concurrency",
        2,
        "--share",
    )
    assert "Not judged yet" in cli(*words).out
    server.fault = lambda body: "500" if len(server.bodies) % 5 == 0 else None
    shared = [cli(*words, *more, status=1) for more in ((), ("--json",))]
    assert "REGRESSION" in shared[0].out
    assert shared[1].json["verdict"] == "regression"
    for result in shared:
        assert "127.0.0.1" not in result.out + result.err and "acme" not in result.out


def test_a_run_that_shared_its_server_neither_passes_nor_resets(cli, sql, server, trace_file):
    server.metrics = lambda: f"vllm:generation_tokens_total {1000 * len(server.bodies)}\n"
    words = ("check", trace_file([(0, 10, 10)] * 2), "--url", server.url, "--concurrency", 2, "--reset")
    assert "other traffic" in cli(*words, status=1).out
    assert sql("SELECT DISTINCT verdict FROM checks") == [{"verdict": "doubtful"}]
