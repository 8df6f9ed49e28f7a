"""A profile's copies behave as their source does: on one replica, and on eight behind each router."""

import json
from pathlib import Path
from typing import get_args

import numpy as np
import polars as pl
import pytest

from tracefit import sample_traces
from tracefit.analysis.store import open_store
from tracefit.analysis.store.traces import ingest, resolve_trace
from tracefit.analysis.traffic.fit import behaviour, likeness
from tracefit.replay.simulator.flags import Routing
from tracefit.replay.simulator.fleet import Deployment
from tracefit.replay.traces.options import ReadOptions
from tracefit.replay.workload.fit import SAMPLE_REQUESTS, fit
from tracefit.replay.workload.growth import grow
from tracefit.replay.workload.options import Selection
from tracefit.replay.workload.prefixes import ideal_reuse
from tracefit.replay.workload.profile import Profile
from tracefit.replay.workload.select import select
from tracefit.replay.workload.synth import synth

from .test_growth import chats

AGENTIC = Path(sample_traces.__file__).parent / "agentic.jsonl"
DATA = Path(__file__).parents[1] / "data"


def source(name, shared):
    store = open_store()
    if name == "weka":
        ingest(store, sorted(map(str, (shared / "traces").glob("weka_*.json"))), name, ReadOptions())
    paths = {"agentic": AGENTIC, "mooncake": shared / "traces" / "mooncake_conversation.jsonl"}
    return resolve_trace(store, paths.get(name, name))


def fleet(replicas, routing="least-loaded"):
    return Deployment.from_flags("llama-3.1-8b", "H200", {"replicas": replicas, "routing": routing})


@pytest.mark.system
@pytest.mark.parametrize(
    ("name", "sample"), [("agentic", None), ("weka", None), ("mooncake", None), ("mooncake", 4000)]
)
def test_a_copy_has_the_hit_rate_and_the_ttft_of_its_source(shared, monkeypatch, name, sample):
    """With `sample`, the profile holds a third of the sessions, as it would of a larger log."""
    monkeypatch.setattr("tracefit.replay.workload.fit.SAMPLE_REQUESTS", sample or SAMPLE_REQUESTS)
    trace = source(name, shared)
    profile, misses = fit(trace), {}
    for deployment in (fleet(1), *(fleet(8, routing) for routing in get_args(Routing))):
        found = likeness(trace, profile, deployment, seeds=(0, 1))
        for seed, copy in enumerate(found.copies):
            assert copy.hit_rate == pytest.approx(found.source.hit_rate, abs=0.05)
            if abs(error := copy.ttft_p95_ms / found.source.ttft_p95_ms - 1) > 0.15:
                misses[deployment.routing, seed] = error
    # A few very long prompts set this tail, and the sample has only a third of them. `fit` warns of that.
    known = {("prefix-aware", 1): -0.157, ("random", 1): -0.159} if sample else {}
    assert misses == pytest.approx(known, abs=0.005)


@pytest.mark.system
@pytest.mark.parametrize("name", ["agentic", "weka", "mooncake"])
def test_three_times_the_users_on_three_times_the_replicas_hit_as_often(shared, name):
    trace = source(name, shared)
    before = behaviour(trace, fleet(8, "sticky")).hit_rate
    for grown in (grow(trace, 3), synth(fit(trace), growth=3)):
        assert behaviour(grown, fleet(24, "sticky")).hit_rate == pytest.approx(before, abs=0.05)


@pytest.mark.parametrize("asked", [{}, {"growth": 2.5}, {"duration_s": 20_000}, {"requests": 401}])
def test_drawn_sessions_keep_their_turns_think_times_and_prefix_tree(asked):
    drawn = synth(fit(chats()), seed=1, **asked)
    requests = drawn.requests
    assert requests.height == asked.get("requests", requests.height)
    assert requests["arrival_s"].max() < asked.get("duration_s", 7300)
    turns = requests.group_by("session").agg(pl.col("prompt_tokens"), gaps=pl.col("arrival_s").diff())
    whole = turns.filter(pl.col("prompt_tokens") == [64, 96, 128, 160])
    assert 4 * whole.height > 0.95 * requests.height  # a few are cut by the trace's end
    assert whole["gaps"].explode().drop_nulls().to_numpy() == pytest.approx(20, abs=1e-5)
    assert requests["think_s"].unique().to_list() == [7]
    users = requests.explode("hash_ids").group_by("hash_ids").agg(pl.col("session").n_unique())
    assert (users["session"] > 1).sum() == 2  # the system prompt
    assert ideal_reuse(requests, 16) == pytest.approx(20 / 28, abs=0.01)


