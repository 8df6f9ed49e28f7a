"""The two promises to users of each release: their programs keep working, and what they stored opens."""

import hashlib
import json
import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tests.release import surface
from tracefit import analysis, replay

ROOT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("TRACEFIT_CACHE", Path.home() / ".cache/tracefit"))
FIRST, LAST = "b2f7ecc", "b0e9d49"
DECLARED = ("python", "file experiment", "entrypoint", "sql")
# The first release gave these for an interrupted run as if it were whole.
NULL_IF_BROKEN = ("overloaded", "fits", "usd_per_m_output", "split_usd_per_m_input", "split_usd_per_m_output")

# Each repeated another column, which the changelog names. That column must have its values.
TWINS = {
    **{f"fleet_{name}": name for name in ("peak_in_flight", "peak_prefill_tokens", "preemptions")},
    **{f"replica_{name}": name for name in ("peak_kv_usage", "peak_waiting", "peak_kv_tokens")},
    **{f"replica_{name}": name for name in ("kv_tokens", "mean_requests_that_fit")},
}


def under(release, *words):
    folder = CACHE / f"release-{release}"
    assert folder.exists(), "run this with `make test-system`, which installs the releases"
    words = [folder / "bin" / "python", *map(str, words)]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True)


def command(release, *words, status=0):
    done = under(release, "-m", "tracefit.flows.cli", *words, "--json")
    assert done.returncode == status, done.stderr
    return done.stderr + done.stdout if status else json.loads(done.stdout)


@pytest.fixture(scope="module", params=[FIRST, LAST])
def release(request):
    return request.param


