"""The names that a user's program reads or passes, a line each, under a release or today's code.

`python surface.py SOURCE FOLDER` uses tracefit in FOLDER as a user would, and writes FOLDER/surface.txt.
"""

import dataclasses
import inspect
import io
import json
import re
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import chdir, contextmanager, redirect_stdout
from pathlib import Path

MACROS = ("goodput(ttft_ms := 1, tpot_ms := 1)", "cost_at(price := 1)", "trace_drift('a', 'b')")
# Of these classes, docs/python.md promises only some members.
MEMBERS = {
    "Deployment": ["from_flags"],
    "Profile": ["read", "to_json"],
    "Run": [],
    "Summary": ["meets"],
    "Trace": ["from_frame"],
}
SERVER = ("--model", "llama-3.1-8b", "--gpu", "H100-SXM")
EXPERIMENT = """
name = "seqs"
workload = { trace = "prod", concurrency = 8, limit = 24 }
server = { kind = "simulator", model = "llama-3.1-8b", gpu = "H100-SXM", price_per_hour = 2.5 }
configs = { few = { max_num_seqs = 2 }, many = { max_num_seqs = 8 } }
slo = { ttft_ms = 500, tpot_ms = 50 }
"""


def parameters(name, function):
    for number, each in enumerate(inspect.signature(function).parameters.values()):
        yield f"python {name} takes {each.name}"
        if each.kind is each.POSITIONAL_OR_KEYWORD:
            yield f"python {name} takes {each.name} as argument {number}"
        if each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            yield f"python {name} requires {each.name}"
        elif isinstance(each.default, str | int | float | None):
            yield f"python {name} takes {each.name} = {each.default!r}"


def python():
    from tracefit import analysis, flows, replay

    for package in (replay, analysis, flows):
        for short in package.__all__:
            name, thing = f"{package.__name__}.{short}", getattr(package, short)
            yield f"python {name}"
            if isinstance(thing, type) and issubclass(thing, Exception):
                yield f"python {name} is a {thing.__base__.__name__} and exits {thing.exit_status}"
            elif short not in MEMBERS:
                yield from parameters(name, getattr(thing, "fn", thing))
            elif short in ("Summary", "Trace"):
                yield from (f"python {name}.{field.name}" for field in dataclasses.fields(thing))
            for member in MEMBERS.get(short, ()):
                yield from parameters(f"{name}.{member}", getattr(thing, member))


def files(source):
    table = ""
    for line in (source / "docs" / "keys.md").read_text(encoding="utf-8").splitlines():
        if heading := re.match(r"## \[+([\w.]+)", line):
            table = heading[1] + "."
        elif key := re.match(r"\| `(\w+)`", line):
            yield f"file experiment {table}{key[1]}"
    for entrypoint in re.findall(r"entrypoint: (\S+)", (source / "prefect.yaml").read_text()):
        yield f"entrypoint {entrypoint}"


def sql_names(connection):
    views = connection.sql("SELECT view_name FROM duckdb_views() WHERE schema_name = 'main' AND NOT internal")
    for name in (*(view for (view,) in views.fetchall()), *MACROS):
        for column, kind, *_ in connection.sql(f"DESCRIBE FROM {name}").fetchall():
            yield f"sql {name} {column} {kind}"


def declared(source, store):
    """The names that can be read without running anything."""
    from tracefit import analysis

    with analysis.open_store(store).connect() as connection:
        return {*python(), *files(source), *sql_names(connection)}


def keys(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from keys(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from keys(item, f"{path}.{key}")


def used(source, folder):
    """Leave a store, a profile and a calibration in `folder`, and return the names that were met."""
    from tracefit.flows.cli import main

    lines = set()

    def typed(words):
        return [*map(str, words), "--json", "--store", "store"]

    def start(*words):
        words = [sys.executable, "-m", "tracefit.flows.cli", *typed(words)]
        return subprocess.Popen(words, cwd=folder, stdout=subprocess.PIPE, text=True)

    def run(*words, label=None):
        """In this process, since most commands take less time than their imports."""
        with chdir(folder), redirect_stdout(io.StringIO()) as out:
            assert main(typed(words)) == 0, words
        printed = out.getvalue()
        lines.update(f"json {label or words[0]} {key}" for key in keys(json.loads(printed)))
        return json.loads(printed)

    @contextmanager
    def emulator():
        with start("emulate", *SERVER, "--port", 0) as process:
            try:
                ready = json.loads(process.stdout.readline())
                lines.update(f"json emulate {key}" for key in keys(ready))
                yield ready["url"]
            finally:
                process.terminate()

    header, *rows = (source / "sample_traces" / "support.csv").read_text().splitlines(keepends=True)
    for name, days in (("first", rows[:300]), ("late", rows[400:600]), ("between", rows[250:450])):
        (folder / f"{name}.csv").write_text("".join([header, *days]))
        run("ingest", f"{name}.csv", "--name", "prod", "--append")
    run("fit", "prod", "--out", "profile.json")
    run("synth", "profile.json", "--name", "next", "--requests", 200)
    simulated = run("simulate", "prod", *SERVER, "--limit", 60, "--ttft-ms", 500, "--price", 2)
    with emulator() as url:
        small = ("prod", "--url", url, "--concurrency", 8, "--limit", 40)
        emulated = run("replay", *small)
        run("check", *small)
        run("check", *small, "--share", label="check --share")
        for route in ("/health", "/metrics", "/version", "/v1/models", "/server_info"):
            with urllib.request.urlopen(url + route):
                lines.add(f"route GET {route}")
        with start("replay", "prod", "--url", url, "--concurrency", 4) as process:
            while not list(folder.glob("store/live/*/*.parquet")) and process.poll() is None:
                time.sleep(0.1)
            time.sleep(4)
            process.send_signal(signal.SIGKILL)
    run("calibrate", emulated["run_id"], *SERVER, "--out", "calibration.json")
    (folder / "seqs.toml").write_text(EXPERIMENT)
    run("run", "seqs.toml", "--dry-run", label="run --dry-run")
    run("run", "seqs.toml")
    run("compare", "seqs")
    run("plan", "prod", *SERVER, "--ttft-ms", 500, "--tpot-ms", 50, "--limit", 100, "--max-num-seqs", 64)
    run("kv", "prod", *SERVER)
    run("report", "seqs")
    run("list")
    run("show", simulated["run_id"], label="show RUN")
    run("show", "prod", label="show TRACE")
    run("export", "prod", "--out", "prod.jsonl", label="export TRACE")
    run("export", "--out", "export.duckdb")
    run("compact")
    run("delete", "run", run("simulate", "next", *SERVER, "--limit", 5)["run_id"])
    run("simulate", "next", *SERVER, "--limit", 20)
    for name in ("profile", "calibration"):
        lines.update(f"file {name} {key}" for key in keys(json.loads((folder / f"{name}.json").read_text())))
    return lines


if __name__ == "__main__":
    source, folder = (Path(word).resolve() for word in sys.argv[1:])
    found = used(source, folder) | declared(source, folder / "store")
    (folder / "surface.txt").write_text("".join(f"{line}\n" for line in sorted(found)), encoding="utf-8")
