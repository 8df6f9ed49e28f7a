"""`kv`, architectures and GPU files, against vLLM's own logs and published figures."""

import csv
import json

import pytest

from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment.gpus import find_gpu
from tracefit.replay.deployment.models.finding import built_in_models, find_model
from tracefit.replay.simulator.fleet import Deployment

LLAMA = ("--model", "llama-3.1-8b", "--gpu", "H100-SXM")


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_built_in_models_have_their_published_sizes(shared):
    for row in rows_of(shared / "gpu" / "models.csv"):
        deployment = Deployment.from_flags(row["model_key"], "H100", {}, check=False)
        assert deployment.replica.kv_bytes_per_token == int(row["kv_bytes_per_token_16bit"]), row["model_key"]
        assert deployment.replica.model.params == pytest.approx(int(row["params_computed"]), rel=0.001), row[
            "model_key"
        ]
        sliding = [
            group.count
            for group in deployment.replica.model.groups
            if group.layer.kind == "sliding attention"
        ]
        assert sum(sliding) == int(row["sliding_layers"])


@pytest.mark.parametrize(("shape", "count"), [("1000/1000", 225), ("8000/1000", 50)])
def test_one_h100_holds_about_450_000_tokens_of_llama_8b(cli, shape, count):
    fit = cli("kv", *LLAMA, "--gpu-memory-utilization", 0.9, "--shape", shape, "--json").json
    assert (fit["kv_bytes_per_token"], fit["fits"]) == (131_072, True)
    assert fit["kv_tokens"] == pytest.approx(450_000, rel=0.03)
    assert fit["requests_that_fit"] == pytest.approx(count, rel=0.05)
    assert [row["batch"] for row in fit["batches"] if row["fits"]][-1] == (128 if count == 225 else 32)
    memory = fit["memory_gib"]
    used = sum(memory[part] for part in ("weights", "activations", "overhead", "cache"))
    assert used == pytest.approx(0.9 * 79.19, abs=0.01)


@pytest.mark.parametrize(
    ("model", "flags", "size"),
    [
        ("llama-3.3-70b", {"tensor_parallel_size": 4}, 327_680),
        ("llama-3.3-70b", {"kv_cache_dtype": "fp8"}, 163_840),
        ("qwen3-30b-a3b", {"tensor_parallel_size": 8}, 2 * 98_304),  # four KV heads, each on two GPUs
        (
            "deepseek-v2-lite",
            {"tensor_parallel_size": 2},
            2 * 27 * (512 + 64) * 2,
        ),  # every GPU has the latent
    ],
)
def test_bytes_a_token(model, flags, size):
    assert Deployment.from_flags(model, "H100", flags, check=False).replica.kv_bytes_per_token == size


def test_weights_that_do_not_fit_name_the_smallest_split_that_does(cli, trace_file):
    words = ("--model", "llama-3.3-70b", "--gpu", "A100-40GB")
    result = cli("kv", *words, "--json")
    assert (result.json["fits"], result.json["kv_tokens"]) == (False, 0)
    assert "smallest tensor-parallel size that fits is 4" in result.err
    assert (
        "fits is 2" in cli("simulate", trace_file([(0, 9, 9)]), *words, "--quantization", "awq", status=2).err
    )


def test_demand_includes_growth_during_decoding(cli, trace_file):
    # The prompts take 400 tokens, and the replies 3,600 more.
    trace = trace_file([*[(0, 100, 900)] * 4, (0, 5000, 1)])
    words = (
        "kv",
        trace,
        *LLAMA,
        "--block-size",
        16,
        "--max-model-len",
        2000,
        "--num-gpu-blocks-override",
        129,
    )
    fit = cli(*words, "--json").json
    assert fit["demand"]["peak_tokens"] == 4 * 1008
    assert (fit["fits"], fit["demand"]["over_max_model_len"]) == (False, 0.2)
    assert fit["demand"]["time_over_capacity"] == pytest.approx(1 - 412 / 900, abs=0.08)
    assert fit["demand"]["preemptions"] > 0
    assert "20.00% of 5 requests exceed" in cli(*words).out
    assert cli("kv", trace, *LLAMA, "--json").json["fits"]


