"""Logs in object stores and on web servers, which fail now and then."""

import gzip
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler

import fsspec
import pytest

from tests.traces.buckets import gcs_emulator, proxy, serving
from tracefit.analysis.store import open_store
from tracefit.analysis.store.traces import ingest
from tracefit.replay.core.errors import InputError, RunError
from tracefit.replay.traces.remote import ATTEMPTS


def table(*seconds):
    rows = "".join(f"{1773493200 + s}.25,{s},1\n" for s in seconds)
    return f"timestamp,prompt_tokens,output_tokens\n{rows}".encode()


def first(count, fault, when=lambda method, path: True):
    left = [fault] * count
    return lambda method, path: left.pop() if left and when(method, path) else None


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr("tracefit.replay.traces.remote.FIRST_WAIT_S", 0)


@pytest.fixture(params=["s3", "gs"])
def bucket(request, monkeypatch):
    """A bucket's URL, a function that puts an object in it, and the proxy that tracefit goes through."""
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")
        s3.create_bucket(Bucket="nights")
        # The library's own retries would hide whether ours work.
        once = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
        monkeypatch.setitem(fsspec.config.conf, "s3", once)
        with proxy(s3.meta.endpoint_url) as front:
            monkeypatch.setenv("AWS_ENDPOINT_URL_S3", front.url)
            yield "s3://nights", lambda key, body: s3.put_object(Bucket="nights", Key=key, Body=body), front
        for file in s3.list_objects_v2(Bucket="nights").get("Contents", []):
            s3.delete_object(Bucket="nights", Key=file["Key"])
    else:
        with gcs_emulator(monkeypatch, "nights") as (url, put), proxy(url) as front:
            monkeypatch.setenv("STORAGE_EMULATOR_HOST", front.url)
            yield "gs://nights", put, front


@pytest.mark.system
def test_an_append_from_a_bucket_survives_a_503_and_a_reset(cli, bucket):
    url, put, front = bucket
    put("prod/1.csv.gz", gzip.compress(table(1, 2)))
    night = partial(cli, "ingest", f"{url}/prod/", "--name", "prod", "--append", "--json")
    assert night().json["prompt_tokens"] == 3
    faults = [
        first(1, 503, lambda method, path: "prefix=" in path),
        first(1, 503, lambda method, path: method == "GET" and "3.csv" in path),
        first(1, "reset", lambda method, path: method == "GET" and "4.csv" in path),
    ]
    for number, front.fault in enumerate(faults, 2):
        put(f"prod/{number}.csv", table(2 ** (number - 1), 2**number))
        got = night().json
        assert (got["prompt_tokens"], got["added"]) == (2 ** (number + 1) - 1, 1)
        assert front.faults == number - 1
    assert cli("ingest", f"{url}/prod/*.gz", "--name", "glob", "--json").json["prompt_tokens"] == 3
    assert cli("ingest", f"{url}/prod/2.csv", "--json").json["prompt_tokens"] == 6
    assert "No log at" in cli("ingest", f"{url}/none", status=2).err


@pytest.mark.system
@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
@pytest.mark.parametrize("location", ["prod/1.csv", "prod/", "prod/*.csv"])
def test_an_outage_is_an_error_that_flows_retry_and_a_refusal_is_not(bucket, location):
    url, put, front = bucket
    put("prod/1.csv", table(1))
    for status, error in ((503, RunError), (403, InputError)):
        front.fault = lambda *_, status=status: status
        with pytest.raises(error, match=r"Cannot (reach|use) s3://nights"):
            ingest(open_store(), [f"{url}/{location}"], "prod")


@pytest.mark.system
@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
def test_the_flow_outlasts_an_outage_that_ingest_does_not(bucket, prefect, monkeypatch):
    from tracefit.flows.traffic import ingest_flow

    url, put, front = bucket
    put("prod/1.csv", table(1, 2))
    monkeypatch.setattr("tracefit.flows.tasks.DELAYS_S", [0.01])
    front.fault = first(ATTEMPTS + 1, 503)
    assert ingest_flow([f"{url}/prod/"], "prod")["added"] == 2
    assert front.faults == ATTEMPTS + 1


class Files(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def test_a_link_is_retried_and_its_signature_is_never_shown_or_stored(cli, write, tmp_path, store_path):
    write(table(1, 2), "web/day.csv")
    with serving(partial(Files, directory=tmp_path / "web")) as web, proxy(web.url) as front:
        link = f"{front.url}/day.csv?sig=s%2Fxylophone"
        said = ""
        for front.fault, status in (
            (first(1, 503, lambda _, path: path.endswith("s%2Fxylophone")), 0),
            (first(1, "reset"), 0),
            (first(3, 503), 1),
            (first(1, 403), 2),
            (first(1, 404), 2),
        ):
            result = cli("ingest", link, status=status)
            said += result.out + result.err
    assert front.faults == 7
    assert "day, version 1 (table): 2 requests" in said
    assert "xylophone" not in said
    assert not any(b"xylophone" in path.read_bytes() for path in store_path.rglob("*") if path.is_file())


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "adlfs", None)
    assert "tracefit[azure]" in cli("ingest", "az://logs/day.csv", status=2).err
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.setattr(sys.modules["fsspec.registry"], "_registry", {})
    monkeypatch.setattr(sys.modules["fsspec.registry"], "registry", {})
    assert "tracefit[s3]" in cli("sync", "s3://logs/store", status=2).err
    assert "s3://, gs://" in cli("ingest", "ftp://127.0.0.1/day.csv", status=2).err
