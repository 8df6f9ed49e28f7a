"""`manifests`, and its objects on a real Kubernetes API server."""

import json
import re

import pytest
import yaml

from tests.cluster.conftest import MODELS
from tests.services import kubernetes
from tracefit.replay.deployment.serve_line import from_words, read_line

ODD_NAME = 'Été: {a}\n"b" $(HOME) # 3'
ONE_MODEL = (
    "--model",
    "llama-3.1-8b",
    "--gpu",
    "L40S",
    "--max-num-seqs",
    64,
    "--max-num-batched-tokens",
    2048,
)
SLO = ("--ttft-ms", 1000, "--tpot-ms", 50)


def objects_in(folder):
    found = [each for file in sorted(folder.glob("*.yaml")) for each in yaml.safe_load_all(file.read_text())]
    by_name = {(each["kind"], each["metadata"]["name"]): each for each in found}
    assert len(by_name) == len(found)
    return by_name


def container_of(objects, name):
    return objects["Deployment", name]["spec"]["template"]["spec"]["containers"][0]


@pytest.fixture
def cluster(cli, gateway, plan_cluster, tmp_path):
    """The plan of three models with their autoscalers, and its objects."""
    log = gateway({"chat": (5, 0), "chat-v2": (3, 0), "code": (4, 0), ODD_NAME: (0.5, 0)})
    odd = f'[{json.dumps(ODD_NAME)}]\nserve = "vllm serve qwen3-8b --kv-offloading-size 40"\nttft_ms = 3000\n'
    plan = plan_cluster(log, MODELS + odd, "[L40S]\nprice_per_hour = 1\n", "--hourly", "--json").json
    cli("manifests", "--out", tmp_path / "deploy")
    return plan, objects_in(tmp_path / "deploy")


@pytest.fixture
def disaggregated(cli, gateway, tmp_path):
    pools = ("-tp", 2, "--prefill-replicas", 3, "--prefill-pool", "H100 -tp 1", "--routing", "round-robin")
    cli("plan", gateway({"chat": (4, 0)}), *ONE_MODEL, *SLO, *pools)
    cli("manifests", "--out", tmp_path / "pools", "--namespace", "default")
    return objects_in(tmp_path / "pools")


def test_a_deployment_has_the_planned_fleet_and_only_references_to_secrets(cluster, sql, tmp_path):
    plan, objects = cluster
    chat, container = plan["models"][0], container_of(objects, "chat")
    planned = read_line(chat["serve_command"])
    flags = from_words([word.replace("$(VLLM_API_KEY)", "key") for word in container["args"]])
    assert flags.items() >= {**planned.flags, "model": planned.model, "api_key": flags["api_key"]}.items()
    assert flags["served_model_name"] == ["chat", "chat-v2"]
    assert container["env"][0]["valueFrom"]["secretKeyRef"] == {
        "name": "chat-secrets",
        "key": "VLLM_API_KEY",
        "optional": False,
    }
    assert "hunter2" not in (tmp_path / "deploy" / "chat.yaml").read_text()
    deployment = objects["Deployment", "chat"]["spec"]
    assert (deployment["replicas"], container["resources"]["limits"]) == (
        chat["replicas"],
        {"nvidia.com/gpu": 1},
    )
    assert deployment["template"]["spec"]["nodeSelector"] == {"nvidia.com/gpu.product": "NVIDIA-L40S"}
    assert container["image"] == "vllm/vllm-openai:v0.35.0"

    (simulated,) = sql("FROM plans WHERE cluster_model = 'chat'")
    scaled = objects["ScaledObject", "chat"]["spec"]
    assert (scaled["minReplicaCount"], scaled["maxReplicaCount"]) == (
        simulated["autoscaled_min_replicas"],
        simulated["autoscaled_max_replicas"],
    )
    threshold = float(scaled["triggers"][0]["metadata"]["threshold"])
    assert threshold == pytest.approx(simulated["autoscaled_target_requests"], rel=1e-5)

    (odd,) = (
        each
        for (kind, _), each in objects.items()
        if kind == "Deployment" and each["metadata"]["annotations"]["tracefit/model"] == ODD_NAME
    )
    assert re.fullmatch(r"[a-z][a-z0-9-]{0,42}[a-z0-9]", odd["metadata"]["name"])
    assert odd["spec"]["template"]["spec"]["volumes"][0]["emptyDir"]["sizeLimit"] == "42Gi"


def test_a_disaggregated_plan_has_both_roles_and_a_router_that_finds_them(disaggregated):
    name = "llama-3-1-8b-instruct"
    for suffix, role, gpus in (("", "kv_consumer", 2), ("-prefill", "kv_producer", 1)):
        container = container_of(disaggregated, name + suffix)
        assert from_words(container["args"])["kv_transfer_config"]["kv_role"] == role
        assert container["resources"]["limits"] == {"nvidia.com/gpu": gpus}
    prefill = disaggregated["Deployment", f"{name}-prefill"]["spec"]
    assert (prefill["replicas"], *prefill["template"]["spec"]["nodeSelector"].values()) == (
        3,
        "NVIDIA-H100-80GB-HBM3",
    )
    args = container_of(disaggregated, f"{name}-router")["args"]
    key, value = args[args.index("--prefill-selector") + 1].split("=")
    assert prefill["template"]["metadata"]["labels"] == {key: value}


@pytest.mark.system
def test_layouts_that_it_cannot_express_are_refused_and_only_its_own_files_are_replaced(
    cli, gateway, tmp_path
):
    log, out = gateway({"chat": (1, 0)}), tmp_path / "deploy"
    long_pool = ("-tp", 1, "--replicas", 2, "--long-replicas", 1, "--long-prompt-tokens", 2000)
    for words, layout in (
        (long_pool, "a pool for long prompts"),
        (("-tp", 2, "-pp", 8), "multi-node replica"),
    ):
        cli("plan", log, *ONE_MODEL, "--ttft-ms", 5000, *words)
        assert layout in cli("manifests", "--out", out, status=2).err
    assert not out.exists()
    for model in ("llama-3.1-8b", "qwen3-8b"):
        cli("plan", log, *ONE_MODEL[2:], "--model", model, "-tp", 1, "--ttft-ms", 5000)
        cli("manifests", "--out", out)
    assert [file.name for file in out.iterdir()] == ["qwen3-8b.yaml"]
    (out / "qwen3-8b.yaml").write_text("kind: Mine\n")
    assert "left as it is" in cli("manifests", "--out", out, status=2).err


@pytest.mark.system
def test_a_real_api_server_accepts_every_object_under_strict_validation(
    cluster, disaggregated, shared, tmp_path
):
    with kubernetes(tmp_path / "api") as api:
        api.create(yaml.safe_load((shared / "kubernetes" / "keda.sh_scaledobjects.yaml").read_text()))
        objects = [*cluster[1].values(), *disaggregated.values()]
        for each in objects:
            api.create(each)
        assert len({each["kind"] for each in objects}) == 7
        misspelt = cluster[1]["ScaledObject", "chat"] | {
            "metadata": {"name": "other", "namespace": "default"}
        }
        misspelt["spec"]["minReplicas"] = 1
        with pytest.raises(AssertionError, match="unknown field"):
            api.create(misspelt)
