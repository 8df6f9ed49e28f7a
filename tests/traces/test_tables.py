"""Real PostgreSQL, Delta and Iceberg tables give the totals that their own engines give."""

import os
import random
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest

from tests.services import PASSWORD, postgres

pytestmark = pytest.mark.system
MARCH_1 = datetime(2026, 3, 1, tzinfo=UTC)
TOTALS = "count(*), sum(prompt_tokens), sum(completion_tokens)"
# The columns of LiteLLM's schema.prisma that matter here.
SPEND_LOGS = """
CREATE TABLE "LiteLLM_SpendLogs" (
    request_id text PRIMARY KEY, call_type text DEFAULT 'acompletion', spend float8, prompt_tokens int,
    completion_tokens int, "startTime" timestamp(3), "endTime" timestamp(3), model text DEFAULT 'chat',
    "completionStartTime" timestamp(3), metadata jsonb DEFAULT '{}', team_id text, messages jsonb,
    cache_hit text DEFAULT 'False', status text DEFAULT 'success'
)"""


def calls(day, count=200, first=0):
    rng = random.Random(f"{day} {first}")
    return [
        {
            "request_id": f"chatcmpl-{day:04}{first + i:08}",
            "start_time": MARCH_1 + timedelta(days=day, milliseconds=rng.randrange(86_400_000)),
            "prompt_tokens": rng.randrange(10, 3000),
            "completion_tokens": rng.randrange(5, 400),
            "tenant": rng.choice(["search", 'a\\b "c"']),
        }
        for i in range(count)
    ]


@pytest.fixture
def append(cli):
    def run(location, *words):
        result = cli("ingest", location, "--name", "prod", "--append", "--json", *words).json
        return (result["requests"], result["prompt_tokens"], result["output_tokens"]), result["read_before"]

    return run


@pytest.fixture(scope="module")
def database():
    import psycopg

    with postgres() as url, psycopg.connect(url, autocommit=True) as connection:
        yield url, connection


def test_litellms_spend_table_is_followed_through_late_rows_updates_and_deletes(
    database, append, sql, store_path
):
    (url, db), table = database, '"LiteLLM_SpendLogs"'
    db.execute(SPEND_LOGS)

    def insert(rows):
        db.cursor().executemany(
            f'INSERT INTO {table} (request_id, "startTime", "endTime", prompt_tokens, completion_tokens, '
            "team_id, spend) VALUES (%(request_id)s, %(start_time)s AT TIME ZONE 'UTC', "
            "%(start_time)s AT TIME ZONE 'UTC' + '9 s', %(prompt_tokens)s, %(completion_tokens)s, "
            "%(tenant)s, %(prompt_tokens)s * 1e-6)",
            rows,
        )

    def totals():
        return db.execute(f"SELECT {TOTALS} FROM {table}").fetchone()

    insert(row for day in range(4) for row in calls(day))
    assert append(url) == (totals(), 0)
    assert append(url) == (totals(), 4)
    kept = "SELECT request_id FROM trace_requests WHERE log_id = 'chatcmpl-000100000150'"
    before = sql(kept)
    insert([*calls(1, 5, first=900), *calls(4)])
    db.execute(f"DELETE FROM {table} WHERE request_id LIKE 'chatcmpl-00010000000%'")
    db.execute(
        f"UPDATE {table} SET completion_tokens = 1, team_id = 'moved' WHERE request_id LIKE '%00030000001_'"
    )
    assert append(url) == (totals(), 2)
    assert sql(kept) == before != []
    spend = db.execute(f'SELECT "startTime"::date::text, team_id, sum(spend) FROM {table} GROUP BY 1, 2')
    ours = sql("SELECT day::VARCHAR AS day, tenant, logged_usd FROM trace_spend")
    assert {(row["day"], row["tenant"]): row["logged_usd"] for row in ours} == pytest.approx(
        {(day, team): usd for day, team, usd in spend}
    )

    with_history = totals()  # LiteLLM's own retention takes the oldest rows, and the trace keeps them
    db.execute(f"""DELETE FROM {table} WHERE "startTime" < '2026-03-02 12:00'""")
    assert append(url)[0] == with_history != totals()
    files = [path.read_bytes() for path in store_path.rglob("*") if path.is_file()]
    assert not any(PASSWORD.encode() in data for data in files)
    assert sql("SELECT sources[1] AS first FROM traces")[0]["first"].startswith("postgresql://127.0.0.1:")


