"""A real Prometheus scrapes real vLLM, and the trace is rebuilt from that alone."""

from datetime import UTC, datetime

import httpx
import numpy as np
import pytest

from tests.services import prometheus
from tests.vllm.conftest import MODEL
from tests.vllm.test_simulator import poisson
from tests.waiting import wait_for
from tracefit.replay.runs.server_metrics import samples

pytestmark = pytest.mark.vllm
TOTALS = ("prompt_tokens_count", "prompt_tokens_sum", "generation_tokens_sum")


def test_the_rebuilt_trace_has_the_replays_totals_and_latencies(cli, sql, start_vllm, trace_file, tmp_path):
    rows = poisson(1, 150, 6, (50, 900), (10, 80))
    flags = {
        "max_model_len": 2048,
        "max_num_batched_tokens": 2048,
        "num_gpu_blocks_override": 2000,
        "block_size": 16,
    }
    with (
        start_vllm(step_ms=40, token_ms=0.1, **flags) as url,
        prometheus(tmp_path, scrape=url.removeprefix("http://")) as address,
    ):

        def scraped():
            """vLLM's own totals, once Prometheus has them, and a time after that."""
            values = {name: value for name, _, value in samples(httpx.get(f"{url}/metrics").text)}
            totals = np.array([values[f"vllm:request_{name}"] for name in TOTALS])
            query = {"query": f"vllm:request_{TOTALS[0]} == {totals[0]}"}
            wait_for(lambda: httpx.get(f"{address}/api/v1/query", params=query).json()["data"]["result"])
            second = datetime.now(UTC).second  # a period is in whole seconds
            wait_for(lambda: datetime.now(UTC).second != second)
            return totals, datetime.now(UTC).replace(microsecond=0).isoformat()

        cli("replay", trace_file([(0, 20, 5)] * 3, "warm-up"), "--url", url)
        before, since = scraped()
        real = cli("replay", trace_file(rows), "--url", url, "--json").json
        after, until = scraped()
        period = ("--since", since, "--until", until)
        rebuilt = cli("ingest", f"prometheus+{address}", "--name", "prod", *period, "--json").json
    totals = [rebuilt[name] for name in ("requests", "prompt_tokens", "output_tokens")]
    assert totals == pytest.approx(after - before, rel=0.01)  # with the probes that a replay sends first
    assert totals[1:] == pytest.approx([real["prompt_tokens"], real["output_tokens"]], rel=0.01)
    (logged,) = sql(
        "SELECT avg(logged_ttft_ms) AS ttft_mean_ms, avg(logged_e2e_ms) AS e2e_mean_ms, "
        "avg((logged_e2e_ms - logged_ttft_ms) / (output_tokens - 1)) AS tpot_mean_ms, "
        "max(logged_replicas) AS replicas, max(logged_kv_tokens) AS kv_tokens "
        "FROM trace_requests WHERE trace = 'prod'"
    )
    assert (logged.pop("replicas"), logged.pop("kv_tokens")) == (1, 2000 * 16)
    words = [word for name, value in flags.items() for word in (f"--{name.replace('_', '-')}", value)]
    ours = cli(
        "simulate", "prod", "--model", MODEL, "--step-ms", 40, "--token-ms", 0.1, *words, "--json"
    ).json
    print(
        totals,
        after - before,
        real["prompt_tokens"],
        real["output_tokens"],
        {name: (real[name], logged[name], ours[name]) for name in logged},
    )
    for name, tolerance in (("tpot_mean_ms", 0.05), ("e2e_mean_ms", 0.05), ("ttft_mean_ms", 0.2)):
        assert logged[name] == pytest.approx(real[name], rel=tolerance)
        assert ours[name] == pytest.approx(logged[name], rel=tolerance)
