"""Any format gives the same totals inside any container that can hold it."""

import bz2
import csv
import gzip
import io
import json
import lzma
from datetime import date, time
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tracefit.replay.core.errors import InputError

LOGS = Path(__file__).parents[1] / "data" / "logs"
EXPECTED = {
    folder / name: want
    for folder in (LOGS, LOGS / "field", LOGS / "more")
    for name, want in json.loads((folder / "expected.json").read_text())["files"].items()
    if want.get("usable_requests") and "or_refuse" not in want and not name.endswith(".xlsx")
}
SHIPPED = "2026-03-09T00:00:{:02}.000000001Z"  # a week late, so that a time from the envelope would show


def records_of(path):
    """A file's lines of text, or its records. A JSON document is one record, which holds the others."""
    text = path.read_text()
    if path.suffix == ".log":
        return text.splitlines()
    if path.suffix == ".csv":
        return list(csv.DictReader(io.StringIO(text)))
    values, decoder = [], json.JSONDecoder()
    while text := text.lstrip():
        value, end = decoder.raw_decode(text)
        values += value if isinstance(value, list) else [value]
        text = text[end:]
    return values


def line(value):
    return value if isinstance(value, str) else json.dumps(value)


def jsonl(values):
    return "".join(line(value) + "\n" for value in values)


def shipped(values):
    return [(SHIPPED.format(n % 60), line(value)) for n, value in enumerate(values)]


def flat(record, above=""):
    cells = {}
    for key, value in record.items():
        cells |= flat(value, f"{above}{key}.") if isinstance(value, dict) and value else {above + key: value}
    return cells


def grid(records):
    """A header and rows, with JSON in the cells of nested values."""
    names = list(dict.fromkeys(key for record in records for key in record))
    rows = ([record.get(name) for name in names] for record in records)
    return names, [[line(cell) if isinstance(cell, dict | list) else cell for cell in row] for row in rows]


def as_csv(records, **dialect):
    names, rows = grid(records)
    csv.writer(text := io.StringIO(), **dialect).writerows([names, *rows])
    return text.getvalue()


def as_workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def as_sheet(records):
    names, rows = grid(records)
    # A spreadsheet keeps 15 digits of a number, so longer ones are text.
    rows = [[str(cell) if type(cell) is int and cell > 1e15 else cell for cell in row] for row in rows]
    return as_workbook(Log=[["Export"], [], names, *rows])


def as_parquet(records):
    names, rows = grid(records)
    columns = {
        name: [row[n] if row[n] is None else line(row[n]) for row in rows] for n, name in enumerate(names)
    }
    pq.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


def query_result(layout):
    return lambda records: json.dumps(layout(*grid(records)), indent=1)


def document(layout):
    return lambda values: json.dumps(layout(values), indent=1)


def otlp_logs(values):
    logs = [{"timeUnixNano": "1773014400000000000", "body": {"stringValue": line(each)}} for each in values]
    return {"resourceLogs": [{"scopeLogs": [{"logRecords": logs}]}]}


