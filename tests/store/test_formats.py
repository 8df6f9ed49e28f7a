"""What users stored in each format opens whole. The fixtures are never written again."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.made_runs import request, stored_run
from tests.store.kills import before_each_step
from tracefit.analysis.store import catalog, damage, open_store
from tracefit.analysis.store.syncing import sync
from tracefit.analysis.store.upkeep import examine

KEPT = Path(__file__).parents[1] / "data" / "format-1"
EXPECTED = json.loads((KEPT / "expected.json").read_text())


def assert_whole(store, expected):
    with store.connect() as connection:
        for view, kept in expected["views"].items():
            columns = ", ".join(map(json.dumps, kept["columns"].split()))
            assert connection.sql(f"SELECT {columns} FROM {view}").pl().height == kept["rows"], view
        total = connection.sql("SELECT sum(t_ms) FROM tokens").pl().item()
    assert total == pytest.approx(expected["sum_of_t_ms"], abs=0.01)
    assert examine(store) == []


def test_every_name_of_the_store_still_answers_with_all_of_its_rows(released_original):
    assert_whole(open_store(released_original), EXPECTED)


@pytest.mark.parametrize("kept_as", ["store", pytest.param("remote", marks=pytest.mark.system)])
def test_format_2_opens_whole(tmp_path, store_path, kept_as):
    kept = KEPT.with_name("format-2")
    if kept_as == "store":
        shutil.copytree(kept / "store", store_path)
    else:  # a remote has the same parts, and its snapshots
        shutil.copytree(next(kept.glob("store/parts/*")), tmp_path / "remote" / "parts")
        shutil.copytree(kept / "snapshots", tmp_path / "remote" / "snapshots")
        sync(open_store(), str(tmp_path / "remote"), push=False)
    assert_whole(open_store(), json.loads((kept / "expected.json").read_text()))


@pytest.mark.system
def test_the_store_can_be_written_compared_and_compacted(cli, released_store):
    stored_run(open_store(released_store), [request(0, [1, 2])])
    cli("compact", "--store", released_store)
    assert (
        len(cli("list", "runs", "--json", "--store", released_store).json)
        == EXPECTED["views"]["runs"]["rows"] + 1
    )
    rows = cli("compare", "demo", "--json", "--store", released_store).json["comparisons"]
    assert [row["change_pct"] for row in rows if row["deciding"]] == [
        pytest.approx(EXPECTED["demo_change_pct"])
    ]


def test_the_profile_still_gives_its_traffic(cli):
    made = cli("synth", KEPT / "profile.json", "--name", "again", "--requests", 5000, "--json").json
    # It was fitted to the first 60 requests of support.csv.
    assert made["prompt_tokens"] / 5000 == pytest.approx(EXPECTED["profile_prompt_mean"], rel=0.03)
    assert made["output_tokens"] / 5000 == pytest.approx(EXPECTED["profile_output_mean"], rel=0.03)


def test_its_warnings_become_diagnostics_under_their_codes(released_original):
    store = open_store(released_original)
    kept = store.query("SELECT run_id, unnest(warnings) FROM runs ORDER BY ALL").rows()
    assert store.query("SELECT run_id, message FROM diagnostics ORDER BY ALL").rows() == kept
    assert {"busy_window", "quiet_window", "prefix_reuse_unknown"} <= set(
        store.query("FROM diagnostics")["code"]
    )


def test_the_migration_rewrites_no_part(released_original):
    for part in (KEPT / "store").glob("parts/*/*/2*.parquet"):
        assert (released_original / part.relative_to(KEPT / "store")).read_bytes() == part.read_bytes()


@pytest.mark.system
def test_the_migration_survives_a_kill_at_any_point(released_store, tmp_path, request):
    def rows(store):
        tables = ("tokens", "trace_version_requests", "diagnostics", "runs")
        return [store.query(f"SELECT count(*) FROM {table}").item() for table in tables]

    left = {}

    def keep():
        """One copy for each different thing that a kill can leave. Of the many like files, every eighth."""
        files = [
            f
            for f in released_store.rglob("*")
            if f.is_file() and "tmp" not in f.relative_to(released_store).parts
        ]
        alike = [f for f in files if f.suffix == ".copy" or ("schema" in f.name and f.stat().st_mtime == 1e9)]
        others = (file for file in files if file not in alike and "schema" not in file.name)
        state = (len(alike) // 8, *sorted((file, file.stat().st_size) for file in others))
        if state not in left:
            left[state] = shutil.copytree(released_store, tmp_path / f"killed-{len(left)}")

    with before_each_step(keep):
        expected = rows(open_store(released_store))
    assert len(left) > 12
    request.getfixturevalue("no_views_file")
    for folder in left.values():
        store = open_store(folder)
        assert (rows(store), damage.fetch_all(store), damage.unlisted(store.generation())) == (
            expected,
            [],
            [],
        )


@pytest.mark.system
def test_a_column_takes_one_line_and_a_release_without_it_then_refuses_the_store(cli, tmp_path):
    store, sql = open_store(), shutil.copytree(catalog.SQL_FOLDER, tmp_path / "sql")
    stored_run(store, [request(0, [1, 2])])
    table = sql / "tables" / "requests.sql"
    table.write_text(
        table.read_text().replace("tenant VARCHAR,", "tenant VARCHAR, lora VARCHAR DEFAULT 'none',")
    )
    code = f"""
import pathlib, duckdb
from tracefit.analysis.store import catalog, open_store, upkeep
catalog.SQL_FOLDER = pathlib.Path({str(sql)!r})
store = open_store()
store.append_row("requests", {{"run_id": "new", "request_id": 0, "lora": "sql"}})
for _ in range(2):
    with duckdb.connect(store.root / "tracefit.duckdb", read_only=True) as analyst:
        query = "SELECT list(lora ORDER BY lora), (SELECT count(*) FROM tokens) FROM requests"
        print(analyst.sql(query).fetchall())
    upkeep.compact(store)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[(['none', 'sql'], 2)]\n" * 2
    assert "requests.lora" in cli("list", status=2).err


def test_the_columns_are_those_that_duckdb_reads_from_each_tables_file():
    with catalog.new_connection() as db:
        for table, columns in catalog.columns().items():
            db.execute(catalog.definitions()[f"parts.{table}"].text)
            described = db.execute(f"DESCRIBE {table}").fetchall()
            assert columns == [
                (name, kind.replace("TIMESTAMP WITH TIME ZONE", "TIMESTAMPTZ"), default or "NULL")
                for name, kind, _, _, default, _ in described
            ]


@pytest.mark.parametrize("words", [["list"], ["sql", "SELECT count(*) FROM requests"]])
def test_a_command_that_only_reads_loads_no_library_of_frames(words):
    stored_run(open_store(), [request(0, [1, 2])])
    code = (
        "import sys; from tracefit.flows.cli import main; status = main(sys.argv[1:]);"
        "print(status, sorted({'numpy', 'polars', 'pyarrow'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, *words], text=True).endswith("0 []\n")
