"""Stores that share a remote."""

import os
import shutil
import socket
import subprocess
from contextlib import suppress
from datetime import UTC, datetime

import boto3
import httpx
import pytest
from botocore.exceptions import ClientError
from s3fs import S3FileSystem
from s3fs.errors import translate_boto_error

from tests.made_runs import made_run, request, stored_run
from tests.store.conftest import DAY_S, flip_a_bit, prompt_at, write_log
from tests.waiting import wait_for
from tracefit.analysis.store import open_store, remote, upkeep
from tracefit.analysis.store.loading import load_trace
from tracefit.analysis.store.remote import SyncState
from tracefit.analysis.store.runs import Label, save_run
from tracefit.analysis.store.syncing import sync
from tracefit.analysis.store.traces import ingest

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("no_views_file")]
ONE = [request(0, [1, 2])]


@pytest.fixture
def url(tmp_path):
    return str(tmp_path / "remote")


@pytest.fixture
def fresh(tmp_path):
    return lambda name: open_store(tmp_path / name)


def prompts(store, version=None):
    return load_trace(store, "prod", version).requests["prompt_tokens"].to_list()


def run_ids(store):
    return sorted(store.query("SELECT run_id FROM requests")["run_id"])


def test_clashing_versions_and_executions_follow_the_remotes_and_runs_keep_their_requests(
    url, fresh, tmp_path
):
    a, b = fresh("a"), fresh("b")
    ingest(a, [write_log(tmp_path / "0.csv", [10, 20, 30])], "prod", if_exists="append")
    sync(a, url), sync(b, url)
    runs = {}
    for store, seconds in ((a, [25, 40, 50]), (b, [15, 40, 60])):
        ingest(store, [write_log(tmp_path / "1.csv", seconds)], "prod", if_exists="append")
        store.append_row("experiments", {"experiment": "e", "execution": 1, "started_at": datetime.now(UTC)})
        run = made_run(ONE)
        (
            object.__setattr__(run.workload, "trace", "prod"),
            object.__setattr__(run.workload, "trace_version", 2),
        )
        runs[save_run(store, run, Label(experiment="e", execution=1))] = prompts(store)
    sync(a, url), sync(b, url), sync(a, url)
    for store in (a, b):
        assert prompts(store) == [prompt_at(s) for s in (10, 15, 20, 25, 30, 40, 50, 60)]
        stored = store.query("SELECT run_id, execution, trace_version FROM runs ORDER BY started_at").rows()
        assert [(execution, prompts(store, version)) for _, execution, version in stored] == list(
            enumerate(runs.values(), 1)
        )
        assert sorted(store.query("FROM experiments")["execution"]) == [1, 2]


def test_two_compactions_and_a_delete_leave_each_run_once(url, fresh):
    a, b = fresh("a"), fresh("b")
    gone, *kept = (stored_run(a, ONE) for _ in range(3))
    sync(a, url), sync(b, url)
    kept += [stored_run(a, ONE), stored_run(b, ONE)]
    upkeep.delete_runs(b, [gone])
    for store in (a, b):
        upkeep.compact(store)
    sync(a, url), sync(b, url), sync(a, url)
    assert run_ids(a) == run_ids(b) == sorted(kept)


