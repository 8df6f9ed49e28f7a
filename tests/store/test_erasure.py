"""Erasing a tenant, or old requests, from stores that share a remote."""

import gzip
import subprocess

import polars as pl
import pytest

from tests.store.conftest import DAY_S, MARCH_1, prompt_at
from tracefit.analysis.store import open_store
from tracefit.analysis.store.syncing import sync

GONE, TENANTS = "initech", ("initech", "search", "support")
SERVER = ("--model", "llama-3.1-8b", "--gpu", "H100-SXM")


def write_day(folder, day, seconds=range(60)):
    """A file for each tenant, whose name is only in its folder's. One request in ten is cancelled."""
    for number, tenant in enumerate(TENANTS):
        (path := folder / f"tenant={tenant}" / f"{day}-{seconds[0]}.csv").parent.mkdir(
            parents=True, exist_ok=True
        )
        times = (day * DAY_S + s for s in seconds if s % 3 == number)
        rows = (
            f"request-{s:012},{MARCH_1 + s}.25,{prompt_at(s)},7,{200 if s % 10 else 499}\n" for s in times
        )
        path.write_text("request_id,timestamp,prompt_tokens,output_tokens,status\n" + "".join(rows))


def files_that_name(name, *folders):
    """Parquet is compressed, so its rows are searched too."""
    found = []
    for path in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        rows = repr(pl.read_parquet(data).rows()) if data.startswith(b"PAR1") else ""
        found += [path] if name.encode() in data or name in rows + str(path) else []
    return found


def test_every_version_loses_the_old_requests_and_the_others_keep_their_ids(cli, sql, tmp_path):
    append = ("ingest", tmp_path / "logs", "--name", "prod", "--append", "--json")
    for day, seconds in ((0, range(60)), (2, range(60)), (1, range(60))):  # the last comes late
        write_day(tmp_path / "logs", day, seconds)
        cli(*append)
    columns = "version, request_id, log_id, prompt_tokens"
    kept = sql(
        f"SELECT {columns} FROM trace_version_requests WHERE arrived_at >= '2026-03-02 00:00:30' ORDER BY ALL"
    )
    assert cli("delete", "--before", "2026-03-02T00:00:30", "--json").json["erased"][0]["requests"] == {
        "prod": 90
    }
    assert sql(f"SELECT {columns} FROM trace_version_requests ORDER BY ALL") == kept
    seconds = [s for s in (*range(DAY_S + 30, DAY_S + 60), *range(2 * DAY_S, 2 * DAY_S + 60)) if s % 10]
    assert sql("SELECT requests, unserved, prompt_tokens, span_s FROM traces") == [
        {"requests": 81, "unserved": 9, "prompt_tokens": sum(map(prompt_at, seconds)), "span_s": DAY_S + 28}
    ]
    write_day(tmp_path / "logs", 0, range(100, 130))
    write_day(tmp_path / "logs", 3)
    assert cli(*append).json["skipped"]["erased"] == 30
    assert (
        sql("SELECT min(request_id) AS id FROM trace_demand WHERE arrived_at >= '2026-03-04'")[0]["id"] >= 180
    )
    assert "Nothing in this store" in cli("delete", "tenant", "nobody", status=2).err


@pytest.mark.system
def test_after_a_sync_no_byte_names_the_tenant_and_the_others_figures_stand(cli, tmp_path, no_views_file):
    a, b, worker, remote, logs = (tmp_path / name for name in ("a", "b", "worker", "remote", "logs"))
    (slo := tmp_path / "slo.toml").write_text(
        f'ttft_ms = 900\n[[class]]\nname = "{GONE}"\ntenant = "{GONE}"\nttft_ms = 500\n'
    )

    def rows(store, query):
        return cli("sql", query, "--store", store, "--json").json

    def append(store, day):
        write_day(logs, day)
        return cli("ingest", logs, "--name", "prod", "--append", "--store", store, "--json").json

    append(a, 0), append(a, 1)
    run = cli("simulate", "prod", *SERVER, "--price", 2, "--slo", slo, "--store", a, "--json").json["run_id"]
    pinned = ("--max-num-seqs", 64, "--max-num-batched-tokens", 2048, "-tp", 1, "--since", "2026-03-02")
    for words in (
        ("simulate", "prod", *SERVER, "--tenant", GONE),
        ("plan", "prod", *SERVER, *pinned, "--slo", slo),
        ("fit", "prod"),
        ("cache", "prod", "--prefix-reuse", 0.3),
        ("sync", remote),
    ):
        cli(*words, "--store", a)
    cli("sync", remote, "--store", b)
    sync(open_store(worker), str(remote), everything=False)
    append(b, 2)  # which the erasing store has never seen
    cli("simulate", "prod", *SERVER, "--price", 3, "--store", b)
    cli("report", run, "--store", b)
    append(a, 3)
    cli("sync", "--store", b)
    append(b, 4)
    subprocess.run(["flock", b / "lock", "tar", "-cf", tmp_path / "backup.tar", "-C", b, "."], check=True)

    others = f"WHERE tenant <> '{GONE}' ORDER BY ALL"
    figures = (
        f"FROM cost_by_tenant {others}",
        f"FROM trace_spend {others}",
        "SELECT run_id, ttft_p95_ms FROM run_summary ORDER BY 1",
    )
    before = [rows(b, query) for query in figures]
    assert all(before) and all(files_that_name(GONE, folder) for folder in (a, b, remote))
    cli("delete", "tenant", GONE, "--store", a)
    for store in (a, b, a):
        cli("sync", "--store", store)
    sync(open_store(worker))
    assert files_that_name(GONE, a, b, worker, remote) == []
    for store in (a, b, worker):
        assert [rows(store, query) for query in figures] == before
        cli("compact", "--store", store)  # which checks that each version and run has the rows that it states
    cli("report", run, "--store", a)
    assert "were erased" in cli("explain", run, "--store", a, status=2).err

    assert append(a, 5)["skipped"]["erased"] == 20  # a new file of the tenant; its others are not read again
    assert files_that_name(GONE, a) == []

    (restored := tmp_path / "restored").mkdir()
    subprocess.run(["tar", "-xf", tmp_path / "backup.tar", "-C", restored], check=True)
    cli("compact", "--store", restored)
    assert [rows(restored, query) for query in figures] == before and files_that_name(GONE, restored)
    cli("sync", "--store", restored)
    assert files_that_name(GONE, restored, remote) == []
