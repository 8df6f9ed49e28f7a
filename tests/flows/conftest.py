import json
from datetime import UTC, datetime, timedelta

import httpx
import pytest

from tests.rental.conftest import runpod, trial  # noqa: F401 - fixtures

NIGHTLY = 'trace = "prod"\nsince = "1d"\nuntil = "0s"\nwindow = "busiest:1m"\nconcurrency = 1'


def write_log(path, start, prompt_tokens=20, requests=8):
    """A burst of requests, a second apart."""
    path.parent.mkdir(exist_ok=True)
    rows = (f"{(start + timedelta(seconds=i)).isoformat()},{prompt_tokens},10\n" for i in range(requests))
    path.write_text("timestamp,prompt_tokens,output_tokens\n" + "".join(rows))


def scheduled_for(moment, work):
    """Do `work` within a flow run that was scheduled for `moment`, as one of a backfill is."""
    from prefect import flow, get_client
    from prefect.flow_engine import run_flow
    from prefect.states import Scheduled

    backfill = flow(lambda: work(), name="backfill")
    with get_client(sync_client=True) as client:
        return run_flow(backfill, client.create_flow_run(backfill, state=Scheduled(scheduled_time=moment)))


def hours_ago(hours):
    return datetime.now(UTC) - timedelta(hours=hours)


@pytest.fixture
def api(prefect):
    """`api("artifacts/filter", flow_runs=...)` posts to Prefect's server."""
    return lambda path, **body: (
        httpx.post(f"{prefect}/{path}", json=body, timeout=60).raise_for_status().json()
    )


def table(artifact):
    return json.loads(artifact["data"])
