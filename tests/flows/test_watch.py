"""A week of backfilled nights on a real Prefect server, with logs in a bucket and the guide's automation."""

import json
import os
import re
from collections import Counter
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
import yaml

from tests.flows.conftest import scheduled_for
from tests.traces.buckets import proxy, serving
from tests.waiting import wait_for
from tracefit.analysis import Question
from tracefit.flows import watch_flow

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("prefect")]
ROOT, FIRST = Path(__file__).parents[2], datetime(2026, 3, 1, tzinfo=UTC)
# A reply of 100 tokens takes 2 s, and a replica runs four at once. So today's two hold 4 requests a second.
QUESTION = {
    "trace": "watched",
    "model": "llama-3.1-8b",
    "gpu": ["H100-SXM"],
    "e2e_ms": 3500,
    "headroom": 0,
    "current": "2xH100-SXM --routing least-loaded",
    "flags": {"step_ms": 20, "max_num_seqs": 4, "max_num_batched_tokens": 2048, "tensor_parallel_size": 1},
}
NIGHTS = {14: None, 15: "slo-missed", 16: "drift", 17: "incomplete", 18: "simulator-off"}
NIGHTS |= {19: "cheapest-changed", 20: "runs-out"}  # the last completes the third week


def files_of(day):
    """Ten requests an hour, and a peak at noon that grows by 12% a week. It is in five files."""
    made_for, count = NIGHTS.get(day), round(600 * 2.3 * 1.12 ** (day // 7))
    peak_s = 1200 if day >= 19 else 600  # at half the rate, one replica is enough
    seconds = sorted([*range(7, 86_400, 360), *(43_200 + i * peak_s / count for i in range(count))])
    files = ["timestamp_start,prompt_tokens,output_tokens,duration_ms\n"] * 5
    for second in seconds:
        slow = made_for == "slo-missed" and second // 3600 == 20
        duration_ms = 9000 if slow else 2600 if made_for == "simulator-off" else 2020
        at = FIRST + timedelta(days=day, seconds=second)
        files[int(second * 5 // 86_400)] += (
            f"{at.isoformat()},{40 if made_for == 'drift' else 20},100,{duration_ms}\n"
        )
    return files[:4] if made_for == "incomplete" else files


class Channel(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.posts.append(json.loads(self.rfile.read(int(self.headers["content-length"])))["text"])
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


def test_each_file_is_read_once_and_each_night_raises_its_own_event(api, cli, sql, s3, monkeypatch, tmp_path):
    (earlier := tmp_path / "earlier.csv").write_text(
        files_of(0)[0].partition("\n")[0]
        + "\n"
        + "".join(f.partition("\n")[2] for d in range(14) for f in files_of(d))
    )
    cli("ingest", earlier, "--name", "watched")
    s3.create_bucket(Bucket="logs")
    downloads = Counter()
    with proxy(os.environ["AWS_ENDPOINT_URL_S3"]) as counting, serving(Channel) as channel:
        counting.fault = lambda method, path: downloads.update(
            [path] if method == "GET" and path.endswith(".csv") else []
        )
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", counting.url)
        monkeypatch.setenv("CHAT_WEBHOOK_URL", channel.url)
        channel.posts = []
        exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "nightly.md").read_text(), re.DOTALL)[1], {})
        for day in NIGHTS:
            files = {f"{day}-{number}.csv": text for number, text in enumerate(files_of(day))}
            files |= {"17-4.csv": "timestamp_start,prompt_tokens,output_tokens\n"} if day == 17 else {}
            for name, text in files.items():
                s3.put_object(Bucket="logs", Key=f"vllm/{name}", Body=text)
            night = FIRST + timedelta(days=day + 1, hours=3)
            keep_days = 15 if day == 20 else None
            last = scheduled_for(
                night, lambda keep=keep_days: watch_flow(QUESTION, ["s3://logs/vllm/"], keep_days=keep)
            )
        expected = [(f"{FIRST + timedelta(day):%Y-%m-%d}", kind) for day, kind in NIGHTS.items() if kind]
        rows = sql("SELECT day::VARCHAR AS day, unnest(alerts) AS kind FROM plan_history ORDER BY day")
        assert [tuple(row.values()) for row in rows] == expected
        wait_for(lambda: len(channel.posts) == len(expected))
    assert len(downloads) == 35 and set(downloads.values()) == {1}
    wanted = {"event": {"prefix": ["tracefit.watch."]}}
    wait_for(
        lambda: api("events/filter", filter=wanted)["total"] >= len(expected)
    )  # they are stored in batches
    events = api("events/filter", filter=wanted)["events"]
    assert sorted((each["payload"]["day"], each["event"].rpartition(".")[2]) for each in events) == expected
    assert sorted(channel.posts) == sorted(
        "{trace}, {day}: {summary}".format(**each["payload"]) for each in events
    )
    warnings = {
        each["message"] for each in api("logs/filter", logs={"level": {"ge_": 30}}, sort="TIMESTAMP_DESC")
    }
    assert events[-1]["payload"]["summary"] in warnings

    assert last["weekly_growth_pct"] == pytest.approx(12, abs=3)
    # From 2.89 a second in the third week, 12% a week comes to 4 in 20 days. Uneven arrivals queue sooner.
    assert (FIRST + timedelta(21)).date() <= last["runs_out_on"] <= (FIRST + timedelta(17 + 20)).date()
    assert [row["replicas"] for row in sql("FROM plan_history ORDER BY day")] == [2, 2, 2, None, 2, 1, 1]
    assert sql("SELECT round(prompt_mean_change_pct) AS pct FROM drift_history WHERE drifted") == [
        {"pct": 100}
    ]
    assert sql("SELECT first_at::DATE::VARCHAR AS day FROM traces") == [{"day": "2026-03-07"}]


def test_the_deployments_question_is_one_that_a_plan_takes():
    (watch,) = (
        d for d in yaml.safe_load((ROOT / "prefect.yaml").read_text())["deployments"] if d["name"] == "watch"
    )
    assert isinstance(watch_flow.validate_parameters(watch["parameters"])["question"], Question)