def test_sliding_windows_hold_more_context_than_full_attention_would(cli):
    words = ("--model", "gpt-oss-20b", "--gpu", "H100", "--max-num-seqs", 8, "--vllm-version", "0.19")
    fit = cli("kv", *words, "--json").json
    assert fit["context_tokens"] == pytest.approx(2 * fit["kv_tokens"], rel=0.01)  # half of its layers forget


def test_kv_and_simulate_give_the_cache_size_that_vllm_states(cli, sql, trace_file):
    words = ("--model", "gpt-oss-20b", "--gpu", "H100", "--num-gpu-blocks-override", 10_000)
    # In 0.35 a request of 131,072 tokens takes 2,048 blocks of 64 in the full group. The sliding one takes
    # 259: 127 tokens and two batches of 8,192, and one block more.
    stated = int(10_000 / (2048 + 259) * 131_072)
    assert cli("kv", *words, "--json").json["kv_tokens"] == stated
    cli("simulate", trace_file([(0, 9, 9)]), *words)
    assert sql("SELECT kv_tokens FROM runs") == [{"kv_tokens": stated}]


def test_a_checkpoints_own_cache_format_holds_under_auto(cli, config_file):
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    path = config_file(quantization_config={"quant_method": "fp8", "kv_cache_scheme": scheme})
    sizes = [
        cli("kv", "--model", path, "--gpu", "H100", *more, "--json").json["kv_bytes_per_token"]
        for more in ((), ("--kv-cache-dtype", "bfloat16"))
    ]
    assert sizes == [65_536, 131_072]


@pytest.fixture
def config_file(tmp_path):
    def write(**changes):
        (tmp_path / "config.json").write_text(json.dumps(built_in_models()["llama-3.1-8b"] | changes))
        return tmp_path / "config.json"

    return write


def test_a_config_file_gives_what_the_built_in_name_gives(cli, config_file):
    own, usual = (
        cli("kv", "--model", model, "--gpu", "L40S", "--json").json
        for model in (config_file(), "llama-3.1-8b")
    )
    assert own["kv_tokens"] == usual["kv_tokens"] > 0
    quantized = find_model(str(config_file(quantization_config={"quant_method": "awq", "bits": 4})))
    assert quantized.weight_bytes / 2**30 == pytest.approx(5.38, rel=0.02)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["JambaForCausalLM"]}, "JambaForCausalLM"),
        ({"architectures": ["LlavaForConditionalGeneration"]}, "LlavaForConditionalGeneration"),
        ({"layer_types": ["linear_attention"]}, "linear_attention"),
        ({"quantization_config": {"quant_method": "aqlm", "bits": 2}}, "aqlm"),
        ({"hidden_size": None}, "hidden_size"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(cli, config_file, changes, named):
    assert named in cli("kv", "--model", config_file(**changes), "--gpu", "H100", status=2).err


def test_a_hugging_face_id_is_read_from_the_cache_and_never_guessed(config_file, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    folder = tmp_path / "models--acme--tuned"
    for name, text in (
        ("refs/main", "abc"),
        ("snapshots/abc/config.json", config_file(num_hidden_layers=7).read_text()),
    ):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(text)
    assert find_model("acme/tuned").layers == 7
    with pytest.raises(InputError, match="not in the Hugging Face cache"):
        find_model("acme/other")


def test_a_gpu_file_adds_and_reprices(cli, tmp_path):
    file = tmp_path / "gpus.toml"
    file.write_text(
        "[h100]\nprice_per_hour = 1.5\n[Mine]\nmemory_gib = 80.19\nbandwidth_gb_s = 900\ntflops = 99\n"
        'family = "Hopper"\n'
    )
    assert (find_gpu("NVIDIA H100 80GB HBM3", file).price_per_hour, find_gpu("H100", file).tflops) == (
        1.5,
        989,
    )
    assert find_gpu("mine", file).family == "hopper"
    own = cli("kv", "--model", "llama-3.1-8b", "--gpu", "mine", "--gpu-file", file, "--json").json
    assert own["kv_tokens"] - cli("kv", *LLAMA, "--json").json["kv_tokens"] == 2**30 // 131_072
    for text, message in (
        ("[H100]\nprice = 2", "price"),
        ("[New]\ntflops = 1", "memory_gib"),
        ("H100 = 2", "table"),
        ("[", "TOML"),
    ):
        file.write_text(text)
        assert message in cli("kv", *LLAMA, "--gpu-file", file, status=2).err
