"""The examples of the last release's manual, typed as its readers typed them."""

import re
import shlex
import shutil
from contextlib import chdir

import pytest

from tests.release.test_release import CACHE, LAST
from tracefit import analysis

SOURCE = CACHE / f"release-{LAST}" / "source"
PAGES = ("README", *(f"docs/{name}" for name in ("logs", "fitting", "explain", "planning", "experiments")))
PAGES += tuple(f"docs/{name}" for name in ("simulator", "topologies", "replay", "reports", "sql", "store"))
# These rent GPUs, reach other hosts, read standard input or never end. Other tests run their like.
NEEDS_MORE = re.compile(r"prod\.toml|checks/FILE|example\.com|tracefit emulate|ingest - |delete experiment")
EXPERIMENT = """
workload = { trace = "prod", concurrency = 8, limit = 24 }
server = { kind = "simulator", model = "llama-3.1-8b", gpu = "H100-SXM", price_per_hour = 2.5 }
configs = { few = { max_num_seqs = 2 }, many = { max_num_seqs = 8 } }
"""

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("no_views_file")]


def examples(language, *pages):
    for page in pages:
        yield from re.findall(rf"```{language}\n(.*?)```", (SOURCE / f"{page}.md").read_text(), re.DOTALL)


@pytest.fixture
def folder(tmp_path):
    """The files that the examples name. The log has 40 requests, from 14:00 on."""
    rows = [(1_772_460_000.123 + n / 20, 200 + 37 * (n % 11), 3 + n % 5, f"s{n % 7}") for n in range(40)]
    table = "timestamp,prompt_tokens,output_tokens,session_id\n" + "".join(
        "{},{},{},{}\n".format(*r) for r in rows
    )
    record = '{{"finished":{},"timing":{{"total":90}},"usage":{{"in":{},"output_tokens":{}}}}}\n'
    lines = '{{"timestamp":{},"prompt_tokens":{},"output_tokens":{},"session_id":"{}"}}\n'
    files = {
        **dict.fromkeys(("prod.csv", "bucket/bedrock/2026/03/log.csv", "logs/day/log.gz"), table),
        "gateway.jsonl": "".join(lines.format(*row) for row in rows),
        "app.jsonl": "".join(record.format(*row) for row in rows),
        "positions.csv": "config,output_tok_s\n" + "a,100\nb,120\n" * 3,
        "batching.toml": EXPERIMENT,
        "demo.toml": EXPERIMENT,
        "more.yaml": "max-num-seqs: 64\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    shutil.copytree(SOURCE / "sample_traces", tmp_path / "sample_traces")
    with chdir(tmp_path):
        yield tmp_path


def test_its_commands_run(cli, folder, server, prefect):
    for name in ("chat", "agents"):
        cli("fit", "prod.csv", "--out", f"{name}.json")
    cli("ingest", "prod.csv", "--name", "reference")
    cli("run", "demo.toml")
    run_id = cli("simulate", "prod", "--model", "qwen3-8b", "--gpu", "H100", "--ttft-ms", 500, "--json").json[
        "run_id"
    ]
    local = {"http://127.0.0.1:8000": server.url, "s3://": "./", "RUN_ID": run_id, "RUN_OR_TRACE": "prod"}
    blocks = "".join(examples("sh", *PAGES)).replace("\\\n", " ")
    lines = re.findall(r"(?:^|&& )(tracefit .*?)(?= &&|$)", blocks, re.MULTILINE)
    runnable = [line for line in lines if not NEEDS_MORE.search(line)]
    assert len(runnable) > 45
    for line in runnable:
        cli(*shlex.split(re.sub("|".join(local), lambda found: local[found[0]], line), comments=True)[1:])


def test_its_queries_and_its_program_run(released_original, folder, capsys):
    queries = [*examples("sql", "docs/sql", "docs/explain", "docs/rented-gpus")]
    assert len(queries) > 15
    with analysis.connect(released_original) as connection:
        assert all(connection.sql(query).pl().width for query in queries)
    exec(next(examples("python", "docs/python")), {})
    assert capsys.readouterr().out.split()[-1] == "True"
