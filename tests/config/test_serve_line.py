"""Serve lines as people have them, through every command that takes one."""

import json
import shlex
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.config import lines
from tracefit.analysis.experiments.configs import backend_of, configs_of
from tracefit.analysis.experiments.file import read_experiment
from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment.flags import ParallelConfig, normal_flags, table
from tracefit.replay.deployment.serve_line import ServeLine, read_line, read_line_to_run, to_words
from tracefit.replay.deployment.verify import effective_config, mismatches, stated_kv_tokens, unverified
from tracefit.replay.simulator.flags import VllmFlags

LLAMA = "meta-llama/Llama-3.1-8B-Instruct"
SCRIPT = f"""export HF_TOKEN=hf_PLANTED TP=2   # it's the usual split
CUDA_VISIBLE_DEVICES=0,1 VLLM_ATTENTION_BACKEND=FLASHINFER nohup /opt/venv/bin/vllm serve {LLAMA} \\
    -tp "$TP" --max_model_len=32K --trust-remote-code --api-key sk-PLANTED $UNSET_KEY \\\r
    --enable-auto-tool-choice --tool-call-parser hermes --served-model-name prod 'prod $2' \\
    --port ${{PORT:-8001}} \\
    -cc.pass_config.fuse_allreduce_rms=true --disable-prefix-caching > vllm.log 2>&1 &
"""


def test_a_script_gives_its_model_flags_and_variables_and_no_secret():
    assert read_line(SCRIPT) == ServeLine(
        LLAMA,
        {
            "tensor_parallel_size": 2,
            "max_model_len": "32K",
            "trust_remote_code": True,
            "api_key": "${VLLM_API_KEY:?}",
            "enable_auto_tool_choice": True,
            "tool_call_parser": "hermes",
            "served_model_name": ["prod", "prod $2"],
            "port": 8001,
            "enable_prefix_caching": False,
            "compilation_config": {"pass_config": {"fuse_allreduce_rms": True}},
        },
        {
            "HF_TOKEN": "${HF_TOKEN:?}",
            "TP": "2",
            "CUDA_VISIBLE_DEVICES": "0,1",
            "VLLM_ATTENTION_BACKEND": "FLASHINFER",
        },
        ("/opt/venv/bin/vllm", "serve"),
    )


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve org/m -tp 2",
        "vllm serve -tp=2 org/m",
        "$ vllm serve --model org/m --tensor-parallel 2 | tee log",
        "org/m --tensor_parallel_size 4 -tp 2",
        "cd /srv && python -m vllm.entrypoints.openai.api_server --model=org/m -tp 2",
        "docker run --env=HF_TOKEN=hf_PLANTED -p 80:80 vllm/vllm-openai:v0.35.0 --model org/m -tp 2",
    ],
)
def test_ways_to_write_one_config(text):
    line = read_line(text)
    assert (line.model, line.flags) == ("org/m", {"tensor_parallel_size": 2})
    assert read_line(str(line)) == line and "PLANTED" not in str(line)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_line_overrides_its_config_file(tmp_path, encoding):
    text = "model: org/m\r\nmax-num-seqs: 8\r\nblock_size: 32\r\napi-key: sk-x\r\n"
    text += "compilation-config: {mode: 3}\r\n"
    (tmp_path / "v.yaml").write_text(text + "async-scheduling: false\r\n", encoding=encoding)
    line = read_line("vllm serve --max-num-seqs 4 --config v.yaml", tmp_path)
    flags = {
        "max_num_seqs": 4,
        "block_size": 32,
        "api_key": "${VLLM_API_KEY:?}",
        "compilation_config": {"mode": 3},
        "async_scheduling": False,
    }
    assert (line.model, line.flags) == ("org/m", flags)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("vllm serve m --max-num-seqs", "needs a value"),
        ("vllm serve m sk-PLANTED", "2 words follow no flag"),
        ("vllm serve m --chat-template 'x", "quotes"),
        ("vllm serve $NO_SUCH_MODEL", "NO_SUCH_MODEL, which is not set"),
        ("vllm serve m -zz 1", "not a flag"),
        ("vllm serve m --config none.yaml", "Cannot read"),
        ("vllm serve m " + "-tp 1 " * 20_000, "at most"),
    ],
    ids=range(7),
)
def test_a_bad_line_names_its_fault(text, message):
    with pytest.raises(InputError, match=message) as error:
        read_line(text)
    assert "PLANTED" not in str(error.value)


@settings(max_examples=300)
@given(lines.configs(), st.dictionaries(st.sampled_from(["A", "VLLM_X"]), lines.texts))
def test_any_line_that_we_print_reads_back_the_same(flags, env):
    line = ServeLine("org/m", flags, env)
    assert read_line_to_run(str(line), Path()) == line
    assert read_line(str(line.harmless())) == line.harmless() == read_line(str(line))


