"""An append reads only what is new, sets a bad file aside, and can replace one day."""

import gzip

import pytest

from tests.store.conftest import DAY_S, prompt_at, write_log
from tracefit import analysis
from tracefit.replay.core.errors import InputError
from tracefit.replay.traces import reading


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs"


@pytest.fixture
def append(logs, monkeypatch):
    """Append the folder, and give the result with the names of the files that were opened."""
    opened, original = [], reading.open_tables
    monkeypatch.setattr(reading, "open_tables", lambda s, *rest: opened.append(s.name) or original(s, *rest))

    def run(**options):
        opened.clear()
        result = analysis.ingest(None, logs, "prod", if_exists="append", **options)
        return result, sorted({name.rpartition("/")[2] for name in opened})

    return run


def day(n, requests=30):
    return range(n * DAY_S, n * DAY_S + requests)


def test_only_new_late_and_grown_files_are_read(logs, append):
    for n in (0, 2):
        write_log(logs / f"{n}.csv", day(n))
    assert append()[1] == ["0.csv", "2.csv"]
    result, opened = append()
    assert (opened, result.version, result.read_before) == ([], 1, 2)
    write_log(logs / "1.csv", day(1))
    write_log(logs / "2.csv", day(2, 40))
    result, opened = append()
    assert (opened, result.requests) == (["1.csv", "2.csv"], 100)
    write_log(logs / "copy.csv", day(1))  # it makes no version, and is remembered all the same
    assert [append()[1] for _ in range(2)] == [["copy.csv"], []]
    analysis.ingest(None, logs / "0.csv", "prod", if_exists="replace")
    result, opened = append()
    assert (opened, result.requests) == (["1.csv", "2.csv", "copy.csv"], 100)


def test_other_options_read_a_file_again(logs, append):
    (logs / "a.csv").write_text(
        "timestamp,prompt_tokens,output_tokens,tenant\n1772323200,5,5,a\n1772323201,6,6,b\n"
    )
    assert [append(tenant=[name])[0].requests for name in "ab"] == [1, 2]


def test_a_bad_file_is_set_aside_until_it_changes(cli, logs, append):
    write_log(logs / "0.csv", day(0))
    whole = gzip.compress(write_log(logs / "1.csv.gz", day(1)).read_bytes())
    (logs / "1.csv.gz").write_bytes(whole[:200])
    first = cli("ingest", logs, "--name", "prod", "--append", "--json", status=1)
    assert (first.json["requests"], first.json["set_aside"]) == (30, [str(logs / "1.csv.gz")])
    write_log(logs / "2.csv", day(2))
    result, opened = append()
    assert (opened, result.requests, result.exit_status) == (["2.csv"], 60, 0)
    assert ["1.csv.gz" in each for each in result.warnings if each.code == "trace_files_set_aside"] == [True]
    (logs / "1.csv.gz").write_bytes(whole)
    result, _ = append()
    assert result.requests == 90 and not any("set aside" in each for each in result.warnings)
    with pytest.raises(InputError, match="has no column nowhere"):  # a wrong option is no fault of the files
        append(map=["prompt_tokens=nowhere"])


@pytest.mark.system
def test_one_day_is_replaced_also_after_another_store_has_appended(cli, sql, tmp_path):
    other, remote = ("--store", tmp_path / "other"), tmp_path / "remote"
    cli("ingest", write_log(tmp_path / "a.csv", [*day(0), *day(1), *day(2)]), "--name", "prod")
    ids = {row["log_id"]: row["request_id"] for row in sql("FROM trace_requests")}
    cli("sync", remote)
    cli("sync", remote, *other)
    cli("ingest", write_log(tmp_path / "b.csv", day(3)), "--name", "prod", "--append", *other)
    cli("sync", *other)
    first_day = ("--name", "prod", "--replace", "--since", "2026-03-01", "--until", "2026-03-02")
    assert "is in the period" in cli("ingest", tmp_path / "b.csv", *first_day, status=2).err
    cli("ingest", write_log(tmp_path / "c.csv", [*range(10, 45), *day(1, 50)]), *first_day)
    assert sql("SELECT span_s FROM traces") == [{"span_s": 2 * DAY_S + 29 - 10}]
    cli("sync")
    seconds = [*range(10, 45), *day(1), *day(2), *day(3)]
    rows = sql("FROM trace_requests ORDER BY arrival_s")
    assert [row["prompt_tokens"] for row in rows] == [*map(prompt_at, seconds)]
    assert sum(ids.get(row["log_id"]) == row["request_id"] for row in rows) == 20 + 60
