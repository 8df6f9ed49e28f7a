"""Which GPUs a run samples, and how a change of machine is accounted for."""

import sys
from dataclasses import replace

import pytest

from tests import fake_server
from tracefit.analysis.comparison.estimates import drift_regression
from tracefit.replay.deployment.gpus import built_in_name
from tracefit.replay.servers.config import ENGINES, Config
from tracefit.replay.servers.endpoint import Endpoint
from tracefit.replay.servers.launch import LocalHost, serve
from tracefit.replay.servers.live import CheckedServer
from tracefit.replay.workload.options import ClientOptions


@pytest.mark.parametrize(
    ("ranks", "visible", "option"),
    [(4, None, []), (2, None, ["--id=a,b"]), (1, "3,2", ["--id=3"])],
)
def test_idle_gpus_of_the_machine_stay_out_of_the_samples(server, ranks, visible, option):
    server.settings = {"tensor_parallel_size": ranks}
    endpoint = Endpoint(server.url, "local", gpu="H100", gpu_uuid="a,b,c,d", visible_gpus=visible)
    live = CheckedServer(endpoint, Config(), ClientOptions())
    assert (live.settings.gpu_command[3:], live.info().gpu_count) == (option, ranks)


def test_a_resume_on_a_faster_machine_is_not_taken_for_a_better_config():
    configs, values = ["b", "c"] * 3, [100, 105, 100, 105, 100, 105 * 1.2]
    unaware = drift_regression(configs, values, "b")["c"]
    aware = drift_regression(configs, values, "b", machines=["first"] * 5 + ["second"])["c"]
    assert unaware.change_pct > 8 and aware.change_pct == pytest.approx(5)


def test_a_cuda_visible_devices_of_the_shell_counts(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,2")
    engine = replace(ENGINES["vllm"], command=(sys.executable, fake_server.__file__))
    with serve(LocalHost(), Config("one", "fake", engine=engine)) as endpoint:
        assert endpoint.visible_gpus == "3,2"


@pytest.mark.parametrize(
    ("drivers", "ours"),
    [
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX-PRO-6000"),
        ("NVIDIA A100 80GB PCIe", "A100-80GB-PCIe"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("NVIDIA A100-SXM4-80GB", "A100-80GB"),
        ("NVIDIA GeForce RTX 4090", "RTX-4090"),
        ("NVIDIA H100 80GB HBM3", "H100-SXM"),
        ("NVIDIA H100 PCIe", "H100-PCIe"),
        ("NVIDIA H200", "H200-SXM"),
        ("NVIDIA B200", "B200-SXM"),
        ("NVIDIA L40S", "L40S"),
        ("AMD Instinct MI300X OAM", "MI300X"),
        ("NVIDIA H100 NVL", None),  # it has other memory and bandwidth
    ],
)
def test_gpus_are_known_by_their_drivers_names(drivers, ours):
    assert built_in_name(drivers) == ours
