"""A unique secret in every place where a user can type one, and none in anything that is kept or shown."""

import gzip
import hashlib
import json
import re
import shlex
import subprocess
import sys

import httpx
import pyarrow.parquet as pq
import pytest

from tests.fake_server import FakeServer
from tests.rental.conftest import FAKE_VLLM
from tracefit.replay.core.errors import InputError

LLAMA = "meta-llama/Llama-3.1-8B-Instruct"
PLANTED = re.compile(r"Planted\w+|86753091\d")
ENV = (
    "AZURE_STORAGE_CONNECTION_STRING='AccountName=a;AccountKey=PlantedAzure1' GITHUB_PAT=PlantedPat2 "
    "REDIS_PASS=867530911 DD_APIKEY=PlantedDd3 VLLM_SOMETHING_NEW=PlantedNew4 HF_TOKEN=PlantedHf5 "
    "HTTPS_PROXY=http://me:PlantedProxy6@proxy:3128 VLLM_ATTENTION_BACKEND=FLASHINFER OMP_NUM_THREADS=4"
)
FLAGS = (
    "--api-key PlantedKey7 --hf-token PlantedHf8 --otlp-traces-endpoint 'https://otel/v1?token=PlantedUrl9' "
    "--tokenizer https://files/PlantedPath10/t.json --tool-server me:PlantedTool11@tools:80 "
    """--model-loader-extra-config '{"token": "PlantedJson12", "a": {"apiKey": "PlantedJson13"}, """
    """"logins": [{"password": "PlantedList14"}, "PlantedList15"], "pin": 867530912, "concurrency": 1600}' """
    """--hf-overrides '{"token": "PlantedOverride16", "max_position_embeddings": 65536}' """
    "-cc.inductor_compile_config.auth=PlantedDotted17 --tool-call-parser hermes --host 0.0.0.0"
)
LINE = f"{ENV} doppler run --token PlantedLauncher18 -- vllm serve {LLAMA} {FLAGS}"


def contents(*folders):
    """Every file's name and text, with Parquet and gzip unpacked."""
    for path in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
        data = path.read_bytes()
        if data[:4] == b"PAR1":
            yield str(path), str(pq.ParquetFile(path).read().to_pylist())
        yield str(path), (gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data).decode(errors="replace")


def found_in(texts):
    return sorted({(where, secret) for where, text in texts for secret in PLANTED.findall(where + text)})


@pytest.fixture
def shown(cli):
    """Like `cli`, and it keeps all that was printed."""

    def run(*words, status=0):
        result = cli(*words, status=status)
        run.texts.append((str(words[0]), result.out + result.err))
        return result

    run.texts = []
    return run


def kept(shown, sql, store_path, folder):
    """All that was printed, and every file of the store, of a remote, and of the reports and exports."""
    folder.mkdir()
    for number, row in enumerate(sql("SELECT run_id AS id FROM runs UNION ALL SELECT plan_id FROM plans")):
        shown("report", row["id"], "--out", folder / f"{number}.html")
    shown("export", "--format", "csv", "--out", folder / "views")
    shown("sync", folder / "remote")
    return [*shown.texts, *contents(store_path, folder)]


@pytest.mark.system
def test_a_pasted_line_and_a_url_leave_no_secret(shown, sql, trace_file, store_path, tmp_path, monkeypatch):
    trace = trace_file([(i / 10, 100, 4) for i in range(5)])
    (tmp_path / "v.yaml").write_text("kv-events-config: {topic: PlantedYaml19}\napi-key: PlantedYaml20\n")
    monkeypatch.setenv("MINE", "PlantedVariable21")
    line = f"{LINE} --config {tmp_path}/v.yaml --download-dir /data/$MINE"
    shown("kv", "--gpu", "H100", "--serve", line)
    shown("simulate", trace, "--gpu", "H100", "--serve", line)
    signed = "vllm serve https://files/m.gguf?sig=PlantedModel22"
    shown("kv", "--gpu", "H100", "--serve", signed, status=2)
    shown("kv", "--gpu", "H100", "--model", signed.split()[-1], status=2)
    (tmp_path / "box.toml").write_text(
        '[server]\nkind = "exec"\nexec = ["env", "A=PlantedExec23"]\nenv = { B = "PlantedEnv24" }'
    )
    search = ("--gpu", "H100", "--max-num-seqs", 64, "--ttft-ms", 900, "--verify", "--finalists", 1, "--json")
    plan = shown("plan", trace, "--current", f"2xH100 {line}", "--server", tmp_path / "box.toml", *search)
    assert "which is not set" in shown("run", plan.json["verify"][0], "--dry-run", status=2).err
    with FakeServer() as server:
        server.pages = {"/PlantedUrl25/v1/models": {"data": [{"id": "fake"}]}}
        server.refusal = lambda path, _: len(server.bodies) == 1 and (400, f"{path} PlantedHeader26")
        words = (
            "replay",
            trace,
            "--url",
            f"{server.url}/PlantedUrl25/v1",
            "--header",
            "X-Key=PlantedHeader26",
        )
        shown(*words, "--concurrency", 1, status=1)
    shown(*words, status=1)
    shown("replay", trace, "--url", f"{server.url}?key=PlantedQuery27", status=2)
    assert found_in(kept(shown, sql, store_path, tmp_path / "out")) == []
    flags = json.loads(sql("FROM runs WHERE source = 'simulated'")[0]["requested_config"])
    assert (flags["tool_call_parser"], flags["model_loader_extra_config"]["concurrency"]) == ("hermes", 1600)
    assert flags["hf_overrides"]["max_position_embeddings"] == 65536


