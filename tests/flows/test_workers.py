"""Workers whose disks do not last, with the store on an S3 server."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
from prefect import get_client
from prefect.deployments import run_deployment
from prefect.types.entrypoint import EntrypointType

from tests.flows.conftest import NIGHTLY, hours_ago, write_log
from tests.flows.test_deployments import process_template
from tests.rental.conftest import RENTED, assert_counted_once
from tests.waiting import wait_for
from tracefit.analysis.experiments.execution import Execution
from tracefit.analysis.store import open_store
from tracefit.analysis.store.syncing import sync
from tracefit.flows.experiment import experiment_flow
from tracefit.flows.nightly import nightly_flow
from tracefit.flows.reap import reap_flow
from tracefit.replay.rental.runpod import RunPod

pytestmark = pytest.mark.system
REMOTE = "s3://stores/tracefit"


def test_two_workers_with_empty_disks_lose_nothing_over_three_nights(
    api, trial, server, s3, cli, sql, tmp_path
):
    s3.create_bucket(Bucket="stores")
    path = trial.write(f'kind = "url"\nurl = "{server.url}"', "", None, NIGHTLY)
    workers, deployments = {}, {}

    def stop(worker):
        worker.send_signal(signal.SIGINT)
        worker.wait(60)

    def ended(flow_run_id):
        time.sleep(1)
        with get_client(sync_client=True) as client:  # it tries again when the server's database is busy
            state = client.read_flow_run(flow_run_id).state
        return state.is_final() and state

    with ExitStack() as stack:
        for name in ("east", "west"):
            api("work_pools/", name=name, type="process", base_job_template=process_template())
            deployments[name] = nightly_flow.to_deployment(
                name, work_pool_name=name, entrypoint_type=EntrypointType.MODULE_PATH
            ).apply()
            (tmp_path / name).mkdir()
            env = os.environ | {
                "TRACEFIT_STORE": str(tmp_path / name / "store"),
                "PREFECT_WORKER_QUERY_SECONDS": "1",
            }
            words = [sys.executable, "-m", "prefect", "worker", "start", "--pool", name]
            workers[name] = subprocess.Popen(words, env=env, cwd=tmp_path / name, stdin=subprocess.DEVNULL)
            stack.callback(stop, workers[name])
        # The first night pins the requests of the check. On the others, both workers run at once.
        for night, names in enumerate((["east"], ["east", "west"], ["east", "west"])):
            started = []
            for index, name in enumerate(names):
                log = tmp_path / "logs" / f"{night}-{name}.csv"
                write_log(log, hours_ago(20 - 5 * night - index), prompt_tokens=20 + 2 * night + index)
                parameters = {"file": str(path), "logs": [str(log)], "remote": REMOTE}
                started.append(run_deployment(deployments[name], parameters=parameters, timeout=0).id)
            for name, flow_run in zip(names, started, strict=True):
                done = wait_for(lambda flow_run=flow_run: ended(flow_run), 400)
                # On a busy machine a check may find a run slow. That fails the flow, once all is stored.
                message = done.message or ""
                assert done.is_completed() or re.search("Regression|not judged", message), message
                shutil.rmtree(tmp_path / name / "store")

    cli("sync", REMOTE, "--pull")
    cli("doctor")
    logged = "SELECT prompt_tokens, count(*) AS n FROM trace_requests WHERE trace = 'prod' GROUP BY 1"
    assert sorted(tuple(row.values()) for row in sql(logged)) == [
        (tokens, 8) for tokens in (20, 22, 23, 24, 25)
    ]
    runs = sql("""
        SELECT execution, count(DISTINCT run_id) AS runs, count(*) AS tokens
        FROM runs JOIN tokens USING (run_id) GROUP BY ALL ORDER BY ALL""")
    assert [tuple(row.values()) for row in runs] == [*((n, 1, 80) for n in range(1, 6)), (None, 5, 400)]
    unlike = """
        SELECT 1 FROM runs AS r JOIN requests AS q USING (run_id)
        LEFT JOIN trace_version_requests AS t
            ON (t.trace, t.version, t.request_id) = (r.trace, r.trace_version, q.request_id)
        WHERE t.prompt_tokens IS DISTINCT FROM q.prompt_tokens"""
    assert sql(unlike) == []
    checks = sql(
        "SELECT DISTINCT started_at, history, client_late "
        "FROM checks JOIN run_summary USING (run_id, started_at) ORDER BY 1"
    )
    usable = sum(
        not check["client_late"] for check in checks[:3]
    )  # a late client keeps a run out of the history
    assert checks[0]["history"] == 0 and min(check["history"] for check in checks[3:]) >= usable


def test_another_worker_knows_of_a_lease_before_the_provider_does(
    prefect, no_report, trial, runpod, sql, cli, tmp_path, monkeypatch
):
    remote, create, seen = str(tmp_path / "remote"), RunPod.create, []

    def watched(*args, **options):
        sync(other := open_store(tmp_path / "other"), remote, push=False)
        seen.extend(other.query("SELECT ending FROM leases")["ending"])
        return create(*args, **options)

    def with_a_reaper_elsewhere(*args):
        seen.extend(row["action"] for row in reap_flow.fn(store=tmp_path / "reaper", remote=remote))
        return run_position(*args)

    run_position = Execution.run_position
    monkeypatch.setattr(RunPod, "create", watched)
    monkeypatch.setattr(Execution, "run_position", with_a_reaper_elsewhere)
    experiment_flow(trial.write(RENTED), tmp_path / "worker", remote=remote)
    assert seen == [None, "kept"]  # before the first position there is no machine yet
    cli("sync", remote)
    assert_counted_once(sql)
    assert sql("SELECT ending FROM leases") == [{"ending": "finished"}]
