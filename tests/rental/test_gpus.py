"""Which GPUs a run samples, and how a change of machine is accounted for."""

import pytest

from tracefit.analysis.comparison.estimates import drift_regression
from tracefit.replay.live import LiveServer
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.endpoint import Endpoint
from tracefit.replay.workload.options import ClientOptions


@pytest.mark.parametrize(
    ("ranks", "env", "option"),
    [(4, {}, []), (2, {}, ["--id=a,b"]), (1, {"CUDA_VISIBLE_DEVICES": "3,2"}, ["--id=3"])],
)
def test_idle_gpus_of_the_machine_stay_out_of_the_samples(server, ranks, env, option):
    server.settings = {"tensor_parallel_size": ranks}
    endpoint = Endpoint(server.url, "local", samples_gpus=True, gpu_uuid="a,b,c,d")
    live = LiveServer(endpoint, Config(env=env), ClientOptions())
    assert (live._settings.gpu_command[3:], live.info().gpu_count) == (option, ranks)


def test_a_resume_on_a_faster_machine_is_not_taken_for_a_better_config():
    configs, values = ["b", "c"] * 3, [100, 105, 100, 105, 100, 105 * 1.2]
    unaware = drift_regression(configs, values, "b")["c"]
    aware = drift_regression(configs, values, "b", machines=["first"] * 5 + ["second"])["c"]
    assert unaware.change_pct > 8 and aware.change_pct == pytest.approx(5)
