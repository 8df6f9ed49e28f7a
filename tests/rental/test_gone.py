"""A lease ends only when its machine is seen to be gone. Here a machine is a file with the lease's name."""

import json
import os
import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

from tests.rental.hosts import program
from tests.waiting import wait_for
from tracefit.analysis.experiments.ledger import StoreLedger
from tracefit.analysis.store import open_store
from tracefit.replay.rental import leases
from tracefit.replay.rental.commands import Commands
from tracefit.replay.rental.provider import Offer, Provider

REACHES = ["sh", "-c", 'test -e "$0" && exec "$@"', "CLOUD/{name}"]
DELETES, LISTS = "rm -f CLOUD/{name}", "ls CLOUD"


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    monkeypatch.setattr(Provider, "going_s", 0)
    monkeypatch.setattr(Commands, "patience_s", 0)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (tmp_path / "cloud").mkdir()
    return tmp_path / "cloud"


def released_lease(store_path, cloud, release):
    """An overdue lease as release b0e9d49 stored it, with its commands, and its machine."""
    name = leases.new_name(deadline := leases.now() - 60)
    arguments = json.dumps([REACHES, "python3", release, str(cloud)]).replace("CLOUD", str(cloud))
    leases.Lease(StoreLedger(open_store(store_path)), name).note(
        "requested",
        provider="exec",
        price_per_hour=2.0,
        deadline=leases.moment(deadline),
        provider_arguments=arguments,
    )
    (cloud / name).touch()


@pytest.mark.parametrize(
    ("release", "gone"),
    [
        (DELETES, True),
        ("rm 'CLOUD/{name}'", True),
        ("""sh -c 'rm "CLOUD/{name}"'""", True),
        ('rm "CLOUD/$TRACEFIT_NAME"', True),
        (["rm", "CLOUD/{name}"], True),
        ("echo Terminating {name} failed", False),  # as `sky down` does, it exits with 0
    ],
)
def test_reap_says_deleted_only_of_a_machine_that_is_gone(cli, sql, store_path, cloud, release, gone):
    released_lease(store_path, cloud, release)
    (row,) = cli("reap", "--json", status=int(not gone)).json
    assert (row["action"], any(cloud.iterdir())) == ("deleted" if gone else "failed", not gone)
    assert sql("SELECT ended_at IS NOT NULL AS ended FROM leases") == [{"ended": gone}]


@pytest.mark.system
def test_a_run_whose_release_does_nothing_fails_until_the_machine_is_seen_gone(
    trial, cli, sql, cloud, no_report, tmp_path
):
    keys = f"""kind = "exec"
exec = {json.dumps(REACHES)}
python = "{sys.executable}"
provision = "touch 'CLOUD/{{name}}'"
release = "sh CLOUD/../release {{name}}"
list_machines = "sh CLOUD/../list"
price_per_hour = 2
""".replace("CLOUD", str(cloud))

    def cloud_does(release, listing):
        for name, text in (("release", release), ("list", listing)):
            (tmp_path / name).write_text(text.replace("CLOUD", str(cloud)).replace("{name}", "$1"))

    def reaped(status):
        (row,) = cli("reap", "--json", status=status).json
        return f"{row['action']}: {row['reason']}"

    cloud_does("true", LISTS)
    errors = cli("run", trial.write(keys, configs=""), status=1).err
    assert "list_machines still prints its name" in errors and "Deleted" not in errors
    wait_for(lambda: not trial.processes())
    shutil.rmtree(tmp_path / "state")  # as on another worker, which has only the experiment file
    cloud_does("true", f"{LISTS} | cut -c 1-8")
    assert "exec still reaches it" in reaped(1)
    cloud_does(DELETES, "false")
    assert "not known to be gone" in reaped(1) and sql("FROM leases")[0]["ended_at"] is None
    cloud_does("echo no such machine; false", LISTS)
    assert reaped(0).startswith("deleted") and sql("FROM leases")[0]["ending"] == "reaped"


def test_a_pod_that_runpod_agrees_to_delete_and_keeps_is_not_called_deleted(cli, runpod, cloud, monkeypatch):
    runpod.add(leases.new_name(leases.now() - 60))
    with monkeypatch.context() as patch:
        patch.setattr(runpod, "remove", lambda _: None)
        (row,) = cli("reap", "--json", status=1).json
    assert row["action"] == "failed" and "still has it" in row["reason"]
    assert [row["action"] for row in cli("reap", "--json").json] == ["deleted"] and not runpod.pods


def test_the_manuals_skypilot_recipe_keeps_a_job_until_the_deadline(tmp_path, monkeypatch):
    """The stand-in for `sky` runs a job's command in a shell, where `sleep` only prints its seconds."""
    page = (Path(__file__).parents[2] / "docs" / "rented-gpus.md").read_text(encoding="utf-8")
    server = tomllib.loads(re.search(r"### SkyPilot.*?```toml\n(.*?)```", page, re.DOTALL)[1])["server"]
    program(
        tmp_path / "sky", '#!/bin/sh\nif [ "$1" = exec ]; then sh -c "$4"; else echo "$@" >launched; fi\n'
    )
    program(tmp_path / "sleep", '#!/bin/sh\necho "$1" >slept\n')
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    sky = Commands(server["exec"], "python3", server["release"], str(tmp_path), provision=server["provision"])
    sky.create("box", Offer("H100", "H100", 3.5, True, 2, None), leases.now() + 7200, lambda: None)
    assert "-c box --gpus H100:2" in (tmp_path / "launched").read_text()
    assert int((tmp_path / "slept").read_text()) == pytest.approx(7200, abs=30)
