"""`plan --models`, through the command."""

import math
import tomllib

import pytest

from tests.cluster.conftest import MODELS
from tests.planning.dask_cluster import two_dask_workers

TRAFFIC = {"chat": (5, 0), "chat-v2": (3, 0), "code": (4, 0), "gpt-5": (0.5, 0)}
TWO_KINDS = "[L40S]\nprice_per_hour = 1\n{}\n[H100]\nprice_per_hour = 9\n{}\n"


def fleets(plan):
    return {row["name"]: (row["gpu"], row["replicas"]) for row in plan["models"]}


def test_each_fleet_meets_its_slo_alone_and_they_share_whole_nodes(cli, sql, gateway, plan_cluster):
    log = gateway(TRAFFIC)
    plan = plan_cluster(log, MODELS, "[L40S]\nprice_per_hour = 1\ngpus_per_node = 8\n", "--json").json
    slos = {"chat": ("--ttft-ms", 1000, "--tpot-ms", 50), "code": ("--ttft-ms", 2000, "--itl-ms", 80)}
    for row in plan["models"]:
        server = ("--serve", row["serve_command"], "--gpu", row["gpu"], "--replicas", row["replicas"])
        run = cli("simulate", log, *server, *slos[row["name"]], "--json").json
        assert run["requests"] == {"chat": 480, "code": 240}[row["name"]]
        assert (
            min(run["range"]["slow"]["slo_attainment"], run["range"]["slow"]["itl_attainment"] or 1) >= 0.95
        )
    gpus = [row["gpus"] for row in plan["models"]]
    assert plan["usd_per_month"] == 730 * 8 * math.ceil(sum(gpus) / 8)
    assert sum(row["usd_per_month"] for row in plan["models"]) == pytest.approx(plan["usd_per_month"])
    assert plan["requests_left_out"] == 30
    assert "hunter2" not in str(plan)
    assert sql("SELECT list(cluster_model ORDER BY made_at) AS names FROM plans") == [
        {"names": ["chat", "code"]}
    ]
    page = cli("report", "--markdown").out
    assert f"Run 2 models on {sum(gpus)} L40S GPUs" in page


@pytest.mark.system
def test_two_dask_workers_plan_a_cluster_as_one_process_does(prefect, gateway, plan_cluster, tmp_path):
    asked = (gateway(TRAFFIC), MODELS, TWO_KINDS.format("", ""), "--json")
    local = plan_cluster(*asked, "--store", tmp_path / "other").json
    with two_dask_workers() as address:
        spread = plan_cluster(*asked, "--dask", address).json
    assert spread["usd_per_month"] == local["usd_per_month"] > 0
    assert [row | {"plan_id": ""} for row in spread["models"]] == [
        row | {"plan_id": ""} for row in local["models"]
    ]


@pytest.mark.system
def test_a_short_stock_moves_a_model_and_a_shorter_one_names_the_purchase(cli, gateway, plan_cluster):
    log = gateway(TRAFFIC)
    free = fleets(plan_cluster(log, MODELS, TWO_KINDS.format("", ""), "--json").json)
    (chat_gpu, chat), (code_gpu, code) = free["chat"], free["code"]
    assert (chat_gpu, code_gpu) == ("L40S", "L40S")
    short = f"available = {chat + code - 1}"
    moved = plan_cluster(log, MODELS, TWO_KINDS.format(short, ""), "--json").json
    assert sorted(gpu for gpu, _ in fleets(moved).values()) == ["H100-SXM", "L40S"]
    on_h100 = next(row for row in moved["models"] if row["gpu"] == "H100-SXM")
    assert "H100-SXM" in cli("report", on_h100["plan_id"], "--markdown").out.splitlines()[0]

    stuck = plan_cluster(log, MODELS, TWO_KINDS.format(short, "available = 0"), "--json").json
    assert (stuck["usd_per_month"], stuck["usd_per_month_with_purchase"]) == (None, 730 * (chat + code))
    assert "1 L40S GPU more" in stuck["problem"]
    assert "stock is too small" in cli("manifests", "--out", log.parent / "deploy", status=2).err


def test_a_model_that_is_cheaper_on_its_api_is_left_there(sql, gateway, plan_cluster):
    log = gateway({"chat": (5, 0), "chat-v2": (1, 0), "code": (0.2, 0)})
    plan = plan_cluster(
        log, f'{MODELS}api_price = "0.1/0.4"\n', "[L40S]\nprice_per_hour = 1\n", "--json"
    ).json
    chat, code = plan["models"]
    (logged,) = sql("""
        SELECT sum(0.1 * prompt_tokens + 0.4 * output_tokens)::DOUBLE / 1e6
            / ((max(arrival_s) - min(arrival_s)) * count(*) / (count(*) - 1)) * 3600 * 730 AS usd
        FROM trace_requests WHERE model = 'code'""")
    assert (code["on_api"], code["gpus"], code["serve_command"]) == (True, 0, None)
    assert plan["usd_per_month"] == pytest.approx(730 * chat["gpus"] + logged["usd"], rel=1e-3)


@pytest.mark.parametrize("code_start_s", [0, 3700])
@pytest.mark.system
def test_sharing_saves_only_where_the_peaks_fall_in_different_hours(gateway, plan_cluster, code_start_s):
    quiet_s = 3700 - code_start_s
    log = gateway(
        {"chat": [(8, 0), (0.1, 3700)], "chat-v2": (0.1, 0), "code": [(8, code_start_s), (0.1, quiet_s)]}
    )
    plan = plan_cluster(log, MODELS, "[L40S]\nprice_per_hour = 1\n", "--json").json
    gpus = [row["gpus"] for row in plan["models"]]
    # In its quiet hour a model keeps one replica.
    assert plan["sharing_saves_usd_per_month"] == (730 * (min(gpus) - 1) if code_start_s else 0)
    assert min(gpus) > 1


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ('[chat]\nserve = "vllm serve qwen3-8b"\n', "[chat]: an SLO needs"),
        ('[chta]\nserve = "vllm serve qwen3-8b"\nttft_ms = 1\n', "no request of the model 'chta'"),
        ("[chat]\nttft_ms = 1\n", "Say what serves it"),
        ('[llama-3.1]\nserve = "vllm serve qwen3-8b"\n', 'as in ["llama-3.1"]'),
        (f'{MODELS}also_serves = "chat-v2"\n', "[chat] serves 'chat-v2' too"),
        (f"{MODELS}ttft = 1\n", "ttft"),
    ],
)
def test_a_bad_models_file_is_refused_before_any_search(sql, gateway, plan_cluster, models, message):
    assert message in plan_cluster(gateway(TRAFFIC), models, status=2).err
    assert sql("FROM plans") == []


@pytest.mark.system
def test_init_writes_a_table_for_each_logged_model(cli, gateway, plan_cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = gateway({"hosted_vllm/Qwen/Qwen3-8B": (1, 0), 'my "bot", v1.5': (0.5, 0)})
    assert "--models models.toml" in cli("init", log).out
    text = (tmp_path / "models.toml").read_text()
    assert {name: table["serve"] for name, table in tomllib.loads(text).items()} == {
        "hosted_vllm/Qwen/Qwen3-8B": "vllm serve qwen3-8b",
        'my "bot", v1.5': "vllm serve MODEL",
    }
    assert "is left as it is" in cli("init", log, status=2).err
    plan = plan_cluster(
        log, text.replace("serve MODEL", "serve llama-3.1-8b"), "[H100]\nprice_per_hour = 3", "--json"
    )
    assert plan.json["requests_left_out"] == 0
    assert [row["replicas"] for row in plan.json["models"]] == [1, 1]
