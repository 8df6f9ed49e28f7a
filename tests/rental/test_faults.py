"""After each fault no machine or process is left, finished positions are there, and a resume completes."""

import resource
import shutil
import signal
import subprocess
import time

import psutil
import pytest
from prefect.client.orchestration import get_client
from prefect.states import Cancelling, Scheduled

from tests.rental.conftest import RENTED, assert_counted_once
from tests.rental.runpod import H100, H100_PCIE, OLD_DRIVER
from tests.waiting import TRACEFIT, wait_for
from tracefit.replay.rental import leases, provider

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("no_report")]


@pytest.fixture
def recovers(trial, runpod, cli, sql):
    """Check what a fault left behind, resume, and return what that printed."""

    def check(*, done, endings, but=(), **changes):
        wait_for(lambda: not runpod.pods and not trial.processes(but))
        assert_counted_once(sql, positions=done)
        trial.release()
        result = cli("run", trial.write(**changes), "--resume", "--json")
        assert_counted_once(sql)
        assert [lease["ending"] for lease in sql("FROM leases")] == endings
        assert sql("SELECT execution, positions_done FROM experiments") == [
            {"execution": 1, "positions_done": 2}
        ]
        assert not runpod.pods and runpod.most_at_once == 1
        return result.json

    return check


def state_of(flow_run_id):
    with get_client(sync_client=True) as client:
        return client.read_flow_run(flow_run_id).state.type.value


@pytest.mark.parametrize(
    ("number", "ending", "as_a_flow"),
    [
        pytest.param(signal.SIGINT, "interrupted", True, id="Ctrl-C in a flow"),
        pytest.param(signal.SIGTERM, "interrupted", False, id="SIGTERM"),
        pytest.param(signal.SIGKILL, "watchdog", False, id="kill -9"),
    ],
)
def test_a_signal(trial, sql, recovers, request, number, ending, as_a_flow):
    if as_a_flow:  # a flow gets SIGTERM in the test of Prefect's cancellation
        request.getfixturevalue("prefect")
    process = trial.start_held(trial.write())
    process.send_signal(number)
    errors = process.communicate()[1]
    assert process.returncode != 0 and "Traceback" not in errors, errors
    rows = recovers(done=1, endings=[ending, "finished"])["comparisons"]
    assert [run["status"] for run in sql("FROM runs ORDER BY started_at")] == [
        "complete",
        "interrupted",
        "complete",
    ]
    assert all("ran on different machines" in " ".join(row["reasons"]) for row in rows)
    assert not any("void" in " ".join(row["reasons"]) for row in rows)


def test_kill_9_while_the_provider_is_still_creating(trial, runpod, sql, monkeypatch):
    create = runpod.create

    def slow_create(order):
        process.kill()
        time.sleep(3)  # the watchdog's first look finds nothing
        return create(order)

    monkeypatch.setattr(runpod, "create", slow_create)
    process = subprocess.Popen([*TRACEFIT, "run", trial.write()])
    process.wait()
    wait_for(lambda: runpod.orders and not runpod.pods and not trial.processes())
    assert sql("SELECT machine_id, ending FROM leases") == [{"machine_id": "pod1", "ending": "watchdog"}]


def test_prefect_cancellation_under_serve(trial, prefect, recovers):
    trial.hold()
    serving = subprocess.Popen([*TRACEFIT, "serve", trial.write(), "--json"], stdout=subprocess.PIPE)
    try:
        assert b'["tracefit-nightly/trial", "tracefit-reap/trial"]' in serving.stdout.readline()
        flow_run = run_deployment("tracefit-nightly/trial")
        trial.wait_until_held()
        with get_client(sync_client=True) as client:
            client.set_flow_run_state(flow_run, Cancelling())
        wait_for(lambda: state_of(flow_run) == "CANCELLED")
    finally:
        serving.send_signal(signal.SIGINT)
        serving.communicate(timeout=60)
    recovers(done=1, endings=["interrupted", "finished"])


def run_deployment(name):
    from prefect.exceptions import ObjectNotFound

    with get_client(sync_client=True) as client:

        def deployment():
            try:
                return client.read_deployment_by_name(name)
            except ObjectNotFound:
                return None

        return client.create_flow_run_from_deployment(wait_for(deployment).id, state=Scheduled()).id


def test_vllm_dying(trial, cli, sql, prefect, recovers):
    (trial.folder / "die").touch()
    assert "illegal memory access" in cli("run", trial.write(), status=1).err
    assert state_of(sql("FROM experiments")[0]["flow_run_id"]) == "FAILED"
    recovers(done=1, endings=["failed", "finished"])


def test_the_provider_taking_the_machine_away_costs_only_that_position(trial, runpod, sql):
    process = trial.start_held(trial.write())
    runpod.remove("pod1")
    trial.release()
    errors = process.communicate()[1]
    assert process.returncode == 0 and "The provider has stopped" in errors, errors
    assert_counted_once(sql)
    assert [lease["ending"] for lease in sql("FROM leases")] == ["failed", "finished"]
    assert len(trial.starts()) == 3 and not runpod.pods


def test_machines_that_never_boot(trial, runpod, cli, sql, recovers):
    runpod.never_boots = {H100}
    assert "did not come up" in cli("run", trial.write(f"{RENTED}\nboot_timeout = 1"), status=1).err
    for lease in sql("FROM leases"):
        assert lease["billed_s"] >= 1 and (lease["ready_at"], lease["measured_s"]) == (None, 0)
    runpod.never_boots = set()
    recovers(done=0, endings=[*["never_booted"] * 3, "finished"])


