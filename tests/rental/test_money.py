"""Providers, budgets, leases and reaping, as far as they need no machine that boots."""

import shutil
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from tests.rental.conftest import RENTED
from tests.rental.contract import assert_follows_the_spec
from tests.rental.runpod import H100, H100_PCIE, H200
from tests.waiting import wait_for
from tracefit.analysis.experiments.ledger import StoreLedger
from tracefit.analysis.store import open_store
from tracefit.replay.core.errors import InputError, RunError
from tracefit.replay.rental import leases, provider, renting
from tracefit.replay.rental.leases import Allowance, BudgetReached, Lease
from tracefit.replay.rental.provider import Need
from tracefit.replay.rental.renting import Renter
from tracefit.replay.rental.runpod import RunPod
from tracefit.replay.servers.process import locked
from tracefit.replay.servers.watchdog import watchdog

pytestmark = pytest.mark.system

HOUR = 3600
PROVISIONED = 'kind = "exec"\nexec = ["env"]\nprovision = "true"\nrelease = '


def rent(runpod, *needs, max_usd=5):
    """Try to rent machines that never come up, and return the error."""
    runpod.never_boots = set(runpod.prices)
    renter = Renter(StoreLedger(open_store()), RunPod(runpod.key, boot_timeout_s=0.01), "trial", 1, max_usd)
    with pytest.raises((InputError, RunError)) as error, ExitStack() as stack:
        renter.rent([Need(gpus.split(), 1, "image", HOUR) for gpus in needs or ["H100"]], stack)
    assert not runpod.pods
    return str(error.value)


def methods(runpod):
    return [call.method for call in runpod.calls if call.path == "/v2/pods"]


def test_the_catalogue_goes_by_built_in_names(runpod, shared):
    runpod.sold_out = {H200}
    offers = {offer.name: offer for offer in RunPod(runpod.key).catalogue()}
    assert {name: (offer.price_per_hour, offer.in_stock) for name, offer in offers.items()} == {
        "H100-SXM": (2.69, True),
        "H100-PCIe": (2.19, True),
        "H200-SXM": (3.59, False),
        "A40": (0.40, True),
    }
    rent(runpod)
    assert_follows_the_spec(runpod.calls, shared)
    next(call for call in runpod.calls if call.body).body["gpuCount"] = 1
    with pytest.raises(Exception, match="gpuCount"):
        assert_follows_the_spec(runpod.calls, shared)


@pytest.mark.parametrize(
    ("needs", "message"),
    [
        (["H100", "H200"], "likely to cost $6.28, and max_usd is 5"),
        (["H100-PCIe"], "none is in stock"),
        (["H100", "H100-PCIe"], "none is in stock"),
        (["H100-SMX"], "Did you mean H100-SXM?"),
    ],
)
def test_a_plan_that_cannot_work_is_refused_before_anything_is_rented(runpod, needs, message):
    runpod.sold_out = {H100_PCIE}
    assert message in rent(runpod, *needs)
    assert not methods(runpod)


def test_a_fallback_that_the_budget_cannot_pay_for_is_passed_over(runpod):
    rent(runpod, "H100 H200 A40", max_usd=3)
    assert [order["gpu"]["id"] for order in runpod.orders] == [H100, "NVIDIA A40", H100]


def test_the_name_holds_the_owner_and_the_time_that_the_budget_buys(runpod):
    rent(runpod, max_usd=2 * 2.69)
    owner, deadline = leases.parse_name(runpod.orders[0]["name"])
    assert owner == "data-team" and deadline.timestamp() == pytest.approx(time.time() + 2 * HOUR, abs=60)


def test_the_lease_is_in_the_store_before_the_provider_is_asked(runpod, monkeypatch):
    create, seen = runpod.create, []

    def spy(order):
        seen.append(Lease(StoreLedger(open_store()), order["name"]).row())
        return create(order)

    monkeypatch.setattr(runpod, "create", spy)
    rent(runpod)
    assert [(row.gpu, row.machine_id, row.ended_at) for row in seen] == [(H100, None, None)] * 3