# Those that hold lines hold any format.
OF_LINES = {
    "kubectl": lambda values: jsonl(f"[pod/a-1/b] {at} {text}" for at, text in shipped(values)),
    "compose": lambda values: jsonl(f"gateway-1  | {line(value)}" for value in values),
    "cri": lambda values: jsonl(f"{at} stdout F {text}" for at, text in shipped(values)),
    "docker": lambda values: jsonl(
        {"log": text + "\n", "stream": "stderr", "time": at} for at, text in shipped(values)
    ),
    "cloudwatch": document(
        lambda values: {"events": [{"timestamp": 1773014400000, "message": line(each)} for each in values]}
    ),
    "insights": document(
        lambda values: {
            "results": [
                [{"field": "@timestamp", "value": at}, {"field": "@message", "value": text}]
                for at, text in shipped(values)
            ],
            "status": "Complete",
        }
    ),
    "loki": document(
        lambda values: {
            "status": "success",
            "data": {
                "result": [
                    {"stream": {"app": "a"}, "values": [["1773014400000000000", line(v)] for v in values]}
                ]
            },
        }
    ),
    "splunk": lambda values: jsonl({"result": {"_time": at, "_raw": text}} for at, text in shipped(values)),
    "cloud logging": document(
        lambda values: [
            {
                "severity": "ERROR",
                "timestamp": SHIPPED.format(0),
                "textPayload" if isinstance(v, str) else "jsonPayload": v,
            }
            for v in values
        ]
    ),
    "otlp logs": document(otlp_logs),
    "csv of lines": lambda values: as_csv(
        [{"@timestamp": at, "@message": text} for at, text in shipped(values)]
    ),
    "parquet of lines": lambda values: as_parquet(
        [{"time": at, "log": text} for at, text in shipped(values)]
    ),
}
OF_DOCUMENTS = {
    "json lines": jsonl,
    "array": document(list),
    "indented": lambda records: "\n".join(json.dumps(record, indent=2) for record in records),
    "page": document(lambda records: {"success": True, "data": records, "next_token": "x"}),
    "pages": lambda records: jsonl({"items": records[n : n + 3]} for n in range(0, len(records), 3)),
    "search": document(
        lambda records: {"timed_out": False, "hits": {"hits": [{"_id": "1", "_source": r} for r in records]}}
    ),
}
# These hold records with no others inside.
OF_ROWS = {
    "csv": as_csv,
    "flat csv": lambda records: as_csv(list(map(flat, records)), delimiter=";"),
    "workbook": as_sheet,
    "parquet": as_parquet,
    "one key down": lambda records: jsonl({"host": "a", "payload": record} for record in records),
    "log analytics": query_result(
        lambda names, rows: {"tables": [{"columns": [{"name": name} for name in names], "rows": rows}]}
    ),
    "pandas split": query_result(
        lambda names, rows: {"columns": names, "index": [*range(len(rows))], "data": rows}
    ),
    "bigquery": query_result(
        lambda names, rows: {
            "schema": {"fields": [{"name": name, "type": "STRING"} for name in names]},
            "rows": [{"f": [{"v": cell if cell is None else line(cell)} for cell in row]} for row in rows],
        }
    ),
}
CONTAINERS = OF_LINES | OF_DOCUMENTS | OF_ROWS
NESTED = ("otel_genai.jsonl", "mlflow_traces.jsonl", "aibrix_workload.jsonl")
PACKINGS = [
    bytes,
    gzip.compress,
    bz2.compress,
    lzma.compress,
    lambda data: pa.compress(data, "zstd", asbytes=True),
]


def holders(path):
    if path.suffix == ".log":
        return list(OF_LINES)
    return list(OF_LINES | OF_DOCUMENTS if path.suffix == ".json" or path.name in NESTED else CONTAINERS)


def check(read, path, content):
    frame, reading = read(content)
    want, times = EXPECTED[path], frame["t_us"]
    got = frame.height, frame["prompt_tokens"].sum(), frame["output_tokens"].sum()
    assert got == (want["usable_requests"], want["prompt_tokens"], want["output_tokens"])
    if want["span_s"]:
        assert (times[-1] - times[0]) / 1e6 == pytest.approx(want["span_s"], abs=1e-5)
    assert not reading.bad_lines


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_no_container_encoding_or_compression_changes_the_totals(read, data):
    path = data.draw(st.sampled_from(list(EXPECTED)))
    content = CONTAINERS[data.draw(st.sampled_from(holders(path)))](records_of(path))
    if isinstance(content, str) and data.draw(st.booleans()) and content.startswith(("[pod", "gateway")):
        content = CONTAINERS[data.draw(st.sampled_from(list(OF_LINES)))](content.splitlines())
    if isinstance(content, str):
        content = content.replace("\r\n", "\n").replace("\n", data.draw(st.sampled_from(["\n", "\r\n"])))
        content = content.encode(data.draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])))
    check(read, path, data.draw(st.sampled_from(PACKINGS))(content))


@pytest.mark.system
@pytest.mark.parametrize("path", EXPECTED, ids=lambda path: path.name)
def test_each_format_in_every_fourth_container(read, subtests, path):
    """Formats take turns, so that each container meets about ten."""
    for container in [*holders(path)][[*EXPECTED].index(path) % 4 :: 4]:
        with subtests.test(container):
            check(read, path, CONTAINERS[container](records_of(path)))


