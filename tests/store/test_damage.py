"""Damage is seen, nothing is built on it, and the logs repair it."""

import os
import resource
import shutil
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from tests.made_runs import request, stored_run
from tests.store.conftest import DAMAGE, DAY_S, flip_a_bit, prompt_at, write_log
from tracefit.analysis.store import upkeep
from tracefit.analysis.store.loading import load_trace
from tracefit.analysis.store.store import copy_of
from tracefit.analysis.store.traces import ingest

pytestmark = pytest.mark.usefixtures("no_views_file")
system = pytest.mark.system


@pytest.fixture
def three_days(store, day):
    for n in (1, 2, 3):
        ingest(store, [day(n)], "prod", if_exists="append")


def part_of(store, table, version):
    return next(part for part in store.parts(table) if any(span.version == version for span in part.spans))


def file_of(store, table, version):
    return store.generation() / part_of(store, table, version).name


def prompts(store, version=None):
    return load_trace(store, "prod", version).requests["prompt_tokens"].to_list()


def of_days(*days):
    return [prompt_at(n * DAY_S + s) for n in days for s in range(30)]


@pytest.mark.parametrize(
    "how", ["truncated", *(pytest.param(h, marks=system) for h in ("flipped", "deleted"))]
)
def test_nothing_is_built_on_a_damaged_version_and_its_log_repairs_it(cli, store, day, three_days, how):
    DAMAGE[how](file_of(store, "trace_requests", 2))
    assert "prod version 2" in cli("sql", "FROM trace_requests", status=1).err
    for command in (("ingest", day(4), "--name", "prod", "--append"), ("fit", "prod"), ("doctor",)):
        refusal = cli(*command, status=1)
        assert "day2.csv again" in refusal.err + refusal.out
    assert prompts(store, 1) == of_days(1)
    assert cli("ingest", day(2), "--name", "prod", "--append", "--json").json["version"] == 3
    assert cli("ingest", day(4), "--name", "prod", "--append", "--json").json["requests"] == 120
    assert (prompts(store), prompts(store, 2)) == (of_days(1, 2, 3, 4), of_days(1, 2))
    assert cli("doctor").err == ""


