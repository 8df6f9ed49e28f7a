"""Logs that invite a wrong count: each is read right, or refused with its cause."""

import hashlib
import json
import shlex
import unicodedata
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from tests.traces.conftest import START, codes, counts, lines
from tests.traces.test_counting import CALLS, call, step
from tracefit.replay.core.errors import InputError

LOGS = Path(__file__).parents[1] / "data" / "logs" / "misleading"
EXPECTED = json.loads((LOGS / "expected.json").read_text())["files"]
REFUSED = {
    "guidellm_without_requests.json": r"lists no single requests \(requests.successful is empty",
    **dict.fromkeys(
        ("cursor_usage_events.csv", "cline_ui_messages.json", "openhands_trajectory.json"),
        "Cannot tell which column of .* holds the prompt",
    ),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_each_example_gives_its_known_figures_or_is_refused(read, name):
    want = EXPECTED[name]
    if name in REFUSED:
        assert "refuse" in want or want["refusal_ok"]
        with pytest.raises(InputError, match=REFUSED[name]):
            read(LOGS / name)
        return
    frame, reading = read(LOGS / name)
    totals = frame.select(pl.len(), pl.sum("prompt_tokens", "output_tokens")).row(0)
    assert totals == (want["usable_requests"], want["prompt_tokens"], want["output_tokens"])
    times = frame["t_us"].drop_nulls()
    assert ((times[-1] - times[0]) / 1e6 if len(times) else None) == pytest.approx(want["span_s"], abs=1e-5)
    assert (reading.skipped, reading.unserved) == (want["skipped"], {})
    if "also" in want:
        assert frame["cached_tokens"].sum() == want["also"]["cached_tokens"]


def random_calls(count, seed=0, **more):
    rng = np.random.default_rng(seed)
    columns = (
        rng.exponential(0.05, count).cumsum(),
        rng.integers(50, 3000, count),
        rng.integers(9, 400, count),
    )
    return [
        {"timestamp": round(START + at, 3), "prompt_tokens": prompt, "output_tokens": output, **more}
        for at, prompt, output in zip(*(column.tolist() for column in columns), strict=True)
    ]


def test_rows_that_were_delivered_twice_count_once_unless_the_user_says_otherwise(read):
    records = random_calls(3000)
    log = lines(*records, *records[::10])
    frame, reading = read(log)
    assert (frame.height, reading.skipped) == (3000, {"duplicate": 300})
    assert read(log, repeats="keep")[0].height == 3300


def test_equal_rows_on_a_coarse_clock_are_asked_about(read):
    records = [each | {"timestamp": int(each["timestamp"])} for each in random_calls(500)]
    log = lines(*records, *records[::5])
    with pytest.raises(InputError, match=r"100 of 600 rows.*--repeats drop or --repeats keep"):
        read(log)
    assert [read(log, repeats=choice)[0].height for choice in ("drop", "keep")] == [500, 600]


def test_equal_rows_are_requests_where_lengths_are_fixed_or_prompts_are_sent_in_parallel(read):
    fixed = [each | {"prompt_tokens": 100, "output_tokens": 10} for each in random_calls(50)]
    assert read(lines(*fixed, *fixed))[0].height == 100
    samples = [each | {"output_tokens": size} for each in random_calls(50) for size in (31, 77, 512, 512)]
    assert read(lines(*samples))[0].height == 200


@pytest.mark.parametrize("fixed", [{}, {"prompt_tokens": 100, "output_tokens": 10}], ids=["varied", "fixed"])
def test_a_constant_id_merges_no_requests_and_overlapping_appends_add_none(stored, write, fixed):
    records = [each | fixed for each in random_calls(600, id="chatcmpl-local-0000000001")]
    stored(write(lines(*records[:400])), map=["id=id"])
    assert stored(write(lines(*records[300:])), map=["id=id"]).requests.height == 600


@pytest.mark.parametrize(
    "change", [{"prompt_tokens": 500}, {"completion_tokens": 30}, {"completion_tokens": 300}]
)
def test_a_corrected_row_replaces_the_stored_one_and_says_so(cli, write, sql, change):
    records = [call(n, *each, request_id=f"req-0123456789-{n}") for n, each in enumerate(CALLS)]
    cli("ingest", write(lines(*records)), "--name", "t")
    records[2] |= change
    result = cli("ingest", write(lines(*records[1:4])), "--name", "t", "--append", "--json")
    assert "1 request(s) came again under their id with token counts that differ" in result.err
    rows = sql(
        "SELECT prompt_tokens, output_tokens AS completion_tokens FROM trace_requests ORDER BY arrival_s"
    )
    assert rows == [{key: each[key] for key in rows[0]} for each in records]
    assert result.json["output_tokens"] == sum(each["completion_tokens"] for each in records)


def test_a_call_tree_that_comes_as_child_root_child_keeps_only_the_children(stored, write):
    tree = (
        step("a", "root", 1.1, 4, 913, 41),
        step("root", None, 0, 20, 1290, 301),
        step("b", "root", 8, 9, 377, 260),
    )
    for span in tree:
        trace = stored(write(lines(span)))
    assert counts(trace.requests) == CALLS[:2]


@pytest.mark.parametrize(
    "names", ["vllm:prompt_tokens_total,vllm:generation_tokens_total", "input_tokens,output_tokens"]
)
def test_scrapes_of_counters_are_not_requests(read, names):
    totals = np.random.default_rng(0).integers((9000, 900), (30_000, 3000), (40, 2)).cumsum(axis=0)
    rows = "".join(f"{START + 15 * n},{prompt},{output}\n" for n, (prompt, output) in enumerate(totals))
    with pytest.raises(InputError, match="scrapes of a server's metrics, not requests"):
        read(f"timestamp,{names}\n{rows}")


def test_a_row_that_no_context_holds_is_set_aside(read):
    frame, reading = read(lines(*(call(n, *each) for n, each in enumerate(CALLS)), call(9, 2 * 10**9, 5)))
    assert (counts(frame), reading.skipped) == (CALLS, {"impossible_count": 1})
    assert "line 9" in reading.warnings[0]


@pytest.mark.parametrize(("count", "days"), [(1, -400), (3, 0.1), (100, -START / 86_400)])
def test_stray_times_are_set_aside_or_if_many_refused(read, count, days):
    records = random_calls(1000)
    log = lines(
        *records, *(each | {"timestamp": each["timestamp"] + days * 86_400} for each in records[:count])
    )
    if count > 50:
        with pytest.raises(InputError, match=r"100 of 1,100 requests have a stray time|100 of 1,100 records"):
            read(log)
    else:
        assert read(log)[1].skipped == {"stray_time": count}


@pytest.mark.parametrize(
    ("marker", "kind"),
    [("_delta_log/00000000000000000000.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg")],
)
@pytest.mark.parametrize("given", ["lake", "lake/logs", "lake/logs/data", "lake/logs/data/*.parquet"])
def test_the_files_of_a_table_are_never_read_loose(cli, tmp_path, marker, kind, given):
    for name in (marker, "data/0.parquet"):
        (path := tmp_path / "lake" / "logs" / name).parent.mkdir(parents=True)
        path.write_text("{}")
    pl.DataFrame(random_calls(9)).write_parquet(path)
    assert f"is a table in the {kind} format" in cli("ingest", tmp_path / given, "--dry-run", status=2).err


@pytest.mark.system
def test_a_table_in_a_bucket_is_refused_too(cli, s3):
    s3.create_bucket(Bucket="lake")
    for key in ("logs/_delta_log/0.json", "logs/day=1/0.parquet"):
        s3.put_object(Bucket="lake", Key=key, Body=b"{}")
    assert "s3://lake/logs is a table in the Delta" in cli("ingest", "s3://lake/logs/day=1/", status=2).err


def test_partition_folders_are_columns_and_a_manifest_beside_them_is_passed_over(cli, sql, tmp_path):
    for seed, name in enumerate(("acme", "o%27neil%20co", "__HIVE_DEFAULT_PARTITION__")):
        (folder := tmp_path / "logs" / "date=2026-03-14" / f"tenant={name}").mkdir(parents=True)
        pl.DataFrame(random_calls(5 + seed, seed)).write_parquet(folder / "0.parquet")
    (tmp_path / "logs" / "manifest.json").write_text('{"entries": [{"url": "0.parquet"}]}')
    assert "manifest.json is not a request log" in cli("ingest", tmp_path / "logs").err
    rows = sql(
        "SELECT tenant, count(*) AS n FROM trace_requests "
        "WHERE hour(arrived_at AT TIME ZONE 'UTC') = 13 GROUP BY 1 ORDER BY 2"
    )
    assert [tuple(row.values()) for row in rows] == [("acme", 5), ("o'neil co", 6), (None, 7)]


def test_a_name_has_one_spelling_and_a_null_marker_is_no_name(read):
    names = [unicodedata.normalize(form, "Société") for form in ("NFC", "NFD")] + [r"\N", r"\\N"]
    log = "prompt_tokens,output_tokens,tenant\r\n" + "".join(f"9,4,{name}\r\n" for name in names)
    assert read(log)[0]["tenant"].to_list() == [names[0], names[0], None, None]
    assert read(log, tenant=[names[1]])[0].height == 2


def test_an_api_key_in_a_name_is_stored_as_a_digest(read):
    key = "sk-proj-Zx81kQm2vB7nLw04"
    frame, _ = read(
        lines(call(0, 9, 4, user=key, session_id=key), call(1, 9, 4, user="sk-team", session_id="a"))
    )
    digest = f"key-{hashlib.sha256(key.encode()).hexdigest()[:12]}"
    assert frame.select("tenant", "session").rows() == [(digest, digest), ("sk-team", "a")]
    assert read(lines(call(0, 9, 4, api_key="hunter2")), map=["tenant=api_key"])[0]["tenant"][0][:4] == "key-"


@pytest.mark.parametrize("url", ["s3://AKIA123:hunter/2@logs/a.csv", "az://logs/a.csv?sig=hunter2"])
def test_credentials_in_a_location_are_refused_and_not_shown(cli, url):
    error = cli("ingest", url, status=2).err
    assert "has credentials in its URL" in error
    assert "hunter" not in error


def test_a_latency_that_cannot_be_read_is_reported_with_its_line(read):
    took = [4150, 3900, "slow", None]
    _, reading = read(lines(*(call(n, 900, 200, latency_ms=each) for n, each in enumerate(took))))
    assert codes(reading) == ["latency_unreadable"]
    assert reading.warnings[0].startswith("1 requests") and "line 3" in reading.warnings[0]


def test_a_clickhouse_csv_has_its_maps_read(read):
    attributes = "{'gen_ai.usage.input_tokens':'12','gen_ai.usage.output_tokens':'5','tenant.id':'o\\'neil'}"
    frame, _ = read(f'Timestamp,SpanId,SpanAttributes\n2026-03-14 13:00:01.5,s1,"{attributes}"\n')
    assert frame.select("prompt_tokens", "output_tokens", "tenant").rows() == [(12, 5, "o'neil")]


@pytest.mark.parametrize(
    ("log", "columns"),
    [
        ("2026-03-14 13:00:01.5,acme,1200,30\n2026-03-14 13:00:02.5,acme,7,3\n", ("column3", "column4")),
        ("prompt,alpha,beta\nhello there,1200,30\nand again,7,3\n", ("alpha", "beta")),
        ("prompt,response,alpha,beta\nhello there,hi,1200,30\nand again,ho,7,3\n", ("alpha", "beta")),
    ],
    ids=["no header", "one text", "two texts"],
)
def test_the_map_line_of_a_refusal_is_not_refused_again(cli, write, log, columns):
    line = cli("ingest", path := write(log), "--dry-run", status=2).err.splitlines()[-1]
    flags = shlex.split(line.replace("COLUMN", columns[0], 1).replace("COLUMN", columns[1]))
    got = cli("ingest", path, *flags, "--dry-run", "--json").json
    assert (got["prompt_tokens"], got["output_tokens"]) == (1207, 33)


def test_an_empty_increment_adds_nothing(cli, write, tmp_path):
    cli("ingest", write(lines(call(0, 9, 4))), "--name", "t")
    (tmp_path / "night").mkdir()
    for log in (
        *map(write, ("", "[]", '{"data": []}', "timestamp,prompt_tokens,output_tokens\n")),
        tmp_path / "night",
    ):
        got = cli("ingest", log, "--name", "t", "--append", "--json").json
        assert (got["version"], got["requests"], got["added"]) == (1, 1, 0)
    assert "No usable request" in cli("ingest", write(""), "--name", "new", "--append", status=2).err