def test_no_credit_ends_the_search_and_costs_nothing(runpod, sql):
    runpod.faults["POST"] = [402]
    assert "has no credit" in rent(runpod, "H100 H200")
    assert sql("SELECT ending, usd FROM leases") == [{"ending": "refused", "usd": 0}]


@pytest.mark.parametrize(
    ("faults", "calls"),
    [(["lost"], "POST GET GET"), ([503], "POST GET POST GET"), ([429], "POST POST")],
)
def test_a_create_is_repeated_only_once_it_is_known_to_have_made_nothing(runpod, monkeypatch, faults, calls):
    monkeypatch.setattr(provider, "_LATE_S", 0)
    monkeypatch.setattr(renting, "MOST_BAD_MACHINES", 1)
    runpod.faults["POST"] = list(faults)
    rent(runpod)
    assert (methods(runpod), len(runpod.orders)) == (calls.split(), 1)


def test_a_machine_that_shows_up_after_its_create_was_repeated_is_deleted_too(runpod, monkeypatch):
    monkeypatch.setattr(provider, "_LATE_S", 0)
    monkeypatch.setattr(renting, "MOST_BAD_MACHINES", 1)
    create = runpod.create
    monkeypatch.setattr(runpod, "create", lambda order: runpod.add(order["name"]) and create(order))
    runpod.faults["POST"] = [503]
    rent(runpod)
    assert [call.status for call in runpod.calls if call.method == "DELETE"] == [204, 204]


def test_a_wrong_key_is_named_and_not_shown(runpod, cli, monkeypatch):
    monkeypatch.setenv("RUNPOD_API_KEY", "rpa_wrong")
    error = cli("reap", status=2).err + cli("reap", "--provider-key", "rpa_wrong", status=2).err
    assert "refused the API key" in error and "never its value" in error and "rpa_wrong" not in error


def test_the_meter_stops_in_time_for_the_tear_down(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(leases, "now", lambda: clock[0])
    allowance = Allowance(max_usd=5, spent_usd=1)
    allowance.switch(2)
    clock[0] = HOUR
    allowance.switch(4)  # $2 are left, which buy half an hour
    clock[0] = 1.5 * HOUR - 31
    allowance.check()
    clock[0] += 1
    with pytest.raises(BudgetReached):
        allowance.check()


def test_reap_deletes_only_machines_whose_lease_is_over(runpod, cli, sql, monkeypatch):
    store, now = open_store(), int(time.time())

    def leased(deadline, *, stored=True, running=True):
        lease = Lease(StoreLedger(store), leases.new_name(deadline))
        if stored:
            facts = {"provider": "runpod", "price_per_hour": 2.0, "deadline": leases.moment(deadline)}
            with locked(lease.lock_file):
                lease.note("requested", now - 2 * HOUR, holder=lease.holder, **facts)
        if running:
            runpod.add(lease.name)
        return lease

    runpod.add("my-notebook")
    live, orphan, overdue = leased(now + HOUR), leased(now + HOUR), leased(now - 1)
    elsewhere, expired = leased(now + HOUR, stored=False), leased(now - 1, stored=False)
    gone = leased(now - HOUR, running=False)
    theirs = runpod.add(expired.name.replace("data-team", "data-team-two"))["name"]
    with locked(live.lock_file), locked(overdue.lock_file):
        assert cli("reap", "--dry-run").out.count("would delete") == 3 and len(runpod.pods) == 7
        with monkeypatch.context() as patch:
            patch.setattr(provider, "_PATIENCE_S", 0)
            runpod.faults["DELETE"] = [500]
            assert [row["action"] for row in cli("reap", "--json", status=1).json].count("deleted") == 2
        cli("reap")
    assert runpod.names() == ["my-notebook", live.name, elsewhere.name, theirs]
    rows = {row["lease"]: row for row in sql("FROM leases")}
    assert [rows[lease.name]["ending"] for lease in (live, orphan, overdue)] == [None, "reaped", "reaped"]
    assert (rows[gone.name]["ending"], rows[gone.name]["usd"]) == ("vanished", 2)
    cli("reap", "--owner", "Data Team Two")
    assert theirs not in runpod.names()


def test_the_watchdog_acts_at_its_deadline_and_not_once_it_is_dismissed(tmp_path):
    def writing(name):
        return ["sh", "-c", 'cat > "$0"', str(tmp_path / name)]

    with watchdog(writing("dismissed"), "", patience_s=5) as dismiss:
        dismiss()
    with watchdog(writing("late"), "orders", patience_s=5, deadline=time.time()):
        wait_for(lambda: (tmp_path / "late").exists() and (tmp_path / "late").read_text() == "orders")
    assert not (tmp_path / "dismissed").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_usd": None}, "Renting needs a limit"),
        ({"server": 'kind = "runpod"'}, "needs gpu"),
        ({"server": 'kind = "ssh"'}, "needs host"),
        ({"server": 'kind = "ssh"\nhost = "-oProxyCommand=x"'}, "server.host"),
        ({"server": 'kind = "ssh"\nhost = "box"'}, "cannot be kept without a price"),
        ({"server": 'kind = "local"\nimage = "vllm"'}, "image has no effect"),
        ({"server": f'{RENTED}\nprovider_key = "rpa_value"'}, "never its value"),
        ({"server": f"{RENTED}\ngpu_count = 2\nflags = {{ tensor_parallel_size = 4 }}"}, "needs 4 GPUs"),
        ({"server": 'kind = "exec"'}, "needs exec"),
        ({"server": 'kind = "exec"\nexec = ["env"]\nprovision = "true"'}, "go together"),
        ({"server": f"{PROVISIONED}'true'", "max_usd": None}, "Renting needs a limit"),
        ({"server": f"{PROVISIONED}'true'"}, "cannot be kept without a price"),
        ({"server": 'kind = "local"\nprovision = "true"'}, "provision has no effect"),
        ({"server": 'kind = "simulator"\ngpu_count = 3\nflags = { replicas = 2 }'}, "cannot share 3 GPUs"),
        ({"server": 'kind = "simulator"\ngpu_count = 3\nflags = { replicas = 0 }'}, "replicas is a whole"),
        ({"configs": '[configs.a]\n[configs.b]\nimage = "other"'}, "one image"),
        (
            {
                "server": 'kind = "ssh"\nhost = "box"',
                "max_usd": None,
                "configs": '[grid]\ngpu = ["H100", "H200"]',
            },
            "a host of its own",
        ),
    ],
)
def test_a_bad_file_is_refused_with_its_remedy(trial, runpod, cli, changes, message):
    assert message in cli("run", trial.write(**changes), status=2).err
    assert not runpod.calls


