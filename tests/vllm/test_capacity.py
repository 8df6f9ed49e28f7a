"""The capacity search on real vLLM, against the same search on the simulator."""

import pytest

from tests.vllm.conftest import MODEL

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("no_report")]

FLAGS = {
    "max_num_seqs": 8,
    "max_model_len": 1024,
    "max_num_batched_tokens": 2048,
    "block_size": 16,
    "num_gpu_blocks_override": 1000,
}
SEARCH = """
[workload]
shapes = ["200/24"]
rate = 8
requests = 130
[protocol]
capacity = true
rounds = 1
capacity_tolerance = 0.03
[slo]
ttft_ms = 600
attainment = 0.9
[server]
price_per_hour = 2
"""


def test_the_search_on_real_vllm_lands_within_a_tenth_of_the_simulators(cli, start_vllm, tmp_path):
    def capacity(name, server):
        (tmp_path / f"{name}.toml").write_text(SEARCH + server)
        return cli("run", tmp_path / f"{name}.toml", "--json").json["capacity"][0]

    flags = ", ".join(f"{flag} = {value}" for flag, value in FLAGS.items())
    simulated = capacity(
        "simulated",
        f'kind = "simulator"\nmodel = "llama-3.1-8b"\nflags = {{ step_ms = 25, token_ms = 0.05, {flags} }}',
    )
    with start_vllm(step_ms=25, token_ms=0.05, **FLAGS) as url:
        measured = capacity(
            "measured", f'kind = "url"\nurl = "{url}"\nmodel = "{MODEL}"\nflags = {{ {flags} }}'
        )
    print(f"speed {measured['speed']:.3f} measured, {simulated['speed']:.3f} simulated")
    assert (measured["source"], measured["note"]) == ("measured", None)
    assert measured["speed"] == pytest.approx(simulated["speed"], rel=0.1)