def test_old_drivers_are_the_machines_fault_whether_the_pod_or_vllm_finds_out(trial, runpod, cli, sql):
    runpod.bad_pods = {"pod1"}
    (trial.folder / "log-pod2").write_text(
        "RuntimeError: The NVIDIA driver on your system is too old (found version 12040)."
    )
    errors = cli("run", trial.write()).err
    assert OLD_DRIVER in errors and errors.count("driver is too old for this build") == 2
    assert [lease["ending"] for lease in sql("FROM leases")] == ["never_booted", "failed", "finished"]
    assert [run["status"] for run in sql("FROM runs")] == ["complete"] * 2 and runpod.most_at_once == 1


def test_a_refused_token_blames_no_config_and_rents_no_other_machine(trial, runpod, cli, sql, recovers):
    (trial.folder / "log").write_text("huggingface_hub.errors.GatedRepoError: 403 Client Error.")
    assert "refused the token" in cli("run", trial.write(), status=1).err
    assert sql("FROM runs") == []
    (trial.folder / "log").unlink()
    recovers(done=0, endings=["failed", "finished"])


def test_a_download_is_waited_for_while_it_grows_and_a_stalled_one_loses_its_machine(trial, runpod, cli, sql):
    (trial.folder / "download").write_text("-0.5")
    process = subprocess.Popen(
        [*TRACEFIT, "run", trial.write(f"{RENTED}\nstartup_timeout = 4", "")],
        stderr=subprocess.PIPE,
        text=True,
    )
    wait_for(lambda: len(runpod.orders) == 2 or process.poll() is not None)
    (trial.folder / "download").write_text("7")
    errors = process.communicate()[1]
    assert process.returncode == 0 and "the download stalled" in errors, errors
    assert [lease["ending"] for lease in sql("FROM leases")] == ["failed", "finished"]
    assert int(trial.starts()[0]["env"]["VLLM_ENGINE_READY_TIMEOUT_S"]) > 3600


def test_a_lost_create_reply_and_429_and_500_on_delete(trial, runpod, cli, recovers, monkeypatch):
    waits, wait_s = [], provider._wait_s
    monkeypatch.setattr(provider, "_wait_s", lambda state: waits.append(wait_s(state)) or 0)
    runpod.faults = {"POST": ["lost"], "DELETE": [429, 500]}
    cli("run", trial.write())
    assert len(runpod.orders) == 1
    deletes = [call for call in runpod.calls if call.method == "DELETE"]
    assert [call.status for call in deletes] == [429, 500, 204]
    assert waits[0] == 1  # Retry-After, where our own first wait is half of that
    recovers(done=2, endings=["finished"])


def test_the_watchdog_takes_over_a_delete_that_keeps_failing(trial, runpod, cli, recovers, monkeypatch):
    monkeypatch.setattr("tracefit.replay.rental.provider._PATIENCE_S", 0)
    runpod.faults["DELETE"] = [500] * 5
    assert "may still be running" in cli("run", trial.write(), status=1).err
    recovers(done=2, endings=["watchdog"])


def test_a_full_disk(trial, recovers):
    process = trial.start_held(trial.write())
    psutil.Process(process.pid).rlimit(resource.RLIMIT_FSIZE, (0, 0))  # from now on, each of its writes fails
    trial.release()
    errors = process.communicate()[1]
    assert process.returncode == 1 and "free disk space" in errors and "Traceback" not in errors, errors
    recovers(done=1, endings=["failed", "finished"])


def test_the_budget_being_reached(trial, runpod, cli, sql, recovers, monkeypatch):
    held, real = trial.folder / "holding", time.time
    trial.hold()
    runpod.sold_out = {H100}
    server = f'{RENTED}\ngpu_fallbacks = ["H100-PCIe"]'
    # $1 buys 1,607 s at $2.24 an hour. In the second position the clock jumps to 30 s before that.
    with monkeypatch.context() as patch:
        patch.setattr(leases, "now", lambda: real() + (1577 if held.exists() else 0))
        assert "budget of $1.00 is used up" in cli("run", trial.write(server, max_usd=1), status=1).err
    assert 0.98 < sql("FROM leases")[0]["usd"] < 1.02
    assert "earlier attempts spent" in cli("run", trial.write(server, max_usd=1.1), "--resume", status=2).err
    runpod.sold_out = set()
    recovers(done=1, endings=["budget", "finished"], server=server, max_usd=2)
    assert [order["gpu"]["id"] for order in runpod.orders] == [H100_PCIE] * 2  # or it could not be compared


def test_with_every_process_killed_and_the_store_deleted_reap_removes_only_our_machine(
    trial, runpod, cli, store_path, monkeypatch
):
    others = ["alices-notebook", "tracefit-notes", "tracefit-alice-until-20200101t000000z-0123abcd"]
    for name in others:
        runpod.add(name)
    process = trial.start_held(trial.write())
    trial.kill_everything()
    runpod.halt("pod4")
    process.communicate()
    shutil.rmtree(store_path)
    assert [row["action"] for row in cli("reap", "--json").json] == ["kept", "kept"]
    monkeypatch.setattr(leases, "now", lambda: time.time() + 5 / 2.69 * 3600)
    assert [row["action"] for row in cli("reap", "--json").json] == ["kept", "deleted"]
    assert runpod.names() == others and not store_path.exists()
