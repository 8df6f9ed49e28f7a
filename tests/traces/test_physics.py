"""Times and their units, what no model can have done, and looking before storing."""

import shlex

import pytest

from tests.traces.conftest import START, codes, lines
from tracefit.analysis.store.diagnostics import from_released_text

HEADER = "timestamp,prompt_tokens,output_tokens,cached_tokens,ttft_ms,duration_ms\n"
SOUND = [f"{START + 1.013 * n},900,201,128,150,4150\n" for n in range(30)]


@pytest.mark.parametrize(
    ("figures", "code", "kept"),
    [
        ("128,1,4150", "ttft_too_short", (128, None, 4150)),
        ("128,4150,4150", "ttft_is_duration", (128, None, 4150)),
        ("128,4100,4150", "output_too_fast", (128, None, 4150)),
        ("128,,50", "output_too_fast", (128, None, None)),
        ("901,150,4150", "cached_over_prompt", (900, 150, 4150)),
    ],
)
def test_the_impossible_is_named_by_its_line_and_not_kept(read, figures, code, kept):
    frame, reading = read(HEADER + "".join(SOUND) + f"{START + 40.5},900,201,{figures}\n")
    assert codes(reading) == [code]
    assert "log0, line 32" in reading.warnings[0]
    assert frame.select("cached_tokens", "logged_ttft_ms", "logged_e2e_ms").rows() == [
        (128, 150, 4150)
    ] * 30 + [kept]


@pytest.mark.parametrize("time", ["2016-03-14 13:00:00", "2062-03-14 13:00:00", "1970-01-01 00:00:00"])
def test_a_stray_arrival_is_set_aside_and_named(read, time):
    frame, reading = read(
        HEADER + "".join(SOUND[:9]) + f"\n{time},900,201,128,150,4150\n" + "".join(SOUND[9:])
    )
    assert (frame.height, reading.skipped, codes(reading)) == (30, {"stray_time": 1}, ["strays_set_aside"])
    assert "log0, line 12" in reading.warnings[0]


def test_a_quiet_weekend_is_no_stray_arrival(read):
    times = [START + day * 86_400 + 611.3 * n for day in (0, 3) for n in range(20)]
    _, reading = read("timestamp,prompt_tokens,output_tokens\n" + "".join(f"{time},9,4\n" for time in times))
    assert codes(reading) == []


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3, 1e6])
def test_a_duration_s_unit_follows_from_the_speed_of_a_model(read, scale):
    record = {"prompt_tokens": 900, "output_tokens": 201, "latency": 4150 * scale, "ttft": 150 * scale}
    frame, _ = read(lines(*[record] * 3))
    assert frame.select("logged_ttft_ms", "logged_e2e_ms").row(0) == pytest.approx((150, 4150))


def test_a_common_time_wins_over_a_rare_one_and_a_record_s_own_over_its_envelope_s(read):
    records = [{"timestamp": START + 1.5 * n, "prompt_tokens": 9, "output_tokens": 4} for n in range(3)]
    records[1]["retry"] = {"started_at": START + 500}
    for log in (
        lines(*records),
        lines(*({"start_time": START + 900 + n, "items": [r]} for n, r in enumerate(records))),
    ):
        assert read(log)[0]["t_us"].to_list() == [START * 10**6 + 1_500_000 * n for n in range(3)]


def test_mooncake_times_that_would_be_a_flood_as_milliseconds_are_pointed_out(read):
    log = lines(*({"timestamp": 3 * n, "input_length": 9, "output_length": 4} for n in range(9)))
    assert codes(read(log)[1]) == ["time_unit_assumed"]
    assert "333 requests a second" in read(log)[1].warnings[0]
    assert codes(read(log, time_unit="ms")[1]) == []


@pytest.mark.parametrize("column", ["tenant", "customer", "user"])
def test_a_long_name_does_not_drop_the_tenants(read, column):
    frame, _ = read(f"{column},prompt_tokens,output_tokens\nacme,1,1\nBank of New York,2,2\n")
    assert frame["tenant"].to_list() == ["acme", "Bank of New York"]


def test_a_dry_run_shows_how_the_log_is_read_and_stores_nothing(cli, write, store_path):
    log = write(
        "ts,tokens_in,tokens_out,error\n2026-03-14 13:00:01.5,1200,30,\n2026-03-14 13:00:03,9,1,boom\n"
    )
    shown = " ".join(cli("ingest", log, "--dry-run").out.split())
    for part in (
        "(table): 1 requests",
        "prompt_tokens tokens_in",
        "13:00:01.500Z 1200 30",
        "Skipped: 1 failed",
    ):
        assert part in shown
    got = cli("ingest", log, "--dry-run", "--json").json
    assert got["first_requests"] == [
        {"arrived_at": "2026-03-14T13:00:01.500Z", "prompt_tokens": 1200, "output_tokens": 30}
    ]
    assert not store_path.exists()


def test_a_refusal_s_map_line_works_once_it_is_edited(cli, write):
    log = write("Created At,alpha,beta\n2026-03-14 13:00:01.5,1200,30\n")
    line = cli("ingest", log, status=2).err.splitlines()[-1]
    flags = shlex.split(line.replace("COLUMN", "alpha", 1).replace("COLUMN", "beta"))
    assert "arrival=Created At" in flags
    assert cli("ingest", log, *flags, "--json").json["output_tokens"] == 30


@pytest.mark.parametrize("flag", ["--chars-per-token", "--hash-block-size", "--seed", "--max-bad-share"])
def test_each_number_has_a_limit_that_is_named(cli, flag):
    assert "less than" in cli("ingest", "log.csv", flag, 10**30, status=2).err


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (
            "3 of 10 requests have no token counts and are left out, so the real traffic is heavier. Streams",
            "no_token_counts",
        ),
        (
            "The log's clock is coarse: it ticks every 1 s, so the requests of a tick arrive as one "
            "burst, which raises TTFT.",
            "coarse_clock",
        ),
        (
            "2 records were dropped as repeats by their request id, though their times or counts differ. If",
            "ids_not_unique",
        ),
        ("5 requests have the very same time. Check the time column.", "same_time"),
    ],
)
def test_the_released_warnings_are_known_by_their_words(text, code):
    assert from_released_text(text).code == f"trace_{code}"