@pytest.fixture(scope="module")
def written(tmp_path_factory, release, request):
    """A folder in which the release itself has worked, with its own answer for every view.

    A release never changes, so its work is kept beside it for as long as `surface.py` stays the same.
    """
    home, digest = CACHE / f"release-{release}", hashlib.sha256(Path(surface.__file__).read_bytes())
    kept, folder = home / f"written-{digest.hexdigest()[:12]}", tmp_path_factory.mktemp("release")
    if kept.exists():
        return shutil.copytree(kept, folder, dirs_exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:  # or each of its flows would start a server
        patch.setenv("PREFECT_API_URL", request.getfixturevalue("prefect_url"))
        done = under(release, surface.__file__, home / "source", folder)
    assert done.returncode == 0, done.stderr
    command(release, "export", "--out", folder / "views", "--format", "parquet", "--store", folder / "store")
    assert set(pl.read_parquet(folder / "views" / "runs.parquet")["status"]) == {"complete", "interrupted"}
    with suppress(OSError):  # another checkout may have been first
        shutil.copytree(folder, home / f"writing-{os.getpid()}").rename(kept)
    return folder


@pytest.fixture
def upgraded(written, store_path):
    return analysis.open_store(shutil.copytree(written / "store", store_path))


@pytest.mark.system
def test_file_keys_sql_names_signatures_and_json_keys_are_all_still_there(
    written, release, tmp_path, request
):
    names = set((written / "surface.txt").read_text(encoding="utf-8").splitlines())
    names = {name for name in names if TWINS.keys().isdisjoint(re.split(r"[ .]", name))}
    today, kinds = surface.declared(ROOT, tmp_path / "empty"), DECLARED
    if release == LAST:
        request.getfixturevalue("prefect")
        today, kinds = today | surface.used(ROOT, tmp_path), (*kinds, "json", "file", "route")
    assert sorted(name for name in names - today if name.startswith(kinds) and " requires " not in name) == []
    functions = {name.split()[1] for name in names if name.startswith("python")}
    assert (
        sorted(name for name in today - names if " requires " in name and name.split()[1] in functions) == []
    )


@pytest.mark.system
def test_every_view_gives_the_rows_that_the_release_gave(written, upgraded):
    runs = pl.read_parquet(written / "views" / "runs.parquet")
    assert set(runs["source"]) == {"simulated", "emulated"}
    assert set(runs["status"]) == {"complete", "interrupted"}
    with upgraded.connect() as connection:
        for file in (written / "views").glob("*.parquet"):
            then = pl.read_parquet(file)
            if "status" in then.columns:
                corrected = [name for name in NULL_IF_BROKEN if name in then.columns]
                then = then.with_columns(
                    pl.when(pl.col("status") != "interrupted").then(c) for c in corrected
                )
            now = connection.sql(f"FROM {file.stem}").pl()
            now = now.select(pl.col(TWINS.get(name, name)).alias(name) for name in then.columns)
            order = [name for name, kind in then.schema.items() if not (kind.is_float() or kind.is_nested())]
            order += [name for name, kind in then.schema.items() if kind.is_float()]
            assert_frame_equal(now.sort(order), then.sort(order), rel_tol=1e-9)
    newer = upgraded.query("SELECT count(*), count(period_start) FROM runs")
    assert newer.row(0) == (runs.height, 0)
    assert [analysis.load_trace(upgraded, "prod", v).requests.height for v in (1, 2, 3)] == [300, 500, 600]


@pytest.mark.system
def test_work_goes_on_with_its_store_profile_and_calibration(written, upgraded, cli):
    log = ROOT / "sample_traces" / "support.csv"
    assert cli("ingest", log, "--name", "prod", "--append", "--json").json["added"] == 877 - 600
    assert replay.synth(replay.Profile.read(written / "profile.json"), requests=50).requests.height == 50
    calibration = ("--calibration", written / "calibration.json")
    run = cli("simulate", "prod", *surface.SERVER, *calibration, "--limit", 20, "--json").json
    assert json.loads(cli("show", run["run_id"], "--json").json["prediction"])["calibrated"]
    cli("compact")
    assert cli("compare", "seqs", "--json").json["comparisons"]
    cli("report", "seqs")


@pytest.mark.system
@pytest.mark.parametrize(("model", "gpus"), [("llama-3.1-8b", 1), ("gpt-oss-120b", 2), ("llama-3.3-70b", 4)])
def test_a_calibration_of_format_1_predicts_what_it_did_under_that_release(cli, tmp_path, model, gpus):
    fitted = json.loads((ROOT / "tests" / "data" / "format-1" / "calibration.json").read_text())
    fitted["tested"][0]["model"] = model
    (tmp_path / "fit.json").write_text(json.dumps(fitted))
    words = ("simulate", ROOT / "sample_traces" / "support.csv", "--model", model, "--gpu", "H100")
    words += ("--tensor-parallel-size", gpus, "--concurrency", 32, "--calibration", tmp_path / "fit.json")
    then = command(FIRST, *words, "--store", tmp_path / "old")
    now = cli(*words, "--json").json
    for figure in ("ttft_mean_ms", "tpot_mean_ms", "e2e_p95_ms"):
        assert now[figure] == pytest.approx(then[figure], rel=0.001)


@pytest.mark.system
def test_a_plan_whose_growth_compressed_time_reads_as_a_speed(cli, sql, store_path):
    words = (
        "plan",
        ROOT / "sample_traces" / "support.csv",
        *surface.SERVER,
        "--ttft-ms",
        500,
        "--limit",
        100,
    )
    plan = command(FIRST, *words, "--max-num-seqs", 64, "--growth", 3, "--store", store_path)
    assert sql("SELECT speed, growth FROM plans") == [{"speed": 3, "growth": 1}]
    assert sql("SELECT DISTINCT growth FROM plan_candidates") == [{"growth": 1}]
    page = cli("report", plan["plan_id"], "--markdown").out
    assert "at 3× the logged speed" in page and "the users" not in page


@pytest.mark.system
def test_the_last_releases_remote_is_taken_over_and_that_release_then_refuses_it(cli, sql, tmp_path):
    """It would bring deleted rows back, and count unserved requests as served."""
    remote, old, new = tmp_path / "remote", ("--store", tmp_path / "old"), ("--store", tmp_path / "store")
    command(LAST, "ingest", ROOT / "sample_traces" / "support.csv", *old)
    command(LAST, "sync", remote, *old)
    cli("sync", remote)
    assert sql("SELECT count(*) AS n FROM trace_requests") == [{"n": 877}]
    cli("delete", "trace", "support"), cli("sync")
    assert "Upgrade tracefit" in command(LAST, "sync", *old, status=2)
    assert "Upgrade tracefit" in command(LAST, "list", *new, status=2)
    cli("sync", *old)
    assert cli("sql", "FROM traces", "--json", *old).json == []
