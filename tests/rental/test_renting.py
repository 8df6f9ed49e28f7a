"""The rental path from end to end, against the stand-in."""

import json
import threading
import time
import uuid
from pathlib import Path

import httpx
import psutil
import pytest

from tests.rental.conftest import RENTED, assert_counted_once
from tests.rental.contract import assert_follows_the_spec
from tests.rental.runpod import H100, H100_PCIE, H200, OLD_DRIVER
from tests.waiting import TRACEFIT, wait_for
from tracefit.replay.rental import container
from tracefit.replay.rental.boot import ORDERS_VARIABLE, deletion_time
from tracefit.replay.rental.provider import Offer
from tracefit.replay.rental.runpod import RunPod
from tracefit.replay.servers.link import Unreachable, linked, over_ssh

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("no_report")]


def test_one_machine_serves_every_position_at_its_real_price(trial, runpod, cli, sql, request):
    server = f'{RENTED}\ngpu_count = 2\ndisk_gb = 200\nimage = "vllm/vllm-openai:v0.35.1"\nprice_per_hour = 9'
    cli("run", trial.write(server))
    ended = time.monotonic()
    (order,) = runpod.orders
    assert (order["gpu"], order["disk"], order["image"]) == (
        {"id": H100, "count": 2, "minCudaVersion": "13.0"},
        200,
        "vllm/vllm-openai:v0.35.1",
    )
    assert order["name"].startswith("tracefit-data-team-until-")
    assert [start["words"][-2:] for start in trial.starts()] == [["--tensor-parallel-size", "2"]] * 2
    assert [call.path for call in runpod.calls[:1]] == ["/v2/catalog/gpus"] and not runpod.pods
    assert_counted_once(sql)
    (lease,) = sql("FROM leases")
    assert (lease["lease"], lease["ending"], lease["price_per_hour"]) == (order["name"], "finished", 5.43)
    created, deleted = (next(c.at for c in runpod.calls if c.method == verb) for verb in ("POST", "DELETE"))
    assert deleted - created <= lease["billed_s"] <= ended - runpod.calls[0].at
    assert lease["usd"] == pytest.approx(5.43 * lease["billed_s"] / 3600)
    assert lease["measured_s"] == pytest.approx(sql("SELECT sum(duration_s) AS s FROM run_summary")[0]["s"])
    assert sql("SELECT DISTINCT machine, price_per_hour, gpu_uuid, endpoint FROM runs") == [
        {
            "machine": order["name"],
            "price_per_hour": 5.43,
            "gpu_uuid": "GPU-pod1",
            "endpoint": "runpod:2xH100-SXM",
        }
    ]
    wait_for(lambda: not trial.processes())
    assert_follows_the_spec(runpod.calls, request.getfixturevalue("shared"))  # last, because it may skip


def test_fallbacks_are_tried_in_order_and_the_gpu_that_served_is_recorded(trial, runpod, cli, sql):
    runpod.sold_out, runpod.no_capacity = {H100}, {H200}
    result = cli("run", trial.write(f'{RENTED}\ngpu_fallbacks = ["h200", "H100-PCIe", "A40"]', ""))
    assert [call.body["gpu"]["id"] for call in runpod.calls if call.method == "POST"] == [H200, H100_PCIE]
    assert [(r["ending"], r["usd"] > 0) for r in sql("FROM leases")] == [
        ("refused", False),
        ("finished", True),
    ]
    assert sql("SELECT gpu, price_per_hour FROM runs") == [{"gpu": H100_PCIE, "price_per_hour": 2.24}]
    assert "The GPU is NVIDIA H100 PCIe, and not H100" in result.err


