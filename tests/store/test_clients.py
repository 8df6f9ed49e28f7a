"""What an analyst's own client sees of a store that is damaged, copied, attached or added to."""

import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

from tests.made_runs import request, stored_run
from tests.store.clients import analyst, old_python
from tracefit import analysis
from tracefit.replay.core.sql import literal

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("no_readers")]
VERSIONS = (None, "1.1.3", "1.4.1")
TWO = [request(0, [10, 20, 30]), request(5, [15, 25])]
OWN = """
CREATE TABLE budgets AS SELECT 42 AS usd; CREATE SCHEMA dbt; CREATE TABLE dbt.models AS SELECT 7 AS n;
CREATE VIEW all_runs AS SELECT count(*) AS n FROM runs; CREATE MACRO twice(x) AS 2 * x
""".replace("\n", " ")
OWN_SUM = "SELECT (FROM budgets) + (FROM dbt.models) + twice(100 * (FROM all_runs))"


@pytest.mark.parametrize("manifest", ["kept", "gone"])
def test_a_query_on_a_table_with_a_missing_part_fails_in_every_client(cli, store, day, manifest):
    for n in (1, 2, 3):
        cli("ingest", day(n), "--name", "prod", "--append")
    stored_run(store, TWO)
    lost = [store.parts(table)[0].name for table in ("trace_requests", "requests")]
    for name in lost + ["manifest"] * (manifest == "gone"):
        (store.generation() / name).unlink()
    queries = {
        "SELECT count(*) FROM trace_requests": lost[0],
        "SELECT sum(prompt_tokens) FROM trace_demand WHERE trace = 'prod'": lost[0],
        "SELECT count(*) FROM tokens WHERE run_id > '2'": lost[1],
        "SELECT count(*) FROM goodput(100, 100)": lost[1],
    }
    for version in VERSIONS:  # before any command has seen the damage
        with analyst(store.root / "tracefit.duckdb", python=old_python(version)) as ask:
            for query, part in queries.items():
                assert f"{part} is damaged or missing" in ask(query), version
            assert ask("SELECT count(*) FROM runs") == "1"
    connection = analysis.connect(store.root)
    for query, part in queries.items():
        assert part in cli("sql", query, status=1).err
        with pytest.raises(duckdb.Error, match="damaged or missing"):
            connection.sql(query).fetchall()


def test_an_analysts_tables_views_and_macros_outlast_every_rewrite(cli, store, day, tmp_path):
    first, file = stored_run(store, TWO), store.root / "tracefit.duckdb"
    stored_run(store, TWO)
    with analyst(file, read_only=False) as ask:
        assert "ERROR" not in ask(OWN)
    (
        cli("ingest", day(1), "--store", tmp_path / "other"),
        cli("sync", tmp_path / "remote", "--store", tmp_path / "other"),
    )
    cli("compact"), cli("delete", "run", first)
    with analyst(file, read_only=False) as ask:  # dbt is at work during the sync
        cli("sync", tmp_path / "remote")
        assert ask("INSERT INTO budgets VALUES (43); DELETE FROM budgets WHERE usd = 42") == "1"
    cli("list")
    with analyst(file) as ask:
        assert (ask(OWN_SUM), ask("SELECT count(*) FROM trace_requests")) == ("250", "30")


def test_an_analysts_tables_outlast_a_migration_even_under_the_name_of_a_new_view(cli, store_path):
    shutil.copytree(Path(__file__).parents[1] / "data" / "format-2" / "store", store_path)
    with analyst(store_path / "tracefit.duckdb", read_only=False) as ask:
        ask("CREATE TABLE budgets AS SELECT 42; CREATE TABLE trace_demand AS SELECT 7")
    assert "own_trace_demand_1" in cli("list").err
    with analyst(store_path / "tracefit.duckdb") as ask:
        assert ask("SELECT (FROM budgets) + (FROM own_trace_demand_1)") == "49"


def test_a_copy_reads_its_own_parts_and_an_attached_store_has_its_macros(cli, store, tmp_path):
    stored_run(store, TWO, price_per_hour=1)
    copy = Path(shutil.copytree(store.root, tmp_path / "it's a [copy]"))
    stored_run(store, TWO, price_per_hour=1)

    def attached(folder, version):
        with analyst(":memory:", read_only=False, python=old_python(version)) as ask:
            ask(f"ATTACH {literal(folder / 'tracefit.duckdb')} AS t (READ_ONLY)")
            if version == "1.1.3":  # it looks up every name in the current database
                ask("USE t")
            queries = (
                "SELECT count(*) FROM t.tokens",
                "SELECT sum(good_requests) FROM t.goodput(100, 100)",
                "SELECT count(usd) FROM t.cost_at(2) WHERE cost_basis = 'window'",
            )
            return [ask(query.replace(" t.", " ") if version == "1.1.3" else query) for query in queries]

    for version in VERSIONS:
        with analyst(copy / "tracefit.duckdb", python=old_python(version)) as ask:
            assert ask("SELECT count(*) FROM tokens") == "5", version
        assert attached(store.root, version) == ["10", "4", "2"], version
        assert all("would read the original" in answer for answer in attached(copy, version)), version
    cli("list", "--store", copy)
    assert attached(copy, None) == ["5", "2", "1"]


def test_ingest_works_in_jupyter_without_ipywidgets(day, sql):
    """DuckDB knows a notebook by IPython's configuration, and then refuses to set its progress bar."""
    code = f"""
import sys, types
sys.modules["IPython"] = kernel = types.ModuleType("IPython")
kernel.get_ipython = lambda: types.SimpleNamespace(config={{"IPKernelApp": {{}}}})
sys.modules["IPython.display"], sys.modules["ipywidgets"] = types.ModuleType("display"), None
from tracefit import analysis
analysis.ingest(analysis.open_store(), {str(day(1))!r})
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert sql("SELECT requests FROM traces") == [{"requests": 30}]
