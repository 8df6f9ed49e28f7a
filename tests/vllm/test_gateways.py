"""The Azure log through the real vllm-router and a real LiteLLM proxy, in front of real vLLM."""

import json
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from tests.vllm.conftest import MODEL
from tests.vllm.test_main_job import LOG
from tests.waiting import wait_for
from tracefit.replay.servers.agent import free_port
from tracefit.replay.servers.process import guarded

pytestmark = pytest.mark.vllm

KEY = "sk-planted-0123456789abcdef"
CHOSEN = (LOG, "--limit", 40, "--speed", 4, "--json")
# LiteLLM would fetch each of these lists from the internet.
OFFLINE = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")


@pytest.fixture(scope="module")
def replicas(start_vllm):
    flags = {"step_ms": 10, "token_ms": 0.005, "max_model_len": 8192}
    with start_vllm(**flags) as one, start_vllm(**flags) as two:
        yield one, two


@contextmanager
def serving(*words, ready, env=None):
    port = free_port()
    url = f"http://127.0.0.1:{port}"

    def answers():
        assert process.wait(0.2) is None, process.output()
        try:
            return httpx.get(url + ready).is_success
        except httpx.HTTPError:
            return False

    with guarded([*map(str, words), "--host", "127.0.0.1", "--port", str(port)], env or {}) as process:
        wait_for(answers, 300)
        yield url, process


def assert_exact(sql, run_id, replicas):
    (exact,) = sql(f"""
        SELECT count(*) AS n, sum(t.output_tokens)::BIGINT AS tokens
        FROM requests q JOIN trace_requests t USING (request_id)
        WHERE run_id = '{run_id}' AND q.status = 'ok'
            AND q.prompt_tokens = t.prompt_tokens AND q.output_tokens = t.output_tokens""")
    assert exact == {
        "n": 40,
        "tokens": sql(f"SELECT count(*) AS n FROM tokens WHERE run_id = '{run_id}'")[0]["n"],
    }
    sampled = sql(f"""
        SELECT replica FROM server_metrics WHERE run_id = '{run_id}' GROUP BY replica
        HAVING max(kv_usage) > 0 AND max(running) > 0 AND count(waiting) = count(*) ORDER BY replica""")
    assert [row["replica"] for row in sampled] == list(range(replicas))
    (run,) = sql(f"FROM runs WHERE run_id = '{run_id}'")
    assert (run["engine"], run["engine_version"], run["model"], run["replicas"]) == (
        "vllm",
        "0.35.0",
        MODEL,
        replicas,
    )
    # A GiB of cache, at 23,040 bytes a token in blocks of 64.
    assert run["kv_tokens"] == 2**30 // (23_040 * 64) * 64
    found = {row["code"] for row in sql(f"FROM diagnostics WHERE run_id = '{run_id}'")}
    assert not found & {"other_traffic", "counters_fell", "no_usage", "stream_buffered"}


def test_two_replicas_behind_vllm_router(cli, sql, programs, replicas):
    own_metrics = ("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port())
    router = (programs / "vllm-router", "--worker-urls", *replicas, "--policy", "round_robin", *own_metrics)
    with serving(*router, "--worker-startup-check-interval", 1, ready="/v1/models") as (url, _):
        row = cli(
            "replay", *CHOSEN, "--url", url, *(w for each in replicas for w in ("--metrics-url", each))
        ).json
        blind = cli("replay", LOG, "--limit", 2, "--concurrency", 2, "--url", url, "--json").json
    assert_exact(sql, row["run_id"], replicas=2)
    assert blind["peak_kv_usage"] is None and any("--metrics-url" in each for each in blind["warnings"])


def test_one_replica_behind_litellm_with_a_key(
    cli, sql, programs, replicas, tmp_path, monkeypatch, store_path
):
    model = {"model": f"hosted_vllm/{MODEL}", "api_base": f"{replicas[0]}/v1"}
    settings = {
        "model_list": [{"model_name": "prod", "litellm_params": model}],
        "general_settings": {"master_key": KEY},
        "litellm_settings": {"telemetry": False},
    }
    (tmp_path / "litellm.yaml").write_text(json.dumps(settings))
    monkeypatch.setenv("GATEWAY_KEY", KEY)
    env = {f"LITELLM_LOCAL_{name}": "True" for name in OFFLINE}
    corpus = ("--prompts", Path(__file__).parents[2] / "docs" / "schema.md")
    litellm = (programs / "litellm", "--config", tmp_path / "litellm.yaml")
    with serving(*litellm, ready="/health/liveliness", env=env) as (url, process):
        front = ("--url", url, "--metrics-url", replicas[0], "--api-key-env", "GATEWAY_KEY")
        rows = [cli("replay", *CHOSEN, *front, *more).json for more in ((), corpus)]
        hidden = cli("replay", LOG, "--limit", 2, "--concurrency", 2, *front[:2], *front[4:], "--json").json
        assert "GET /health " not in process.output()
    for row in rows:
        assert_exact(sql, row["run_id"], replicas=1)
    assert (hidden["failed"], hidden["model"]) == (0, MODEL)  # its tokenizer was found with no help
    assert not [
        path for path in store_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()
    ]
