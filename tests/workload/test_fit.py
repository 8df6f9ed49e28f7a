import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import scipy.stats
from scipy import stats

from tracefit import sample_traces
from tracefit.analysis.store import open_store
from tracefit.analysis.store.loading import load_trace
from tracefit.analysis.store.traces import resolve_trace
from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload.fit import fit, fit_lengths, lengths
from tracefit.replay.workload.prefixes import ideal_reuse
from tracefit.replay.workload.quality import best_named, drift, judge, ks, ks_2d
from tracefit.replay.workload.synth import draw_lengths, parse_shape, shape_trace, synth

SAMPLES = Path(sample_traces.__file__).parent
PUBLIC = [
    "azure2023_conv.csv",
    "azure2023_code.csv",
    "burstgpt_7d_chatgpt_conversation.csv",
    "burstgpt_7d_gpt4_api.csv",
    "mooncake_conversation.jsonl",
]


def dispersion(trace, window_s):
    counts = np.bincount((trace.requests["arrival_s"].to_numpy() // window_s).astype(int))
    return counts.var() / counts.mean()


@pytest.mark.system
@pytest.mark.parametrize("name", PUBLIC)
def test_a_fit_of_one_half_is_as_near_to_the_other_as_that_half_is(shared, name):
    prompts, outputs = lengths(resolve_trace(open_store(), shared / "traces" / name).requests)
    scores = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        halves = map(np.sort, np.array_split(rng.permutation(len(prompts)), 2))
        train, test = ((prompts[half], outputs[half]) for half in halves)
        drawn = draw_lengths(fit_lengths(*train), rng.random(200_000), rng)[:2]
        scores.append([[ks(test[0], x[0]), ks(test[1], x[1]), ks_2d(test, x)] for x in (drawn, train)])
    error, floor = np.mean(scores, axis=0)
    print(name, "error", error.round(4), "floor", floor.round(4))
    assert (error - floor <= [0.01, 0.01, 0.015]).all()


@pytest.mark.parametrize("name", [*PUBLIC, "mooncake_arxiv_head1000.jsonl", "weka_trace_0291.json"])
@pytest.mark.system
def test_synthetic_traffic_keeps_the_means_tails_and_reuse_of_a_public_trace(shared, name):
    want = json.loads((shared / "traces" / "expected.json").read_text())["files"][name]
    drawn = synth(fit(resolve_trace(open_store(), shared / "traces" / name)))
    assert drawn.requests.height == want["rows"]
    for side, tokens in zip(("prompt", "output"), lengths(drawn.requests), strict=True):
        print(name, side, tokens.mean() / want[side]["mean"], np.quantile(tokens, 0.99) / want[side]["p99"])
        assert tokens.mean() == pytest.approx(want[side]["mean"], rel=0.02)
        assert np.quantile(tokens, 0.99) == pytest.approx(want[side]["p99"], rel=0.1)
    reuse = ideal_reuse(drawn.requests, drawn.hash_block_size)
    print(name, "reuse", reuse)
    assert reuse == pytest.approx(want["ideal_prefix_reuse"] or 0, abs=0.03)


def test_bursts_are_kept_and_growth_does_not_multiply_them(shared):
    profile = fit(resolve_trace(open_store(), shared / "traces" / "azure2023_code.csv"))
    assert dispersion(synth(profile), 1) == pytest.approx(13.2, rel=0.15)
    assert dispersion(synth(profile), 10) == pytest.approx(71.6, rel=0.15)
    grown = synth(profile, growth=10)
    assert grown.requests.height == 88190
    assert 13.2 < dispersion(grown, 1) < 0.6 * 132  # ten times the counts would give 132


def test_distances_agree_with_scipy_and_with_a_hand_calculation():
    rng = np.random.default_rng(0)
    a, b = rng.poisson(20, 300), rng.poisson(22, 500)
    assert ks(a, b) == pytest.approx(stats.ks_2samp(a, b).statistic)
    rising = np.arange(1000)
    assert ks_2d((rising, rising), (rising, rising[::-1])) == pytest.approx(0.5)


def test_lengths_keep_their_dependence_and_their_drift():
    rng = np.random.default_rng(0)
    prompts = np.concatenate([rng.integers(100, 200, 2000), rng.integers(1000, 2000, 2000)])
    frame = pl.DataFrame(
        {"prompt_tokens": prompts, "output_tokens": prompts // 10, "arrival_s": np.arange(4000)}
    )
    real = Trace.from_frame("t", frame)
    drawn = synth(fit(real), requests=1000).requests
    assert stats.spearmanr(*lengths(drawn.head(500))).statistic > 0.95
    assert drawn["prompt_tokens"].head(500).max() < 200 < drawn["prompt_tokens"].tail(500).min()
    assert judge(real).halves.moved
    assert not drift(real.requests[::2], real.requests[1::2]).moved


@pytest.mark.parametrize(("name", "law"), [("gamma", "gamma"), ("weibull", "weibull_min")])
def test_a_named_distribution_is_fitted_and_judged_as_scipy_does(name, law):
    law = getattr(scipy.stats, law)
    values = law.rvs(1.7, scale=300, size=5000, random_state=1)
    shape, _, scale = law.fit(values, floc=0)
    named = best_named(values)
    assert (named.name, named.parameters) == (name, pytest.approx({"shape": shape, "scale": scale}, rel=1e-4))
    assert named.ks == pytest.approx(
        scipy.stats.ks_1samp(values, law(shape, scale=scale).cdf).statistic, rel=0.01
    )


def test_the_named_distribution_recovers_its_parameters():
    named = best_named(np.random.default_rng(0).lognormal(6, 0.8, 5000))
    assert (named.name, named.parameters) == ("lognormal", pytest.approx({"mu": 6, "sigma": 0.8}, abs=0.03))


def test_sessions_keep_their_length_pace_and_growth():
    real = resolve_trace(open_store(), SAMPLES / "agentic.jsonl")
    want, got = (fit(trace).sessions for trace in (real, synth(fit(real), duration_s=3000)))
    median = np.array([0.5])
    assert got.turns.count == pytest.approx(5 * want.turns.count, rel=0.2)
    assert got.gap_ms.at(median) == pytest.approx(want.gap_ms.at(median), rel=0.5)
    assert got.think_ms.at(median) == pytest.approx(want.think_ms.at(median), rel=0.2)
    assert got.growing > 0.8


@pytest.mark.system
def test_a_profile_is_shared_without_ids_and_mixed_by_weight(cli, sql, tmp_path):
    out = tmp_path / "agents.json"
    printed = cli("fit", SAMPLES / "agentic.jsonl", "--out", out).out
    assert all(words in printed for words in ("held-out error", "noise floor", "drift between", "lognormal("))
    assert "agent" not in out.read_text()
    cli("fit", SAMPLES / "chat.csv")
    cli("fit", "chat")
    assert [row["trace"] for row in sql("FROM profiles ORDER BY 1")] == ["agentic", "chat"]
    words = ("synth", "chat:3", f"{out}:1", "--rate", 4, "--duration", "1000s", "--json")
    assert cli(*words, "--name", "mix").json["span_s"] == pytest.approx(1000, abs=5)
    shares = sql("SELECT tenant, count(*) AS n FROM trace_requests WHERE trace = 'mix' GROUP BY 1 ORDER BY 1")
    assert shares == [{"tenant": "agents", "n": 1000}, {"tenant": "chat", "n": 3000}]
    assert cli(*words, "--name", "mix").json["added"] == 0
    cli(*words, "--name", "mix", "--seed", 1, status=2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("[]", "not a profile"), ('{"profile_version": 3}', "Upgrade"), ('{"profile_version": 1}', "damaged")],
)
def test_a_file_that_is_no_profile_is_refused(cli, tmp_path, text, cause):
    (tmp_path / "p.json").write_text(text)
    assert cause in cli("synth", tmp_path / "p.json", "--name", "x", status=2).err


def test_a_single_request_and_a_log_without_times_can_be_fitted(cli, tmp_path):
    (tmp_path / "one.csv").write_text("prompt_tokens,output_tokens\n7,3\n")
    assert "too few" in cli("fit", tmp_path / "one.csv").out
    assert cli("synth", "one", "--name", "a", "--requests", 5, "--json").json["span_s"] is None
    assert (
        cli("synth", "one", "--name", "b", "--rate", 2, "--duration", "1m", "--json").json["prompt_tokens"]
        == 840
    )
    assert "--rate" in cli("synth", "one", "--name", "c", "--duration", "1m", status=2).err
    assert "20,000,000" in cli("synth", "one", "--name", "c", "--requests", 10**12, status=2).err


def test_sql_shows_how_traffic_moved(cli, sql):
    cli("synth", "--shape", "100/50", "--name", "a", "--rate", 1, "--arrivals", "constant")
    cli("synth", "--shape", "100/50,300/50", "--name", "b", "--rate", 2, "--arrivals", "constant")
    moved = {row["metric"]: (row["change_pct"], row["ks"]) for row in sql("FROM trace_drift('a', 'b')")}
    assert (moved["prompt_mean"], moved["output_mean"]) == ((100, 0.5), (0, 0))
    assert moved["requests_per_s"][0] == pytest.approx(100)
    assert load_trace(open_store(), "b").requests["arrival_s"][1] == 0.5


@pytest.mark.parametrize(("arrivals", "cv"), [("constant", 0), ("poisson", 1), ("gamma:3", 3)])
def test_shapes_have_their_spread_rate_and_burstiness(arrivals, cv):
    requests = shape_trace("1k/256", 50_000, spread=0.2, rate=4, arrivals=arrivals).requests
    gaps = requests["arrival_s"].diff()
    assert (gaps.mean(), gaps.std() / gaps.mean()) == pytest.approx((0.25, cv), rel=0.05, abs=1e-6)
    assert (requests["prompt_tokens"].min(), requests["prompt_tokens"].max()) == (800, 1200)


def test_shapes_are_presets_or_two_lengths():
    assert [parse_shape(text) for text in ("Reasoning", "1.5k / 20")] == [(1000, 8000), (1500, 20)]
    for text in ("1000", "0/5", "1.5/2"):
        with pytest.raises(InputError, match="not a shape"):
            parse_shape(text)