def test_two_kinds_of_gpu_are_compared_on_cost_at_capacity(trial, runpod, cli, sql, trace_file):
    trace_file([(i * 0.01, 20, 10) for i in range(24)])
    configs = '[configs.h100]\n[configs.h200]\ngpu = "H200"\n[slo]\nttft_ms = 60000'
    path = trial.write(configs=configs, workload="")
    path.write_text(path.read_text().replace("warmup = 0", "warmup = 0\ncapacity_tolerance = 1"))
    (row,) = [row for row in cli("run", path, "--json").json["comparisons"] if row["deciding"]]
    assert (row["metric"], row["load"], row["decision_eligible"]) == ("usd_per_m_output", "capacity", False)
    assert "not drift-controlled" in " ".join(row["reasons"])
    assert [(r["gpu"], r["price_per_hour"]) for r in sql("FROM capacity")] == [(H100, 2.74), (H200, 3.64)]
    assert (len(runpod.orders), runpod.most_at_once, runpod.pods) == (2, 1, {})


def test_planted_keys_appear_nowhere(trial, runpod, prefect, sql, monkeypatch, store_path):
    from prefect.blocks.system import Secret

    secrets = [runpod.key, "hf_PLANTEDtoken", "vllm-PLANTEDkey"]
    Secret(value=runpod.key).save("runpod-key", overwrite=True)
    monkeypatch.delenv("RUNPOD_API_KEY")
    monkeypatch.setenv("MY_TOKEN", secrets[1])
    monkeypatch.setenv("MY_KEY", secrets[2])
    names = 'provider_key = "prefect:runpod-key"\nhf_token = "MY_TOKEN"\napi_key = "MY_KEY"'
    runpod.faults["POST"] = [
        500
    ]  # the stand-in's errors repeat the key, and the dying server's log the token
    process = trial.start_held(trial.write(f"{RENTED}\n{names}"))
    seen = {"processes": str([p.info["cmdline"] for p in psutil.process_iter(["cmdline"])])}
    on_the_machine = [path.read_bytes() for path in runpod.folder.rglob("*") if path.is_file()]
    assert runpod.key not in str([on_the_machine, runpod.orders, trial.starts()])
    (trial.folder / "die").touch()
    seen["log"] = process.communicate()[1]
    assert "Logged in with ***" in seen["log"] and "a fault for ***" in seen["log"]
    for view in sql("SELECT view_name FROM duckdb_views() WHERE NOT internal AND schema_name = 'main'"):
        seen[view["view_name"]] = str(sql(f"FROM {view['view_name']}"))
    seen["files"] = str([path.read_bytes() for path in store_path.rglob("*") if path.is_file()])
    ours = {"flow_runs": {"id": {"any_": [sql("FROM experiments")[0]["flow_run_id"]]}}}
    for kind in ("flow_runs", "task_runs", "artifacts"):
        seen[kind] = str(wait_for(lambda kind=kind: httpx.post(f"{prefect}/{kind}/filter", json=ours).json()))
    logs = {"logs": {"flow_run_id": ours["flow_runs"]["id"]}}
    seen["logs"] = httpx.post(f"{prefect}/logs/filter", json=logs).text
    assert "Logged in with ***" in seen["logs"] and "Logged in with ***" in seen["runs"]
    assert [(where, secret) for where, text in seen.items() for secret in secrets if secret in text] == []


def boot(runpod, deadline, **settings):
    offer = Offer(H100, "H100", 1, image="image")
    return RunPod(runpod.key, **settings).create("pod", offer, deadline, lambda: None)


@pytest.mark.parametrize(
    ("case", "may"), [("deadline", {"podTerminate"}), ("silence", {"DELETE"}), ("shared key", set())]
)
def test_a_machine_deletes_itself_by_whichever_route_its_key_may_use(runpod, monkeypatch, case, may):
    runpod.pod_key_may = may
    monkeypatch.setattr(container, "SILENCE_S", 2 if case == "silence" else 1000)
    boot(runpod, time.time() + (1000 if case == "silence" else 2), share_key=case == "shared key")
    wait_for(lambda: not runpod.pods)
    assert (runpod.key in json.dumps(runpod.orders)) == (case == "shared key")


@pytest.mark.parametrize(("last_heard", "expected"), [(100, 1300), (4000, 5000)])
def test_a_machine_waits_for_twenty_minutes_of_silence_or_for_its_deadline(runpod, last_heard, expected):
    env = container.boot_env(runpod.key, "pod", 5000, 900, container.SelfDeletion("", [], []))
    assert deletion_time(json.loads(env[ORDERS_VARIABLE]), last_heard) == expected


