"""One step of a dense model and one of a mixture of experts, worked by hand from the data sheet."""

import math

import pytest

from tracefit.replay.simulator import hardware
from tracefit.replay.simulator.calibration import Coefficients
from tracefit.replay.simulator.fleet import Deployment
from tracefit.replay.simulator.operators import Step, operator_ms
from tracefit.replay.simulator.prediction import distance_of, ranges_of

ROUND = Coefficients(
    **dict.fromkeys(("bandwidth_efficiency", "flops_efficiency", "expert_slowdown", "expert_evenness"), 1),
    **dict.fromkeys(("layer_us", "sequence_us", "front_end_ms"), 10),
    flops_falloff=1e-12,
    all_reduce_us=4,
    host_layer_us=500,
)
# An H100 at the efficiencies below, in bytes and operations a millisecond.
BYTES, FLOPS, LINK = 3350e6 * 0.8, 989e9 * 0.5, 450e6 * 0.8


@pytest.fixture(autouse=True)
def round_efficiencies(monkeypatch):
    table = dict.fromkeys(hardware._file(), (5, 0.8, 0.5, 4))
    monkeypatch.setattr(hardware, "_file", lambda: table)


def test_a_decode_step_of_llama_8b():
    cost = Deployment.from_flags("llama-3.1-8b", "H100", {}).step_costs(coefficients=ROUND)[0]
    layers, head = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336), 128_256 * 4096
    by_hand = {
        "dense matrices": math.hypot(2 * (layers + head) / BYTES, 2 * layers * 64 / FLOPS),  # 5.9 ms
        "attention": 64_000 * 32 * math.hypot(2 * 8 * 128 * 2 / BYTES, 4 * 32 * 128 / FLOPS),  # 3.1 ms
        # Four products and attention are launched in a layer, whose depth is 1.5.
        "small kernels and launches": 32 * (5 * 0.005 + 1.5 * 0.010) + 64 * 32 * 12 * 8192 / 3350e6,
        "sampling": 64 * (0.010 + 2 * head / FLOPS),
    }
    times = operator_ms(cost, Step.of(64, 1000, 0, 0, window=0))
    assert {name: ms for name, ms in times.items() if ms} == pytest.approx(by_hand)
    assert sum(by_hand.values()) == pytest.approx(11.13, abs=0.01)


def test_a_decode_step_of_mixtral_on_two_gpus():
    cost = Deployment.from_flags("mixtral-8x7b", "H100", {"tensor_parallel_size": 2}).step_costs(
        coefficients=ROUND
    )[0]
    attention, router, head = 32 * 4096 * (2 * 4096 + 2 * 1024) / 2, 32 * 4096 * 8, 32_000 * 4096 / 2
    expert = 32 * 3 * 4096 * 14336 / 2
    visited = 8 * (1 - 1 / (1 + 16 * -math.log(1 - 2 / 8)))  # 6.6 of the 8, by 16 tokens
    sent = 8192 / LINK  # of a ring of two, each GPU sends one hidden state
    by_hand = {
        "dense matrices": math.hypot(
            2 * (attention + router + head) / BYTES, 2 * (attention + router) * 16 / FLOPS
        ),
        "experts": math.hypot(2 * expert * visited / BYTES, 2 * expert * 2 * 16 / FLOPS)
        + 32 * 16 * 2 * 4 * 8192 / 3350e6,
        "attention": 8000 * 32 * math.hypot(2 * 4 * 128 * 2 / BYTES, 4 * 16 * 128 / FLOPS),
        "communication": 64 * (0.005 + 16 * sent + math.sqrt(16 * sent * 0.004)),
        "small kernels and launches": 32 * (5 * 0.005 + 2.5 * 0.010) + 16 * 32 * 12 * 8192 / 3350e6,
        "sampling": 16 * (0.010 + 2 * head / FLOPS),
    }
    times = operator_ms(cost, Step.of(16, 500, 0, 0, window=0))
    assert {name: ms for name, ms in times.items() if ms} == pytest.approx(by_hand)


def test_without_graphs_the_host_sets_a_floor():
    def step_ms(tokens, **flags):
        cost = Deployment.from_flags("qwen2.5-0.5b", "H100", flags).step_costs(coefficients=ROUND)[0]
        return sum(operator_ms(cost, Step.of(0, 0, 1, tokens, window=0)).values())

    floor = 24 * 1.5 * 0.5
    assert step_ms(1, enforce_eager=True) == step_ms(513) == pytest.approx(floor)
    assert step_ms(513, max_cudagraph_capture_size=2048) == pytest.approx(floor / 2)
    assert step_ms(1) < floor / 5


def test_the_operators_that_simulate_shows_add_up_to_the_steps_that_it_takes(cli, trace_file):
    words = ("simulate", trace_file([(0, 1000, 101)] * 8), "--model", "gpt-oss-20b", "--gpu", "H100")
    run = cli(*words, "--json").json
    decode = run["steps"]["decode"]
    assert decode["requests"] == 8
    assert sum(decode["operator_ms"].values()) == pytest.approx(run["tpot_p50_ms"], rel=0.02)
    assert "experts" in cli(*words).out


def test_the_range_widens_with_the_distance_from_the_evidence():
    adapters = {"enable_lora": True}
    deployments = [
        Deployment.from_flags("llama-3.1-8b", gpu, flags)
        for gpu, flags in (("H100", {}), ("H100", adapters), ("MI300X", {}), ("L40S", {}), ("L40S", adapters))
    ]
    # Operators were timed on an L40S, and not on an MI300X.
    assert [*map(distance_of, deployments)] == [0, 1, 2, 1, 2]
    near, one, untimed, other, both = (ranges_of(each).ttft[1] for each in deployments)
    assert near < one == other < both == untimed


@pytest.mark.parametrize(
    ("untimed", "timed"), [("A10G", "L40S"), ("A100-PCIe", "L40S"), ("H100-PCIe", "RTX-PRO-6000")]
)
def test_an_all_reduce_over_pcie_is_priced_as_on_the_pcie_gpus_that_were_timed(untimed, timed):
    ours, theirs = (
        Deployment.from_flags("llama-3.1-8b", gpu, {"tensor_parallel_size": 8}).step_costs()[0]
        for gpu in (untimed, timed)
    )
    assert ours.link_token == theirs.link_token
