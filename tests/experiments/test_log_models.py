"""A job that serves one model takes that model's requests from a log of several."""

import tomllib

import pytest

LLAMA, QWEN = "meta-llama/Llama-3.1-8B-Instruct", "Qwen/Qwen3-32B"
# By logged name: how many requests, and the prompt tokens of each.
LOGGED = {"llama-3.1-8b": (3, 100), f"hosted_vllm/{QWEN}": (5, 3000), "support-bot": (2, 30)}


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"{name},{prompt},4" for name, (count, prompt) in LOGGED.items() for _ in range(count)]
    lines = (f"{1.8e9 + 0.013 * i:.3f},{row}\n" for i, row in enumerate(rows))
    (tmp_path / "gateway.csv").write_text("timestamp,model,prompt_tokens,output_tokens\n" + "".join(lines))
    return "gateway.csv"


def prompts(sql):
    return [row["prompt_tokens"] for row in sql("FROM requests ORDER BY prompt_tokens")]


@pytest.mark.parametrize(
    ("command", "names", "words", "sent"),
    [
        ("replay", [LLAMA], (), [100] * 3),
        ("replay", ["prod", "support-bot"], (), [30] * 2),  # as with --served-model-name prod support-bot
        ("replay", [LLAMA], ("--log-model", "support-bot,llama*"), [30] * 2 + [100] * 3),
        ("check", ["prod"], (), [100] * 3),
    ],
)
def test_a_running_server_gets_its_own_requests(cli, sql, server, log, command, names, words, sent):
    server.pages = {"/v1/models": {"data": [{"id": name, "root": LLAMA} for name in names]}}
    result = cli(command, log, "--url", server.url, *words)
    assert prompts(sql) == sent and f"{10 - len(sent)} requests for other models" in result.err


@pytest.mark.parametrize("command", ["replay", "check"])
def test_a_server_whose_model_is_not_in_the_log_gets_nothing(cli, server, log, command):
    error = cli(command, log, "--url", server.url, status=2).err
    assert all(f"{name} ({count})" in error for name, (count, _) in LOGGED.items())
    assert "--log-model" in error and server.bodies == []


@pytest.mark.system
def test_kv_counts_the_served_models_requests(cli, log):
    words = ("kv", log, "--gpu", "H100", "--json", "--model")
    assert cli(*words, "qwen3-32b").json["demand"]["requests"] == 5
    assert cli(*words, "qwen3-32b", "--log-model", "support-bot").json["demand"]["requests"] == 2
    assert "support-bot (2)" in cli(*words, "qwen3-8b", status=2).err


def test_init_writes_the_logged_name_and_sizes_the_context_for_its_requests(cli, log, tmp_path):
    def written(*words):
        out = tmp_path / cli("init", log, "--out", f"{words[-1]}.toml", "--json", *words).json["file"]
        file = tomllib.loads(out.read_text())
        return file["workload"]["log_model"], file["server"]["flags"]["max_model_len"]

    assert written("--model", "llama-3.1-8b") == ("llama-3.1-8b", 1024)
    assert written("--model", "qwen3-32b") == (f"hosted_vllm/{QWEN}", 4096)
    assert written("--log-model", "support-bot") == ("support-bot", 1024)
    cli("run", "support-bot.toml", "--dry-run")
    assert "support-bot (2)" in cli("init", log, "--model", "qwen3-8b", status=2).err


def experiment_on(log, tmp_path, server, workload=""):
    text = f'[workload]\ntrace = "{log}"\n{workload}\n[protocol]\nrounds = 1\nwarmup = 0\n[server]\n{server}'
    (tmp_path / "e.toml").write_text(text)
    return tmp_path / "e.toml"


SIMULATED = 'kind = "simulator"\ngpu = "H100"\n'


@pytest.mark.parametrize(
    ("keys", "workload", "sent"),
    [
        (f'{SIMULATED}model = "{LLAMA}"', "", [100] * 3),
        (f'{SIMULATED}serve = "vllm serve {LLAMA} --served-model-name support-bot"', "", [30] * 2),
        (f'{SIMULATED}model = "{LLAMA}"', 'log_model = "*Qwen3-32B"', [3000] * 5),
        ('kind = "url"\nurl = "URL"', "", [3000] * 5),
    ],
    ids=["model", "alias", "log_model", "url"],
)
def test_an_experiment_takes_its_baselines_requests(
    cli, sql, server, log, tmp_path, no_report, keys, workload, sent
):
    server.model = QWEN
    result = cli("run", experiment_on(log, tmp_path, keys.replace("URL", server.url), workload))
    assert prompts(sql) == sent and f"{10 - len(sent)} requests for other models" in result.err


def test_an_experiment_on_a_model_that_is_not_in_the_log_is_refused(cli, log, tmp_path):
    file = experiment_on(log, tmp_path, f'{SIMULATED}model = "qwen3-8b"')
    error = cli("run", file, "--dry-run", status=2).err
    assert "support-bot (2)" in error and "log_model under [workload]" in error


@pytest.mark.system
def test_the_check_flow_takes_its_servers_requests(sql, server, log, prefect):
    from tracefit.flows.check import check_flow

    server.model = LLAMA
    check_flow(log, server.url)
    assert prompts(sql) == [100] * 3
