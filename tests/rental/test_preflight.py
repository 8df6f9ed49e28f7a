"""What is checked before any money is spent."""

import os
import subprocess
import traceback

import numpy as np
import pytest

from tests.rental.conftest import RENTED
from tests.rental.contract import assert_follows_the_spec
from tests.rental.hub import TOKEN, Handler, Hub
from tests.rental.runpod import H100, MI300X, RTX_4090
from tests.waiting import TRACEFIT
from tracefit.analysis.comparison.estimates import drift_regression
from tracefit.replay.rental.provider import Need
from tracefit.replay.rental.runpod import RunPod

pytestmark = pytest.mark.system

LLAMA = "meta-llama/Llama-3.3-70B-Instruct"
ROOMY = f'{RENTED}\ngpu_count = 2\ndisk_gb = 200\nhf_token = "MY_TOKEN"'


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with Hub(("127.0.0.1", 0), Handler) as url:
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("MY_TOKEN", TOKEN)
        monkeypatch.setenv("HF_TOKEN", TOKEN)  # the pod does not get this one
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.delenv("HF_HUB_OFFLINE")
        yield


def test_a_file_that_can_work_passes_every_check(trial, runpod, cli, shared):
    result = cli("run", trial.write(ROOMY, model=LLAMA), "--dry-run", "--json")
    found = {check["check"]: check for check in result.json["checks"]}
    assert {name: check["status"] for name, check in found.items()} == dict.fromkeys(
        ("secret", "flags", "model", "weights", "disk", "budget"), "ok"
    )
    assert (
        "141.1 GB" in found["model"]["detail"]
        and "$5.38 an hour, with CUDA 13.0" in found["budget"]["detail"]
    )
    assert {call.method for call in runpod.calls} == {"GET"} and TOKEN not in result.out + result.err
    assert_follows_the_spec(runpod.calls, shared)


FAULTS = [
    ({"model": "acme/typo"}, "answered 401 for acme/typo"),
    ({"model": "llama-3.3-70b"}, f"needs {LLAMA}"),
    ({"server": ROOMY.replace('hf_token = "MY_TOKEN"', "")}, "name a token"),
    ({"server": ROOMY.replace("gpu_count = 2", "")}, "take 131.4 GiB of the 79.2"),
    ({"model": "acme/new", "server": ROOMY.replace("200", "300")}, "take 93.1 GiB of the 79.2"),
    ({"server": ROOMY.replace("200", "100")}, "Set disk_gb to 152"),
    ({"configs": "[configs.a]\nmax_num_sequences = 8"}, "Did you mean max_num_seqs?"),
    ({"configs": '[configs.a]\nmax_num_seqs = "many"'}, "max_num_seqs takes a whole number"),
    (
        {"server": ROOMY.replace("H100", "MI300X") + '\nimage = "vllm/vllm-openai:v0.35.0"'},
        "vllm-openai-rocm",
    ),
    ({"server": ROOMY + '\nmin_cuda_version = "12.4"'}, "needs CUDA 13.0"),
    ({"model": "acme/small", "server": ROOMY.replace("H100", "A100-40GB")}, "rents no GPU named A100-40GB"),
    ({"max_usd": 0.1}, "Raise max_usd"),
]


@pytest.mark.parametrize(("changes", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_a_dry_run_fails_with_the_remedy(trial, runpod, cli, changes, message):
    runpod.prices[MI300X] = 2.49
    path = trial.write(**{"server": ROOMY, "model": LLAMA} | changes)
    assert message in cli("run", path, "--dry-run", status=2).err


@pytest.mark.parametrize(
    ("model", "message"),
    [("acme/out-of-scope", "answered 403 for acme/out-of-scope"), ("acme/cut", "Try again later")],
)
def test_kv_tells_a_refused_token_from_a_download_that_broke_off(model, message):
    done = subprocess.run(
        [*TRACEFIT, "kv", "--model", model, "--gpu", "H100"], capture_output=True, text=True
    )
    assert done.returncode == 2
    errors = done.stderr
    assert message in errors and "Traceback" not in errors and ("HF_TOKEN" in errors) == ("403" in message)


def test_a_403_as_the_hubs_library_prints_it_rents_no_second_machine(trial, runpod, cli, sql):
    """The library ends its traceback with an error that blames the connection."""
    from huggingface_hub import hf_hub_download

    with pytest.raises(OSError, match="connection") as raised:
        hf_hub_download(
            "acme/out-of-scope", "config.json", endpoint=os.environ["HF_ENDPOINT"], cache_dir=trial.folder
        )
    log = "".join(traceback.format_exception(raised.value))
    (trial.folder / "log").write_text(f"{log}OSError: We couldn't connect to 'https://huggingface.co'")
    assert "refused the token" in cli("run", trial.write(model="acme/small"), status=1).err
    assert len(runpod.orders) == 1 and not runpod.pods and sql("FROM runs") == []


def test_a_run_checks_the_same_before_it_rents(trial, runpod, cli, sql):
    errors = cli("run", trial.write(model=LLAMA), status=2).err
    assert all(remedy in errors for remedy in ("name a token", "does not fit", "disk_gb"))
    assert not runpod.orders and sql("FROM experiments") == []


def test_each_gpu_gets_its_vendors_image_and_the_driver_that_it_needs(runpod):
    runpod.prices |= {MI300X: 2.49, RTX_4090: 0.69}
    runpod.newest_cuda = {RTX_4090: 13.0}
    offers = RunPod(runpod.key).offers(Need(["H100", "MI300X", "4090"], 1, None, 60))
    assert [(each.gpu, each.image, each.min_cuda_version, each.in_stock) for each in offers] == [
        (H100, "vllm/vllm-openai:v0.35.0", "13.0", True),
        (MI300X, "vllm/vllm-openai-rocm:v0.35.0", None, True),
        (RTX_4090, "vllm/vllm-openai:v0.35.0", "13.2", False),
    ]


def test_a_plan_sends_no_finalist_to_a_gpu_that_runpod_lacks(cli, trace_file):
    words = ("--model", "llama-3.1-8b", "--ttft-ms", 900, "--gpu", "A100-40GB,H100", "--max-num-seqs", 64)
    result = cli("plan", trace_file([(i, 100, 10) for i in range(9)]), *words, "--verify", "--json")
    assert result.json["candidates"][0]["gpu"] == "A100-40GB" and "has no A100-40GB" in result.err
    assert result.json["verify"] and all("h100" in name for name in result.json["verify"])


@pytest.mark.parametrize("rounds", [2, 3])
def test_the_change_that_is_said_to_be_detectable_is_found_four_times_in_five(trial, cli, rounds):
    path = trial.write('kind = "local"', max_usd=None)
    path.write_text(path.read_text().replace("rounds = 1", f"rounds = {rounds}"))
    change = cli("run", path, "--dry-run", "--json").json["detectable_pct"]
    assert ("almost nothing" in cli("run", path, "--dry-run").out) == (rounds == 2)
    noisy = np.exp(np.random.default_rng(0).normal(0, 0.01, (1500, 2 * rounds))) * (
        [1, 1 + change / 100] * rounds
    )
    found = [drift_regression(["b", "c"] * rounds, values, "b")["c"].low_pct > 0 for values in noisy]
    assert np.mean(found) == pytest.approx(0.8, abs=0.03)