def test_a_dry_run_with_no_key_prices_the_rental_and_asks_nobody(trial, runpod, cli, monkeypatch):
    monkeypatch.delenv("RUNPOD_API_KEY")
    result = cli("run", trial.write(f"{RENTED}\nprice_per_hour = 3.6", max_usd=0.5), "--dry-run", "--json")
    # A boot, two starts, and twice 80 steps of 20 ms and 160 prompt tokens, at a tenth of a cent a second.
    assert result.json["usd"] == pytest.approx((300 + 2 * 120 + 2 * 1.616) / 1000)
    assert "would be refused" in result.err and not runpod.calls


def test_reap_on_a_copy_of_a_live_store_deletes_no_machine_in_use(runpod, cli, store_path, tmp_path):
    ledger, deadline = StoreLedger(open_store()), time.time() + HOUR
    running, asked_for = (Lease(ledger, leases.new_name(deadline)) for _ in range(2))
    with locked(running.lock_file), locked(asked_for.lock_file):
        for lease in (running, asked_for):
            lease.note("requested", provider="runpod", deadline=leases.moment(deadline), holder=lease.holder)
        runpod.add(running.name)
        copy = shutil.copytree(store_path, tmp_path / "copy")
        assert [row["action"] for row in cli("reap", "--store", copy, "--json").json] == ["kept"]
        runpod.add(asked_for.name)
        assert [row["action"] for row in cli("reap", "--store", copy, "--json").json] == ["kept"] * 2
    assert [row["action"] for row in cli("reap", "--json").json] == ["deleted"] * 2


def test_reap_loads_neither_prefect_nor_numba(runpod):
    code = "import sys,tracefit.flows.cli as c;c.main(['reap']);print({'prefect', 'numba'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("set()\n")