@system
def test_a_bit_that_flips_with_no_write_is_seen_by_compact_and_not_given_a_new_checksum(
    cli, store, three_days
):
    file = file_of(store, "trace_requests", 2)
    before = file.stat()
    flip_a_bit(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "prod version 2" in cli("compact", status=1).err
    cli("doctor", status=1)
    assert "damaged" in cli("export", "--out", store.root.parent / "all.duckdb", status=1).err


@system
def test_a_folder_of_overlapping_logs_repairs_a_merged_part_and_adds_the_new_day(cli, store, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    seconds = {"a": range(0, 60, 2), "b": range(41, 100, 2), "c": range(90, 130), "d": range(200, 210)}
    for name in "abc":
        cli("ingest", write_log(logs / f"{name}.csv", seconds[name]), "--name", "prod", "--append")
    versions = [prompts(store, n) for n in (1, 2, 3)]
    cli("compact")
    flip_a_bit(file_of(store, "trace_requests", 1))
    write_log(logs / "d.csv", seconds["d"])
    assert cli("ingest", logs, "--name", "prod", "--append", "--json").json["added"] == 10
    assert [prompts(store, n) for n in (1, 2, 3)] == versions
    assert prompts(store) == [prompt_at(s) for s in sorted({s for each in seconds.values() for s in each})]
    cli("doctor")


@system
def test_a_damaged_record_comes_back_from_its_copy_and_its_number_is_never_given_again(
    cli, store, day, three_days
):
    DAMAGE["truncated"](file_of(store, "traces", 2))
    assert cli("ingest", day(4), "--name", "prod", "--append", "--json").json["version"] == 4
    copy_of(store.generation(), part_of(store, "traces", 4)).unlink()
    file_of(store, "traces", 4).unlink()
    assert "record of prod version 4" in cli("ingest", day(5), "--name", "prod", "--append", status=1).err
    cli("compact", status=1)
    assert (
        cli("ingest", *map(day, (1, 2, 3, 4)), "--name", "prod", "--replace", "--json").json["version"] == 5
    )
    assert prompts(store) == of_days(1, 2, 3, 4)


@system
def test_a_loss_that_is_accepted_stays_in_sight(cli, sql, store, day, three_days):
    run_id = stored_run(store, [request(0, [1, 2])])
    file_of(store, "trace_requests", 2).unlink()
    (store.generation() / store.parts("requests")[0].name).unlink()
    cli("doctor", "--accept-loss")
    appended = cli("ingest", day(4), "--name", "prod", "--append")
    assert "30 of the trace's 90 requests were lost" in appended.err
    assert prompts(store) == of_days(1, 3, 4)
    assert sql("SELECT run_id, code FROM diagnostics") == [{"run_id": run_id, "code": "run_rows_lost"}]
    cli("doctor")


@system
def test_without_the_manifest_each_version_and_run_still_states_its_rows(cli, store, three_days):
    run_id = stored_run(store, [request(0, [1, 2])])
    (store.generation() / store.parts("requests")[0].name).unlink()
    file_of(store, "trace_requests", 2).unlink()
    (store.generation() / "manifest").unlink()
    found = cli("doctor", status=1)
    assert "manifest was lost" in found.err
    assert "day2.csv" in found.out
    assert run_id in found.out


@system
def test_compact_removes_what_a_killed_ingest_left(cli, sql, store, day, three_days):
    kill = "Store.append_row = lambda *_: os._exit(9)"  # the requests are in, and their version is not
    code = f"import os; from tracefit.analysis.store import Store; {kill}"
    code += "; from tracefit.flows.cli import main; main()"
    words = [sys.executable, "-c", code, "ingest", day(4), "--name", "prod", "--append"]
    assert subprocess.run(words).returncode == 9
    assert list(store.root.glob("tmp/*"))
    assert sql("SELECT count(*) AS n FROM parts.trace_requests") == [{"n": 120}]
    cli("compact")
    assert sql("SELECT count(*) AS n FROM parts.trace_requests") == [{"n": 90}]
    assert not list(store.root.glob("tmp/*"))


@system
@pytest.mark.parametrize("which", ["moved", "copied", "format 1"])
def test_reads_work_where_no_byte_can_be_written(store, three_days, released_store, tmp_path, which):
    if which == "copied":  # as `cp -r` does it, with new modification times
        root = shutil.copytree(store.root, tmp_path / "copied", copy_function=shutil.copy)
    else:
        root = released_store if which == "format 1" else shutil.move(store.root, tmp_path / "moved")
    name = "support" if which == "format 1" else "prod"
    load = (
        f"from tracefit import analysis as a; print(a.load_trace(a.open_store({str(root)!r}), {name!r}).name)"
    )
    query = ("-m", "tracefit.flows.cli", "sql", "SELECT DISTINCT trace FROM trace_requests", "--store", root)
    for words in (query, ("-c", load)):
        done = subprocess.run(
            [sys.executable, *words],
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        assert "can be read, but not written" in done.stderr
        assert name in done.stdout


def test_old_token_times_go_and_their_requests_and_summaries_stay(store):
    old = stored_run(store, [request(0, [10, 20, 30])])
    cutoff = datetime.now(UTC)
    new = stored_run(store, [request(0, [10, 20])])
    kept = [store.query(f"FROM {view} ORDER BY run_id") for view in ("requests", "run_summary")]
    upkeep.compact(store, cutoff)
    assert store.query("SELECT run_id, count(*) FROM tokens GROUP BY ALL").rows() == [(new, 2)]
    assert all(
        store.query(f"FROM {v} ORDER BY run_id").equals(t)
        for v, t in zip(("requests", "run_summary"), kept, strict=True)
    )
    assert store.query("SELECT run_id, code FROM diagnostics").rows() == [(old, "token_times_dropped")]


@system
def test_what_format_1_had_set_aside_is_still_missed_until_a_good_copy_is_back(cli, released_store):
    (part,) = released_store.glob("parts/*/trace_requests/2*.parquet")
    good = part.read_bytes()
    (released_store / "damaged").mkdir()
    part.rename(released_store / "damaged" / f"trace_requests-{part.name}").write_bytes(good[:100])
    assert part.name in cli("doctor", "--store", released_store, status=1).out
    assert "not whole" in cli("fit", "support", "--store", released_store, status=1).err
    part.write_bytes(good)
    assert cli("doctor", "--store", released_store).err == ""


@system
def test_damage_to_what_a_killed_ingest_left_is_no_loss(cli, store, day, three_days, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(type(store), "append_row", lambda *_: None)  # the version's record is never written
        ingest(store, [day(4)], "prod", if_exists="append")
    flip_a_bit(file_of(store, "trace_requests", 4))
    assert cli("doctor").err == ""
    assert prompts(store) == of_days(1, 2, 3)