@pytest.mark.parametrize("may", ["podStop", "POST"])
def test_a_machine_that_may_not_delete_itself_stops_itself(runpod, shared, may):
    runpod.pod_key_may = {may}
    boot(runpod, time.time())
    wait_for(lambda: runpod.pods["pod1"]["status"] == "EXITED")
    assert_follows_the_spec(runpod.calls, shared)


def test_a_container_that_keeps_restarting_still_deletes_itself(runpod, monkeypatch):
    monkeypatch.setattr(container, "SILENCE_S", 3)
    boot(runpod, time.time() + 1000, boot_timeout_s=1)
    for _ in range(10):  # each restart comes sooner than the silence would end
        time.sleep(1.5)
        if not runpod.pods:
            return
        runpod.restart("pod1")
    pytest.fail("it is still billing")


def test_a_machine_with_another_host_key_is_refused(runpod):
    machine = boot(runpod, time.time() + 1000)

    def refusal():
        with pytest.raises(Unreachable) as error, linked(transport, "lease", lambda: None, tidy=False):
            pass
        return "Connection refused" not in str(error.value) and str(error.value)

    with container.ssh_options(runpod.key, "another pod") as options:
        transport = over_ssh(machine.address, ["-F", "/dev/null", *options])
        assert "Host key verification failed" in wait_for(refusal)


def test_the_planning_loop_runs_on_rented_machines_of_which_the_first_is_bad(
    prefect, trial, runpod, cli, sql, trace_file, tmp_path
):
    """The pod's vLLM is the emulator of a GPU that is slower than its name says."""
    runpod.bad_pods = {"pod1"}
    (tmp_path / "slow.toml").write_text("[H100]\nbandwidth_gb_s = 1200\ntflops = 400\n")
    command = [*TRACEFIT, "emulate", "--gpu", "H100", "--gpu-file", str(tmp_path / "slow.toml"), "--model"]
    home = f'env = {{ HOME = "{Path.home()}" }}'  # where the compiled simulator may be cached
    (tmp_path / "server.toml").write_text(
        f"[server]\n{RENTED}\ncommand = {json.dumps(command)}\n{home}\n[budget]\nmax_usd = 3"
    )
    trace = trace_file([(i / 6, 100 + 37 * i % 900, 20 + i % 30) for i in range(60)], "log")
    line = "vllm serve llama-3.1-8b -tp 1 --max-num-seqs 32 --max-num-batched-tokens 2048 --trust-remote-code"
    words = ("--serve", line, "--gpu", "H100", "--ttft-ms", 2000, "--finalists", 1, "--json")
    result = cli("plan", trace, *words, "--loop", "--server", tmp_path / "server.toml")
    assert OLD_DRIVER in result.err and result.json["candidates"][0]["calibrated"]
    assert [lease["ending"] for lease in sql("FROM leases")] == [
        "never_booted",
        "finished",
    ] and not runpod.pods
    before, after = sql("FROM predicted_vs_measured WHERE metric = 'tpot_p50_ms' ORDER BY fitted_to_it")
    assert before["error_pct"] < -40 and abs(after["error_pct"]) < 10


def test_losing_a_concurrency_lease_does_not_end_a_paid_run(trial, runpod, prefect, sql, monkeypatch):
    from prefect._internal.concurrency.cancellation import CancelledError
    from prefect.concurrency import _leases

    from tracefit.flows import experiment_flow

    def lose_the_lease(*_):
        trial.wait_until_held()
        threading.Timer(1, trial.release).start()
        raise RuntimeError("the lease is gone")

    monkeypatch.setattr(_leases, "_lease_renewal_loop", lose_the_lease)
    trial.hold()
    # This is what Prefect's engine puts around the run of a deployment that has a concurrency limit.
    lease = _leases.maintain_concurrency_lease(uuid.uuid4(), 300, raise_on_lease_renewal_failure=True)
    with pytest.raises(CancelledError), lease:
        experiment_flow(trial.write())
    assert_counted_once(sql)
    assert [lease["ending"] for lease in sql("FROM leases")] == ["finished"]