def test_aliases_in_a_config_file_work_unless_they_multiply(cli, tmp_path):
    (file := tmp_path / "v.yaml").write_text("max-num-seqs: &n 64\nblock-size: *n\n")
    assert read_line(f"--config {file}").flags == {"max_num_seqs": 64, "block_size": 64}
    nested = [f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]" for i in range(1, 12)]
    for text in ("\n".join(["a0: &a0 [x]", *nested]), "a: &a [*a]"):
        file.write_text(text)
        assert "aliases" in cli("kv", "--gpu", "H100", "--serve", f"{LLAMA} --config {file}", status=2).err


def test_keys_of_a_file_become_flags_that_exist():
    written = {
        "disable_log_stats": False,
        "no_scheduler_reserve_full_isl": True,
        "compilation_config.pass_config.fuse_allreduce_rms": True,
    }
    assert to_words(normal_flags(written)) == [
        "--no-scheduler-reserve-full-isl",
        *("--compilation-config", '{"pass_config": {"fuse_allreduce_rms": true}}'),
    ]


def test_the_table_and_the_simulator_agree_on_what_is_simulated():
    assert {n for n, row in table().items() if row.effect == "simulated"} == VllmFlags.model_fields.keys()


def test_simulate_and_kv_take_a_line(cli, sql, trace_file):
    typed = (
        "--model",
        LLAMA,
        "--tensor-parallel-size",
        2,
        "--max-model-len",
        32768,
        "--no-enable-prefix-caching",
    )
    fits = [cli("kv", "--gpu", "H100", *words, "--json").json for words in (typed, ("--serve", SCRIPT))]
    assert fits[0] == fits[1] | {"warnings": []}
    result = cli("simulate", trace_file([(0, 9, 9)]), "--gpu", "H100", "--serve", SCRIPT, "--max-num-seqs", 4)
    assert "not simulated: --compilation-config, VLLM_ATTENTION_BACKEND" in result.err
    (run,) = sql("FROM runs")
    assert run["gpu_count"] == 2 and "PLANTED" not in result.out + result.err + str(run)
    assert (
        json.loads(run["requested_config"]).items()
        >= {"tool_call_parser": "hermes", "max_num_seqs": 4}.items()
    )


@pytest.mark.parametrize(
    "words",
    ["--cpu-offload-gb 8", "--cpu_offload_gb=8", "--enable-dbo", "-dcp 2", "--hf-config-path x"],
)
def test_a_flag_that_is_not_simulated_is_refused_by_name_wherever_it_stands(cli, trace_file, words):
    (name,), plan = read_line(words).flags, ("plan", trace_file([(0, 9, 9)]), "--ttft-ms", 500)
    for command in (
        ("kv", "--gpu", "H100", "--serve", f"vllm serve {LLAMA} {words}"),
        ("emulate", "--gpu", "H100", "--model", LLAMA, *words.split()),
        (*plan, "--model", LLAMA, "--current", f"4xH100 {words}"),
    ):
        assert f"does not model the flag {name}" in cli(*command, status=2).err


def test_a_plans_line_keeps_what_was_given_and_lists_what_changed(cli, trace_file):
    trace = trace_file([(i / 10, 100, 10) for i in range(30)])
    today = f"2xH100 {SCRIPT.replace('--trust', '-q fp8 --max-num-seqs 999 --trust')}"
    result = cli("plan", trace, "--ttft-ms", 900, "--gpu", "L40S", "--current", today, "--json")
    best, given = result.json["candidates"][0], read_line(today.removeprefix("2xH100 "))
    printed = read_line(best["serve_command"])
    assert (printed.model, printed.env) == (LLAMA, given.env) and "PLANTED" not in result.out + result.err
    differing = {n for n in {*given.flags, *printed.flags} if given.flags.get(n) != printed.flags.get(n)}
    assert differing == {"tensor_parallel_size", "max_num_seqs", "max_num_batched_tokens", "max_model_len"}
    assert printed.flags["max_model_len"] == 32 * 1024  # so that is no change
    assert sorted(change.partition(" (")[2] for change in best["changed_flags"]) == [
        "added)",
        *["stands for a value that is not stored: set it)"] * 2,
        "was 2)",
        "was 999)",
    ]
    assert result.json["current_usd_per_month"] == pytest.approx(2 * 2 * 2.99 * 730)