def test_a_kill_just_after_the_snapshot_was_created_sends_nothing_twice(url, fresh, monkeypatch):
    a, b = fresh("a"), fresh("b")
    runs, commit = [stored_run(a, ONE) for _ in range(2)], remote.Remote.commit

    def killed_after(*args):
        assert commit(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(remote.Remote, "commit", killed_after)
        sync(a, url)
    runs.append(stored_run(a, ONE))
    sync(b, url), upkeep.compact(b), sync(b, url), upkeep.compact(a), sync(a, url), sync(b, url)
    assert run_ids(a) == run_ids(b) == sorted(runs)


def test_of_two_writers_at_one_moment_the_second_starts_again(fresh, s3, monkeypatch):
    s3.create_bucket(Bucket="stores")
    a, b, url, upload = fresh("a"), fresh("b"), "s3://stores/prod", remote.Remote.upload
    runs = [stored_run(a, ONE), stored_run(b, ONE)]

    def overtaken(*args):
        monkeypatch.setattr(remote.Remote, "upload", upload)
        sync(b, url), upload(*args)

    monkeypatch.setattr(remote.Remote, "upload", overtaken)
    assert sync(a, url).snapshot == 2
    sync(b)
    assert run_ids(a) == run_ids(b) == sorted(runs)


def test_a_worker_fetches_the_last_week_of_a_trace_and_no_run(url, fresh, day):
    a, worker = fresh("a"), fresh("worker")
    for n in (1, 20):
        ingest(a, [day(n)], "prod", if_exists="append")
    stored_run(a, ONE)
    sync(a, url), sync(worker, url, everything=False)
    assert ingest(worker, [day(20), day(21)], "prod", if_exists="append").added == 30
    left = [part for part in worker.parts() if part.name in SyncState.read(worker.generation()).unfetched]
    assert [(part.table, part.spans[0].version) for part in left] == [
        ("phases", 0),
        ("requests", 0),
        ("trace_requests", 1),
    ]
    assert prompts(worker)[0] == prompt_at(DAY_S)


def test_the_remote_repairs_a_part_and_a_bad_one_there_is_not_taken(cli, url, store, day, tmp_path):
    ingest(store, [day(1)], "prod")
    cli("sync", url)
    name = store.parts("trace_requests")[0].name
    flip_a_bit(store.generation() / name)
    cli("doctor")
    flip_a_bit(tmp_path / "remote" / "parts" / name)
    assert "no good copy" in cli("sync", url, "--pull", "--store", tmp_path / "analyst", status=1).err


def test_a_remote_that_was_emptied_is_filled_again_and_deletes_nothing(url, fresh):
    a, b = fresh("a"), fresh("b")
    runs = [stored_run(a, ONE), stored_run(b, ONE)]
    sync(a, url), shutil.rmtree(url), sync(b, url), sync(a, url)
    assert run_ids(a) == sorted(runs)


def test_a_compacted_copy_is_not_counted_twice(url, fresh, tmp_path):
    a = fresh("a")
    runs = [stored_run(a, ONE), stored_run(a, ONE)]
    b = open_store(shutil.copytree(a.root, tmp_path / "b"))
    runs.append(stored_run(b, ONE))
    sync(a, url), upkeep.compact(b), sync(b, url), sync(a, url)
    assert run_ids(a) == run_ids(b) == sorted(runs)


@pytest.fixture
def minio(tmp_path, monkeypatch):
    """A client of a real MinIO on 127.0.0.1, which tracefit uses too."""
    assert shutil.which("minio"), "install conda-forge's minio-server, as .ci/run does"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
    key, secret = "tester", "a-test-password"
    settings = {"ROOT_USER": key, "ROOT_PASSWORD": secret, "BROWSER": "off", "UPDATE": "off"}
    ours = {"ENDPOINT_URL_S3": f"http://{address}", "ACCESS_KEY_ID": key, "SECRET_ACCESS_KEY": secret}
    for name, value in (ours | {"DEFAULT_REGION": "us-east-1"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    words = ["minio", "server", "--quiet", "--address", address, "--certs-dir", tmp_path, tmp_path / "minio"]

    def is_ready():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://{address}/minio/health/cluster").is_success

    with subprocess.Popen(words, env=os.environ | {f"MINIO_{k}": v for k, v in settings.items()}) as process:
        try:
            wait_for(is_ready)
            yield boto3.Session().client("s3")
        finally:
            process.kill()


def test_two_stores_share_a_real_minio_and_one_loses_the_race(cli, fresh, day, minio, monkeypatch):
    minio.create_bucket(Bucket="stores")
    a, b, url, upload = fresh("a"), fresh("b"), "s3://stores/prod", remote.Remote.upload
    for store, number in ((a, 1), (b, 2)):
        cli("ingest", day(number), "--name", "prod", "--append", "--store", store.root)

    def overtaken(*args):
        monkeypatch.setattr(remote.Remote, "upload", upload)
        sync(b, url), upload(*args)

    monkeypatch.setattr(remote.Remote, "upload", overtaken)
    assert cli("sync", url, "--store", a.root, "--json").json["snapshot"] == 2
    minio.delete_object(Bucket="stores", Key=f"prod/parts/{a.parts('trace_requests')[-1].name}")
    assert cli("sync", "--store", a.root, "--json").json["sent"] == 1
    cli("sync", url, "--pull")
    assert prompts(open_store()) == [prompt_at(n * DAY_S + s) for n in (1, 2) for s in range(30)]


def test_a_conditional_write_that_meets_another_in_flight_is_tried_again(cli, store, s3, monkeypatch):
    s3.create_bucket(Bucket="busy")
    run_id, pipe, refused = stored_run(store, ONE), S3FileSystem._pipe_file, set()

    async def in_conflict_once(self, path, data, **options):
        if options.get("mode") == "create" and path not in refused:
            refused.add(path)
            reply = {
                "Error": {"Code": "ConditionalRequestConflict"},
                "ResponseMetadata": {"HTTPStatusCode": 409},
            }
            raise translate_boto_error(ClientError(reply, "PutObject"))
        await pipe(self, path, data, **options)

    monkeypatch.setattr(S3FileSystem, "_pipe_file", in_conflict_once)
    cli("sync", "s3://busy/prod")
    cli("sync", "s3://busy/prod", "--pull", "--store", other := store.root.with_name("other"))
    assert (len(refused), run_ids(open_store(other))) == (2, [run_id])


def test_a_server_that_ignores_conditional_writes_is_refused(cli, store, s3, monkeypatch):
    s3.create_bucket(Bucket="careless")
    stored_run(store, ONE)
    assert "Check the location" in cli("sync", "s3://no-such-bucket/prod", status=2).err
    pipe = S3FileSystem._pipe_file

    async def unconditional(self, path, data, **_):
        await pipe(self, path, data)

    monkeypatch.setattr(S3FileSystem, "_pipe_file", unconditional)
    assert "ignores conditional writes" in cli("sync", "s3://careless/prod", status=2).err
    assert not s3.list_objects_v2(Bucket="careless")["KeyCount"]
