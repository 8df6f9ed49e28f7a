"""Files as people save them give the same requests as a clean one, or a question."""

import bz2
import gzip
import json
import lzma
from types import SimpleNamespace

import polars as pl
import pyarrow as pa
import pytest

from tracefit.replay.core.errors import InputError

HEADER = "timestamp,prompt_tokens,output_tokens"
CLEAN = f"{HEADER}\n2026-03-14 13:00:01.5,1200,30\n2026-03-14 13:00:03,45,2000\n"
FIRST_US = 1_773_493_201_500_000  # date -u -d '2026-03-14 13:00:01.5' +%s%6N
WANT = [(FIRST_US, 1200, 30), (FIRST_US + 1_500_000, 45, 2000)]
RECORDS = [{"timestamp": us / 1e6, "prompt_tokens": p, "output_tokens": o} for us, p, o in WANT]


def rows(frame):
    return frame.select("t_us", "prompt_tokens", "output_tokens").rows()


def with_times(first, second):
    return f'{HEADER}\n"{first}",1200,30\n"{second}",45,2000\n'


SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without bom": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.replace("\n", ",é\n").encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("30\n", "30\r\n"),
    "semicolons": CLEAN.replace(",", ";")
    .replace(".5", ",5")
    .replace("1200", "1.200")
    .replace("2000", "2.000"),
    "thousands": CLEAN.replace("1200", '"1,200"').replace("2000", "2\u202f000"),
    "full-width digits": CLEAN.replace("1200", "１２００"),
    "floats": CLEAN.replace("1200", "1200.0").replace("2000", "2e3"),
    "title rows": "Token usage, March,\n,,\n\n" + CLEAN,
    "blank rows": CLEAN.replace("30\n", "30\n\n,,\n"),
    "lines of spaces": CLEAN.replace("30\n", "30\n  \n \n"),
    "header case": CLEAN.replace(HEADER, "TIMESTAMP, Prompt Tokens ,outputTokens"),
    "two files joined": CLEAN.replace("30\n", f"30\n{HEADER}\n"),
    "unsorted": "\n".join(CLEAN.splitlines()[i] for i in (0, 2, 1)),
    "cut off": CLEAN + "2026-03-14 13:00:09,4",
    "cut off in a quote": CLEAN + '2026-03-14 13:00:09,4,"1',
    "gzip": gzip.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "bzip2": bz2.compress(CLEAN.encode(), 1),
    "xz": lzma.compress(CLEAN.encode()),
    "epoch s": with_times("1773493201.5", "1773493203"),
    "epoch s, decimal comma": with_times("1773493201,5", "1773493203"),
    "epoch ms": with_times(1773493201500, 1773493203000),
    "epoch us": with_times(1773493201500000, 1773493203000000),
    "epoch ns": with_times(1773493201500000000, 1773493203000000000),
    "zones": with_times("2026-03-14T15:00:01.5+02:00", "2026-03-14 08:00:03 -0500"),
    "day first": with_times("14.03.2026 13:00:01,5", "14/03/26 13:00:03"),
    "month first": with_times("3/14/2026 1:00:01.5 PM", "3/14/2026, 1:00:03 pm"),
    "month names": with_times("14/Mar/2026:14:00:01.5 +0100", "Sat, 14 March 2026 13:00:03 GMT"),
    "date and time apart": CLEAN.replace("timestamp", "date,time").replace(" ", ","),
    "json lines": "".join(json.dumps(record) + "\r\n\r\n" for record in RECORDS).encode("utf-8-sig"),
    "json lines cut off": "".join(json.dumps(record) + "\n" for record in RECORDS) + '{"timestamp": 17',
    "json array": json.dumps(RECORDS, indent=2),
    "json envelope": json.dumps({"calls": RECORDS, "next_token": None}),
}


@pytest.mark.parametrize("kind", SAVED)
def test_a_resaved_file_gives_the_clean_requests(read, kind):
    assert rows(read(SAVED[kind])[0]) == WANT


def test_parquet_with_typed_and_nested_columns(read, tmp_path):
    pl.DataFrame(
        {
            "ts": pl.Series([us for us, _, _ in WANT]).cast(pl.Datetime("us", "Asia/Tokyo")),
            "usage": [{"input_tokens": p, "output_tokens": o} for _, p, o in WANT],
        }
    ).write_parquet(path := tmp_path / "it's [1].parquet")
    assert rows(read(path)[0]) == WANT


@pytest.mark.parametrize(
    ("log", "flag", "answer", "gap_us"),
    [
        (with_times("03/04/2026 10:00", "04/04/2026 10:00"), "--date-order", {"date_order": "dmy"}, 86400e6),
        (with_times(0, 1500), "--time-unit", {"time_unit": "ms"}, 1.5e6),
        (with_times(46095.5, 46095.75), "--time-unit", {"time_unit": "excel"}, 21600e6),
        (
            "time_s;prompt_tokens;output_tokens\n1,500;5;5\n2,750;5;5",
            "--decimal",
            {"decimal": "comma"},
            1.25e6,
        ),
    ],
)
def test_an_ambiguous_file_asks_for_a_flag_by_name(read, log, flag, answer, gap_us):
    with pytest.raises(InputError, match=flag):
        read(log)
    assert read(log, **answer)[0]["t_us"].diff()[1] == gap_us


