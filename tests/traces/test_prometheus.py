"""Traces from a real Prometheus, whose history is made from requests that are known."""

from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler

import httpx
import numpy as np
import pytest

from tests.services import prometheus
from tests.traces.buckets import serving
from tests.traces.scrapes import OLD_NAMES, History

pytestmark = pytest.mark.system
START = int(datetime(2026, 3, 1, 23, tzinfo=UTC).timestamp())  # two hours, over midnight
PERIOD = ("--since", "2026-03-01T22:50", "--until", "2026-03-02T01:10")
PROD = ("--selector", 'namespace="prod"')


def requests(seed, since_s, until_s, count):
    rng = np.random.default_rng(seed)
    arrived = START + np.sort(rng.uniform(since_s, until_s - 30, count))
    prompt, output = rng.lognormal(6.5, 0.8, count).astype(int) + 1, rng.integers(2, 400, count)
    first = arrived + 0.05 + prompt / 8000
    times = {"arrived": arrived, "first": first, "last": first + 0.02 * (output - 1)}
    return times | {"prompt": prompt, "output": output, "cached": prompt // 4}


# Pod, model, the seconds between which its process lived, and its requests. Pod b restarts, and c comes late.
LIVES = [("a", "chat", 0, 7200, 3000), ("b", "chat", 0, 2000, 300), ("b", "chat", 2030, 7200, 2000)]
LIVES += [("c", "chat", 5400, 7200, 900), ("d", "code", 0, 7200, 500)]
SERVED = [(model, requests(seed, *life)) for seed, (_, model, *life) in enumerate(LIVES)]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    history, folder = History(), tmp_path_factory.mktemp("prometheus")
    for (pod, model, since_s, until_s, _), (_, served) in zip(LIVES, SERVED, strict=True):
        scrapes = START + np.arange(since_s - 0.5, until_s + 15, 15)
        if pod == "a":  # Prometheus could not reach it for a while
            scrapes = scrapes[(scrapes < START + 1000) | (scrapes > START + 1600)]
        labels = {"namespace": "prod", "instance": pod, "model_name": model}
        history.add_pod(labels, scrapes, served, names=OLD_NAMES if pod == "b" else {})
        if pod == "d":
            history.add_pod(labels | {"namespace": "mirror"}, scrapes + 4, served)
    with prometheus(folder, history=history.write(folder / "history")) as address:
        yield f"prometheus+{address}"


def true(column, model=None):
    return np.concatenate([each[column] for name, each in SERVED if model in (None, name)])


def test_pods_models_a_restart_a_gap_and_old_names_give_the_true_totals(cli, sql, url):
    result = cli("ingest", url, *PERIOD, *PROD, "--json").json
    assert (result["format"], result["models"]) == ("prometheus", {"chat": 6200, "code": 500})
    assert (result["prompt_tokens"], result["output_tokens"]) == (true("prompt").sum(), true("output").sum())
    assert [
        "rebuilt from vLLM's metrics" in result["warnings"][0],
        "for 10 minutes" in result["warnings"][1],
    ] == [True] * 2
    (chat,) = sql(
        "SELECT sum(cached_tokens) / sum(prompt_tokens) AS hits, avg(logged_ttft_ms) AS ttft_ms, "
        "median((logged_e2e_ms - logged_ttft_ms) / (output_tokens - 1)) AS tpot_ms, "
        "min(logged_kv_tokens) AS kv, quantile_cont(prompt_tokens, 0.95) AS prompt_p95 "
        "FROM trace_requests WHERE model = 'chat'"
    )
    ttft_ms = 1000 * (true("first", "chat") - true("arrived", "chat")).mean()
    assert chat.pop("prompt_p95") == pytest.approx(np.quantile(true("prompt", "chat"), 0.95), rel=0.1)
    assert chat == pytest.approx({"hits": 0.25, "ttft_ms": ttft_ms, "tpot_ms": 20, "kv": 320_000}, rel=0.01)
    halves = sql(
        f"SELECT floor((epoch(arrived_at) - {START}) / 1800) AS half_hour, count(*) AS n, "
        "mode(logged_replicas) AS replicas FROM trace_requests WHERE model = 'chat' GROUP BY 1 "
        "HAVING half_hour BETWEEN 0 AND 3 ORDER BY 1"
    )
    counts = np.bincount(((true("arrived", "chat") - START) // 1800).astype(int))
    assert [row["n"] for row in halves] == pytest.approx(counts, rel=0.01)
    assert [row["replicas"] for row in halves] == [2, 2, 2, 3]


def test_calibration_takes_the_scraped_fleet_and_refuses_a_period_in_which_it_changed(cli, url, tmp_path):
    cli("ingest", url, *PERIOD, *PROD, "--name", "prod")
    words = ("calibrate", "prod", "--model", "llama-3.1-8b", "--gpu", "H100", "--log-model", "chat")
    assert "replicas changes" in cli(*words, "--out", tmp_path / "fit.json", status=2).err
    fit = cli(*words, "--window", "100m:2m", "--out", tmp_path / "fit.json", "--json").json
    assert {row["metric"]: row["fitted_pct"] < 10 for row in fit["errors"]}["e2e"] and fit["cache_sizes"]


def test_appends_read_each_period_once(cli, url):
    def append(*words):
        return cli("ingest", url, *PROD, "--append", "--json", *words).json

    assert 0 < append(*PERIOD[:3], "2026-03-01T23:40:07")["requests"] < 6700
    append("--until", "2026-03-02T00:30")
    whole = append(*PERIOD)
    assert (whole["requests"], whole["output_tokens"]) == (6700, true("output").sum())
    assert append(*PERIOD)["version"] == whole["version"] == 3


def test_two_stores_that_append_overlapping_periods_count_them_once(cli, sql, url, tmp_path):
    remote, other = tmp_path / "remote", ("--store", tmp_path / "other")
    cli("ingest", url, *PROD, "--name", "prod", *PERIOD[:3], "2026-03-01T23:20")
    cli("sync", remote)
    cli("sync", remote, *other)
    for store, until in ((other, "2026-03-01T23:50"), ((), PERIOD[3])):
        cli("ingest", url, *PROD, "--name", "prod", "--append", "--until", until, *store)
        cli("sync", remote, *store)
    # Requests in flight where the two meet may fall on either side.
    assert sql("SELECT count(*) AS n FROM trace_requests")[0]["n"] == pytest.approx(6700, abs=15)


def test_what_would_give_a_wrong_trace_is_refused(cli, url):
    assert "d is scraped twice" in cli("ingest", url, *PERIOD, status=2).err
    assert "no request of vLLM" in cli("ingest", url, *PERIOD, "--selector", 'pod="none"', status=2).err
    assert "takes label matchers" in cli("ingest", url, "--selector", 'a="b"} or {c="d"', status=2).err


def test_a_token_is_sent_and_never_stored(cli, url, monkeypatch, store_path):
    class Guard(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] != "Bearer hunter2":
                return self.send_error(401)
            self.send_response(200)
            self.end_headers()
            path = self.path.removeprefix("/behind")
            return self.wfile.write(httpx.get(url.removeprefix("prometheus+") + path).content)

        def log_message(self, *_):
            pass

    with serving(Guard) as guard:
        words = (
            "ingest",
            f"prometheus+{guard.url}/behind/",
            *PERIOD,
            "--selector",
            '{model_name="code",namespace="prod"}',
        )
        assert "PROMETHEUS_TOKEN" in cli(*words, status=2).err
        monkeypatch.setenv("PROMETHEUS_TOKEN", "hunter2")
        assert cli(*words, "--json").json["requests"] == 500
    assert not any(b"hunter2" in path.read_bytes() for path in store_path.rglob("*") if path.is_file())