def test_a_profile_holds_no_row_of_the_log(cli, tmp_path):
    rng, turns = np.random.default_rng(0), np.tile(np.arange(5), 400)
    log = pl.DataFrame(
        {
            "timestamp": 1_772_460_000
            + np.repeat(rng.uniform(0, 3000, 400), 5)
            + 60 * turns
            + rng.random(2000),
            "session_id": np.repeat(np.arange(400), 5).astype(str),
            "prompt_tokens": rng.integers(100, 900, (400, 5)).cumsum(axis=1).ravel(),
            "output_tokens": rng.integers(20, 900, 2000),
        }
    )
    log.write_csv(tmp_path / "prod.csv")
    cli("fit", tmp_path / "prod.csv", "--out", tmp_path / "profile.json")
    profile = Profile.read(tmp_path / "profile.json")
    held, drawn = profile.conversations, synth(profile).requests
    lengths = ["prompt_tokens", "output_tokens"]
    for pairs in (zip(held.prompt, held.output, strict=True), drawn[lengths].rows()):
        assert len({*pairs} & {*log[lengths].rows()}) <= 10  # two unrelated logs like this share one or two
    sessions = pl.DataFrame({"session_id": held.session, "prompt_tokens": held.prompt})
    logged, kept = (rows.group_by("session_id").agg("prompt_tokens")[:, 1] for rows in (log, sessions))
    assert not {*map(tuple, logged)} & {*map(tuple, kept)}
    assert drawn[lengths].sum().row(0) == pytest.approx(log[lengths].sum().row(0), rel=0.01)


def test_a_trace_too_short_for_its_sessions_says_that_it_lost_reuse():
    profile = fit(chats())
    assert "against the profile's 71%" in synth(profile, duration_s=30, rate=10).warnings[0]
    assert not synth(profile, duration_s=3000).warnings


def test_a_sample_of_sessions_keeps_the_count_and_the_daily_curve(monkeypatch):
    monkeypatch.setattr("tracefit.replay.workload.fit.SAMPLE_REQUESTS", 400)
    profile = fit(chats())
    arrivals = synth(profile).requests["arrival_s"]
    assert (len(profile.conversations.session), len(arrivals)) == (400, 1200)
    assert (arrivals < 3600).mean() == pytest.approx(2 / 3, abs=0.03)
    monkeypatch.setattr(
        "tracefit.replay.workload.fit.SAMPLE_REQUESTS", 40
    )  # ten sessions cannot stand for the others
    assert (fit(chats()).conversations, fit(chats()).profile_version) == (None, 1)


def test_fit_simulates_the_source_beside_its_copies_and_says_when_they_differ(cli):
    words = ("fit", AGENTIC, "--model", "llama-3.1-8b", "--gpu", "H100-SXM", "--replicas", 8)
    assert "15% of p95 TTFT: yes" in cli(*words).out
    tables = cli(*words, "--tables-only", "--json")
    assert (tables.json["check"]["alike"], len(tables.json["check"]["copies"])) == (False, 3)
    assert "copies differ from their source" in tables.err


def test_profiles_of_each_format_give_the_traffic_that_they_gave():
    first = synth(Profile.read(DATA / "format-1" / "profile.json"), requests=9000, seed=3)
    assert select(first, Selection()).digest() == "3c2f72aa51b91fd2"
    second = synth(Profile.read(DATA / "format-2" / "profile.json"))
    logged = [json.loads(line) for line in AGENTIC.read_text().splitlines()[:60]]
    assert np.array_equal(second.requests["prompt_tokens"].sort(), sorted(r["input_length"] for r in logged))
    assert second.requests["session"].n_unique() >= len({r["session_id"] for r in logged})