def test_a_zone_applies_only_to_times_that_state_none(read):
    frame, _ = read(with_times("2026-03-14 14:00:01.5", "2026-03-14T13:00:03Z"), timezone="Europe/Paris")
    assert rows(frame) == WANT


def test_epoch_times_that_a_spreadsheet_rounded_are_refused(read):
    with pytest.raises(InputError, match="rounded"):
        read(with_times("1.77349E+12", "1.77349E+12"))


@pytest.mark.parametrize("extra", ["", "\n", '2026-03-14 13:00:04,1,1,"two\nlines"\n'])
def test_bad_csv_lines_are_listed_by_their_line_in_the_file(read, extra):
    good = "2026-03-14 13:00:01,10,10,x\n"
    bad = ["2026-03-14 13:00:02,10\n", "soon,10,10,x\n", "2026-03-14 13:00:02,1.5,1,x\n", good[:-1] + ",y\n"]
    frame, reading = read(f"{HEADER},note\n{extra}" + "".join(good * 25 + line for line in bad))
    shift = 1 + extra.count("\n")
    reasons = ["malformed", "bad_time", "bad_count", "malformed"]
    assert [(b.line, b.reason) for b in reading.bad_lines] == [
        (26 * n + shift, reason) for n, reason in enumerate(reasons, 1)
    ]
    assert frame.height == 100 + bool(extra.strip())


def test_a_stray_quote_costs_one_line_and_not_those_after_it(read):
    good = "2026-03-14 13:00:01,10,10\n"
    frame, reading = read(f'{HEADER}\n{good * 3}2026-03-14 13:00:01,"10,10\n{good * 30}')
    assert (frame.height, [bad.line for bad in reading.bad_lines]) == (33, [5])


def test_bad_json_lines_are_listed_without_their_text(cli, write):
    good = json.dumps(RECORDS[0]) + "\n"
    log = write(good * 30 + '\n{"prompt": "a secret\n' + good * 30 + "[]\n")
    result = cli("ingest", log, "--json")
    assert [bad["line"] for bad in result.json["bad_lines"]] == [32, 63]
    assert f"{log}, line 32" in result.err
    assert "secret" not in result.out + result.err


def test_too_many_bad_lines_store_nothing(cli, sql, write):
    log = write(CLEAN + "x,y,z\n" * 2)
    assert "2 of 4 records are bad" in cli("ingest", log, status=2).err
    assert sql("FROM parts.trace_requests") == []
    assert cli("ingest", log, "--max-bad-share", 0.5, "--json").json["skipped"] == {"bad_count": 2}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "No usable request"),
        (HEADER, "No usable request"),
        ("1,2,3\n4,5,6\n", "no row of column names"),
        ("[" * 100_000 + "]" * 100_000, "too deeply"),
        ('{"a":' * 100_000 + "1" + "}" * 100_000, "too deeply"),
        (json.dumps(RECORDS, indent=1)[:-20], "not valid JSON at line 10"),
        (gzip.compress(CLEAN.encode())[:-12], "whole and readable"),
        (b"PK\x03\x04 workbook", "save it as CSV"),
        (b"PAR1 and no more", "not a whole Parquet"),
        (bytes(range(256)) * 9, "log0"),
    ],
    ids=range(10),
)
def test_what_is_no_log_is_refused_with_the_cause(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_line_past_the_limit_is_refused(read, monkeypatch, pack):
    monkeypatch.setattr("tracefit.replay.traces.sources.MAX_DOCUMENT_BYTES", 1 << 20)
    with pytest.raises(InputError, match="line over the limit of 1 MB"):
        read(pack(CLEAN.encode() + b"x" * (4 << 20)))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-32"])
def test_a_name_keeps_its_letters_however_late_it_comes(read, encoding):
    log = "tenant,prompt_tokens,output_tokens\n" + "acme,1,1\n" * 9000 + "Müller,2,2\nMöller,3,3\n"
    assert read(log.encode(encoding))[0]["tenant"][-2:].to_list() == ["Müller", "Möller"]


@pytest.mark.parametrize("pack", [gzip.compress, lambda log: log.decode().encode("utf-16")])
def test_unpacking_stops_before_it_fills_the_disk(read, write, tmp_path, monkeypatch, pack):
    log, least_free = write(pack(CLEAN.encode() + b"2026-03-14 13:00:03,45,2000\n" * 400_000)), [8 << 20]

    def disk_of_8_mb(folder):
        least_free.append((8 << 20) - sum(file.stat().st_size for file in folder.iterdir()))
        return SimpleNamespace(free=least_free[-1])

    monkeypatch.setattr("shutil.disk_usage", disk_of_8_mb)
    with pytest.raises(InputError, match="half of the free space"):
        read(log)
    assert min(least_free) >= 2 << 20
    assert list(tmp_path.iterdir()) == [log]