MARCH = [
    ["Date", "Time", "Input Tokens", "Output Tokens"],
    [date(2026, 3, 14), time(13, 0, 1, 500_000), 1200, 30.0],
]
APRIL = [MARCH[0], [date(2026, 4, 1), time(0, 0), "45", 2000]]


def test_a_workbook_s_sheets_of_one_layout_are_all_read_and_others_are_asked_about(read):
    frame, _ = read(as_workbook(Notes=[["Exported by", "ops"]], March=MARCH, April=APRIL))
    # date -u -d '2026-03-14 13:00:01.5' +%s%6N, and the same for 2026-04-01
    assert frame.rows() == [(1_773_493_201_500_000, 1200, 30), (1_775_001_600_000_000, 45, 2000)]
    mixed = as_workbook(Summary=[["Team", "Input Tokens", "Output Tokens"], ["a", 9, 9]], March=MARCH)
    with pytest.raises(InputError, match=r"Summary, March.*--sheet"):
        read(mixed)
    assert read(mixed, sheet="march")[0]["prompt_tokens"].to_list() == [1200]
    with pytest.raises(InputError, match="It has: Summary, March"):
        read(mixed, sheet="May")


def test_a_spreadsheet_s_total_row_is_no_request(read):
    rows = [
        ["Team", "Input Tokens", "Output Tokens"],
        *(["a", n, 7] for n in (90, 20, 50, 30)),
        ["", 190, 28],
    ]
    frame, reading = read(as_workbook(Log=rows))
    assert (frame["prompt_tokens"].sum(), reading.skipped) == (190, {"total_row": 1})


def test_an_application_s_text_log_gives_its_records_at_their_lines_times(read):
    log = (
        "Starting up, please wait\n"
        '2026-03-14 13:00:01,500 INFO usage {"prompt_tokens": 1200, "completion_tokens": 30} done\n'
        "2026-03-14 13:00:02,000 INFO GET /health\n"
        "2026-03-14 13:00:03,000 INFO usage {'prompt_tokens': 45, 'completion_tokens': 2000, 'user': None}\n"
        "2026-03-14 13:00:04,000 INFO CompletionUsage(completion_tokens=5, prompt_tokens=6)\n"
        '2026-03-14 13:00:05,000 INFO usage {"prompt_tokens": 12\n'
    )
    frame, reading = read(log)
    assert frame.select(frame["t_us"] - 1_773_493_200_000_000, "prompt_tokens", "output_tokens").rows() == [
        (1_500_000, 1200, 30),
        (3_000_000, 45, 2000),
        (4_000_000, 6, 5),
    ]
    assert reading.skipped == {"not_generation": 2, "malformed": 1}
    assert [bad.line for bad in reading.bad_lines] == [6]


@pytest.mark.parametrize(
    "layout",
    [
        {"run 1": {"input_tokens": 5, "output_tokens": 1}, "run 2": {"input_tokens": 7, "output_tokens": 2}},
        {"input_tokens": [5, 7], "output_tokens": [1, 2], "percentiles": [50, 90, 99]},
        {
            "total_input_tokens": 12,
            "total_output_tokens": 3,
            "requests": [{"input_tokens": 5, "output_tokens": 1}, {"input_tokens": 7, "output_tokens": 2}],
        },
    ],
    ids=["by id", "by column", "beside their sum"],
)
def test_a_document_is_never_taken_for_one_request(read, layout):
    assert read(json.dumps(layout))[0].select("prompt_tokens", "output_tokens").rows() == [(5, 1), (7, 2)]


def test_a_path_for_map_may_still_begin_at_the_envelope(read):
    log = jsonl({"labels": {"team": "x"}, "zone": "eu", "jsonPayload": {"a": n, "b": 2}} for n in (1, 3))
    frame, _ = read(log, map=["prompt_tokens=jsonPayload.a", "output_tokens=b", "tenant=labels.team"])
    assert frame.select("prompt_tokens", "tenant").rows() == [(1, "x"), (3, "x")]
