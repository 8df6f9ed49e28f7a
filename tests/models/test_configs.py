"""Publishers' config files, against their published sizes and hand counts."""

import csv
import json

import pytest

from tracefit.analysis.metrics.definitions import latencies_ms
from tracefit.analysis.store import open_store
from tracefit.analysis.store.traces import resolve_trace
from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment.gpus import find_gpu
from tracefit.replay.deployment.models.finding import built_in_models, find_model, read_config
from tracefit.replay.deployment.serve_line import ServeLine
from tracefit.replay.simulator.engine.simulation import Simulation, Traffic
from tracefit.replay.simulator.fleet import Deployment, Fleet
from tracefit.replay.workload.options import Load, Selection
from tracefit.replay.workload.select import select

QWEN = built_in_models()["qwen3-8b"]
# Its quantization file names no module, so the checkpoint's mix of formats cannot be known from it.
TRIMMED = "nvidia--NVIDIA-Nemotron-3-Ultra-550B-A55B-NVFP4_config.json"


@pytest.fixture(scope="module")
def models(shared):
    files = (shared / "gpu" / "configs").glob("*_config.json")
    return {file.name: find_model(str(file)) for file in files if "hf_quant" not in file.name}


def test_every_config_loads_with_its_published_size(shared, models):
    assert len(models) == 96
    with (shared / "gpu" / "configs" / "expected.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        model = models[row["file"]]
        # Published counts are rounded, down to "30B" for 31.6, and may leave the embeddings out.
        if row["total_params_b"]:
            assert model.params / 1e9 == pytest.approx(float(row["total_params_b"]), rel=0.03, abs=1.6), row
        if row["active_params_b"]:
            assert model.active_params / 1e9 == pytest.approx(
                float(row["active_params_b"]), rel=0.06, abs=1.5
            ), row
        # A checkpoint also holds draft layers and vision towers.
        if row["checkpoint_gb"] and row["file"] != TRIMMED:
            assert 0.95 < model.weight_bytes / 1e9 / float(row["checkpoint_gb"]) < 1.005, row


@pytest.mark.parametrize(
    ("checkpoint", "bits"),
    [
        (
            "nvidia--DeepSeek-V3.1-NVFP4",
            {"self_attn.o_proj": 4.5, "self_attn.q_a_proj": 16, "mlp.experts.0.up_proj": 4.5},
        ),
        (
            "moonshotai--Kimi-K2.5",
            {"mlp.experts.0.up_proj": 4.5, "mlp.shared_experts.up_proj": 16, "self_attn.o_proj": 16},
        ),
        ("nvidia--Qwen3.6-27B-NVFP4", {"linear_attn.out_proj": 8, "mlp.up_proj": 4.5}),
        ("nvidia--Gemma-4-26B-A4B-NVFP4", {"mlp.up_proj": 16, "moe.experts.0.up_proj": 4.5}),
        ("deepseek-ai--DeepSeek-V4-Flash", {"attn.wq_b": 8, "ffn.experts.0.up_proj": 4.25}),
        ("openai--gpt-oss-20b", {"self_attn.q_proj": 16, "mlp.experts.0.up_proj": 4.25}),
    ],
)
def test_precision_is_read_module_by_module(models, checkpoint, bits):
    precision = models[f"{checkpoint}_config.json"].precision
    assert {module: precision.of(f"layers.5.{module}").bits for module in bits} == bits


def test_a_checkpoints_folder_is_read_with_its_hf_quant_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN))
    recipe = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": ["model.layers.0.*"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": recipe}))
    deployment = Deployment.from_flags(str(tmp_path), "B300-SXM", {"quantization": "modelopt_fp4"})
    layer = 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288)
    assert deployment.replica.served.weight_bytes == layer * (2 + 35 * 4.5 / 8) + 2 * 2 * 151_936 * 4096
    assert deployment.replica.kv_cache_dtype == "fp8"
    with pytest.raises(InputError, match="already quantized as modelopt_fp4"):
        Deployment.from_flags(str(tmp_path), "B300-SXM", {"quantization": "fp8"})


def test_yarn_extends_the_context():
    with pytest.raises(InputError, match="above the 40,960"):
        Deployment.from_flags("qwen3-8b", "H100", {"max_model_len": 131_072})
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}
    for flags in ({"hf_overrides": {"rope_parameters": yarn}}, {"rope_scaling": json.dumps(yarn)}):
        assert Deployment.from_flags("qwen3-8b", "H100", flags).replica.model.max_len == 131_072


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer_types": ["full_attention"]}, "fewer entries than num_hidden_layers"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"architectures": ["Qwen3NextForCausalLM"]}, "lacks 'full_attention_interval'"),
        ({"num_experts": 8, "num_experts_per_tok": 9}, "num_experts_per_tok must be from 1 to 8"),
        ({"quantization_config": {"quant_method": "quark"}}, "not modelled: quark"),
        ({"quantization_config": {"quant_method": "fp8", "ignore": ["re:("]}}, "cannot be used"),
        ({"quantization_config": "fp8"}, "cannot be used"),
    ],
)
def test_a_config_that_cannot_be_used_says_why(changes, message):
    with pytest.raises(InputError, match=message):
        read_config("mine", "mine", QWEN | changes)


def test_every_shape_is_simulated_to_the_end(models, trace_file):
    workload = select(
        resolve_trace(open_store(None), trace_file([(0, 3000, 20), (0.01, 100, 40)])), Selection()
    )
    for model in {model.shape: model for model in models.values()}.values():
        one = Fleet.of(model, find_gpu("B300"), ServeLine(flags={"max_model_len": 4096}))
        splits = (one.with_flags(tensor_parallel_size=size) for size in (1, 2, 4, 8, 16))
        deployment = next(each for each in splits if not each.refusal())
        simulation = Simulation(Traffic.of(workload), Load(), deployment)
        simulation.advance()
        # No step is faster than reading the weights that one token uses, at the data sheet's bandwidth.
        floor_ms = (model.active_params - model.head_params) / 2 / deployment.replica.parallel.gpus / 7750e6
        assert floor_ms < latencies_ms(simulation)["tpot"].min() < 100, model.name