@pytest.mark.system
def test_a_key_in_a_log_or_in_a_buckets_url_is_not_kept(shown, sql, store_path, tmp_path):
    key = "sk-proj-PlantedTenant40aB3dE5fG7hJ9kL1mN"
    rows = (f"{1.8e9 + i + 0.25},100,4,{key if i else 'web'}\n" for i in range(5))
    (log := tmp_path / "log.csv").write_text("timestamp,prompt_tokens,output_tokens,user\n" + "".join(rows))
    shown("ingest", log)
    shown("simulate", "log", "--model", LLAMA, "--gpu", "H100")
    shown("ingest", "s3://PlantedId41:PlantedBucket42@bucket/log.csv", status=2)
    shown("sync", "s3://PlantedId43:PlantedBucket44@bucket/store", status=2)
    shown("export", "--out", "s3://PlantedId45:PlantedBucket46@bucket/a.duckdb", status=2)
    assert found_in(kept(shown, sql, store_path, tmp_path / "out")) == []
    assert sql("SELECT tenant, count(*) AS n FROM requests GROUP BY ALL ORDER BY n") == [
        {"tenant": "web", "n": 1},
        {"tenant": f"key-{hashlib.sha256(key.encode()).hexdigest()[:12]}", "n": 4},
    ]


@pytest.mark.parametrize(
    ("front", "flags", "variable"),
    [
        ("", "--api-key $KEY", "KEY"),
        ("", "--api-key PlantedKey1", "VLLM_API_KEY"),
        ("VLLM_API_KEY=PlantedKey2", "", "VLLM_API_KEY"),
    ],
)
def test_a_line_that_is_handed_back_keeps_its_key(
    cli, trace_file, tmp_path, monkeypatch, front, flags, variable
):
    monkeypatch.setenv("KEY", "PlantedKey3")
    line = f"{front} vllm serve {LLAMA} --host 0.0.0.0 {flags}"
    line += """ --media-io-kwargs '{"a": "Planted4", "n": 2}'"""
    words = ("--gpu", "H100", "--max-num-seqs", 64, "--ttft-ms", 900, "--serve", line, "--json")
    result = cli("plan", trace_file([(i, 100, 4) for i in range(5)]), *words)
    best = result.json["candidates"][0]
    assert not PLANTED.search(result.out + result.err)
    listed = " ".join(best["changed_flags"])
    assert "$MEDIA_IO_KWARGS_A" in listed and ("$VLLM_API_KEY" in listed) == (variable != "KEY")

    def started(**env):
        script = f"""vllm() {{ printf '%s\\n' "$@" "$VLLM_API_KEY"; }}; {best["serve_command"]}"""
        return subprocess.run(
            ["sh", "-c", script], env=env, capture_output=True, text=True
        ).stdout.splitlines()

    seen = started(**{variable: "my key"}, MEDIA_IO_KWARGS_A="mine")
    assert seen[seen.index("--api-key") + 1 if flags else -1] == "my key"
    assert json.loads(seen[seen.index("--media-io-kwargs") + 1]) == {"a": "mine", "n": 2}
    assert variable == "KEY" or started(MEDIA_IO_KWARGS_A="mine") == []  # never an open server


def records_of(prefect):
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=10)
    newest = {"flow_runs": "START_TIME_DESC", "task_runs": "EXPECTED_START_TIME_DESC"}
    newest |= {"logs": "TIMESTAMP_DESC", "artifacts": "CREATED_DESC"}
    return {
        kind: httpx.post(f"{prefect}/{kind}/filter", json={"sort": by}).text for kind, by in newest.items()
    }


