"""The log is the load: however one stream of traffic was logged, it needs the same fleet."""

import json

import numpy as np
import polars as pl
import pytest

from tests.traces.conftest import START

SERVER = ("--model", "llama-3.1-8b", "--gpu", "L40S")
PLAN = (*SERVER, "--ttft-ms", 1000, "--tpot-ms", 60, "--max-num-seqs", 128, "--max-num-batched-tokens", 2048)
LLAMA = "meta-llama/Llama-3.1-8B-Instruct"
TIME, PROMPT, OUTPUT = pl.col("timestamp"), pl.col("prompt_tokens"), pl.col("output_tokens")


def traffic(seed=0, *, count=2400, bursty=False):
    """Two minutes of two tenants with unlike lengths, as a gateway that misses nothing would log them."""
    rng = np.random.default_rng(seed)
    times = rng.uniform(0, 120, count)
    if bursty:  # 4 seconds in every 20
        times = times // 20 * 20 + times % 20 / 5
    long = rng.random(count) < 0.3
    outputs = rng.integers(20, 200, count)
    return pl.DataFrame(
        {
            "timestamp": START + np.sort(times).round(3),
            "tenant": np.where(long, "search", "chat"),
            "model": LLAMA,
            "prompt_tokens": np.where(long, rng.integers(2000, 5000, count), rng.integers(100, 900, count)),
            "output_tokens": outputs,
            "latency_ms": 300 + 90 * outputs,
            "status": 200,
        }
    )


def some(rows, share, seed=1):
    return pl.lit(pl.Series(np.random.default_rng(seed).random(rows.height) < share))


def failed(rows, chosen, status, *, counts):
    rows = rows.with_columns(status=pl.when(chosen).then(status).otherwise("status"))
    return rows if counts else rows.with_columns(pl.when(~chosen).then(pl.col("^.*_tokens$", "latency_ms")))