def test_any_query_is_read_and_none_can_write(database, append, cli):
    url, db = database
    db.execute("CREATE TABLE calls (at timestamptz, prompt_tokens int, completion_tokens int, note text)")
    db.cursor().executemany(
        "INSERT INTO calls VALUES (%(start_time)s, %(prompt_tokens)s, %(completion_tokens)s, '5%% off')",
        calls(0),
    )
    query = "SELECT at AS timestamp, prompt_tokens, completion_tokens FROM calls WHERE note LIKE '5%' -- all"
    expected = db.execute(f"SELECT {TOTALS} FROM calls").fetchone()
    assert append(url, "--query", query)[0] == expected
    for writing in (
        "DELETE FROM calls RETURNING *",
        "SELECT 1) a; COMMIT; DELETE FROM calls; SELECT * FROM (SELECT 1",
    ):
        assert "refused" in cli("ingest", url, "--query", writing, status=2).err
    assert db.execute(f"SELECT {TOTALS} FROM calls").fetchone() == expected
    for password in ("wrong-hunter2", "hunter2@hunter2", "hunter2/hunter2", "hunter2%zz"):
        refusal = cli("ingest", url.replace(PASSWORD, password), status=2).err
        assert "PGPASSWORD" in refusal and "hunter2" not in refusal


@pytest.mark.parametrize("settings", [{}, {"delta.enableDeletionVectors": "true"}], ids=["plain", "vectors"])
def test_a_delta_table_is_read_through_its_log(tmp_path, append, sql, settings):
    from deltalake import DeltaTable, QueryBuilder, write_deltalake

    def write(day):
        rows = pa.Table.from_pylist([row | {"team": f"t{row['prompt_tokens'] % 2}"} for row in calls(day)])
        write_deltalake(tmp_path / "t", rows, mode="append", partition_by=["team"], configuration=settings)

    def totals():
        rows = QueryBuilder().register("t", DeltaTable(tmp_path / "t")).execute(f"SELECT {TOTALS} FROM t")
        return tuple(pa.table(rows).to_pylist()[0].values())

    write(0), write(1)
    assert append(tmp_path / "t") == (totals(), 0)
    write(2)
    assert append(tmp_path / "t") == (totals(), 0 if settings else 4)
    table = DeltaTable(tmp_path / "t")
    table.delete("prompt_tokens > 300")
    table.update({"completion_tokens": "7"}, predicate="prompt_tokens < 100")
    assert append(tmp_path / "t")[0] == totals() and totals()[0] < 600
    table.optimize.compact()
    assert append(tmp_path / "t")[0] == totals()
    assert sql("SELECT version FROM traces") == [{"version": 3}]


def test_an_iceberg_table_is_read_by_its_folder_and_through_its_catalog(tmp_path, append, cli, monkeypatch):
    import duckdb
    from pyiceberg import catalog

    settings = {"uri": f"sqlite:///{tmp_path}/catalog.db", "warehouse": f"file://{tmp_path}"}
    lake = catalog.load_catalog("lake", **settings)
    lake.create_namespace("logs")
    days = [pa.Table.from_pylist(calls(day)) for day in range(3)]
    table = lake.create_table("logs.calls", days[0].schema)

    def totals():
        return duckdb.from_arrow(table.scan().to_arrow()).aggregate(TOTALS).fetchall()[0]

    table.append(days[0]), table.append(days[1])
    assert append(folder := tmp_path / "logs" / "calls") == (totals(), 0)
    table.append(days[2])
    table.delete("prompt_tokens > 2000 AND request_id >= 'chatcmpl-0001'")
    changed = [row | {"completion_tokens": 7} for row in calls(1, 20)]
    table.upsert(pa.Table.from_pylist(changed), join_cols=["request_id"])
    assert append(folder) == (totals(), 1) and totals()[0] < 600
    monkeypatch.setattr(catalog._ENV_CONFIG, "config", {"catalog": {"lake": settings}})  # as .pyiceberg.yaml
    assert cli("ingest", "iceberg://lake/logs.calls", "--json").json["output_tokens"] == totals()[2]


def test_a_delta_table_in_a_bucket_is_read_too(s3, append, monkeypatch):
    from deltalake import DeltaTable, write_deltalake

    monkeypatch.setenv("AWS_ENDPOINT_URL", os.environ["AWS_ENDPOINT_URL_S3"])
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    s3.create_bucket(Bucket="lake")
    write_deltalake("s3://lake/calls", pa.Table.from_pylist(calls(0)))
    DeltaTable("s3://lake/calls").delete("tenant = 'search'")
    assert append("s3://lake/calls/")[0][0] == sum(row["tenant"] != "search" for row in calls(0))