def test_in_an_experiment_each_layer_overrides_the_one_before(tmp_path):
    (tmp_path / "e.toml").write_text(f"""
[workload]
shapes = "chat"
concurrency = 1
[server]
kind = "ssh"
host = "box"
serve = "A=1 uv run vllm serve org/m --host 0.0.0.0 --port 80 --max-num-seqs 8 --block-size 32"
flags = {{ block_size = 16 }}
[configs.shared]
max_num_seqs = 4
[configs.own]
serve = {json.dumps(SCRIPT)}
command = "B=2 ~/venv/bin/vllm serve"
""")
    file = read_experiment(tmp_path / "e.toml")
    shared, own = configs_of(file, backend_of(file, tmp_path))
    address = "--host 127.0.0.1 --port 1"
    assert (
        shlex.join(shared.command(1)) == f"uv run vllm serve org/m {address} --max-num-seqs 4 --block-size 16"
    )
    assert " ".join(own.command(1)).startswith(
        f"~/venv/bin/vllm serve {LLAMA} {address} --block-size 16 --tensor"
    )
    assert (shared.env, own.env["B"], own.env["TP"], "port" in own.flags) == ({"A": "1"}, "2", "2", False)


def test_a_replica_has_the_gpus_of_all_its_parallel_sizes():
    flags = read_line("-tp 2 -pp 2 -dp 3 -dcp 2 -ep").flags
    assert ParallelConfig.of({**flags, "replicas": 4}, gpu_count=48).gpus == 12
    assert ParallelConfig.of({"replicas": 2}, gpu_count=4) == ParallelConfig(tensor=2)


@pytest.mark.parametrize(
    ("name", "asked", "reported"),
    [
        ("quantization", "awq", "auto_awq"),
        ("quantization", "awq_marlin", "auto_awq"),
        ("quantization", "gptq", "auto_gptq"),
        ("quantization", "mxfp4", "gpt_oss_mxfp4"),
        ("quantization", "compressed_tensors", "compressed-tensors"),
        ("dtype", "half", "torch.float16"),
        ("max_model_len", "32k", 32_000),
    ],
)
def test_vllms_own_name_for_a_value_is_no_mismatch(name, asked, reported):
    assert mismatches({name: asked}, {name: reported}) + unverified({name: asked}, {name: reported}) == []
    assert mismatches({name: asked}, {name: "fp8"})


def test_harmless_flags_need_no_proof_and_secrets_are_not_kept():
    flags = {"tool_call_parser": "hermes", "trust_remote_code": True, "max_num_seqs": 8}
    assert unverified(flags, {}) == ["max_num_seqs"]
    assert effective_config({"hf_token": True}, {"hf_token": "hf_x", "policy": "fcfs"}) == {
        "scheduling_policy": "fcfs"
    }


def test_the_cache_size_is_that_of_one_engine_as_it_states_it():
    summed = {"num_gpu_blocks": 200, "block_size": 16, "data_parallel_size": 2}
    assert (stated_kv_tokens(summed), stated_kv_tokens(summed | {"kv_cache_size_tokens": 2900})) == (
        1600,
        2900,
    )


@pytest.mark.parametrize(
    ("keys", "ending"),
    [
        (
            'engine = "sglang"\nmax_running_requests = 8\nenable_metrics = false\n'
            '[protocol]\ncache = "disabled"',
            "--revision abc1234 --max-running-requests 8 --disable-radix-cache",
        ),
        (
            'engine = "tensorrt-llm"\nmax-batch-size = 8\ntrust_remote_code = true\n'
            "enable_attention_dp = false",
            "--revision abc1234 --max_batch_size 8 --trust_remote_code",
        ),
        ('engine = "tensorrt-llm"\n[protocol]\ncache = "disabled"', InputError("prefix cache")),
        ('engine = "llama.cpp"', InputError("no flag for a revision")),
    ],
)
def test_another_engine_gets_each_setting_in_its_own_spelling_or_is_refused(tmp_path, keys, ending):
    head = '[workload]\nshapes = "chat"\nconcurrency = 1\n[server]\nkind = "ssh"\nhost = "box"\nmodel = "o/m"'
    (tmp_path / "e.toml").write_text(f'{head}\nrevision = "abc1234"\n[configs.a]\n{keys}')
    file = read_experiment(tmp_path / "e.toml")
    if isinstance(ending, InputError):
        with pytest.raises(InputError, match=str(ending)):
            configs_of(file, backend_of(file, tmp_path))
    else:
        (config,) = configs_of(file, backend_of(file, tmp_path))
        assert " ".join(config.command(1)).endswith(f"--port 1 {ending}")


def test_a_served_name_is_kept_whatever_its_characters():
    assert read_line("org/m --served-model-name 'prod@v2#a'").flags == {"served_model_name": "prod@v2#a"}