def with_sessions(rows):
    """Prompts of a session grow, as if each held the one before, but the server cached nothing."""
    return rows.with_columns(session_id=(PROMPT.rank("ordinal") // 8).cast(pl.String), cached_tokens=0)


DEFECTS = {
    "other models": lambda rows: pl.concat([rows, traffic(9).with_columns(model=pl.lit("qwen3-32b"))]),
    "whole seconds": lambda rows: rows.with_columns(TIME.floor()),
    "a stray time": lambda rows: pl.concat([rows, rows[:1].with_columns(TIME - 400 * 86_400)]),
    "end times": lambda rows: rows.with_columns((TIME + pl.col("latency_ms") / 1000).round(3)).sort(TIME),
    "cancelled": lambda rows: failed(rows, some(rows, 0.4), 499, counts=True),
    "broken streams": lambda rows: failed(rows, some(rows, 0.4), 502, counts=True),
    "no usage": lambda rows: failed(
        rows, some(rows, 0.8) & (pl.col("tenant") == "search"), 200, counts=False
    ),
    "turned away": lambda rows: failed(rows, some(rows, 0.5), 429, counts=False),
    "nothing cached": with_sessions,
    "delivered twice": lambda rows: pl.concat([rows, rows.filter(some(rows, 0.4))]),
    "one id": lambda rows: rows.with_columns(request_id=pl.lit("chatcmpl-local-0000000001")),
}


@pytest.fixture
def log(tmp_path):
    def save(rows, name="prod"):
        rows.write_csv(path := tmp_path / f"{name}.csv")
        return path

    return save


@pytest.mark.system
@pytest.mark.parametrize(("seed", "bursty"), [(0, False), (1, True)])
def test_each_defective_log_gets_the_fleet_of_the_clean_one(cli, log, seed, bursty):
    def fleet(rows, name):
        plan = cli("plan", log(rows, name), *PLAN, "--routing", "least-loaded", "--json").json
        return plan["candidates"][0]["gpu_count"], plan["candidates"][0]["usd_per_m_output"]

    clean = traffic(seed, bursty=bursty)
    gpus, usd = fleet(clean, "clean")
    assert gpus >= 5
    for name, defect in DEFECTS.items():
        found_gpus, found_usd = fleet(defect(clean), name)
        assert abs(found_gpus - gpus) <= max(1, 0.1 * gpus), name
        # The quiet end of a bursty log is not in it, so only the cost of each GPU's tokens can be compared.
        assert found_usd / found_gpus == pytest.approx(usd / gpus, rel=0.1), name


def test_a_trace_lists_its_models_and_a_job_takes_the_one_that_it_serves(cli, log, sql):
    names = [LLAMA] * 30 + [f"hosted_vllm/{LLAMA}"] * 20 + ["qwen3-32b"] * 10
    stored = cli("ingest", log(traffic(count=60).with_columns(model=pl.Series(names))), "--json").json
    assert stored["models"] == {LLAMA: 30, f"hosted_vllm/{LLAMA}": 20, "qwen3-32b": 10}
    assert json.loads(cli("show", "prod", "--json").json["models"]) == stored["models"]
    run = cli("simulate", "prod", *SERVER, "--json")
    assert run.json["requests"] == 50
    assert "10 requests for other models are left out" in run.err
    for chosen, requests in (("qwen3-32b", 10), (f"qwen*,{LLAMA}", 40), ("*", 60)):
        assert cli("simulate", "prod", *SERVER, "--log-model", chosen, "--json").json["requests"] == requests
    assert cli("fit", "prod", "--log-model", "qwen3-32b", "--json").json["requests"] == 10


@pytest.mark.parametrize(
    "job", ["simulate", "kv", "plan --ttft-ms 900", "cache", "explain --ttft-ms 900", "fit"]
)
def test_a_job_that_cannot_tell_its_model_refuses_and_lists_them(cli, log, job):
    rows = traffic(count=30).with_columns(model=pl.Series(["chat"] * 20 + ["code"] * 10))
    command, *flags = job.split()
    error = " ".join(cli(command, log(rows), *SERVER, *flags, status=2).err.split())
    assert "chat (20), code (10). Choose with --log-model" in error


def test_a_served_model_name_selects_and_a_single_model_is_used_whatever_its_name(cli, log):
    rows = traffic(count=30).with_columns(model=pl.Series(["chat"] * 20 + ["code"] * 10))
    line = f"vllm serve {LLAMA} --served-model-name code"
    assert cli("simulate", log(rows), "--serve", line, "--gpu", "L40S", "--json").json["requests"] == 10
    assert cli("simulate", log(rows[:20], "one"), *SERVER, "--json").json["requests"] == 20


def test_unserved_requests_are_kept_with_their_outcome_and_totals_keep_their_meaning(cli, log, sql):
    statuses = [200] * 40 + [499] * 8 + [429] * 4 + [200] * 2 + [400, 500]
    rows = traffic(count=56).with_columns(status=pl.Series(statuses))
    rows = rows.with_columns(pl.when(pl.int_range(56) < 48).then(pl.col("^.*_tokens$")))
    cli("ingest", log(rows[:50], "first"), "--name", "prod")
    stored = cli("ingest", log(rows[20:], "second"), "--name", "prod", "--append", "--json").json
    assert (stored["requests"], stored["output_tokens"]) == (40, rows["output_tokens"][:40].sum())
    assert sql("SELECT count(*) AS n, max(request_id) AS last FROM trace_requests") == [{"n": 40, "last": 39}]
    assert sql("SELECT requests, unserved FROM traces") == [{"requests": 40, "unserved": 14}]
    found = sql("SELECT outcome, count(*) AS n FROM trace_demand GROUP BY 1")
    assert {row["outcome"]: row["n"] for row in found} == {
        "served": 40,
        "cancelled": 8,
        "rejected": 4,
        "no_usage": 2,
    }
    for window in ((), ("--window", "0:1h")):
        run_id = cli("simulate", "prod", *SERVER, *window, "--json").json["run_id"]
        ran = sql(f"SELECT output_tokens FROM requests WHERE run_id = '{run_id}' ORDER BY arrival_ms")
        assert len(ran) == 54
        assert [row["output_tokens"] for row in ran[:48]] == rows["output_tokens"][:48].to_list()


def test_a_rejection_without_a_time_arrives_with_the_record_before_it(cli, log, sql):
    rows = failed(traffic(count=10), turned_away := pl.int_range(10).is_in([0, 6]), 429, counts=False)
    cli("ingest", log(rows.with_columns(pl.when(~turned_away).then(TIME))))
    found = sql("SELECT epoch(arrived_at) AS at FROM trace_demand WHERE outcome = 'rejected' ORDER BY 1")
    assert [row["at"] for row in found] == pytest.approx(rows["timestamp"][[1, 5]], abs=1e-3, rel=0)


def test_a_retry_under_the_same_id_is_one_request_across_appends(cli, log, sql):
    rows = traffic(count=20).with_columns(request_id=pl.format("req-0123456789-{}", pl.int_range(20)))
    attempts = failed(rows[10:].with_columns(TIME - 1), pl.lit(True), 429, counts=False)
    cli("ingest", log(pl.concat([rows[:10], attempts]), "first"), "--name", "prod")
    cli("ingest", log(rows[10:15], "second"), "--name", "prod", "--append")
    totals = sql("SELECT requests, unserved, prompt_tokens FROM traces")
    assert totals == [{"requests": 15, "unserved": 5, "prompt_tokens": rows["prompt_tokens"][:15].sum()}]
    assert sql("SELECT count(*) AS n, count(DISTINCT log_id) AS ids FROM trace_demand") == [
        {"n": 20, "ids": 20}
    ]


def test_requests_that_were_turned_away_are_misses_of_today_s_fleet(cli, log):
    rows = traffic(count=200)
    path = log(failed(rows, pl.int_range(200) % 2 == 1, 429, counts=False).with_columns(ttft_ms=300))
    plan = cli("plan", path, *PLAN, "--current", "8xL40S", "--json").json
    assert (plan["current_slo_attainment"], plan["current_meets_slo"], plan["requests"]) == (0.5, False, 200)
    assert (
        cli("explain", path, *SERVER, "--replicas", 8, "--ttft-ms", 1000, "--json").json["attainment"] == 0.5
    )


def test_whole_seconds_are_spread_over_their_second_by_the_seed(cli, log, sql):
    path, arrivals = log(traffic(count=600).with_columns(TIME.floor())), []
    for seed in (0, 0, 1):
        run_id = cli("simulate", path, *SERVER, "--replicas", 4, "--seed", seed, "--json").json["run_id"]
        joined = f"requests JOIN trace_requests USING (request_id) WHERE run_id = '{run_id}'"
        rows = sql(f"SELECT arrival_ms / 1000 - arrival_s AS later_s FROM {joined} ORDER BY request_id")
        arrivals.append([row["later_s"] for row in rows])
    assert arrivals[0] == arrivals[1] != arrivals[2]
    assert 0.95 < np.ptp(arrivals[0]) < 1
    assert np.std(arrivals[0]) == pytest.approx(12**-0.5, rel=0.1)  # as of a uniform distribution


def test_a_log_of_two_whole_minutes_is_spread_over_both(cli, log):
    path = log(traffic(count=600).with_columns(TIME // 60 * 60).drop("latency_ms"))
    run = cli("simulate", path, *SERVER, "--replicas", 4, "--json").json
    assert run["ttft_p95_ms"] < 1000  # 300 requests at once would wait for seconds


@pytest.mark.parametrize("order", ["timestamp", "arrived", "ended"])
@pytest.mark.parametrize("logged", ["arrived", "ended"])
def test_the_data_tells_a_start_from_an_end(read, tmp_path, logged, order):
    rows = traffic(bursty=True).with_columns(arrived=TIME, ended=TIME + pl.col("latency_ms") / 1000)
    rows.with_columns(timestamp=logged).sort(order).drop("arrived", "ended").write_csv(tmp_path / "log.csv")
    assert read(tmp_path / "log.csv")[0]["t_us"].to_numpy() / 1e6 == pytest.approx(
        rows["arrived"], abs=1e-3, rel=0
    )


def test_sessions_give_no_reuse_that_the_log_contradicts(cli, log):
    rows = with_sessions(traffic(count=200))
    cli("fit", log(rows))
    cli("synth", "prod", "--name", "copy")
    for trace in ("prod", "copy"):
        assert cli("simulate", trace, *SERVER, "--json").json["prefix_hit_rate"] == 0
    assert (
        cli("simulate", log(rows.drop("cached_tokens"), "other"), *SERVER, "--json").json["prefix_hit_rate"]
        > 0.2
    )


def test_the_obvious_join_stays_right_through_late_appends_growth_and_replacement(cli, log, sql):
    def join():
        same = "count(*) FILTER (q.prompt_tokens = t.prompt_tokens)"
        joined = "requests AS q JOIN trace_requests AS t USING (request_id)"
        return tuple(sql(f"SELECT count(*) AS joined, {same} AS same FROM {joined}")[0].values())

    rows = traffic(count=90)
    cli("ingest", log(rows[60:]))
    cli("simulate", "prod", *SERVER)
    cli("ingest", log(rows[:60:2], "late"), "--name", "prod", "--append")
    assert join() == (30, 30)
    assert cli("simulate", "prod", *SERVER, "--growth", 2, "--json").json["requests"] == 120
    cli("ingest", log(rows[1:60:2], "later"), "--name", "prod", "--append")
    assert join() == (90, 90)
    run = cli("simulate", "prod", *SERVER, "--window", "30s:30s", "--lead-in", "1m", "--json").json
    assert join() == (90 + run["requests"],) * 2
    cli("ingest", log(traffic(5, count=90), "other"), "--name", "prod", "--replace")
    assert join() == (0, 0)


@pytest.mark.parametrize(
    "header",
    [
        "TIMESTAMP,ContextTokens,GeneratedTokens,model",
        "timestamp,input_length,output_length,model,chat_id,parent_chat_id",
        "arrived_at,num_prefill_tokens,num_decode_tokens,model",
    ],
)
def test_a_public_traces_layout_with_a_model_column_is_not_sized_as_one_model(cli, tmp_path, header):
    more = ",{n},-1" if "chat_id" in header else ""
    row = "{time},{prompt},5,chat-{kind}" + more + "\n"
    rows = (row.format(time=1_772_460_000.25 + n, prompt=100 + n, kind="ab"[n % 2], n=n) for n in range(20))
    (log := tmp_path / "two.csv").write_text(header + "\n" + "".join(rows))
    refusal = cli("simulate", log, "--model", "qwen3-8b", "--gpu", "H100", status=2).err
    assert "chat-a" in refusal
    assert "chat-b" in refusal