@pytest.mark.system
def test_prefect_records_no_secret_of_a_flows_parameters(prefect, server, trace_file, store_path):
    from tracefit.flows.check import check_flow

    trace = str(trace_file([(0, 20, 4)] * 3))
    server.pages = {"/PlantedUrl50/v1/models": {"data": [{"id": "fake"}]}}
    check_flow(trace, f"{server.url}/PlantedUrl50", load={"concurrency": 1}, header=["X-Key=PlantedHeader51"])
    assert server.asked[-1][1]["X-Key"] == "PlantedHeader51"
    for typed in (
        {"url": f"{server.url}?key=PlantedQuery52"},
        {"api_key": "sk-PlantedKey53"},
        {"header_env": ["X-Key=PlantedHeader54"]},
        {"remote": "s3://PlantedId55:PlantedBucket56@bucket/store"},
    ):
        with pytest.raises(InputError):
            check_flow(**{"trace": trace, "url": server.url} | typed)
    records = records_of(prefect)
    assert "X-Key=***" in records["flow_runs"] and "s3://***@bucket/store" in records["flow_runs"]
    assert found_in([*records.items(), *contents(store_path)]) == []


@pytest.mark.system
def test_an_experiment_passes_its_secrets_on_and_keeps_none(
    shown, sql, prefect, server, trace_file, store_path, tmp_path
):
    """The second config cannot start, and its server prints all that it was given."""
    trace_file([(i / 10, 20, 4) for i in range(3)])
    (talker := tmp_path / "talker").write_text('#!/bin/sh\necho "$@"; env | grep -e Plant -e 86753; exit 1\n')
    talker.chmod(0o755)
    flags = FLAGS.replace("-cc.", "--compilation-config.")
    (tmp_path / "e.toml").write_text(f"""
[workload]
trace = "trace.jsonl"
concurrency = 1
[server]
kind = "exec"
python = "{sys.executable}"
price_per_hour = 1
provision = "set -x; : --header 'Authorization: Bearer PlantedProvision30'; touch {{name}}"
exec = ["sh", "-c", 'test -e {tmp_path}/{{name}} && exec "$@"', "PlantedExec31"]
release = "set -x; : --header 'Authorization: Bearer PlantedRelease32'; rm -f {{name}}"
list_machines = "ls; : PlantedList33"
serve = {json.dumps(f"{ENV} vllm serve fake {flags}")}
command = {json.dumps(FAKE_VLLM)}
env = {{ FAKE_FOLDER = "{tmp_path}", SENTRY_DSN = "PlantedEnv34" }}
flags = {{ plugin_login = "PlantedFlag35" }}
[configs.one]
[configs.two]
command = {json.dumps(shlex.join([str(talker), "--login", "PlantedCommand36"]))}
[grid]
plugin_user = ["PlantedGrid37"]
[protocol]
rounds = 1
warmup = 0
[budget]
max_usd = 5
""")
    shown("run", tmp_path / "e.toml", "--dry-run")
    assert "--login *** fake" in shown("run", tmp_path / "e.toml", status=1).err
    given = json.loads((tmp_path / "starts").read_text())
    assert (given["env"]["GITHUB_PAT"], given["env"]["SENTRY_DSN"]) == ("PlantedPat2", "PlantedEnv34")
    assert {"PlantedFlag35", "PlantedGrid37", "https://otel/v1?token=PlantedUrl9"} <= set(given["words"])
    assert [run["status"] for run in sql("FROM runs ORDER BY position")] == ["complete", "failed"]
    shown("report", "e", "--out", store_path / "e.html")
    server.pages = {"/PlantedUrl60/v1/models": {"data": [{"id": "fake"}]}}
    (tmp_path / "u.toml").write_text(f"""
[workload]
trace = "trace.jsonl"
[server]
kind = "url"
url = "{server.url}/PlantedUrl60/v1"
header = ["X-Key=PlantedHeader61"]
switch_command = "test {{config}} = one # PlantedSwitch62"
flags = {{ plugin_login = "PlantedFlag63" }}
[configs.one]
[configs.two]
[protocol]
rounds = 1
warmup = 0
""")
    shown("run", tmp_path / "u.toml", status=1)
    assert server.bodies and server.asked[-1][1]["X-Key"] == "PlantedHeader61"
    planning = f"""
from tracefit.analysis.planning.question import Question
from tracefit.flows.plan import plan_flow
flags = {{"max_num_seqs": 64, "api_key": "PlantedFlow38"}}
plan_flow(Question(trace="trace", serve={LINE!r}, gpu=["H100"], ttft_ms=900, flags=flags))
"""
    flow = subprocess.run([sys.executable, "-c", planning], capture_output=True, text=True)
    assert flow.returncode == 0, flow.stderr
    records = records_of(prefect)
    assert "FLASHINFER" in records["flow_runs"] and "--login *** fake" in records["logs"]
    texts = [*kept(shown, sql, store_path, tmp_path / "out"), *records.items(), ("flow", flow.stderr)]
    assert found_in(texts) == []
