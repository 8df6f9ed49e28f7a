"""The cache curve, against a plain LRU, the simulator and hand calculations."""

import json
from collections import OrderedDict

import numpy as np
import polars as pl
import pytest

from tracefit.analysis.store import open_store
from tracefit.analysis.store.traces import resolve_trace
from tracefit.analysis.traffic.fit import behaviour
from tracefit.replay.simulator.fleet import Deployment
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload.curve import cache_curve
from tracefit.replay.workload.options import Selection
from tracefit.replay.workload.select import select

BLOCK = 4


def brute_force(rows, size):
    """Token by token: a token is its whole prefix, and a request is used from its tail to its head."""
    cache, hits = OrderedDict(), []
    for number, (prompt, output, hashes) in enumerate(rows):
        tokens = [
            (tuple(hashes[: at // BLOCK + 1]) if at < min(prompt, BLOCK * len(hashes)) else number, at)
            for at in range(prompt + output - 1)
        ]
        hits.append(next((at for at in range(prompt) if tokens[at] not in cache), prompt))
        for token in reversed(tokens):
            cache[token] = None
            cache.move_to_end(token)
        while len(cache) > size:
            cache.popitem(last=False)
    return np.array(hits)


@pytest.mark.parametrize("seed", range(8))
def test_the_curve_is_that_of_a_plain_lru_at_every_size(seed):
    rng, rows = np.random.default_rng(seed), []
    for _ in range(30):
        earlier = rows[rng.integers(len(rows))][2] if rows else []
        hashes = earlier[: rng.integers(8)] + rng.integers(0, 3, rng.integers(3)).tolist()
        rows.append((max(1, BLOCK * len(hashes) + int(rng.integers(-3, 4))), int(rng.integers(1, 5)), hashes))
    frame = pl.DataFrame(
        rows,
        {"prompt_tokens": pl.Int32, "output_tokens": pl.Int32, "hash_ids": pl.List(pl.Int64)},
        orient="row",
    )
    frame = frame.with_columns(arrival_s=pl.int_range(30), tenant=pl.Series(rng.choice(["a", "b"], 30)))
    curve = cache_curve(select(Trace.from_frame("t", frame, BLOCK), Selection(window="5s:1m", lead_in="5s")))
    sizes = range(curve.enough_tokens + 3)
    hits = np.array([brute_force(rows, size) for size in sizes])
    prompts, measured = frame["prompt_tokens"].to_numpy(), np.arange(30) >= 5
    for each, chosen in (
        (curve, measured),
        (curve.tenants["a"], measured & (frame["tenant"] == "a").to_numpy()),
    ):
        assert each.hit_rates(sizes) == pytest.approx(hits[:, chosen].sum(axis=1) / prompts[chosen].sum())
        assert each.ceiling == brute_force(rows, 10**6)[chosen].sum() / prompts[chosen].sum()


def test_a_path_through_many_earlier_requests_is_followed():
    lengths = [*range(12, 0, -1), 12] * 3  # each last one repeats a block of each of the others
    rows = [(BLOCK * n, 1, list(range(n))) for n in lengths]
    frame = pl.DataFrame(rows, ["prompt_tokens", "output_tokens", "hash_ids"], orient="row")
    curve = cache_curve(select(Trace.from_frame("t", frame, BLOCK), Selection()))
    assert curve.hit_rates([20]) == brute_force(rows, 20).sum() / BLOCK / sum(lengths)


@pytest.mark.system
@pytest.mark.parametrize("tokens", [500_000, 2_000_000, 4_000_000, 16_000_000])
def test_the_curve_is_the_simulators_hit_rate_at_light_load(shared, tokens):
    trace = resolve_trace(open_store(), shared / "traces" / "mooncake_conversation.jsonl")
    curve = cache_curve(select(trace, Selection()))
    published = json.loads((shared / "traces" / "expected.json").read_text())["files"]
    assert curve.ceiling == pytest.approx(
        published["mooncake_conversation.jsonl"]["ideal_prefix_reuse"], abs=1e-4
    )
    server = Deployment.from_flags("llama-3.1-8b", "H200", {}).with_cache(tokens)
    slow = Trace.from_frame("t", trace.requests.with_columns(pl.col("arrival_s") * 20), trace.hash_block_size)
    simulated = behaviour(slow, server).hit_rate
    print(tokens, curve.hit_rates([tokens]), simulated)
    assert curve.hit_rates([tokens])[0] == pytest.approx(simulated, abs=0.02)


LOG = """arrival_s,tenant,session,prompt_tokens,output_tokens,cached_tokens
0,a,x,640,1,0
2,b,y,1280,1,0
20,a,x,1280,1,320
22,b,y,1280,1,0
"""


def test_the_command_says_what_it_used_and_stores_the_curve(cli, sql, tmp_path):
    (tmp_path / "log.csv").write_text(LOG)
    logged = cli("cache", tmp_path / "log.csv", "--json")
    assert (logged.json["basis"], logged.json["ceiling"]) == ("cached_tokens", 320 / 4480)
    assert "no more than today's hit rate" in logged.err
    # x's 640 tokens lie behind y's 1,280, and y's 1,280 then lie behind x's 1,280.
    words = ("cache", "log", "--reuse-from", "sessions", "--cache-tokens", 1280, "--cache-tokens", 1600)
    found = cli(*words, "--json").json
    assert (found["basis"], found["ceiling"], found["reuse_p50_s"]) == ("sessions", 1920 / 4480, 20)
    assert found["curve"] == [
        {"cache_tokens": 1280, "hit_rate": 0},
        {"cache_tokens": 1600, "hit_rate": 640 / 4480},
    ]
    assert [(each["tenant"], each["ceiling"]) for each in found["tenants"]] == [("b", 0.5), ("a", 1 / 3)]
    assert found["logged_hit_rate"] == 320 / 4480
    assert "from the log's sessions" in cli(*words).out
    assert sql("SELECT hit_rate FROM cache_curve WHERE tenant = 'b' AND cache_tokens = 1600") == [
        {"hit_rate": 0.125}
    ]
    ages = sql("SELECT within_s, hit_rate FROM cache_reuse WHERE tenant = 'b' AND within_s > 3 ORDER BY 1")
    assert ages == [{"within_s": 10, "hit_rate": 0}, {"within_s": 30, "hit_rate": 0.5}]
    assert "no hashes" in cli("cache", "log", "--reuse-from", "hashes", status=2).err


@pytest.mark.parametrize("cached", [None, [0, 0, 160]])
def test_a_turn_repeats_its_own_session_though_its_last_block_or_its_reply_cannot_be(cached):
    rows = {"arrival_s": [0, 50, 60], "session": ["x", "y", "x"], "prompt_tokens": [120, 500, 300]}
    frame = pl.DataFrame(rows | {"output_tokens": 50, "cached_tokens": cached})
    curve = cache_curve(select(Trace.from_frame("t", frame), Selection()))
    assert (curve.reuse_s(0.5), curve.ceiling) == (60, 64 / 920)


def test_a_log_that_shows_no_reuse_is_refused_and_one_that_has_none_is_not(cli, tmp_path):
    (tmp_path / "plain.csv").write_text("prompt_tokens,output_tokens\n700,3\n900,3\n")
    assert "--prefix-reuse" in cli("cache", tmp_path / "plain.csv", status=2).err
    assert "serve 0.0%" in cli("cache", "plain", "--prefix-reuse", 0).out
