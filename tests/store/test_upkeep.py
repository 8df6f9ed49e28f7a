"""The store beside readers, writers, moves, damage and other versions."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import duckdb
import polars as pl
import pytest

from tests import made_runs
from tests.made_runs import stored_run
from tests.store.clients import analyst, old_python
from tracefit import analysis
from tracefit.analysis.store import catalog, open_store

pytestmark = pytest.mark.system
no_analyst = pytest.mark.usefixtures("no_views_file")

TWO = [
    made_runs.request(0, [10, 20, 30], tenant="=cmd|' /c calc'!A1"),
    made_runs.request(5, [15, 25], tenant='it\'s "b"'),
]


@pytest.mark.parametrize("read_only", [True, False])
def test_runs_are_written_while_an_analyst_holds_the_views_open(store, sql, read_only):
    with analyst(store.root / "tracefit.duckdb", read_only) as ask:
        assert ask("SELECT count(*) FROM tokens") == "0"
        stored_run(store, TWO)
        assert ask("SELECT count(*) FROM tokens") == "5"
        assert len(sql("FROM tokens")) == 5


def test_open_readers_see_each_row_once_through_a_compaction(cli, store):
    for _ in range(3):
        stored_run(store, TWO)
    notebook = analysis.connect(store.root)
    with analyst(store.root / "tracefit.duckdb") as ask:
        assert cli("compact", "--json").json == {"parts_before": 12, "parts_after": 4}
        stored_run(store, TWO)
        assert ask("SELECT count(*) FROM tokens") == "20"
    cli("compact")
    assert notebook.sql("FROM tokens").pl().height == 20
    del notebook
    cli("compact")
    assert len(list((store.root / "parts").iterdir())) == 1
    assert store.query("FROM tokens").height == 20


def test_two_processes_write_one_new_store_at_once(store_path, sql):
    code = (
        "import sys; from tests.made_runs import *; from tracefit.analysis.store import open_store;"
        "[stored_run(open_store(sys.argv[1]), [request(0, [1, 2])]) for _ in range(4)]"
    )
    writers = [
        subprocess.Popen([sys.executable, "-c", code, store_path], cwd=Path(__file__).parents[2])
        for _ in range(2)
    ]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert [row["status"] for row in sql("FROM runs")] == ["complete"] * 8


@no_analyst
def test_plain_sql_shows_a_run_whose_heartbeat_has_stopped_as_interrupted(store):
    store.append_row("run_starts", {"run_id": "old"})
    (store.live / "old.1000.beat").touch()
    assert store.query("SELECT status FROM runs").item() == "interrupted"


def test_a_moved_or_copied_store_is_repaired_by_any_command(cli, store, tmp_path):
    stored_run(store, TWO)
    copy = Path(shutil.copytree(store.root, tmp_path / "it's a [copy] of run_id=1"))
    stored_run(store, TWO)
    cli("list", "--store", copy)
    with analyst(copy / "tracefit.duckdb") as ask:
        assert ask("SELECT count(*) FROM tokens") == "5"


@pytest.mark.parametrize("later", [{"format": 3}, {"columns": {"requests": ["run_id", "new"]}}])
@no_analyst
def test_a_store_from_a_newer_version_is_refused_untouched(cli, store, later):
    store.marker_file.write_text(newer := json.dumps(store.marker() | later))
    assert "Upgrade tracefit" in cli("sql", "FROM runs", status=2).err
    assert store.marker_file.read_text() == newer


@pytest.mark.parametrize(
    "damage", [lambda data: data[:100], lambda data: data[:4] + bytes(len(data) - 8) + data[-4:]]
)
@no_analyst
def test_a_damaged_part_is_named_and_fails_only_queries_on_its_table(cli, store, damage):
    stored_run(store, TWO)
    part = store.generation() / store.parts("requests")[-1].name
    stored_run(store, TWO)
    part.write_bytes(damage(part.read_bytes()))
    for _ in range(2):
        assert part.name in cli("sql", "FROM tokens", status=1).err
    assert len(cli("sql", "FROM run_summary", "--json").json) == 2


@no_analyst
def test_a_query_for_one_run_opens_no_part_of_another(store):
    stored_run(store, TWO)
    others = [store.generation() / part.name for part in store.parts("run_starts", "run_ends", "requests")]
    wanted = stored_run(store, TWO)
    for part in others:
        part.write_bytes(b"unreadable")
    with store.connect() as connection:
        for view, rows in (("run_summary", 1), ("tokens", 5)):
            assert len(connection.sql(f"FROM {view} WHERE run_id = '{wanted}'").fetchall()) == rows


@no_analyst
def test_list_show_and_delete(cli, sql, store, trace_file):
    gone, kept = stored_run(store, TWO), stored_run(store, TWO)
    cli("ingest", trace_file([(0, 5, 5)], "made"))
    cli("compact")
    assert cli("show", gone, "--json").json["requests"] == 2
    assert "2 runs use made" in cli("delete", "trace", "made", status=2).err
    assert "no run nope" in cli("delete", "run", gone, "nope", status=2).err
    cli("delete", "run", gone)
    assert [run["run_id"] for run in cli("list", "runs", "--json").json] == [kept]
    assert sql("SELECT DISTINCT run_id FROM tokens") == [{"run_id": kept}]
    cli("delete", "run", kept)
    cli("delete", "trace", "made")
    assert sql("FROM trace_requests") == []


@no_analyst
def test_a_plan_is_deleted_with_its_candidates(cli, released_store, monkeypatch, sql):
    monkeypatch.setenv("TRACEFIT_STORE", str(released_store))
    (plan,) = cli("list", "plans", "--json").json
    assert "no plan nope" in cli("delete", "plan", "nope", status=2).err
    cli("delete", "plan", plan["plan_id"])
    assert sql("FROM plans") == sql("FROM parts.plan_candidates") == []


def test_every_view_and_column_has_a_comment(store):
    with duckdb.connect(store.root / "tracefit.duckdb", read_only=True) as connection:
        where = "WHERE schema_name = 'main' AND NOT internal"
        columns = connection.sql(
            f"SELECT table_name, column_name, comment FROM duckdb_columns() {where}"
        ).fetchall()
        views = connection.sql(f"SELECT view_name, comment FROM duckdb_views() {where}").fetchall()
    assert len(columns) > 200
    assert [row for row in (*views, *columns) if not row[-1]] == []


@no_analyst
def test_exports_stand_alone_and_text_stays_text(cli, store, tmp_path):
    stored_run(store, TWO, price_per_hour=1)
    cli("export", "--out", tmp_path / "all.duckdb")
    for kind in ("parquet", "csv"):
        cli("export", "--out", tmp_path / kind, "--format", kind)
    assert "inside the store" in cli("export", "--out", store.root / "tracefit.duckdb", status=2).err
    assert (
        cli("sql", "SELECT tenant, -1 AS n FROM requests WHERE request_id = 0", "--csv")
        .out.splitlines()[1]
        .startswith("'=cmd")
    )
    shutil.rmtree(store.root)
    with duckdb.connect(tmp_path / "all.duckdb", read_only=True) as connection:
        assert connection.sql("SELECT count(*), max(t_ms) FROM tokens").fetchall() == [(5, 30)]
        assert connection.sql("SELECT good_requests FROM goodput(10, 10)").fetchall() == [(2,)]
        assert connection.sql("FROM duckdb_columns() WHERE NOT internal AND comment IS NULL").fetchall() == []
    assert pl.read_parquet(tmp_path / "parquet" / "requests.parquet")["tenant"].to_list() == [
        r["tenant"] for r in TWO
    ]
    with (tmp_path / "csv" / "requests.csv").open(encoding="utf-8-sig") as file:
        assert [row["tenant"] for row in csv.DictReader(file)] == ["'" + TWO[0]["tenant"], TWO[1]["tenant"]]


@no_analyst
def test_an_export_goes_to_s3(cli, store, s3, tmp_path):
    stored_run(store, TWO)
    assert "Check the location" in cli("export", "--out", "s3://results/all.duckdb", status=2).err
    s3.create_bucket(Bucket="results")
    cli("export", "--out", "s3://results/all.duckdb")
    s3.download_file("results", "all.duckdb", tmp_path / "all.duckdb")
    with duckdb.connect(tmp_path / "all.duckdb", read_only=True) as connection:
        assert connection.sql("SELECT count(*) FROM tokens").fetchall() == [(5,)]


@pytest.mark.parametrize(
    ("query", "text"),
    [("SELEC 1", "syntax"), ("FROM run_sumary", 'mean "run_summary"'), ("SELECT 'a'::INT", "convert")],
)
@no_analyst
def test_a_bad_query_is_bad_input(cli, store, query, text):
    assert text in cli("sql", query, status=2).err


@pytest.mark.timeout(120, method="thread")  # a signal could not end the query that this is about
@no_analyst
def test_ctrl_c_stops_a_query_that_would_take_days(cli, store, request):
    endless = "SELECT sum(hash(i)) FROM range(1e14::BIGINT) AS t(i)"
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    for _ in range(3):  # it is chance which of DuckDB's threads takes the work
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            store.query(endless)
    threading.Timer(2, os.kill, (os.getpid(), signal.SIGINT)).start()
    assert "Interrupted" in cli("sql", endless, status=1).err


def test_reading_a_store_that_is_not_there_makes_none(cli, store_path):
    assert "no store" in cli("sql", "FROM runs", status=2).err
    assert not store_path.exists()


@pytest.mark.parametrize("version", ["1.1.3", "1.4.1"])
def test_duckdb_1_queries_every_view_of_the_store_and_the_export(cli, tmp_path, released_store, version):
    python = old_python(version)
    store = open_store(released_store)
    cli("export", "--out", tmp_path / "all.duckdb", "--store", store.root)
    views = [name for name, each in catalog.definitions().items() if each.kind == "views"]
    queries = [
        f"SELECT count(*) FROM (SELECT DISTINCT * FROM {name})"
        for name in (*views, "goodput(500, 50)", "cost_at(2)", "trace_drift('support', 'next')")
    ]
    queries.append("SELECT round(sum(t_ms) + sum(gap_ms))::BIGINT FROM tokens")
    with store.connect() as connection:
        expected = [str(connection.sql(query).fetchall()[0][0]) for query in queries]
    assert int(expected[-1]) > 0
    for path in (store.root / "tracefit.duckdb", tmp_path / "all.duckdb"):
        with analyst(path, python=python) as ask:
            assert ask("SELECT version()") == f"v{version}"
            assert dict(zip(queries, map(ask, queries), strict=True)) == dict(
                zip(queries, expected, strict=True)
            )


def test_another_process_finds_the_views_up_to_date():
    ask = [sys.executable, "-c", "from tracefit.analysis.store import catalog; print(catalog.digest())"]
    for seed in "12":
        assert (
            subprocess.check_output(ask, env=os.environ | {"PYTHONHASHSEED": seed}, text=True).strip()
            == catalog.digest()
        )
